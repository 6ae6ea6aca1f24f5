"""What a VM is sent once it has booted: dask-rig itself, and all that may hold a secret."""

import importlib.metadata
import io
import json
import re
import shlex
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dask.config
import distributed
from packaging.requirements import Requirement
from packaging.version import Version

from dask_rig.cloud.settings import Role, Settings
from dask_rig.deploy.remote import forwarded_config
from dask_rig.errors import OptionError

_PACKAGE = Path(__file__).parent.parent
_OLDEST_PYTHON = (3, 11)
# Whatever this program runs on.
_ON_A_VM = {"sys_platform": "linux", "platform_system": "Linux", "extra": ""}
# What a line of Docker's --env-file can hold.
_ENV_FILE_LINE = re.compile(r"[A-Za-z_]\w*=[^\r\n]{0,16000}", re.ASCII)


def matching_image() -> str:
    """Dask's own, with this program's Python and distributed."""
    version = Version(distributed.__version__)  # type: ignore[attr-defined]
    if version.is_prerelease or version.is_postrelease or version.local:
        raise OptionError(f"Dask publishes no image for distributed {version}; give a docker_image")
    return f"ghcr.io/dask/dask:{version}-py{sys.version_info.major}.{sys.version_info.minor}"


def for_workers(settings: Settings, for_main: Mapping[str, Any]) -> bytes:
    """`for_main` goes to `worker_vm`."""
    return _make("worker", settings, for_main, {})


def for_scheduler(
    settings: Settings, for_main: Mapping[str, Any], by_pool: Mapping[str, bytes]
) -> bytes:
    """It holds the workers' bundles. `for_main` goes to `scheduler_vm`."""
    files = {f"worker-{number}.zip": each for number, each in enumerate(by_pool.values())}
    return _make("scheduler", settings, {**for_main, "pools": list(by_pool)}, files)


def _make(
    role: Role, settings: Settings, for_main: Mapping[str, Any], files: Mapping[str, bytes]
) -> bytes:
    """A zip file. Its folder `container`, with `files` in it, is mounted in the container."""
    # The image's entry point reads some variables, so Docker sets all that it can.
    lines = {name: f"{name}={value}" for name, value in settings.env_vars.items()}
    lines = {name: line for name, line in lines.items() if _ENV_FILE_LINE.fullmatch(line)}
    environ = {name: value for name, value in settings.env_vars.items() if name not in lines}
    for_boot = {
        "oldest_python": _OLDEST_PYTHON,
        "requirements": requirements(),
        "environ": {**environ, "DASK_INTERNAL_INHERIT_CONFIG": _serialized_config()},
        "module": f"dask_rig.cloud.{role}_vm",
        **for_main,
    }
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("environment", "".join(f"{line}\n" for line in lines.values()))
        zipped.writestr("user-script", _user_script(settings))
        zipped.writestr("container/settings.json", json.dumps(for_boot))
        for name, content in files.items():
            zipped.writestr(f"container/{name}", content)
        # The VMs run the very code that this program does, since no index has it.
        for path in sorted(_PACKAGE.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                name = path.relative_to(_PACKAGE.parent).as_posix()
                zipped.writestr(f"container/{name}", path.read_bytes())
    return archive.getvalue()


def _user_script(settings: Settings) -> str:
    """It leaves Docker's arguments in "$@". Commands such as `docker login` hold passwords."""
    commands = (
        line if isinstance(line, str) else shlex.join(map(str, line))
        for line in settings.extra_bootstrap
    )
    return "\n".join([*commands, f"set -- {settings.docker_args}\n"])


def _serialized_config() -> str:
    try:
        return str(dask.config.serialize(forwarded_config()))
    except TypeError as error:
        raise OptionError(
            f"Dask's config cannot be sent to the VMs: {error}; set that value in a preload instead"
        ) from None


def requirements() -> list[str]:
    try:
        listed = map(Requirement, importlib.metadata.requires("dask-rig") or [])
    except importlib.metadata.PackageNotFoundError:  # Run from a source tree.
        return []
    return [str(each) for each in listed if not each.marker or each.marker.evaluate(_ON_A_VM)]
