"""What is sent to a VM: its user data, and the parcel that holds dask-rig."""

import base64
import importlib.metadata
import io
import json
import shlex
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from dask_rig.deploy.remote import WORKER_MODULE
from dask_rig.options.command_line import PACKED_FLAG, pack

_PACKAGE = Path(__file__).parent.parent
_UNPACK = "import base64,sys,zlib;exec(zlib.decompress(base64.b64decode(sys.argv[1])))"
_PLACEHOLDER = "dask-rig-container"
# An init reaps orphans, and the host's /dev/shm has room for loaders' batches.
_ALWAYS = ("--net=host", "--init", "--ipc=host")
_FOR_GPUS = {"nvidia": ["--gpus=all"], "amd": ["--device=/dev/kfd", "--device=/dev/dri"]}


def make_parcel(options: Mapping[str, Any]) -> dict[str, Any]:
    """The VMs run the very code that this program does, since no index has it."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as files:
        for path in sorted(_PACKAGE.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                files.writestr(str(path.relative_to(_PACKAGE.parent)), path.read_bytes())
    return {
        "archive": archive.getvalue(),
        "requirements": _requirements(),
        "module": WORKER_MODULE,
        "arguments": ["--managed", PACKED_FLAG, pack(options)],
    }


def _requirements() -> list[str]:
    try:
        listed = importlib.metadata.requires("dask-rig") or []
    except importlib.metadata.PackageNotFoundError:  # Run from a source tree.
        return []
    return [text for text in listed if Requirement(text).marker is None]


def boot_command(settings: Mapping[str, Any]) -> str:
    """Compressed, since EC2 takes 16 KB of user data, and encoded, so nothing needs quoting."""
    source = Path(__file__).with_name("boot.py").read_text()
    program = f"{source}\nimport json\nmain(json.loads({json.dumps(settings)!r}))\n"
    encoded = base64.b64encode(zlib.compress(program.encode(), 9)).decode()
    return shlex.join(["python", "-c", _UNPACK, encoded])


def user_data(vm: Any, vendor: str | None, render: Callable[..., str]) -> str:
    """dask-cloudprovider's own, but for the container's line, where it quotes nothing."""
    variables = [word for item in vm.env_vars.items() for word in ("-e", "{}={}".format(*item))]
    docker = shlex.join(["docker", "run", *_ALWAYS, *_FOR_GPUS.get(vendor or "", ()), *variables])
    command = (
        f"{docker} {vm.docker_args or ''} {shlex.quote(vm.docker_image)} {vm.set_env} {vm.command}"
    )
    lines: Sequence[str] = render(
        image=_PLACEHOLDER,
        command="",
        extra_bootstrap=[_as_yaml(line) for line in vm.extra_bootstrap or ()],
        gpu_instance=vendor == "nvidia",
        bootstrap=vm.bootstrap,
        auto_shutdown=vm.cluster.auto_shutdown,
        env_vars={},
    ).splitlines()
    ours = f"  - {_as_yaml(command)}"
    return "\n".join(ours if _PLACEHOLDER in line else line for line in lines) + "\n"


def _as_yaml(value: Any) -> str:
    import yaml

    # On one line, and in ASCII, which is all that Azure's class can send.
    style = {"default_style": '"', "default_flow_style": True, "width": float("inf")}
    return str(yaml.safe_dump(value, **style)).strip()  # type: ignore[call-overload]
