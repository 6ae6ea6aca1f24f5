"""Inside a rank's process."""

import contextlib
import os
import pickle
import socket
import sys
import threading
import traceback
from dataclasses import dataclass
from typing import Any

import cloudpickle
import dask.config
from distributed.protocol.serialize import serialize_bytes

from dask_rig.errors import GangError
from dask_rig.gang.messages import Master, Raised, RankSetup, Report, Result
from dask_rig.gang.shard import Shard
from dask_rig.gang.sharding import PartitionSlice, ShardPlan
from dask_rig.import_hooks import when_imported
from dask_rig.process.channel import Channel
from dask_rig.script import startup
from dask_rig.store import pinned, serialization
from dask_rig.worker.current import here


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
    plain = {k: v.item() if getattr(v, "ndim", None) == 0 else v for k, v in values.items()}
    _send(Report(serialize_bytes(plain, on_error="raise")))


def _send(message: tuple[Any, ...]) -> None:
    assert _state.worker is not None
    with _sending:
        _state.worker.send(message)


def main(setup: RankSetup, worker: Channel, _: object) -> int:
    # These need Linux. A gang's client imports this module, and may be elsewhere.
    from dask_rig.process import heap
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
    if setup.is_sharing and here().sharers > 1:
        when_imported("torch", _hold_torch_to_share)
    _state.worker, _state.pid = worker, os.getpid()
    pinned.home.ordinal, pinned.home.vendor = local_rank, here().vendor
    serialization.landing.allocate = lambda adapter, size, _: adapter.allocate(size, local_rank)
    try:
        if rank == 0:
            _send(Master(setup.host, _host_rendezvous(setup.host)))
        if (master := worker.receive()) is None:
            return 1
        os.environ.update(MASTER_ADDR=master.host, MASTER_PORT=str(master.port))
        outcome: Result | Raised = Result(serialize_bytes(_call(setup.call), on_error="raise"))
    except BaseException as error:
        outcome = _describe(error)
    if os.getpid() != _state.pid:
        return 0  # A fork that the function made has returned from it too.
    sys.stdout.flush()
    sys.stderr.flush()
    _send(outcome)
    # Leaving now would break the other ranks' connections, and hide who failed first.
    worker.receive()
    return 0


def _shard_of(rank: int, setup: RankSetup) -> Shard | None:
    if setup.layout is None:
        return None
    plans = [
        ShardPlan(
            [[PartitionSlice(*piece) for piece in pieces] for pieces in partitions], rows, group
        )
        for partitions, rows, group in setup.plans
    ]
    return Shard(pickle.loads(setup.layout), plans, rank, setup.scheduler)


def _hold_torch_to_share() -> None:
    """CuPy and JAX are held by the worker's variables."""
    cuda = sys.modules["torch"].cuda
    if cuda.is_available():
        cuda.set_per_process_memory_fraction(1 / here().sharers, 0)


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
        from torch.distributed import TCPStore

        listener.listen(socket.SOMAXCONN)
        settings = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        _state.rendezvous = TCPStore(host, port, is_master=True, **settings)

    when_imported("torch", start_store)
    return port


def _describe(error: BaseException) -> Raised:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return Raised(f"exited with status {error.code}", exit_code=error.code)
    pickled = None
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    trace = "".join(traceback.format_exception(error))
    return Raised(f"raised {type(error).__name__}: {error}", trace, pickled)
