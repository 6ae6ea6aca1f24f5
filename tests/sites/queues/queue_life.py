"""A cluster's life on a real queue, as a program, since HTCondor's must not be run by root.

It takes the name of a story, and then the `Site`, as JSON. It prints nothing after "closing".
"""

import collections
import json
import os
import shutil
import subprocess
import sys
import time
from typing import NamedTuple

from distributed import Client
from support.clusters import events, on_each, workers
from support.leaks import assert_hidden, command_lines, files_open_to_others, new_secret
from support.processes import wait_until

from dask_rig import LaunchError, here, jobqueue, map_batches

SECONDS = 150
SECRET = new_secret()


class Site(NamedTuple):
    cls: str
    options: dict
    #: The command that takes a job away, and the one that lists those that wait or run.
    cancel: list
    listing: list
    #: What the queue says of a job for which no GPU is left.
    reason: str = ""
    #: A command that shows all that the queue knows of its jobs.
    details: list = ()

    def cluster(self):
        usual = {"cores": 1, "memory": "2GiB", "host": "127.0.0.1", "dashboard_address": None}
        usual.update(shared_temp_directory="keys", log_directory="logs", poll_interval=1)
        usual.update(env={"TOKEN": SECRET})
        return getattr(jobqueue, self.cls)(**{**usual, **self.options})


def place():
    from distributed import get_worker
    from support.simulator import current_uuid

    return f"GPU-{current_uuid()}", here().memory_limit, get_worker().security.tls_worker_key


def scatter_everywhere(client):
    return [client.scatter(n, workers=[name], hash=False) for n, name in enumerate(workers(client))]


def job_ids(cluster):
    return [job.job_id for job in cluster.workers.values()]


def scaling(site, cluster, client):
    """The machine has GPUs for two jobs."""
    cluster.scale(jobs=3)
    cluster.wait_for_workers(4, timeout=SECONDS)
    print("places", json.dumps(sorted(on_each(client, place).values())))

    def waiting():
        return client.get_metadata(["dask-rig-activities", "waiting_jobs"], [])

    wait_until(lambda: any(site.reason in own["text"] for own in waiting()), SECONDS, waiting)

    held = scatter_everywhere(client)
    cluster.scale(jobs=1)
    wait_until(lambda: len(job_ids(cluster)) == 1, SECONDS)
    assert len(workers(client)) == 2
    assert client.gather(held) == [0, 1, 2, 3]
    wait_until(lambda: not waiting())

    # On the queue's warning the only job parks its results, for its replacement.
    (lost,) = job_ids(cluster)
    subprocess.run([*site.cancel, lost], check=True, capture_output=True)
    (event,) = wait_until(lambda: events(client, "group-lost"), SECONDS)
    assert event["message"].startswith(f"job {lost} has ended"), event
    cluster.wait_for_workers(2, timeout=SECONDS)
    assert client.submit(sum, held).result(SECONDS) == 6
    assert lost not in job_ids(cluster)


def walltime(site, cluster, client):
    cluster.scale(jobs=1)
    cluster.wait_for_workers(1, timeout=SECONDS)
    (first,), held = job_ids(cluster), client.scatter("held")
    wait_until(lambda: first not in job_ids(cluster), SECONDS)
    assert client.submit(str.upper, held).result(SECONDS) == "HELD"
    assert events(client, "group-expiring")[0]["message"].startswith(f"job {first} ")
    assert not events(client, "group-lost")


def pools(site, cluster, client):
    """A pipeline that waits for its input, and then work for CPUs alone."""
    import dask.bag

    def decode(row):
        time.sleep(0.3)
        return row

    def model(rows):
        return [(row, len(here().gpus)) for row in rows]

    def sizes():
        return collections.Counter(name.split("-")[-2] for name in cluster.workers)

    adaptive = cluster.adapt(interval="200ms", target_duration="1s")
    rows = dask.bag.range(40, npartitions=40).map(decode)
    held = client.persist(map_batches(rows, model))
    assert held.compute() == [(row, 1) for row in range(40)]
    asked = [entry["groups"] for _, entry in adaptive.log]
    assert [max(each.get(pool, 0) for each in asked) for pool in ("gpu", "cpu")] == [1, 2], asked
    wait_until(lambda: sizes() == {"cpu": 1}, SECONDS, sizes)
    assert held.pluck(0).sum().compute() == 780


def lost_answer(site, cluster, client):
    """The queue takes the job, and its command fails all the same."""
    submit = cluster.job_cls.submit_command.strip()
    with open(submit, "w") as file:
        print(f'#!/bin/sh\n{shutil.which(submit)} "$@" >/dev/null; exit 1', file=file)
    os.chmod(submit, 0o755)
    os.environ["PATH"] = f"{os.getcwd()}:{os.environ['PATH']}"
    cluster.scale(jobs=1)
    cluster.wait_for_workers(1, timeout=SECONDS)
    assert not events(client, "group-lost")

    assert client.submit(os.getenv, "TOKEN").result() == SECRET
    details = subprocess.check_output(site.details, text=True)
    assert job_ids(cluster)[0].partition(".")[0] in details
    assert_hidden(SECRET, details, command_lines(), files_open_to_others("."), client.get_events())
    if scratch := client.submit(os.getenv, "_CONDOR_SCRATCH_DIR").result():
        assert not os.stat(f"{scratch}/dask-rig-options").st_mode & 0o077


def failure(site, cluster, client):
    cluster.scale(jobs=1)
    try:
        cluster.wait_for_workers(1, timeout=SECONDS)
    except LaunchError as error:
        print("raised", error)


def main(story, described):
    site = Site(**json.loads(described))
    with site.cluster() as cluster, Client(cluster) as client:
        globals()[story](site, cluster, client)
        print("closing", flush=True)
    wait_until(lambda: not subprocess.check_output(site.listing).strip(), SECONDS)
    assert not os.listdir("keys")


def told(commands, python, story, site, env):
    """For tests: what the story printed. Closing must be silent, here and in the jobs' logs."""
    program = shutil.copyfile(__file__, commands.folder / "life.py")  # Where its user can read it.
    program.chmod(0o644)
    process = commands.start(*python, program, story, json.dumps(site._asdict()), env=env)
    assert process.wait(4 * SECONDS) == 0, process.output
    before, _, after = process.output.partition("closing\n")
    assert not after and "Traceback" not in before, process.output
    logs = "".join(log.read_text() for log in (commands.folder / "logs").iterdir())
    assert "Traceback" not in logs and "may be lost" not in logs, logs
    return before


def places_in(output):
    (line,) = [line for line in output.splitlines() if line.startswith("places ")]
    return json.loads(line.removeprefix("places "))


if __name__ == "__main__":
    main(*sys.argv[1:])
