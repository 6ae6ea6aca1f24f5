"""Inside a rank's process."""

import contextlib
import itertools
import math
import os
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import dask.config
from distributed.protocol.serialize import serialize_bytes

from dask_rig.errors import GangError
from dask_rig.gang import double_split
from dask_rig.gang.messages import Exiting, Master, Raised, RankSetup, Report, Result
from dask_rig.gang.shard import Shard
from dask_rig.gang.sharding import PartitionSlice, ShardPlan
from dask_rig.import_hooks import when_imported
from dask_rig.process.channel import Channel
from dask_rig.rows import library_of
from dask_rig.script import startup
from dask_rig.store import serialization
from dask_rig.worker.allocators import cap_torch
from dask_rig.worker.current import here

# A rank that takes this long to exit says why.
_SLOW_EXIT_SECONDS = 10


@dataclass(frozen=True)
class Rank:
    rank: int
    local_rank: int
    size: int
    #: 0 at first, and one more on each retry.
    attempt: int
    #: This rank's part of `data`, or None.
    shard: Shard | None
    #: The number of ranks on its host.
    local_size: int = 1


@dataclass
class _State:
    rank: Rank | None = None
    worker: Channel | None = None
    pid: int = 0
    rendezvous: Any = None


_state = _State()
_sending = threading.Lock()


def current() -> Rank:
    """The rank that this code runs in."""
    if _state.rank is None:
        raise GangError("this is not a rank; call it inside the function given to gang.run")
    return _state.rank


def report(**values: Any) -> None:
    """Send values to the client's stream of reports. One-element tensors go as numbers."""
    current()
    if os.getpid() != _state.pid:
        raise GangError("gang.report works in the rank itself, not in its child processes")
    _send(Report(serialize_bytes(_plain(values), on_error="raise")))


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
    if os.getpid() == _state.pid:
        with _sending:
            _state.worker.send(message)


def main(setup: RankSetup, worker: Channel, _: object) -> int:
    # These need Linux. A gang's client imports this module, and may be elsewhere.
    from dask_rig.process import heap, open_files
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
        if (master := worker.receive()) is None:
            return 1
        os.environ.update(MASTER_ADDR=master.host, MASTER_PORT=str(master.port))
        outcome: Result | Raised = Result(serialize_bytes(_call(setup.call), on_error="raise"))
        # A fork that the function made may have returned from it too.
        if os.getpid() == _state.pid:
            _finish_background_work()
    except BaseException as error:
        outcome = _describe(error)
    if os.getpid() != _state.pid:
        return 0
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(ValueError):  # The program may have closed it.
            stream.flush()
    _send(outcome)
    if isinstance(outcome, Raised):
        with contextlib.suppress(OSError):
            open_files.flush()  # It is about to be killed, and its log may say why it failed.
    # Leaving now would break the other ranks' connections, and hide who failed first.
    worker.receive()
    return 0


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
            if os.getpid() == _state.pid:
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
    pickled = None
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    trace = "".join(traceback.format_exception(error))
    return Raised(f"raised {type(error).__name__}: {error}", trace, pickled)
