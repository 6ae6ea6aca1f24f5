"""`dask-rig run`."""

import contextlib
import os
import signal
import sys
from typing import Any

import click

from dask_rig import running
from dask_rig.allocation.tasks import INSIDE_VARIABLE, this_task
from dask_rig.cli.command import RigCommand
from dask_rig.cli.flags import given_flags, worker_flags
from dask_rig.cli.reporting import logger, plain_reports
from dask_rig.detached.lifetime import Lifetime
from dask_rig.errors import OptionError
from dask_rig.runs.environment import this_job


@click.command(name="run", cls=RigCommand, context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@worker_flags(without=("name", "dashboard", "dashboard_address", "dashboard_prefix"))
@click.option(
    "--dashboard/--no-dashboard", help="Serve Dask's dashboard, which takes longer to start."
)
@click.option("--dashboard-address", metavar="ADDRESS", help="Serve the dashboard at this address.")
@click.option(
    "--gang", is_flag=True, help="Run a torchrun script: once per GPU, or per CPU worker."
)
@click.option("--hosts", metavar="A,B", help="Start the workers on these hosts, over SSH.")
@click.option("--hostfile", metavar="FILE", help="The same, from a file with one host to a line.")
@click.option(
    "--remote-python", metavar="PATH", help="The hosts' Python. Default: this one's path."
)
@click.option(
    "--prologue", metavar="COMMAND", multiple=True, help="Run on each host first: `module load X`."
)
@click.option("--jump-host", metavar="HOST", help="Reach the hosts through this one, as `ssh -J`.")
@click.option(
    "--tunnel/--no-tunnel",
    default=None,
    help="Reach the scheduler through SSH. Default: if its port cannot be reached.",
)
@click.option("--ssh-config", metavar="FILE", help="Read this in place of ~/.ssh/config.")
@click.option(
    "--shared-directory",
    metavar="DIR",
    help="Where the tasks of srun or mpirun meet. Default: ~/.cache/dask-rig.",
)
@click.option(
    "--ntasks",
    metavar="N",
    type=click.IntRange(1),
    help="How many tasks mpiexec started, if it does not tell them.",
)
@click.option("--alone", is_flag=True, help="Under srun or mpirun, do not join the other tasks.")
def main(
    script: str,
    arguments: tuple[str, ...],
    gang: bool,
    dashboard: bool,
    dashboard_address: str | None,
    shared_directory: str | None,
    ntasks: int | None,
    alone: bool,
    **flags: Any,
) -> None:
    """Run a Python script on a cluster that lasts as long as it does.

    In the script, Client() finds the cluster. Options come before SCRIPT, and what
    follows goes to the script. The exit status is the script's.

    Under srun or mpirun, all the tasks make one cluster, and the script runs once.
    """
    ssh = {name: flags.pop(name) for name in ("hosts", "hostfile", "remote_python", "ssh_config")}
    ssh |= {name: flags.pop(name) for name in ("prologue", "jump_host", "tunnel")}
    options = given_flags(flags)
    page = {"dashboard_address": dashboard_address} if dashboard_address or not dashboard else {}
    # As under `python SCRIPT`, so that workers can import the modules beside it.
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    lifetime = Lifetime({signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)})
    with plain_reports(), contextlib.ExitStack() as stack:
        task = None if alone else this_task(os.environ, ntasks)
        is_in_job = "SLURMD_NODENAME" in os.environ or "SGE_ROOT" in os.environ
        if is_in_job and "gpus" not in options and not given_flags(ssh):
            from dask_rig.deploy.job_gpus import hide_gpus_of_other_jobs

            hide_gpus_of_other_jobs()
        is_detached = (task or this_job()[1]) and INSIDE_VARIABLE not in os.environ
        if is_detached and not (task and task.rank) and not given_flags(ssh):
            from dask_rig.detached.announced import as_a_run

            stack.enter_context(as_a_run(lifetime, [script, *arguments]))
        if given_flags(ssh):
            if task is not None:
                raise OptionError("srun or mpirun has already chosen the hosts; drop --hosts")
            cluster = running.cluster_over_ssh({**options, **page}, **ssh)
        elif task is not None:
            leader = running.cluster_in_allocation(task, shared_directory, options, page)
            if leader is None:
                return
            cluster = leader
        else:
            cluster = running.cluster_on_this_host({**options, **page}, bool(is_detached))
        with cluster:
            if dashboard or dashboard_address:
                logger.info("the dashboard is at %s", cluster.dashboard_link)
            lifetime.follow(cluster)
            if lifetime.presence is not None:
                from dask_rig.detached.gang_notices import watch_users_job

                watch_users_job(cluster, lifetime, lifetime.presence)
            path = os.path.abspath(script)
            if gang:
                status = running.run_as_gang(cluster, path, arguments)
            else:
                status = running.run_as_client(cluster, path, arguments, lifetime.note)
            lifetime.note_end_of_script(status)
        sys.exit(status)
