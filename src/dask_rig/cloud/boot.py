"""The first code to run in a VM's container, from the bundle that the VM has received.

It can rely only on what distributed needs, and imports dask-rig once the rest is there.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

_PIP_SECONDS = 600
_FIX = "give a docker_image that matches this program's environment"


def install_requirements(settings: dict[str, Any]) -> None:
    """Only its dependencies come from an index, and only if the image lacks them."""
    if list(sys.version_info[:2]) < list(settings["oldest_python"]):
        raise RuntimeError(
            f"the image has Python {sys.version.split()[0]}, which is too old for dask-rig; {_FIX}"
        )
    needed = []
    for requirement in map(Requirement, settings["requirements"]):
        try:
            version = importlib.metadata.version(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            needed.append(str(requirement))
            continue
        if not requirement.specifier.contains(version, prereleases=True):
            raise RuntimeError(
                f"the image has {requirement.name} {version}, and dask-rig needs {requirement}; "
                f"{_FIX}"
            )
    if needed:
        command = [sys.executable, "-m", "pip", "install", "--quiet", *needed]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PIP_SECONDS)
        if done.returncode:
            raise RuntimeError(
                f"pip could not install {', '.join(needed)}; give a docker_image that has them. "
                f"It said: {done.stderr[-1000:]}"
            )
    importlib.invalidate_caches()


def main(identity: str) -> None:
    """`identity` is JSON, with what differs between the VMs of one role."""
    folder = Path(__file__).parents[2]
    settings = json.loads((folder / "settings.json").read_text())
    # Before Dask is imported, since its config is among these.
    os.environ.update(settings["environ"])
    install_requirements(settings)
    sys.path.insert(0, str(folder))
    importlib.import_module(settings["module"]).main(folder, settings, **json.loads(identity))
