"""The keeper: the parent of one worker, and the owner of everything below it.

Clean-up from inside a worker cannot survive SIGKILL, so this process does it. It has
one thread and never touches CUDA. However the worker or the launcher ends, it kills
the whole tree, removes the scratch folder, reports, and exits.

On its worker's request it also forks a gang's ranks, each under a keeper like itself,
for which the worker is the launcher.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from setproctitle import setproctitle

from dask_rig.process import child, interpreter, trees
from dask_rig.process.channel import Channel
from dask_rig.process.messages import FORK, Ended, Keep, Limit, Linger, Started, Terminated
from dask_rig.process.shared_page import SharedPage
from dask_rig.process.tree_memory import TreeMemory, resident_under

POLL_SECONDS = 0.1
_LAUNCHER_CHECK_SECONDS = 0.5
# For a worker to give back memory that it has only kept for reuse.
_TRIMMING_SECONDS, _MOST_EXCESS = 0.7, 2.1
# From a worker's keeper to a rank's: end your tree, to spare mine. No queue sends this one.
_OVER_LIMIT = signal.SIGIO

#: The variables that the template's imports set. None if it made none, so the child is exec'd.
Imported = dict[str, str] | None


def keep(descriptors: list[int], launcher_id: tuple[int, int], imported: Imported) -> NoReturn:
    try:
        _keep(descriptors, launcher_id, imported)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def fork_keeper(
    requests: socket.socket,
    launcher_id: tuple[int, int],
    imported: Imported,
    close_ours: Callable[[], None],
) -> tuple[bytes, int | None]:
    """Read one request, and if it is to fork, do so. Returns it, and the new keeper's pid."""
    try:
        request, descriptors, _, _ = socket.recv_fds(requests, 16, 5)
    except OSError:
        return b"", None
    pid = None
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    sys.stdout.flush()
    sys.stderr.flush()
    # Held back until the new keeper has its own handler.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [_OVER_LIMIT])
    # If this fails, whoever asked sees the descriptors close.
    with contextlib.suppress(OSError):
        if request == FORK and (pid := os.fork()) == 0:
            close_ours()
            keep(descriptors, launcher_id, imported)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    for descriptor in descriptors:
        os.close(descriptor)
    return request, pid


def _keep(descriptors: list[int], launcher_id: tuple[int, int], imported: Imported) -> None:
    own_end, worker_end, page_file, *output = descriptors
    launcher = Channel(socket.socket(fileno=own_end))
    order = launcher.receive()
    if order is None:
        return
    setproctitle(f"dask-rig keeper [{order.name}]")
    trees.adopt_orphans()
    page = SharedPage(page_file)
    memory = TreeMemory()
    keeper = os.getpid()
    watch = trees.ChildWatch()
    requests, requests_end = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def close_ours() -> None:
        watch.close()
        launcher.close()
        requests.close()

    if (worker := os.fork()) == 0:
        close_ours()
        _become_worker(order, keeper)
        for target, descriptor in enumerate(output, 1):
            os.dup2(descriptor, target)
            os.close(descriptor)
        if imported is None:
            _exec_worker(order, [worker_end, page_file, requests_end.fileno()])
        os.close(page_file)
        child.run(worker_end, page, requests_end, imported)
    requests_end.close()
    for descriptor in (worker_end, *output):
        os.close(descriptor)

    def fork_rank() -> tuple[bytes, int | None]:
        return fork_keeper(requests, trees.identity(worker), imported, close_ours)

    memory.follow(worker)
    watchdog = _Watchdog(worker, watch, memory, page)
    launcher.send(Started(trees.identity(keeper), worker))

    watchdog.keep(launcher, launcher_id, requests, fork_rank)
    if worker not in watchdog.codes:
        trees.kill(-worker)
    outlasted = _wait_for_orphans(watch, launcher, watchdog.linger) if watchdog.linger else ()
    tree = {worker, *trees.kill_descendants(watch, watchdog.codes)}
    page.remove_scratch()
    code = watchdog.codes.get(worker, -signal.SIGKILL)
    launcher.send(Ended(code, watchdog.over_limit, frozenset(tree), outlasted))


def _wait_for_orphans(
    watch: trees.ChildWatch, launcher: Channel, seconds: float
) -> tuple[str, ...]:
    """Returns the names of those that outlast the time, or the launcher's next message."""
    poller, deadline = select.poll(), time.monotonic() + seconds
    for source in (launcher, watch):
        poller.register(source, select.POLLIN)
    while trees.has_children():
        left = deadline - time.monotonic()
        if left <= 0 or launcher.fileno() in dict(poller.poll(left * 1000)):
            names = (trees.read(pid, "comm") for pid in trees.descendants(os.getpid()))
            return tuple(name.decode(errors="replace").strip() for name in names if name)
        watch.reap()
    return ()


class _Watchdog:
    """The keeper's wait for the moment when its tree must end."""

    def __init__(
        self, worker: int, watch: trees.ChildWatch, memory: TreeMemory, page: SharedPage
    ) -> None:
        #: The worker's exit code, once it has one.
        self.codes: dict[int, int] = {}
        #: The tree's size, if that is why it must end.
        self.over_limit: int | None = None
        self.linger = 0.0
        self._worker, self._watch, self._memory, self._page = worker, watch, memory, page
        self._limit: int | None = None
        self._rank_keepers: set[int] = set()
        self._ending_rank: int | None = None
        self._within_limit_at = time.monotonic()

    def keep(
        self,
        launcher: Channel,
        launcher_id: tuple[int, int],
        requests: socket.socket,
        fork_rank: Callable[[], tuple[bytes, int | None]],
    ) -> None:
        signal.signal(_OVER_LIMIT, self._end_for_memory)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_OVER_LIMIT])
        poller = select.poll()
        for source in (launcher, self._watch, requests):
            poller.register(source, select.POLLIN)
        next_poll = next_launcher_check = time.monotonic() + POLL_SECONDS
        while self.over_limit is None:
            ready = dict(poller.poll(max(0, next_poll - time.monotonic()) * 1000))
            if launcher.fileno() in ready:
                match launcher.receive():
                    case Limit(size):
                        self._limit = size
                    case Linger(seconds):
                        self.linger = seconds
                    case _:
                        self.linger = 0.0
                        return
            if self._watch.fileno() in ready:
                ended = self._watch.reap()
                self._rank_keepers -= ended.keys()
                if self._worker in ended:
                    self.codes[self._worker] = ended[self._worker]
                    return
            if requests.fileno() in ready:
                request, pid = fork_rank()
                self._rank_keepers.update([pid] if pid else [])
                if request == bytes([signal.SIGTERM]):
                    launcher.send(Terminated())
                elif not request:
                    poller.unregister(requests)
            if (now := time.monotonic()) < next_poll:
                continue
            next_poll = now + POLL_SECONDS
            # A fork of the launcher can hold its end of the channel open.
            if now >= next_launcher_check:
                next_launcher_check = now + _LAUNCHER_CHECK_SECONDS
                if not trees.is_alive(*launcher_id):
                    return
            self._check_memory()

    def _measure(self, exactly: bool = False) -> tuple[int, int]:
        shards = self._page.shard_bytes
        total, own = self._memory.poll(exactly=exactly)
        return total - max(shards, self._page.shard_bytes), own

    def _check_memory(self) -> None:
        total, own = self._measure()
        self._page.children = max(0, self._memory.others - len(self._rank_keepers))
        if self._limit and total > self._limit:
            total, own = self._measure(exactly=True)
        if not self._limit or total <= self._limit:
            self._page.memory_offset, self._within_limit_at = total - own, time.monotonic()
        elif self._page.may_hold_freed and (
            total < _MOST_EXCESS * self._limit
            and time.monotonic() < self._within_limit_at + _TRIMMING_SECONDS
        ):
            pass
        elif not self._rank_keepers:
            self.over_limit = total
        elif self._ending_rank not in self._rank_keepers:
            # A rank can pass its own limit and its worker's between two polls. It goes
            # first, since the worker holds data.
            self._ending_rank = max(self._rank_keepers, key=resident_under)
            trees.kill(self._ending_rank, _OVER_LIMIT)

    def _end_for_memory(self, *_: object) -> None:
        self.over_limit = resident_under(os.getpid()) or 1


def _become_worker(order: Keep, keeper: int) -> None:
    trees.die_with_parent(keeper)
    # A session of its own, so that a task that signals its group reaches no other worker.
    os.setsid()
    for signum in (signal.SIGTERM, signal.SIGHUP, _OVER_LIMIT):
        signal.signal(signum, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [_OVER_LIMIT])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    setproctitle(_title(order))


def _title(order: Keep) -> str:
    return f"dask-rig {order.kind} [{order.name}]"


def _exec_worker(order: Keep, descriptors: list[int]) -> NoReturn:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    arguments = [_title(order), *descriptors]
    command = interpreter.python_command(__name__, "spawned_worker", arguments)
    os.execve(sys.executable, command, order.environ)


def spawned_worker(title: str, worker_end: int, page_file: int, requests_end: int) -> NoReturn:
    setproctitle(title)
    for descriptor in (worker_end, requests_end):
        os.set_inheritable(descriptor, False)
    page = SharedPage(page_file)
    os.close(page_file)
    child.run(worker_end, page, socket.socket(fileno=requests_end), {})
