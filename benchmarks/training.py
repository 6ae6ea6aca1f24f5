"""A gang of 4 ranks beside torchrun: launch to the first all-reduce, and time per step."""

import json
import subprocess
import sys
import time

import training_case
from distributed import Client
from harness import HERE, environment, medians, parse_arguments, print_table, sized

from dask_rig import LocalRigCluster, gang

RANKS = sized(4, 2)


def timed(launch):
    launched_at = time.time()
    figures = launch()
    return {"launch": figures["at"] - launched_at, "step": figures["step"]}


def under_torchrun():
    flags = [f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1", "--master-port=29517"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, HERE / "training_case.py"]
    env = {**environment(), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=env, timeout=300).splitlines()[-1])


def as_gang():
    """The cluster is up before the clock starts, and gone while torchrun runs."""
    options = {"gpus": "none", "nthreads": 1, "pre_import": "torch", "dashboard_address": None}
    with LocalRigCluster(RANKS, **options) as cluster, Client(cluster) as client:
        return timed(lambda: gang.run(client, training_case.train)[0])


if __name__ == "__main__":
    title, arguments = f"Training on {RANKS} ranks, with gloo", parse_arguments(__doc__)
    if arguments.only.lower() in title.lower():
        contenders = {"torchrun": lambda: timed(under_torchrun), "gang.run": as_gang}
        print_table(title, medians(contenders, arguments.repeat), {"launch": "s", "step": "ms"})
