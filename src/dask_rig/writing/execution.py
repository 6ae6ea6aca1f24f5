"""Running a write's tasks, on a cluster or in this process, and hearing of each that finishes."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from distributed import Client, as_completed

from dask_rig import extension
from dask_rig.pipeline import tally
from dask_rig.pipeline.scheduling.plugin import Steps
from dask_rig.pipeline.tally import Totals
from dask_rig.writing.progress import Progress
from dask_rig.writing.report import ask

_POLL_SECONDS = 0.05
_TICK_SECONDS = 0.5


class InProcess:
    def __init__(self, progress: Progress, tick: Callable[[], None]) -> None:
        """`tick` is called now and then, and may raise to end the run."""
        self._progress, self._tick, self._ticked_at = progress, tick, 0.0

    def run(self, graph: Any, keys: list[Any]) -> None:
        writes = set(keys)

        def after_task(key: Any, result: Any, *_: Any) -> None:
            if key in writes:
                self._progress.add(result)
            self._tick_if_due()

        with Callback(posttask=after_task):
            (get_scheduler() or dask.threaded.get)(graph, keys)

    def totals(self, uses: list[str], with_records: bool = False) -> list[Totals]:
        return tally.without_a_cluster.totals(uses, with_records)

    def _tick_if_due(self) -> bool:
        if is_due := time.monotonic() - self._ticked_at > _TICK_SECONDS:
            self._tick()
            self._ticked_at = time.monotonic()
        return is_due


class OnCluster(InProcess):
    def __init__(self, progress: Progress, tick: Callable[[], None], client: Client) -> None:
        super().__init__(progress, tick)
        self._client = client
        client.sync(extension.ensure_installed, client.scheduler, Steps)

    def run(self, graph: Any, keys: list[Any]) -> None:
        """A finished write is released at once, so no lost worker has it done again."""
        client = self._client
        pending = dict(zip(keys, client.get(graph, keys, sync=False), strict=True))
        finishing, is_listed = as_completed(pending.values(), loop=client.loop), False
        try:
            while pending:
                if batch := finishing.next_batch(block=False):
                    for future, rows in zip(batch, client.gather(batch), strict=True):
                        self._progress.add(rows)
                        pending.pop(future.key).release()
                else:
                    time.sleep(_POLL_SECONDS)
                if self._tick_if_due() and pending:
                    some = [next(reversed(pending))] if is_listed else list(pending)
                    is_listed = self._show(some)
        finally:
            if pending:
                with contextlib.suppress(Exception):  # The scheduler may be what has failed.
                    client.cancel(list(pending.values()))

    def _show(self, pending: list[Any]) -> bool:
        name, progress = f"write to {self._progress.path}", self._progress.activity()
        return bool(
            ask(self._client, "rig_show_write", pending=pending, name=name, progress=progress)
        )

    def totals(self, uses: list[str], with_records: bool = False) -> list[Totals]:
        found = ask(self._client, "rig_step_totals", uses=uses, with_records=with_records)
        return [Totals(*each) for each in found]
