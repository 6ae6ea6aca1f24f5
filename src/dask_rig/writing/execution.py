"""Running a write's tasks, on a cluster or in this process, and hearing of each that finishes."""

import contextlib
import queue
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.system import CPU_COUNT
from distributed import Client, Future

from dask_rig import extension
from dask_rig._upstream import graphs
from dask_rig._upstream.connections import forget_sent_messages
from dask_rig._upstream.graphs import DataNode, GraphNode
from dask_rig.pipeline import tally
from dask_rig.pipeline.scheduling.plugin import Steps
from dask_rig.pipeline.tally import Totals
from dask_rig.writing.report import WriteReport, ask

#: Each write ends with an event under this topic, which has its report.
EVENT_TOPIC = "dask-rig-write"
_CLOSE_SECONDS = 30

Tasks = dict[Any, GraphNode]
#: It is given the key and the result of each finished write, and also other keys or None.
Listener = Callable[[Any, Any], None]


class Executor(ABC):
    def __init__(self) -> None:
        self.threads = 1
        #: Results that later graphs may read without having their tasks.
        self.held: dict[Any, Any] = {}

    @abstractmethod
    def submit(
        self, tasks: Tasks, annotations: Mapping[Any, Any], writes: list[Any], to_hold: list[Any]
    ) -> None: ...

    @abstractmethod
    def wait(self, listener: Listener, seconds: float) -> None:
        """For some of the writes. It calls the listener about that often meanwhile."""

    @abstractmethod
    def totals(self, uses: list[str], with_records: bool = False) -> list[Totals]: ...

    def release(self, keys: Iterable[Any]) -> None:
        for key in keys:
            self.held.pop(key, None)

    def idle_while_loading(self) -> dict[str, int]:
        """The threads of each worker that runs no step, if a model is being loaded."""
        return {}

    def show(self, progress: dict[str, Any]) -> None:  # noqa: B027
        pass

    def close(self, report: WriteReport, was_interrupted: bool) -> None:
        self.held.clear()


class InProcess(Executor):
    def __init__(self) -> None:
        super().__init__()
        self.threads = CPU_COUNT
        self._graph, self._writes, self._to_hold = Tasks(), list[Any](), list[Any]()

    def submit(
        self, tasks: Tasks, annotations: Mapping[Any, Any], writes: list[Any], to_hold: list[Any]
    ) -> None:
        read = {key for task in tasks.values() for key in task.dependencies} & self.held.keys()
        self._graph |= tasks | {key: DataNode(key, self.held[key]) for key in read}
        self._writes += writes
        self._to_hold += to_hold

    def wait(self, listener: Listener, seconds: float) -> None:
        get: Any = get_scheduler() or dask.threaded.get
        with Callback(posttask=lambda key, result, *_: listener(key, result)):
            _, values = get(self._graph, [self._writes, self._to_hold])
        self.held.update(zip(self._to_hold, values, strict=True))
        self._graph, self._writes, self._to_hold = {}, [], []

    def totals(self, uses: list[str], with_records: bool = False) -> list[Totals]:
        return tally.without_a_cluster.totals(uses, with_records)


class OnCluster(Executor):
    def __init__(self, client: Client, name: str, expected: dict[str, int]) -> None:
        """`expected` has the number of partitions that each use of a step will be given."""
        super().__init__()
        self._client, self._id = client, uuid.uuid4().hex[:8]
        self._about = {"id": self._id, "client": client.id, "name": name, "expected": expected}
        self._writes: dict[Any, Future[Any]] = {}
        self._ended = queue.SimpleQueue[Any]()
        client.sync(extension.ensure_installed, client.scheduler, Steps)

    def submit(
        self, tasks: Tasks, annotations: Mapping[Any, Any], writes: list[Any], to_hold: list[Any]
    ) -> None:
        graph = graphs.as_expression(graphs.annotated(tasks, annotations))
        # Each window ranks after the earlier ones.
        futures = self._client.get(graph, [*writes, *to_hold], sync=False, fifo_timeout=0)
        self.held.update(zip(to_hold, futures[len(writes) :], strict=True))
        for key, future in zip(writes, futures, strict=False):
            self._writes[key] = future
            future.add_done_callback(self._ended.put)

    def wait(self, listener: Listener, seconds: float) -> None:
        """A finished write is released at once, so no lost worker has it done again."""
        try:
            ended = [self._ended.get(timeout=seconds)]
        except queue.Empty:
            listener(None, None)
            return
        while not self._ended.empty():
            ended.append(self._ended.get())
        for future, result in zip(ended, self._client.gather(ended), strict=True):
            self._writes.pop(future.key).release()
            listener(future.key, result)

    def totals(self, uses: list[str], with_records: bool = False) -> list[Totals]:
        found = ask(self._client, "rig_step_totals", uses=uses, with_records=with_records)
        return [Totals(*each) for each in found]

    def idle_while_loading(self) -> dict[str, int]:
        return dict(ask(self._client, "rig_idle_while_loading", uses=list(self._about["expected"])))

    def show(self, progress: dict[str, Any]) -> None:
        self.threads = max(1, ask(self._client, "rig_show_write", **self._about, progress=progress))
        forget_sent_messages(self._client.scheduler_comm)

    def close(self, report: WriteReport, was_interrupted: bool) -> None:
        outcome = "finished" if report.complete else "cancelled" if was_interrupted else "failed"
        with contextlib.suppress(Exception):  # The scheduler may be what has failed.
            if self._writes:
                self._client.cancel(list(self._writes.values()))
            super().close(report, was_interrupted)
            self._client.log_event(EVENT_TOPIC, {**vars(report), "text": str(report)})
            end = {"id": self._id, "outcome": outcome, "error": report.error}
            ask(self._client, "rig_end_write", _CLOSE_SECONDS, **end)
