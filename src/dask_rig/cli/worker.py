"""`dask-rig worker`, also `python -m dask_rig.cli.worker`."""

import os
import signal
import socket
from typing import Any

import click

from dask_rig import __version__
from dask_rig.cli.command import RigCommand, forget_working_directory
from dask_rig.cli.flags import given_flags, worker_flags
from dask_rig.cli.reporting import plain_reports
from dask_rig.deploy.host import RigWorker
from dask_rig.deploy.job import JobWorkers
from dask_rig.deploy.job_gpus import claim_gpus, hide_gpus_of_other_jobs
from dask_rig.deploy.job_paths import options_from_file, scratch_path, transferred_files
from dask_rig.deploy.queue_warnings import warning_signal
from dask_rig.deploy.serving import serve
from dask_rig.errors import RigError
from dask_rig.launch.reports import report_failure
from dask_rig.runs.environment import JOB_TAG_VARIABLE
from dask_rig.scaling.launchers import on_node


@click.command(name="worker", cls=RigCommand, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[SCHEDULER] [PRELOAD_ARGV]")
@worker_flags()
# For our own cluster classes.
@click.option("--managed", is_flag=True, hidden=True)
@click.option("--job-nodes", type=int, hidden=True)
@click.option("--job-warning", "job_warnings", type=warning_signal, multiple=True, hidden=True)
@click.option("--job-gpus", type=int, default=0, hidden=True)
@click.option("--options-file", hidden=True)
@click.version_option(__version__, prog_name="dask-rig")
def main(
    arguments: tuple[str, ...],
    managed: bool = False,
    job_nodes: int | None = None,
    job_warnings: tuple[signal.Signals, ...] = (),
    job_gpus: int = 0,
    options_file: str | None = None,
    host_class: type[RigWorker] = RigWorker,  # Not a flag: the drop-in passes its own.
    **flags: Any,
) -> None:
    """Start this host's workers for a running scheduler.

    SIGTERM makes them hand their results to other workers before they exit.
    Ctrl-C, or a second signal, stops them at once.
    """
    if JOB_TAG_VARIABLE in os.environ:
        forget_working_directory()
    # SSH hosts and VMs receive their options over a connection, and pass them as click's `obj`.
    options = {**given_flags(flags), **(click.get_current_context().obj or {})}
    if name := os.environ.get("DASK_WORKER_NAME"):  # Set by Dask's Kubernetes operator.
        options.setdefault("name", name)
    if job_nodes and job_nodes > 1:
        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        options["name"] = on_node(options["name"], node)
    rest = list(arguments)
    scheduler = rest.pop(0) if rest and not rest[0].startswith("-") else None
    with plain_reports():
        try:
            # First for the keys, with which a failure to read the file is reported.
            options.update(transferred_files(options) if job_nodes else {})
            options.update(options_from_file(options_file) if options_file else {})
            options.update(transferred_files(options) if job_nodes else {})
            if rest:
                options["preload_argv"] = _for_preload(rest, "preload" in options)
            if job_gpus:
                claim_gpus(job_gpus)
            elif "gpus" not in options:
                hide_gpus_of_other_jobs()
        except (click.UsageError, RigError) as error:
            report_failure(scheduler, options, error)
            raise
        if managed and "local_directory" in options:
            options["local_directory"] = scratch_path(str(options["local_directory"]))
        if job_nodes:
            serve(JobWorkers(scheduler, job_nodes, job_warnings, options), managed)
        else:
            serve(host_class(scheduler, asynchronous=True, **options), managed)


def _for_preload(arguments: list[str], has_preload: bool) -> list[str]:
    """What click did not recognise."""
    if not has_preload:
        flag = next((word for word in arguments if word.startswith("-")), None)
        if flag is None:
            word = arguments[0].partition("=")[0]  # It may be meant for --env.
            raise click.UsageError(f"unexpected argument {word!r} after the scheduler")
        assert isinstance(main, RigCommand)
        raise click.UsageError(main.unknown(flag))
    return arguments


if __name__ == "__main__":
    main()
