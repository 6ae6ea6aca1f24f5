"""One life of one worker, as the launcher sees it."""

import asyncio
import contextlib
import functools
import math
import os
import pickle
import socket
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator

from dask.utils import format_bytes, format_time

from dask_rig.background import Background, unless
from dask_rig.errors import LaunchError, SchedulerTimeoutError, printable
from dask_rig.launch.exits import WorkerExit
from dask_rig.launch.worker_spec import WorkerSpec
from dask_rig.process import trees
from dask_rig.process.channel import Channel
from dask_rig.process.inheritance import Inheritance
from dask_rig.process.messages import Ended, Keep, Kill, Limit, Start, Started
from dask_rig.process.shared_page import SharedPage, new_page_file
from dask_rig.process.templates import Template
from dask_rig.worker import entry
from dask_rig.worker.messages import Broken, Closed, Dismissed, Drain, Failed, Running, Stop

_KEEPER_SECONDS = 2.0
#: A worker keeps the time limit on its exit itself. It is killed this much later.
EXIT_MARGIN_SECONDS = 2.0


class WorkerProcess:
    """It replaces distributed's class of this name, as a Nanny's `process`."""

    def __init__(self, on_message: Callable[["WorkerProcess", object], None]) -> None:
        self.pid: int | None = None
        self.worker_address: str | None = None
        self.worker_dir: str | None = None
        self.forked_at = time.monotonic()
        self.ended = asyncio.Event()
        self.dismissed = asyncio.Event()
        self._on_message = on_message
        self._marker = uuid.uuid4().hex
        self._background = Background("following a worker")
        self._stop_wanted = asyncio.Event()
        self._keeper: Channel | None = None
        self._keeper_id: tuple[int, int] | None = None
        self._worker: Channel | None = None
        self._running_since: float | None = None
        self._failure: Failed | None = None
        self._broken: tuple[str, bool] | None = None
        self._drain_timeout = 0.0
        self._timed_out = self._has_closed = False
        #: Whether the launcher has asked it to drain or to stop.
        self.was_asked_to_leave = False

    def is_alive(self) -> bool:
        return self.pid is not None

    @property
    def is_running(self) -> bool:
        return self._running_since is not None and self.is_alive()

    def tell(self, message: Drain | Stop) -> None:
        self.was_asked_to_leave = True
        if self._worker is not None:
            self._worker.send(message)

    async def kill(
        self, timeout: float = 5, reason: str = "nanny-kill", exit_seconds: float | None = None
    ) -> None:
        """Ask the worker to close, then kill what is left. Returns when the tree is gone.

        Once it has closed, its background work gets `exit_seconds`, or else `drain_timeout`.
        """
        already_asked = self._stop_wanted.is_set()
        self._stop_wanted.set()
        if self.is_running and timeout > 0:
            if not already_asked:
                self.tell(Stop(0.8 * timeout, reason, exit_seconds))
            if await _happens(self.ended, 0.8 * timeout):
                return
            exiting = self._drain_timeout if exit_seconds is None else exit_seconds
            # If it has ended already, it is its keeper that is stuck.
            found = self._has_closed and self.pid and trees.stat(self.pid)
            is_exiting = found and not found.is_dead
            if is_exiting and await _happens(self.ended, exiting + EXIT_MARGIN_SECONDS):
                return
        await self._kill_tree()

    async def _kill_tree(self) -> None:
        pid = self.pid
        if self._keeper is not None:
            self._keeper.send(Kill())
        if await _happens(self.ended, _KEEPER_SECONDS):
            return
        # A keeper that has yet to kill the worker is stuck; one that has is tidying up.
        worker = None if pid is None else trees.stat(pid)
        if self._keeper_id and worker and trees.is_alive(*self._keeper_id):
            trees.kill(self._keeper_id[0])
        elif self._keeper is not None and self._keeper_id is None:
            self._keeper.close()
        await _happens(self.ended, 2 * trees.KILL_SECONDS)

    async def live(self, spec: WorkerSpec, template: Template) -> WorkerExit:
        """Start the worker, and return once it and all that it started are gone."""
        timeout = spec.slot.options.start_timeout
        self._drain_timeout = spec.slot.options.drain_timeout
        self._background.start(self._limit_start(timeout))
        try:
            if not await self._unless_stopped(template.wait_ready()):
                return self._exit(spec, None, None)
            return await self._fork_and_follow(spec, template)
        except (LaunchError, OSError) as error:
            self._failure = Failed(str(error))
            return self._exit(spec, None, None)
        finally:
            self._background.cancel()
            self.pid = None
            self.ended.set()

    async def _limit_start(self, timeout: float) -> None:
        await asyncio.sleep(timeout)
        if self._running_since is None:
            self._timed_out = True
            await self.kill(0)

    async def _unless_stopped(self, wait: Awaitable[None]) -> bool:
        await unless(self._stop_wanted.wait(), wait)
        return not self._stop_wanted.is_set()

    async def _fork_and_follow(self, spec: WorkerSpec, template: Template) -> WorkerExit:
        self.forked_at = time.monotonic()
        markers = f"{spec.environ.get(trees.MARKER_VARIABLE, '')} {self._marker}".strip()
        environ = {**spec.environ, trees.MARKER_VARIABLE: markers}
        with contextlib.ExitStack() as cleanup:
            ends: list[socket.socket] = []
            with contextlib.ExitStack() as unused:
                # If it was sent all the same, a keeper that gets no order exits.
                request = template.fork(self._for_keeper(ends, unused, cleanup))
                if not await self._unless_stopped(request):
                    return self._exit(spec, None, None)
                unused.pop_all()
            keeper, worker = [
                cleanup.enter_context(contextlib.closing(await Channel(end).on_loop()))
                for end in ends
            ]
            keeper.send(Keep(str(spec.slot.name), environ))
            main = pickle.dumps(functools.partial(entry.main, spec.setup))
            worker.send(Start(Inheritance.of_this_process(environ, spec.slot.cpus), main))
            self._keeper, self._worker = keeper, worker
            if self._stop_wanted.is_set():
                keeper.send(Kill())
            listening = self._background.start(self._listen_to_worker(worker, keeper, spec))
            report = await self._listen_to_keeper(keeper)
            # Its last messages may still be on their way.
            await asyncio.wait([listening], timeout=0.5)
            return self._exit(spec, self._page, report)

    @contextlib.contextmanager
    def _for_keeper(
        self,
        our_ends: list[socket.socket],
        unused: contextlib.ExitStack,
        cleanup: contextlib.ExitStack,
    ) -> Iterator[list[int]]:
        """Its end of a channel, its worker's end of another, and their page."""
        with contextlib.ExitStack() as sent:
            page_file = new_page_file(self._marker)
            sent.callback(os.close, page_file)
            self._page = cleanup.enter_context(contextlib.closing(SharedPage(page_file)))
            descriptors = []
            for _ in range(2):
                ours, theirs = socket.socketpair()
                our_ends.append(unused.enter_context(ours))
                descriptors.append(sent.enter_context(theirs).fileno())
            yield [*descriptors, page_file]

    async def _listen_to_keeper(self, keeper: Channel) -> Ended:
        async for message in keeper:
            if isinstance(message, Ended):
                return message
            if isinstance(message, Started):
                self._keeper_id, self.pid = message
            else:
                self._on_message(self, message)
        # The keeper was killed. Its tree falls to the template, which may be dead too.
        pids = await asyncio.to_thread(trees.kill_all, lambda: trees.marked(self._marker))
        await asyncio.to_thread(self._page.remove_scratch)
        return Ended(None, pids=frozenset({*pids, self.pid or 0}))

    async def _listen_to_worker(self, worker: Channel, keeper: Channel, spec: WorkerSpec) -> None:
        async for message in worker:
            match message:
                case Running():
                    # On a crowded host this can arrive before the keeper's word of the pid.
                    self.pid, self.worker_address, self.worker_dir = message
                    self._running_since = time.monotonic()
                    keeper.send(Limit(spec.memory_ceiling))
                case Failed():
                    self._failure = message
                case Dismissed():
                    self.dismissed.set()
                case Closed():
                    self._has_closed = True
                case Broken(error):
                    self._broken = error, bool(self._page.has_run_a_task)
            self._on_message(self, message)

    def _exit(self, spec: WorkerSpec, page: SharedPage | None, report: Ended | None) -> WorkerExit:
        """Without a report, nothing was forked."""
        code = report and (-9 if report.code is None else report.code)
        report = report or Ended(None)
        fault = self._fault(spec, report)
        fault = fault and printable(fault)
        start_error = None
        if fault and self._running_since is None:
            start_error = _start_error(
                spec, fault, self._failure, time.monotonic() - self.forked_at
            )
        is_busy = page is not None and page.running_tasks > 0
        return WorkerExit(
            fault=fault,
            start_error=start_error,
            code=code,
            over_limit=report.over_limit,
            was_keeping_freed=bool(page and page.may_hold_freed),
            uptime=time.monotonic() - (self._running_since or time.monotonic()),
            was_busy=self._broken[1] if self._broken else is_busy,
            had_run_a_task=bool(page and page.has_run_a_task),
            wrong_device=bool(self._failure and self._failure.wrong_device),
            pids=report.pids,
        )

    def _fault(self, spec: WorkerSpec, report: Ended) -> str | None:
        if self._failure:
            return f"failed to start: {self._failure.summary}"
        if self._timed_out:
            limit = format_time(spec.slot.options.start_timeout)
            return f"did not start within {limit}; look for a stuck import, or raise start_timeout"
        if self._broken:
            return f"lost its CUDA context on GPU {spec.slot.gpus[0].label} ({self._broken[0]})"
        if self._stop_wanted.is_set():
            return None
        if size := report.over_limit:
            return (
                f"and its child processes used {format_bytes(size)}, which exceeded the memory "
                f"budget of {format_bytes(spec.memory_ceiling or 0)}"
            )
        how = "lost its keeper" if report.code is None else trees.describe_exit(report.code)
        if self._running_since is None:
            return f"{how} while starting"
        return None if self._has_closed else how


def _start_error(
    spec: WorkerSpec, fault: str, failure: Failed | None, seconds: float
) -> LaunchError:
    text = f"worker {printable(str(spec.slot.name))} {fault}"
    if not (failure and failure.traceback):
        return LaunchError(text)
    cause = None
    with contextlib.suppress(Exception):  # Its class may exist only in the worker.
        cause = pickle.loads(failure.pickled_error or b"")
    error = LaunchError(text)
    if isinstance(cause, TimeoutError) and seconds >= (spec.slot.options.death_timeout or math.inf):
        error = SchedulerTimeoutError(f"{text.removesuffix('.')}; raise death_timeout")
    error.__cause__ = cause
    error.add_note(f"In the worker:\n{printable(failure.traceback)}")
    return error


async def _happens(event: asyncio.Event, timeout: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout)
    return event.is_set()
