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

from dask_rig.launch import prestart, processes
from dask_rig.launch.tree_memory import TreeMemory
from dask_rig.worker import channel, siblings
from dask_rig.worker.board import Board

POLL_SECONDS = 0.1
_LAUNCHER_CHECK_SECONDS = 0.5

#: Runs a worker in this process, given its channel and board.
Live = Callable[[socket.socket, Board], NoReturn]


def keep(descriptors: list[int], launcher_id: tuple[int, int], live: Live | None) -> NoReturn:
    """Without `live`, the worker is started by exec."""
    try:
        _keep(descriptors, launcher_id, live)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def fork_keeper(
    requests: socket.socket,
    launcher_id: tuple[int, int],
    live: Live | None,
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
    # If this fails, whoever asked sees the descriptors close.
    with contextlib.suppress(OSError):
        if request == b"fork" and (pid := os.fork()) == 0:
            close_ours()
            keep(descriptors, launcher_id, live)
    for descriptor in descriptors:
        os.close(descriptor)
    return request, pid


def _keep(descriptors: list[int], launcher_id: tuple[int, int], live: Live | None) -> None:
    own_end, worker_end, board_file, *output = descriptors
    launcher = socket.socket(fileno=own_end)
    order = channel.receive(launcher)
    if order is None:
        return
    setproctitle(f"dask-rig keeper [{order['name']}]")
    processes.adopt_orphans()
    board = Board(board_file)
    memory = TreeMemory()
    keeper = os.getpid()
    watch = processes.ChildWatch()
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
        if live is None:
            _exec_worker(order, [worker_end, board_file, requests_end.fileno()])
        os.close(board_file)
        siblings.connect(requests_end)
        live(socket.socket(fileno=worker_end), board)
    requests_end.close()
    for descriptor in (worker_end, *output):
        os.close(descriptor)

    def fork_rank() -> bool:
        return fork_keeper(requests, processes.identity(worker), live, close_ours)[0] == b"fork"

    memory.follow(worker)
    channel.send(launcher, "started", keeper=processes.identity(keeper), worker=worker)

    codes: dict[int, int] = {}
    over_limit = _watch(
        launcher, launcher_id, worker, watch, codes, memory, board, requests, fork_rank
    )
    if worker not in codes:
        processes.kill(-worker)
    tree = {worker, *processes.kill_descendants(watch, codes)}
    board.remove_scratch()
    code = codes.get(worker, -signal.SIGKILL)
    channel.send(launcher, "ended", code=code, over_limit=over_limit, pids=tree)


def _watch(
    launcher: socket.socket,
    launcher_id: tuple[int, int],
    worker: int,
    watch: processes.ChildWatch,
    codes: dict[int, int],
    memory: TreeMemory,
    board: Board,
    requests: socket.socket,
    fork_rank: Callable[[], bool],
) -> int | None:
    """Returns once the tree must end: with its size, if that is the reason."""
    poller = select.poll()
    poller.register(launcher, select.POLLIN)
    poller.register(watch, select.POLLIN)
    poller.register(requests, select.POLLIN)
    limit = None
    next_poll = next_launcher_check = time.monotonic() + POLL_SECONDS
    while True:
        ready = dict(poller.poll(max(0, next_poll - time.monotonic()) * 1000))
        if watch.fileno() in ready and worker in (ended := watch.reap()):
            codes[worker] = ended[worker]
            return None
        if launcher.fileno() in ready:
            message = channel.receive(launcher)
            if message is None or message["op"] == "kill":
                return None
            limit = message["limit"]
        if requests.fileno() in ready and not fork_rank():
            poller.unregister(requests)
        if (now := time.monotonic()) < next_poll:
            continue
        next_poll = now + POLL_SECONDS
        # A fork of the launcher can hold its end of the channel open.
        if now >= next_launcher_check:
            next_launcher_check = now + _LAUNCHER_CHECK_SECONDS
            if not processes.is_alive(*launcher_id):
                return None
        total, own = memory.poll()
        if limit and total > limit:
            total, own = memory.poll(exactly=True)
            if total > limit:
                return total
        board.memory_offset = total - own


def _become_worker(order: channel.Message, keeper: int) -> None:
    processes.die_with_parent(keeper)
    # A session of its own, so that a task that signals its group reaches no other worker.
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    setproctitle(_title(order))


def _title(order: channel.Message) -> str:
    return f"dask-rig {order.get('kind', 'worker')} [{order['name']}]"


def _exec_worker(order: channel.Message, descriptors: list[int]) -> NoReturn:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    arguments = [_title(order), *descriptors]
    command = prestart.python_command("dask_rig.launch.keeper", "spawned_worker", arguments)
    os.execve(sys.executable, command, order["environ"])


def spawned_worker(title: str, worker_end: int, board_file: int, requests_end: int) -> NoReturn:
    setproctitle(title)
    for descriptor in (worker_end, requests_end):
        os.set_inheritable(descriptor, False)
    siblings.connect(socket.socket(fileno=requests_end))
    board = Board(board_file)
    os.close(board_file)
    inherited = dict(os.environ)
    from dask_rig.worker.life import live

    live(socket.socket(fileno=worker_end), board, dict(os.environ.items() - inherited.items()))
