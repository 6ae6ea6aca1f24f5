"""A rank's process: setting it up, calling the function, and sending the outcome."""

import contextlib
import itertools
import os
import pickle
import queue
import select
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle
import dask.config
from distributed.protocol.serialize import serialize_bytes

from dask_rig.errors import name_the_host
from dask_rig.gang import double_split
from dask_rig.gang.messages import (
    Counted,
    Exiting,
    Master,
    Notice,
    Raised,
    RankSetup,
    Result,
    ShowStack,
    Stack,
    StopAt,
    Terminated,
)
from dask_rig.gang.rank import Rank, is_rank, send, state
from dask_rig.gang.shard import Shard
from dask_rig.gang.sharding import PartitionSlice, ShardPlan
from dask_rig.gang.stopping import SigtermWatch
from dask_rig.import_hooks import when_imported
from dask_rig.process import stacks
from dask_rig.process.channel import Channel
from dask_rig.script import startup
from dask_rig.store import serialization
from dask_rig.worker.allocators import cap_torch
from dask_rig.worker.current import here

# A rank that takes this long to exit says why.
_SLOW_EXIT_SECONDS = 10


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
    state.rank = Rank(rank, local_rank, size, attempt, _shard_of(rank, setup), local_size)
    state.worker, state.pid = worker, os.getpid()
    orders: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def on_sigterm() -> None:
        state.stopping.has_notice = True
        send(Terminated(setup.drain_timeout))

    # Some queues signal every process of a job. That is a notice too.
    child.on_sigterm(lambda: setattr(state.stopping, "has_notice", True))
    sigterm = SigtermWatch(on_sigterm)
    arguments = worker, sigterm, orders
    threading.Thread(target=_listen, args=arguments, name="dask-rig", daemon=True).start()
    stacks.dump_to_file_on_signal(setup.stacks_file, spare_this_thread=True)
    if setup.is_sharing and here().sharers > 1:
        _require(
            "torch", "hold torch to its share of the GPU", lambda: cap_torch(1 / here().sharers)
        )
    if setup.layout is not None and size > 1:
        double_split.guard.send = send
        _require("torch", "watch torch's loaders", double_split.guard.watch_torch)
        _require("accelerate", "watch Accelerate's loaders", double_split.guard.watch_accelerate)
    serialization.set_up_rank(here().vendor, local_rank)
    try:
        if rank == 0:
            send(Master(setup.host, _host_rendezvous(setup.host)))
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
    send(outcome)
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
                send(Counted(state.stopping.take_notice()))
            case StopAt(call):
                state.stopping.stop_at(call)
            case ShowStack(all_threads):
                send(Stack(stacks.of_this_process(all_threads)))
            case None:  # The worker has gone, and the keeper is about to end this process.
                return
            case order:
                orders.put(order)


def _result(value: Any, sigterm: SigtermWatch) -> Result:
    sigterm.check()
    return Result(None if state.stopping.has_notice else serialize_bytes(value, on_error="raise"))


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
            send(Exiting(unfinished := shutdown.unfinished()))
            if seconds == _SLOW_EXIT_SECONDS:
                print(f"the function has returned; waiting for {unfinished}", file=sys.stderr)

    send(Exiting(shutdown.unfinished()))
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
            send(raised._replace(what=f"{what}; try another version of {module}"))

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
    state.rendezvous = listener

    def start_store() -> None:
        torch = sys.modules["torch"]
        if not torch.distributed.is_available():
            return
        listener.listen(socket.SOMAXCONN)
        state.rendezvous = torch.distributed.TCPStore(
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
