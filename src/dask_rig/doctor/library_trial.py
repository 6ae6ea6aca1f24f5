"""With each GPU library that is installed: one kernel, one spill and one transfer."""

import asyncio
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy
from distributed import Client, get_worker

from dask_rig.deploy.local import LocalRigCluster
from dask_rig.doctor.findings import Finding, ok, problem, warning
from dask_rig.doctor.libraries import installed_builds
from dask_rig.doctor.samples import LIBRARIES, Library
from dask_rig.machine import Gpu

_CHECK = "library"
_LENGTH = 2**20


async def try_libraries(
    given: dict[str, Any], gpus: Sequence[Gpu], timeout: float
) -> list[Finding]:
    """On the first of these GPUs. The transfer goes to the second, or else to a CPU worker."""
    reasons = {library.name: _why_not(library, gpus[0]) for library in LIBRARIES}
    findings = []
    if usable := [library for library in LIBRARIES if reasons[library.name] is None]:
        # JAX would take three quarters of the card from the libraries after it.
        env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **(given["env"] or {})}
        chosen = [gpu.mask_name if gpu.is_slice else gpu.index for gpu in gpus[:2]]
        options = {**given, "env": env, "gpus": chosen, "cpu_workers": 2 - len(chosen)}
        async with (
            LocalRigCluster(asynchronous=True, **options) as cluster,
            Client(cluster, asynchronous=True, set_as_default=False) as client,
        ):
            for library in usable:
                findings.append(await _Trial(cluster, client, library).within(timeout))
    for reason in dict.fromkeys(filter(None, reasons.values())):
        names = ", ".join(name for name in reasons if reasons[name] == reason)
        findings.append(ok(_CHECK, f"not tried, as {reason}: {names}"))
    return findings


def _why_not(library: Library, gpu: Gpu) -> str | None:
    if importlib.util.find_spec(library.module) is None:
        return "not installed"
    if gpu.vendor == "amd":
        return None if library.module in ("torch", "cupy", "jax") else "for NVIDIA's GPUs only"
    if any(build.name == library.module and not build.cuda for build in installed_builds()):
        return "built without CUDA"
    return None


class _Trial:
    def __init__(self, cluster: LocalRigCluster, client: Client, library: Library) -> None:
        self._scheduler, self._client, self._library = cluster.scheduler, client, library
        self._own, self._peer = cluster.slots
        self._step = "start"
        self._passed: list[str] = []
        self._failed: list[str] = []

    async def within(self, timeout: float) -> Finding:
        name = self._library.name
        try:
            async with asyncio.timeout(timeout):
                is_right = await self._steps()
        except TimeoutError:
            text = f"{name} did not {self._step} within {timeout:g} s"
            return problem(_CHECK, text, "raise --timeout, or look in `dmesg` for the GPU's errors")
        except Exception as error:
            self._fail(error)
        else:
            if not is_right:
                text = f"{name} gave wrong numbers when made to {self._step}"
                return problem(_CHECK, text, "stop using this host, and have its GPU tested")
        said = [f"could {', '.join(self._passed)}"] if self._passed else []
        text = f"{name} {'; it '.join(said + self._failed)}"
        if self._failed:
            return warning(_CHECK, text, f"if tasks need {name}, install a build for this GPU")
        return ok(_CHECK, text)

    def _fail(self, error: Exception) -> None:
        first_line = str(error).strip().partition("\n")[0][:200]
        self._failed.append(f"could not {self._step} ({type(error).__name__}: {first_line})")

    async def _steps(self) -> bool:
        library, numbers = self._library, _numbers()
        self._step = "put an array on the GPU"
        array = await self._on(self._own.name, lambda: library.upload(_numbers()))
        if (double := library.double) is not None:
            self._step = "run a kernel"
            try:
                doubled = await self._on(self._own.name, double, array)
                if not await self._reads_as(2 * numbers, self._own.name, doubled):
                    return False
            except Exception as error:
                self._fail(error)
        self._step = "spill"
        await self._on(self._own.name, _spill)
        if not await self._reads_as(numbers, self._own.name, array):
            return False
        if not (self._peer.gpus or library.has_placeholder):
            self._passed.append("but no transfer was tried, for want of a second GPU")
            return True
        peer = f"GPU {self._peer.gpus[0].label}" if self._peer.gpus else "a CPU worker"
        self._step = f"send to {peer}"
        return await self._reads_as(numbers, self._peer.name, array)

    async def _on(self, worker: Any, function: Callable[..., Any], *args: Any) -> Any:
        """A finished future. A worker that an earlier library crashed is waited for."""
        while not any(each.name == worker for each in self._scheduler.running):
            await asyncio.sleep(0.05)
        future = self._client.submit(function, *args, workers=[worker], pure=False)
        if error := await future.exception():
            raise error
        return future

    async def _reads_as(self, expected: Any, worker: Any, array: Any) -> bool:
        got = await (await self._on(worker, _as_bytes, self._library.download, array))
        self._passed.append(self._step)
        return bool(got == expected.tobytes())


def _numbers() -> Any:
    return numpy.random.default_rng(0).integers(-999, 999, _LENGTH, dtype="i4")


def _spill() -> None:
    store: Any = get_worker().data
    if not store.tiers.spill_from_device() or store.usage()["device"]:
        raise RuntimeError("the store did not move its array")


def _as_bytes(download: Callable[[Any], Any], array: Any) -> bytes:
    """A CPU worker is given a host value."""
    return bytes(array if isinstance(array, numpy.ndarray | bytes) else download(array))
