"""The checks, in order, each under a time limit."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from dask_rig.doctor import amd, dask_version, devices, libraries, limits, nvidia, storage
from dask_rig.doctor.findings import Finding, problem, warning
from dask_rig.errors import OptionError
from dask_rig.machine import Machine, probe
from dask_rig.machine.amd import NO_ACCESS
from dask_rig.machine.packages import refuse_missing_packages
from dask_rig.options import Options, resolve
from dask_rig.options.declarations import Use, names_for
from dask_rig.options.resolve import from_keywords
from dask_rig.planning import Plan, plan

T = TypeVar("T")
Check = Callable[[], Iterable[Finding]]

OPTIONS = names_for(Use.DOCTOR)
_ROOT = Path("/")


def examine(given: Mapping[str, Any], *, timeout: float, trial: bool = True) -> Iterator[Finding]:
    """Findings as they are made. Raises OptionError if what was given is bad in itself."""
    options = from_keywords(None, given)
    try:
        configured = resolve(given)
        options = Options(**{name: getattr(configured, name) for name in OPTIONS})
    except OptionError as error:
        yield _refusal("config", error)
    try:
        machine = _within(timeout, probe)
    except TimeoutError:
        yield problem(
            "driver",
            f"the GPU driver did not answer within {timeout:g} s",
            "look for its errors in `dmesg`; a driver that hangs needs a reboot, and a slow "
            "one a longer --timeout",
        )
        return
    try:
        planned, refusal = _plan(machine, options), None
    except OptionError as error:
        planned, refusal = Plan(slots=()), error
    said: list[Finding] = []
    for name, check in _checks(machine, options, planned).items():
        found = _findings_of(name, check, timeout)
        said += found
        yield from found
    problems = {finding.check for finding in said if finding.level == "problem"}
    # The planner refuses a bad driver, mask or GPU too, and that has been reported.
    if refusal and problems.isdisjoint({"driver", "mask", "GPUs"}):
        yield _refusal("plan", refusal)
    # A worker would only fail, or hang, on these.
    if trial and planned and problems.isdisjoint({"scratch", dask_version.CHECK}):
        from dask_rig.doctor.trial import try_workers

        yield from try_workers(options, planned, timeout)


def _plan(machine: Machine, options: Options) -> Plan:
    planned = plan(machine, options)
    for slot in planned:
        refuse_missing_packages(slot.options, bool(slot.gpus))
    return planned


def _checks(machine: Machine, options: Options, planned: Plan) -> dict[str, Check]:
    for_gpus = {
        "driver": functools.partial(nvidia.check_driver, machine, _ROOT),
        "mask": functools.partial(nvidia.check_mask, machine),
        "device order": functools.partial(nvidia.check_order, machine),
        "GPUs": functools.partial(devices.check_gpus, machine, options, planned),
        "GPU use": functools.partial(nvidia.check_use, machine, planned),
        "libraries": functools.partial(libraries.check_installed, machine),
    }
    if machine.vendor == "amd" or machine.driver_problem == NO_ACCESS:
        for_gpus = {
            "driver": functools.partial(amd.check_driver, machine),
            "mask": functools.partial(amd.check_masks, machine),
            "GPUs": for_gpus["GPUs"],
            "GPU use": functools.partial(amd.check_use, planned),
        }
    return {
        **({} if options.gpus == "none" else for_gpus),
        dask_version.CHECK: dask_version.check_patches,
        "limits": functools.partial(limits.check_limits, machine, planned),
        "/dev/shm": functools.partial(storage.check_shared_memory, _ROOT / "dev/shm", planned),
        "scratch": functools.partial(storage.check_scratch, options, _ROOT),
    }


def _findings_of(name: str, check: Check, timeout: float) -> list[Finding]:
    try:
        return _within(timeout, lambda: list(check()))
    except TimeoutError:
        fix = "look in `dmesg` for a driver or a mount that hangs, or raise --timeout"
        return [problem(name, f"this check had no answer within {timeout:g} s", fix)]
    except Exception as error:
        fix = "check it by hand; the other findings stand"
        return [warning(name, f"this check failed: {type(error).__name__}: {error}", fix)]


def _within(seconds: float, function: Callable[[], T]) -> T:
    """A hung driver or mount cannot be interrupted, so its thread is left behind."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return outcome.result(seconds)


def _refusal(check: str, error: OptionError) -> Finding:
    """Our errors give the cause, a semicolon, and the fix."""
    cause, _, fix = str(error).partition("; ")
    return problem(check, cause, fix or "correct that setting")
