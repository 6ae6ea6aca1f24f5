"""Inside a rank's process."""

import contextlib
import itertools
import math
import os
import pickle
import queue
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import dask.config
from distributed.protocol.serialize import serialize_bytes

from dask_rig.errors import GangError, name_the_host
from dask_rig.gang import double_split
from dask_rig.gang.messages import (
    Counted,
    Exiting,
    Master,
    Notice,
    Progress,
    Raised,
    RankSetup,
    Report,
    Result,
    ShowStack,
    Stack,
    StopAt,
    Terminated,
    Watching,
)
from dask_rig.gang.shard import Shard
from dask_rig.gang.sharding import PartitionSlice, ShardPlan
from dask_rig.gang.stopping import SigtermWatch, Stopping
from dask_rig.import_hooks import when_imported
from dask_rig.process import stacks
from dask_rig.process.channel import Channel
from dask_rig.rows import library_of
from dask_rig.script import startup
from dask_rig.store import serialization
from dask_rig.worker.allocators import cap_torch
from dask_rig.worker.current import here

# A rank that takes this long to exit says why.
_SLOW_EXIT_SECONDS = 10
_PROGRESS_SECONDS = 0.2


@dataclass(frozen=True)
class Rank:
    rank: int
    local_rank: int
    size: int
    #: 0 at first, and one more each time that the gang starts again.
    attempt: int
    #: This rank's part of `data`, or None.
    shard: Shard | None
    #: The number of ranks on its host.
    local_size: int = 1

    @property
    def stopping(self) -> bool:
        """Whether the gang has notice to save and return, as at a pre-emption.

        The ranks get it moments apart. Those that take steps together use `should_stop`.
        """
        return _watch("stopping").has_notice

    def should_stop(self) -> bool:
        """Whether to save and return now. Call it once in each step, in every rank.

        After a notice it becomes true at the same call in all the ranks.
        """
        return _watch("should_stop").should_stop()


@dataclass
class _State:
    rank: Rank | None = None
    worker: Channel | None = None
    pid: int = 0
    rendezvous: Any = None
    stopping: Stopping = field(default_factory=Stopping)
    is_watching: bool = False
    progressed_at: float = -math.inf


_state = _State()
_sending = threading.Lock()


def current() -> Rank:
    """The rank that this code runs in."""
    if _state.rank is None:
        raise GangError("this is not a rank; call it inside the function given to gang.run")
    return _state.rank


def is_rank() -> bool:
    return _state.pid == os.getpid()


def report(**values: Any) -> None:
    """Send values to the client's stream of reports. One-element tensors go as numbers."""
    _require_the_rank("gang.report")
    _send(Report(serialize_bytes(_plain(values), on_error="raise")))


def note_progress() -> None:
    """For a training loop of ours, so that `stall` needs no reports from the user."""
    if (now := time.monotonic()) > _state.progressed_at + _PROGRESS_SECONDS:
        _state.progressed_at = now
        _send(Progress())


def _watch(what: str) -> Stopping:
    _require_the_rank(what)
    if not _state.is_watching:
        _state.is_watching = True
        _send(Watching())
    return _state.stopping


def _require_the_rank(what: str) -> None:
    current()
    if not is_rank():
        raise GangError(f"{what} works in the rank itself, not in its child processes")


def _plain(value: Any) -> Any:
    """So that a client needs no GPU to read it, and for numbers, no torch."""
    if type(value) is dict:
        return {name: _plain(member) for name, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    is_tensor = hasattr(value, "__dlpack__") and library_of(value) not in ("numpy", "pyarrow")
    shape = getattr(value, "shape", None) if hasattr(value, "item") else None
    if isinstance(shape, tuple) and (not shape or (is_tensor and math.prod(shape) == 1)):
        return value.item()
    return value.detach().cpu() if library_of(value) == "torch" and is_tensor else value


def _send(message: tuple[object, ...]) -> None:
    assert _state.worker is not None
    if is_rank():
        with _sending:
            _state.worker.send(message)


def main(setup: RankSetup, worker: Channel, _: object) -> int:
    # These need Linux. A gang's client imports this module, and may be elsewhere.
    from dask_rig.process import child, heap, open_files
    from dask_rig.transfer import same_host

    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    dask.config.config.update(pickle.loads(setup.config))
    if not setup.is_script:
        startup.prepare_rank()
        startup.use_scheduler(*setup.scheduler)
    heap.undo_dasks_setting()
    same_host.install()  # It is used only with workers that have it.
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT", "LOCAL_WORLD_SIZE"
    rank, local_rank, size, attempt, local_size = (int(os.environ[name]) for name in names)
    _state.rank = Rank(rank, local_rank, size, attempt, _shard_of(rank, setup), local_size)
    _state.worker, _state.pid = worker, os.getpid()
    orders: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def on_sigterm() -> None:
        _state.stopping.has_notice = True
        _send(Terminated(setup.drain_timeout))

    # Some queues signal every process of a job. That is a notice too.
    child.on_sigterm(lambda: setattr(_state.stopping, "has_notice", True))
    sigterm = SigtermWatch(on_sigterm)
    arguments = worker, sigterm, orders
    threading.Thread(target=_listen, args=arguments, name="dask-rig", daemon=True).start()
    stacks.dump_to_file_on_signal(setup.stacks_file, spare_this_thread=True)
    if setup.is_sharing and here().sharers > 1:
        _require(
            "torch", "hold torch to its share of the GPU", lambda: cap_torch(1 / here().sharers)
        )
    if setup.layout is not None and size > 1:
        double_split.guard.send = _send
        _require("torch", "watch torch's loaders", double_split.guard.watch_torch)
        _require("accelerate", "watch Accelerate's loaders", double_split.guard.watch_accelerate)
    serialization.set_up_rank(here().vendor, local_rank)
    try:
        if rank == 0:
            _send(Master(setup.host, _host_rendezvous(setup.host)))
        master = orders.get()
        os.environ.update(MASTER_ADDR=master.host, MASTER_PORT=str(master.port))
        outcome: Result | Raised = _result(_call(setup.call), sigterm)
        # A fork that the function made may have returned from it too.
        if is_rank():
            _finish_background_work()
    except BaseException as error:
        outcome = _describe(error)
    if not is_rank():
        return 0
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(ValueError):  # The program may have closed it.
            stream.flush()
    _send(outcome)
    if isinstance(outcome, Raised):
        with contextlib.suppress(OSError):
            open_files.flush()  # It is about to be killed, and its log may say why it failed.
    # Leaving now would break the other ranks' connections, and hide who failed first.
    orders.get()
    return 0


def _listen(worker: Channel, sigterm: SigtermWatch, orders: "queue.SimpleQueue[Any]") -> None:
    """Answers while the function runs. Other messages are for the main thread."""
    while True:
        if sigterm.fileno() in select.select([worker.fileno(), sigterm.fileno()], [], [])[0]:
            sigterm.check()
            continue
        match worker.receive():
            case Notice():
                _send(Counted(_state.stopping.take_notice()))
            case StopAt(call):
                _state.stopping.stop_at(call)
            case ShowStack(all_threads):
                _send(Stack(stacks.of_this_process(all_threads)))
            case None:  # The worker has gone, and the keeper is about to end this process.
                return
            case order:
                orders.put(order)


def _result(value: Any, sigterm: SigtermWatch) -> Result:
    sigterm.check()
    return Result(None if _state.stopping.has_notice else serialize_bytes(value, on_error="raise"))


def _finish_background_work() -> None:
    """Before the result is sent, so that threads may still report, and use collectives.

    The scheduler keeps the time, since a thread may be holding the GIL.
    """
    from dask_rig.process import shutdown

    done = threading.Event()

    def keep_informed() -> None:
        for seconds in itertools.count(1):
            if done.wait(1):
                return
            _send(Exiting(unfinished := shutdown.unfinished()))
            if seconds == _SLOW_EXIT_SECONDS:
                print(f"the function has returned; waiting for {unfinished}", file=sys.stderr)

    _send(Exiting(shutdown.unfinished()))
    informer = threading.Thread(target=keep_informed, name="dask-rig-exit", daemon=True)
    informer.start()
    try:
        shutdown.finish()
    finally:
        done.set()
        informer.join()


def _require(module: str, purpose: str, action: Callable[[], None]) -> None:
    """Act once the module is imported. A failure ends the gang, whoever catches import errors."""

    def act() -> None:
        try:
            if is_rank():
                action()
        except Exception as error:
            raised, version = _describe(error), getattr(sys.modules[module], "__version__", "")
            what = f"could not {purpose}: {module} {version} {raised.what}"
            _send(raised._replace(what=f"{what}; try another version of {module}"))

    when_imported(module, act)


def _shard_of(rank: int, setup: RankSetup) -> Shard | None:
    if setup.layout is None:
        return None
    plans = [
        ShardPlan([[PartitionSlice(*each) for each in slices] for slices in partitions], *rest)
        for partitions, *rest in setup.plans
    ]
    return Shard(pickle.loads(setup.layout), plans, rank, setup.scheduler)


def _call(pickled: bytes) -> Any:
    function, args, kwargs = pickle.loads(pickled)
    try:
        return function(*args, **kwargs)
    except SystemExit as exit:
        if exit.code:
            raise
        return None


def _host_rendezvous(host: str) -> int:
    """Bind a free port and never let go of it. torch's store takes over the socket."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    # Until it listens, a library other than torch may bind the port too.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((host, 0))
    port: int = listener.getsockname()[1]
    _state.rendezvous = listener

    def start_store() -> None:
        torch = sys.modules["torch"]
        if not torch.distributed.is_available():
            return
        listener.listen(socket.SOMAXCONN)
        _state.rendezvous = torch.distributed.TCPStore(
            host,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            # Older releases refuse a socket with libuv. Clients are the same for either server.
            use_libuv=torch.__version__ >= "2.9" and os.environ.get("USE_LIBUV") != "0",
        )

    _require("torch", "start the store where the ranks meet", start_store)
    return port


def _describe(error: BaseException) -> Raised:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return Raised(f"exited with status {error.code}", exit_code=error.code)
    name_the_host(error)
    pickled = None
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    trace = "".join(traceback.format_exception(error))
    return Raised(f"raised {type(error).__name__}: {error}", trace, pickled)
