"""The files that a run reads, each with a stamp that changes when the file does."""

import collections
import hashlib
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from typing import Any

from fsspec.implementations.local import LocalFileSystem

#: By path.
Stamps = dict[str, str]

_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
_HEAD_BYTES = 1 << 16
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")


def stamps_of(paths: Iterable[str], fs: Any = None) -> Stamps:
    """Of those that are files or Zarr stores. `fs` is that of the reader which names them."""
    if fs is None or isinstance(fs, LocalFileSystem):
        return dict(each for path in paths for each in _local_stamps(path))
    by_folder = collections.defaultdict(set)
    for path in paths:
        name = path.rpartition("://")[2].rstrip("/")
        by_folder[posixpath.dirname(name)].add(name)
    by_folder.pop("", None)
    if fs.async_impl and fs.asynchronous:  # Zarr's.
        fs = type(fs)(*fs.storage_args, **{**fs.storage_options, "asynchronous": False})
    stamps = {}
    for folder, names in by_folder.items():
        for entry in _remote_files(fs, folder, names):
            version = next((entry[name] for name in _VERSION_FIELDS if name in entry), "")
            stamps[fs.unstrip_protocol(entry["name"])] = f"{entry['size']} {version}"
    return stamps


def _remote_files(fs: Any, folder: str, names: set[str]) -> Iterator[dict[str, Any]]:
    try:
        entries = fs.ls(folder, detail=True)
    except (OSError, ValueError):
        return  # It only looked like a path.
    for entry in entries:
        if (name := entry["name"].rstrip("/")) not in names:
            continue
        if entry["type"] == "file":
            yield entry
        elif any(fs.exists(f"{name}/{mark}") for mark in _ZARR_MARKS):
            yield from fs.find(name, detail=True).values()


def _local_stamps(path: str) -> Iterator[tuple[str, str]]:
    try:
        status = os.stat(path := path.removeprefix("file://"))
    except (OSError, ValueError):
        return
    if stat.S_ISREG(status.st_mode):
        yield os.path.abspath(path), f"{status.st_size} {status.st_mtime_ns}"
    elif is_zarr(path):
        for folder, _, names in os.walk(path):
            yield from stamps_of(os.path.join(folder, name) for name in names).items()


def is_zarr(path: str) -> bool:
    return any(os.path.exists(os.path.join(path, mark)) for mark in _ZARR_MARKS)


def stamps_of_arguments(paths: Iterable[str]) -> Stamps:
    """For files that the user's code names, such as a model's weights. It may also name a log."""
    stamps = stamps_of(each for each in paths if os.path.isfile(each))
    filled = {path: stamp for path, stamp in stamps.items() if not stamp.startswith("0 ")}
    return {path: f"{stamp} {_head_of(path, _size_in(stamp))}" for path, stamp in filled.items()}


def has_argument_changed(path: str, before: str, now: str | None) -> bool:
    """Not if it was only appended to, emptied or removed, which is what happens to a log."""
    if now is None or now == before:
        return False
    size, head = _size_in(before), before.rpartition(" ")[2]
    is_all_known = size == _size_in(now) <= _HEAD_BYTES
    return not ((_size_in(now) > size or is_all_known) and _head_of(path, size) == head)


def _size_in(stamp: str) -> int:
    return int(stamp.partition(" ")[0])


def _head_of(path: str, size: int) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read(min(size, _HEAD_BYTES))).hexdigest()[:16]
    except OSError:
        return "unreadable"
