"""Shared memory for loaders, and the scratch folder that workers spill to."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dask_rig.doctor.findings import Finding, ok, problem, warning
from dask_rig.options import Options
from dask_rig.planning import Plan
from dask_rig.planning.records import counted
from dask_rig.planning.shares import readable

# A loader with four processes holds eight batches; this allows for batches of 64 MiB.
_SHARED_PER_WORKER = 512 * 2**20
_LITTLE_SCRATCH = 2 * 2**30
_IN_MEMORY = ("tmpfs", "ramfs")
_ON_A_NETWORK = re.compile(
    r"nfs4?|cifs|smb3|smbfs|lustre|gpfs|beegfs|ceph|glusterfs|panfs|wekafs|afs|9p|pvfs2|dvs"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|s3fs|gcsfuse|rclone|juicefs|daos|mfs|quobyte)"
)
_MOVE_IT = "give --local-directory, or Dask's temporary-directory, a folder on a local disk"


def check_shared_memory(folder: Path, planned: Plan) -> Iterator[Finding]:
    workers = sum(1 for slot in planned if slot.gpus) or 1
    wanted = workers * _SHARED_PER_WORKER
    size = f"{-(-wanted // 2**30)}g"
    fix = (
        f"start the container with --shm-size={size} (in Kubernetes, mount an emptyDir with "
        f"medium: Memory), or run `mount -o remount,size={size} /dev/shm`"
    )
    if not os.access(folder, os.W_OK):
        text = "it is missing or read-only, so tasks can use neither loaders nor process pools"
        yield warning("/dev/shm", text, fix)
        return
    space = shutil.disk_usage(folder)
    text = f"{readable(space.free)} of {readable(space.total)} free"
    if space.free >= wanted or not space.total:  # A tmpfs with no limit reports no size.
        yield ok("/dev/shm", text if space.total else "it has no limit")
        return
    text += f"; data loaders on {counted(workers, 'worker')} can need {readable(wanted)}"
    is_cluttered = space.total >= wanted
    yield warning("/dev/shm", text, f"clear old files out of {folder}" if is_cluttered else fix)


def check_scratch(options: Options, root: Path) -> Iterator[Finding]:
    import dask.config

    chosen = options.local_directory or dask.config.get("temporary-directory", None)
    folder = Path(os.path.realpath(chosen or tempfile.gettempdir()))
    # Workers make the folder if it is missing.
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        yield problem("scratch", f"cannot write to {folder}: {error.strerror}", _MOVE_IT)
        return
    kind, free = filesystem_of(existing, root), shutil.disk_usage(existing).free
    if _ON_A_NETWORK.fullmatch(kind):
        text = f"{folder} is on a network disk ({kind}), where spilling is slow and locks can hang"
        yield warning("scratch", text, _MOVE_IT)
    elif kind in _IN_MEMORY:
        text = f"{folder} is in memory ({kind}), so spilling there frees none"
        yield warning("scratch", text, _MOVE_IT)
    elif free < _LITTLE_SCRATCH:
        text = f"{folder} has only {readable(free)} free to spill to"
        yield warning("scratch", text, f"make room, or {_MOVE_IT} that has more")
    else:
        yield ok("scratch", f"{folder} has {readable(free)} free ({kind})")


def filesystem_of(path: Path, root: Path) -> str:
    """The type of the mount that holds it."""
    found = "unknown"
    depth = 0
    for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), mount[4]))
        # Of two at one place, the later hides the earlier.
        if filesystem and path.is_relative_to(point) and len(point.parts) >= depth:
            found, depth = filesystem[0], len(point.parts)
    return found
