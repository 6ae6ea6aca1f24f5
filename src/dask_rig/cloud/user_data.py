"""What cloud-init is given: a few files, and one command.

Anyone who may look at a VM can read these, so all that the user wrote goes in its bundle instead.
"""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from dask_rig.cloud.settings import Settings, Vendor

_RUN_BOOT = "import runpy,sys;runpy.run_path(sys.argv[1])['main'](sys.argv[2])"
# An init reaps orphans, and the host's /dev/shm has room for loaders' batches.
_ALWAYS = ("--net=host", "--init", "--ipc=host")
_FOR_GPUS = {"nvidia": ["--gpus=all"], "amd": ["--device=/dev/kfd", "--device=/dev/dri"]}
# The notice starts the drain. A second signal, as the OS shuts down, would cut it short.
_FOR_SPOT = ("--stop-signal=SIGCONT", "--stop-timeout=30")

_DOCKER = """\
export DEBIAN_FRONTEND=noninteractive
add() { apt-get -qq update; apt-get -qq -o DPkg::Lock::Timeout=300 install "$@" >/dev/null; }
command -v docker >/dev/null || add docker.io
systemctl start docker"""
# 580 is the last branch for Volta and older, which have no open modules. Blackwell has no others.
_NVIDIA = """\
if ! nvidia-smi >/dev/null 2>&1; then
  grep -qsE '^PCI_ID=10DE:1[0-9A-D]' /sys/bus/pci/devices/*/uevent && kind= || kind=-open
  add "linux-headers-$(uname -r)" "nvidia-headless-580-server$kind" nvidia-utils-580-server
  modprobe -r nouveau; modprobe nvidia; nvidia-smi -L
fi
if ! command -v nvidia-ctk >/dev/null; then
  site=https://nvidia.github.io/libnvidia-container key=/usr/share/keyrings/nvidia-container.asc
  curl -fsSL --retry 5 -o $key $site/gpgkey
  echo "deb [signed-by=$key] $site/stable/deb/$(dpkg --print-architecture) /" \\
    >/etc/apt/sources.list.d/nvidia-container.list
  add nvidia-container-toolkit
  systemctl restart docker
fi"""
# Docker does not know of the devices that --gpus adds, so `systemctl daemon-reload` takes away
# those that are not named too. The first line makes their files, and older runc needs the links.
_NVIDIA_DEVICES = """\
nvidia-container-cli --load-kmods info >/dev/null 2>&1
nvidia-ctk system create-dev-char-symlinks --create-all >/dev/null 2>&1
for node in /dev/nvidia* /dev/nvidia-caps/*; do
  [ ! -c "$node" ] || set -- "--device=$node" "$@"
done"""


def render(name: str, own_files: Mapping[str, str]) -> str:
    """`own_files` are those that `host` looks for, by name."""
    folder = f"/var/lib/dask-rig/{name}"
    run_host = f"python3 {folder}/host.py"
    files = {
        **{f"{folder}/{file}": text for file, text in own_files.items()},
        f"{folder}/host.py": Path(__file__).with_name("host.py").read_text(encoding="utf-8"),
        # Commands run only on the first boot.
        "/var/lib/cloud/scripts/per-boot/dask-rig": (
            f"#!/bin/sh\n[ ! -e {folder}/started ] || {run_host}\n"
        ),
    }
    config = {
        "write_files": [
            {"path": path, "permissions": "0700", "content": text} for path, text in files.items()
        ],
        "runcmd": [run_host],
    }
    return f"#cloud-config\n{yaml.safe_dump(config, width=2**20)}"


def script(
    settings: Settings, vendor: Vendor | None, is_spot: bool, identity: Mapping[str, Any]
) -> str:
    """Sets the VM up, and runs its container, in which `boot` is given `identity`."""
    lines = ['dask_rig_folder="${0%/*}"']
    if settings.bootstrap:
        lines += [_DOCKER, _NVIDIA] if vendor == "nvidia" else [_DOCKER]
    lines.append('. "$dask_rig_folder/user-script"')
    if vendor == "nvidia":
        lines.append(_NVIDIA_DEVICES)
    flags = [*_ALWAYS, *_FOR_GPUS.get(vendor or "", ()), *(_FOR_SPOT if is_spot else ())]
    image, shared = shlex.quote(str(settings.docker_image)), '"$dask_rig_folder/container"'
    return "\n".join(
        [
            *lines,
            f"docker image inspect {image} >/dev/null 2>&1 || docker pull --quiet {image}",
            ': >"$dask_rig_folder/ready"',
            f'docker run {shlex.join(flags)} --env-file "$dask_rig_folder/environment" '
            f'-v {shared}:{shared} "$@" {image} python -c {shlex.quote(_RUN_BOOT)} '
            f"{shared}/dask_rig/cloud/boot.py {shlex.quote(json.dumps(identity))}\n",
        ]
    )
