"""An instance of a step in a process of its own, so that a call can be stopped, or can crash.

A thread cannot be stopped, least of all in C code that holds the GIL. Killing the worker instead
would lose its results and its other tasks, and count against each of those.
"""

import contextlib
import dataclasses
import faulthandler
import math
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle
import dask.config
import psutil
from dask.utils import format_bytes
from tblib import pickling_support

from dask_rig.errors import RigError, StepCrashError, StepTimeoutError
from dask_rig.import_hooks import when_imported
from dask_rig.machine import cuda_driver
from dask_rig.pipeline.factory import BlockingInstance, Call, LocalInstance, StepFactory
from dask_rig.pipeline.gpu_memory import give_back_memory, release_if_out_of_memory
from dask_rig.process import stacks, trees
from dask_rig.process.interpreter import python_command

Connection = multiprocessing.connection.Connection

_POLL_SECONDS = 0.02
_EXIT_SECONDS = 30.0
_STACK_SECONDS, _DUMP_SECONDS = 0.5, 0.5
# cuCtxSynchronize's answers where all is well, or where the process has no context or driver.
_NOT_BROKEN = (0, 3, 100, 201, cuda_driver.NOT_SUPPORTED)


class IsolatedInstance(BlockingInstance):
    def __init__(self, factory: StepFactory, is_overgrown: Callable[[int], bool]) -> None:
        """`is_overgrown` says whether a call that has taken so many bytes endangers the worker."""
        self._is_overgrown = is_overgrown
        # A copy: with no cluster, the instance is closed when the graph's own factory is freed.
        self._factory = dataclasses.replace(factory, log=None)
        self._process: subprocess.Popen[bytes] | None = None
        self.make_ready()

    def make_ready(self) -> None:
        """No time limit holds while the step is made: a model may take minutes to load."""
        if self._process is not None and self._process.poll() is None:
            return
        self._stop()
        self._connection, theirs = multiprocessing.Pipe()
        self._for_stacks, their_stacks = multiprocessing.Pipe()
        self._dumps, self._dumps_read = tempfile.TemporaryFile(), 0  # noqa: SIM115
        with theirs, their_stacks:
            descriptors = [theirs.fileno(), their_stacks.fileno(), self._dumps.fileno()]
            arguments = [*descriptors, os.getpid(), self._factory.placement.needs_gpu]
            self._process = subprocess.Popen(
                python_command(__name__, "serve", arguments),
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,  # So that what the step has started is stopped with it.
            )
        try:
            self._request((dict(dask.config.config), self._factory))
        except BaseException:
            self._stop()
            raise

    def call(self, factory: StepFactory, rows: Any) -> Any:
        message = factory.pickled_format, rows
        return self._request(message, factory.placement.timeout, self.memory_outside())

    def _request(
        self, message: Any, timeout: float | None = None, memory_before: float = math.inf
    ) -> Any:
        pickled = cloudpickle.dumps(message)
        try:
            self._connection.send_bytes(pickled)
            self._wait_for_answer(timeout, memory_before)
            answer = self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            raise self._crash() from None
        except BaseException:
            self._stop()
            raise
        error, result = pickle.loads(answer)
        if isinstance(error, StepCrashError):
            self._stop()
        if error is not None:
            raise error
        return result

    def _wait_for_answer(self, timeout: float | None, memory_before: float) -> None:
        assert self._process is not None
        deadline = time.monotonic() + (timeout or math.inf)
        while not self._connection.poll(max(0, min(_POLL_SECONDS, deadline - time.monotonic()))):
            if self._process.poll() is not None:
                raise EOFError  # A fork of it holds the connection open.
            if time.monotonic() >= deadline:
                error = StepTimeoutError(f"the call did not return within timeout={timeout:g} s")
                self._process.send_signal(signal.SIGUSR2)  # It works without the GIL.
                time.sleep(_DUMP_SECONDS)
                error.add_note(self._dumped())
                raise error
            if (taken := self.memory_outside() - memory_before) > 0 and self._is_overgrown(
                int(taken)
            ):
                raise StepCrashError(
                    f"the call was stopped after it took {format_bytes(int(taken))}, which brought "
                    "its worker close to its memory limit"
                )

    def _crash(self) -> StepCrashError:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        code = self._process.returncode
        error = StepCrashError(f"the step's process {trees.describe_exit(code)}")
        error.was_killed = code == -signal.SIGKILL
        error.add_note(self._dumped())
        self._stop()
        return error

    def stack(self, call: Call) -> str:
        with contextlib.suppress(OSError, EOFError):
            while self._for_stacks.poll():
                self._for_stacks.recv()  # It came too late for an earlier request.
            self._for_stacks.send(None)
            if self._for_stacks.poll(_STACK_SECONDS):
                return str(self._for_stacks.recv())
        if (process := self._process) is None:
            return ""
        try:
            return stacks.dump(process.pid, self._dumps.fileno())
        finally:
            self._dumps_read = os.fstat(self._dumps.fileno()).st_size

    def _dumped(self) -> str:
        self._dumps.seek(self._dumps_read)
        return self._dumps.read().decode(errors="replace").strip()

    def memory_outside(self) -> int:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._process.pid).memory_info().rss if self._process else 0
        return 0

    def close(self) -> None:
        """It ends as a program does, so the step's files are flushed."""
        if self._process is not None:
            self._connection.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            self._stop()

    def _stop(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            self._connection.close()
            self._for_stacks.close()
            self._dumps.close()


def serve(descriptor: int, for_stacks: int, dumps: int, parent: int, has_gpu: bool) -> None:
    """The step's process."""
    from dask_rig.script import startup

    if sys.platform == "linux":
        trees.die_with_parent(parent)
    trees.outlast_signals()  # A queue signals every process of a job; the worker decides.
    for each in (descriptor, for_stacks, dumps):
        os.set_inheritable(each, False)
    faulthandler.enable(dumps, all_threads=False)
    faulthandler.register(signal.SIGUSR2, dumps, all_threads=False)
    startup.prepare_rank()
    connection, made = Connection(descriptor), list[LocalInstance]()

    def tell_stacks() -> None:
        with contextlib.suppress(EOFError, OSError), Connection(for_stacks) as asking:
            while asking.recv() is None:
                asking.send(made[0].stack() if made else "")

    threading.Thread(target=tell_stacks, name="dask-rig-stacks", daemon=True).start()
    stacks.dump_on_signal(dumps, spare_this_thread=True)
    factories: list[StepFactory] = []

    def handle(message: Any) -> Any:
        if made:
            pickled_format, rows = message
            if factories[0].pickled_format != pickled_format:
                factories[0] = dataclasses.replace(factories[0], pickled_format=pickled_format)
            return made[0].call(factories[0], rows)
        config, factory = message
        dask.config.config.update(config)
        when_imported("torch", _hold_torch_to_share)
        made.append(LocalInstance(factory, is_only_one=True))
        factories.append(factory)
        _ = factory.format  # Its imports can take seconds, which no call's time limit should count.
        return None

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send_bytes(_answer(handle, connection.recv_bytes(), has_gpu))


def _hold_torch_to_share() -> None:
    from dask_rig.worker.allocators import cap_torch
    from dask_rig.worker.current import here

    with contextlib.suppress(RigError):  # Not in one of dask-rig's workers.
        if here().sharers > 1:
            cap_torch(1 / here().sharers)


def _answer(handle: Callable[[Any], Any], request: bytes, has_gpu: bool) -> bytes:
    try:
        result = handle(pickle.loads(request))
    except Exception as error:
        if release_if_out_of_memory(error):
            give_back_memory()
        if has_gpu and cuda_driver.status_of("cuCtxSynchronize") not in _NOT_BROKEN:
            crash = StepCrashError(f"the call broke its CUDA context ({error})")
            crash.add_note("".join(traceback.format_exception(error)))
            return _pickle_error(crash)
        return _pickle_error(error)
    try:
        return bytes(cloudpickle.dumps((None, result)))
    except Exception as error:
        return _pickle_error(
            RigError(f"the step's result cannot be pickled ({error}); return data")
        )


def _pickle_error(error: Exception) -> bytes:
    """With its traceback. One that cannot be pickled goes as text."""
    try:
        pickling_support.install(error)
        pickle.loads(pickled := cloudpickle.dumps((error, None)))
        return bytes(pickled)
    except Exception:
        substitute = RuntimeError(f"{type(error).__name__}: {error}")
        substitute.add_note("".join(traceback.format_exception(error)))
        return pickle.dumps((substitute, None))
