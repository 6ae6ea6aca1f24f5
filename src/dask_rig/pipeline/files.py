"""A folder on any fsspec file system, whose files appear whole or not at all."""

import contextlib
import os
import posixpath
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dask_rig.errors import RigError

#: Holds all that is not data. Readers of Parquet pass over names that begin with an underscore.
RECORDS = "_dask_rig"
TEMPORARY = f"{RECORDS}/temporary"
# An upload to one of these is not seen until it is complete, and a rename would be a second copy.
_OBJECT_STORES = frozenset({"s3", "gs", "gcs", "az", "abfs", "adl", "oss", "oci", "memory"})


@dataclass(frozen=True)
class Folder:
    fs: Any = field(repr=False)
    root: str
    #: A file that must exist for this to write, so that a task of a replaced run cannot.
    permit: str | None = None

    @classmethod
    def at(cls, path: str | os.PathLike[str], options: Mapping[str, Any] | None) -> "Folder":
        # Other processes write here, so a cached listing would be stale.
        fs, root = fsspec.url_to_fs(os.fspath(path), use_listings_cache=False, **(options or {}))
        return cls(fs, root.rstrip("/"))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def __str__(self) -> str:
        return self.root if self.is_local else str(self.fs.unstrip_protocol(self.root))

    def path_of(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return bytes(self.fs.cat_file(self.path_of(name)))
        return None

    def sizes(self, name: str = "") -> dict[str, int]:
        """Of each entry in the folder, or in this folder below it."""
        self.fs.invalidate_cache(self.path_of(name))
        try:
            entries = self.fs.ls(self.path_of(name), detail=True)
        except FileNotFoundError:
            return {}
        paths = {each["name"].rstrip("/"): each["size"] for each in entries}
        paths.pop(self.path_of(name), None)  # An object store's marker for an empty folder.
        return {posixpath.basename(path): size for path, size in paths.items()}

    def check_permit(self) -> None:
        if self.permit is not None and self.read(self.permit) is None:
            raise RigError(
                f"this worker does not find the run that it writes for in {self}; give write a "
                "path that every worker can reach, and that no other run has taken over"
            )

    def write(self, name: str, data: bytes) -> None:
        self.check_permit()
        path = self.path_of(name)
        if _OBJECT_STORES & {self.fs.protocol, *self.fs.protocol}:
            self.fs.pipe_file(path, data)
            return
        temporary = self.path_of(f"{TEMPORARY}/{uuid.uuid4().hex}")
        for each in (temporary, path):
            self.fs.makedirs(posixpath.dirname(each), exist_ok=True)
        with self.fs.open(temporary, "wb") as file:
            file.write(data)
            if self.is_local and data:
                file.flush()
                os.fsync(file.fileno())  # A host that fails may keep the name and lose the bytes.
        (os.replace if self.is_local else self.fs.mv)(temporary, path)

    def remove(self, names: Iterable[str], recursive: bool = False) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                if recursive:
                    self.fs.rm(self.path_of(name), recursive=True)
                else:
                    self.fs.rm_file(self.path_of(name))
