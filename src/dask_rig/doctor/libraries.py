"""Installed libraries against the driver's CUDA version. None of them is imported."""

import importlib.metadata
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dask_rig.doctor import nvidia
from dask_rig.doctor.findings import Finding, ok, problem, warning
from dask_rig.machine import Machine

_CHECK = "libraries"
# As in cudf-cu12, cupy-cuda12x and jax-cuda12-plugin. Old CuPy has cupy-cuda117.
_IN_NAME = re.compile(r"-cu(?:da)?(1\d)(?:x|\d)?(?=-|$)")
_IN_TORCH = re.compile(r"^cuda\b[^=\n]*= *['\"](\d+)\.", re.MULTILINE)
_BINDINGS = "cuda-bindings"


class Build(NamedTuple):
    name: str
    version: str
    #: CUDA's major version. None for a build without CUDA.
    cuda: int | None

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


def check_installed(machine: Machine) -> Iterator[Finding]:
    if machine.gpus and (driver := nvidia.cuda_version()):
        yield from judge(installed_builds(), driver[0])


def installed_builds() -> list[Build]:
    """As `import` would find them: the first of each name on the path."""
    builds: dict[str, Build] = {}
    for package in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", package.name or "").lower()
        # NVIDIA's runtime wheels are there only for the library that needs them.
        if name in builds or name.startswith("nvidia-"):
            continue
        if name == "torch":
            source = Path(str(package.locate_file("torch/version.py")))
            if source.is_file():
                match = _IN_TORCH.search(source.read_text())
                builds[name] = Build(name, package.version, int(match[1]) if match else None)
        elif name == _BINDINGS:
            builds[name] = Build(name, package.version, int(package.version.partition(".")[0]))
        elif match := _IN_NAME.search(name):
            builds[name] = Build(name, package.version, int(match[1]))
    return sorted(builds.values())


def judge(builds: list[Build], driver: int) -> Iterator[Finding]:
    """A driver runs its own major version of CUDA, and every earlier one."""
    found = list(_mismatches(builds, driver))
    yield from found
    if not found:
        yield ok(_CHECK, f"the driver runs {_listed(builds)}" if builds else "none needs CUDA")


def _mismatches(builds: list[Build], driver: int) -> Iterator[Finding]:
    by_version: dict[int, list[Build]] = {}
    by_package: dict[str, list[Build]] = {}
    for build in builds:
        if build.cuda is None:
            fix = f"install a build of it for CUDA {driver} or earlier, if tasks need it there"
            yield warning(_CHECK, f"{build} was built without CUDA, and cannot use the GPUs", fix)
        elif build.name != _BINDINGS:
            by_version.setdefault(build.cuda, []).append(build)
            by_package.setdefault(_IN_NAME.sub("", build.name), []).append(build)
        elif build.cuda > driver:
            # Its driver calls may well work, which the trial shows.
            text = f"{build} is for CUDA {build.cuda}, and the driver stops at CUDA {driver}"
            yield warning(_CHECK, text, f"pip install '{_BINDINGS}=={max(driver, 12)}.*'")
    for version, group in sorted(by_version.items()):
        if version > driver:
            yield problem(
                _CHECK,
                f"the driver stops at CUDA {driver}, but CUDA {version} is needed by "
                f"{_listed(group)}",
                f"install builds for CUDA {driver} instead, or update the driver",
            )
    clashing = [group for group in by_package.values() if len(group) > 1]
    for group in clashing:
        text = f"{_listed(group)} are builds of one library, and overwrite each other's files"
        yield problem(_CHECK, text, "uninstall them all, then install one")
    if len(usable := [v for v in sorted(by_version) if v <= driver]) > 1 and not clashing:
        groups = "; ".join(f"CUDA {v} for {_listed(by_version[v])}" for v in usable)
        yield warning(
            _CHECK,
            f"a worker that uses all of these loads more than one CUDA: {groups}",
            f"install builds for CUDA {usable[-1]} throughout",
        )


def _listed(builds: list[Build]) -> str:
    return ", ".join(map(str, builds))
