"""`dask cuda worker`. Older job scripts run this module by name."""

import asyncio
from typing import Any

import click

from dask_rig.cli import worker
from dask_rig.cli.flags import given_flags, worker_flags
from dask_rig.cli.reporting import plain_reports


@click.command(name="worker", context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[SCHEDULER] [PRELOAD_ARGV]")
@worker_flags()
@click.option("--bokeh-prefix", hidden=True)
@click.option("--bokeh/--no-bokeh", default=None, hidden=True)
@click.option("--reconnect/--no-reconnect", default=None, hidden=True)
def main(arguments: tuple[str, ...], bokeh: bool | None, **flags: Any) -> None:
    """Start one worker per GPU for a running scheduler.

    Each sees every GPU, with its own first. SIGTERM makes them hand their results to
    other workers before they exit. Ctrl-C, or a second signal, stops them at once.
    """
    options = {**given_flags({"dashboard": bokeh}), **given_flags(flags)}
    scheduler, rest = worker._split(list(arguments), has_preload="preload" in options)
    if rest:
        options["preload_argv"] = rest
    from dask_cuda.cuda_worker import CUDAWorker

    class CommandWorker(CUDAWorker):
        _may_share = True  # --nprocs means what it does for `dask-rig worker`.

    from distributed.config import get_loop_factory

    with plain_reports():
        workers = CommandWorker(scheduler, asynchronous=True, **options)
        with asyncio.Runner(loop_factory=get_loop_factory()) as runner:
            runner.run(worker._serve(workers))


if __name__ == "__main__":
    main()
