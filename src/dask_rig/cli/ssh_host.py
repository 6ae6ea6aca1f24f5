"""What SSHCluster runs on a host: its scheduler, or its workers. Settings come on stdin."""

import asyncio
import contextlib
import logging
import os
import signal
import sys

import click

from dask_rig.cli.command import RigCommand
from dask_rig.cli.reporting import logger, plain_reports
from dask_rig.launch import prestart
from dask_rig.options.command_line import unpack
from dask_rig.process import ssh_session


@click.command(cls=RigCommand)
def main() -> None:
    try:
        _run()
    finally:
        # The input often ends while we are exiting anyway, and that would print a traceback.
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _run() -> None:
    import dask.config

    with plain_reports():
        settings = unpack(ssh_session.attach())
    dask.config.update(dask.config.config, settings["config"])
    # Where hosts share a file system, tasks then find what the user's program finds.
    sys.path[:0] = filter(os.path.isdir, settings["path"])
    with contextlib.suppress(OSError):
        os.chdir(settings["directory"])
    if "scheduler" in settings:
        from dask_rig.deploy.ssh_scheduler import serve

        with (
            _logging_from(logging.WARNING),
            plain_reports(),
            contextlib.suppress(KeyboardInterrupt),
        ):
            asyncio.run(serve(settings["scheduler"], settings["peers"]))
        return
    prestart.start_spare()
    from dask_rig.cli import worker

    with plain_reports():
        options = unpack(settings["packed"])
    with _logging_from(options.get("silence_logs") or logging.INFO):
        worker.main([settings["address"], "--name", settings["name"], "--managed"], obj=options)


def _logging_from(level: int | str) -> contextlib.AbstractContextManager[None]:
    """All of our output is shown to the user, so routine lines are not written."""
    from distributed.utils import silence_logging_cmgr

    logger.setLevel(level.upper() if isinstance(level, str) else level)
    return silence_logging_cmgr(level)


if __name__ == "__main__":
    main()
