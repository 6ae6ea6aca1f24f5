"""Download the wheels that a GPU host needs for check.py: python pack.py [ITS_PYTHON_VERSION]

The host is taken to have NumPy, and whichever GPU libraries are to be tested. For RMM that is
its wheel, rmm-cu12 or rmm-cu13. The pipeline needs torch, transformers, Pillow and PyArrow.
"""

import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
THIS_PYTHON = "{}.{}".format(*sys.version_info)
# One Dask for both sides of the benchmark: the one that dask-cuda pins.
WITH_DEPENDENCIES = ["distributed==2026.7.1", "pytest", "pytest-timeout", "pandas"]
WITH_DEPENDENCIES += ["cuda-bindings", "cuda-core"]
# Its dependencies are above, but for the dashboard's, which are large.
PEER = ["dask-cuda==26.10.*", "rapids-dask-dependency==26.10.*"]


def folder_for(version):
    return ROOT / ".hardware" / f"python{version}"


def pack(version):
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    # pip takes each of these names exactly, and not as "this or older".
    kinds = ["manylinux1", "manylinux2014", *(f"manylinux_2_{n}" for n in range(5, 35))]
    platforms = [f"--platform={kind}_{platform.machine()}" for kind in kinds]
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        pip += [f"--python-version={version}", f"--dest={scratch}", *platforms]
        subprocess.run([*pip, *needed, *WITH_DEPENDENCIES], check=True, timeout=900)
        subprocess.run([*pip, "--no-deps", *PEER], check=True, timeout=900)
        for wheel in Path(scratch).glob("numpy-*.whl"):
            wheel.unlink()
        shutil.rmtree(folder_for(version), ignore_errors=True)
        shutil.copytree(scratch, folder_for(version))
    size = sum(wheel.stat().st_size for wheel in folder_for(version).iterdir())
    print(f"{size / 2**20:.0f} MiB of wheels are in {folder_for(version).relative_to(ROOT)}")


if __name__ == "__main__":
    wanted = sys.argv[1] if len(sys.argv) > 1 else THIS_PYTHON
    if not re.fullmatch(r"3\.\d+", wanted):
        sys.exit(f"{wanted!r} is not a Python version; write it like 3.12")
    try:
        pack(wanted)
    except subprocess.SubprocessError:
        sys.exit("pip could not download the wheels; run this on a host with a network")
