"""A value that is only on disk goes as its spill files: hard links if possible, else copies."""

import contextlib
import pickle
from collections.abc import Hashable
from typing import Any

import cloudpickle

from dask_rig.options import Options
from dask_rig.store.disk import File
from dask_rig.store.serialization import Bundle
from dask_rig.transfer.route import Peer, Route


class SharedFiles(Route):
    name = "files"

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        return options.shared_filesystem

    def send(self, key: Hashable) -> dict[str, Any] | None:
        if (found := self.store.files_of(key)) is None:
            return None
        files, skeleton = found
        return {
            "files": list(map(tuple, files)),
            "skeleton": skeleton and cloudpickle.dumps(skeleton),
        }

    def receive(self, ticket: dict[str, Any], peer: Peer) -> File | Bundle:
        tiers, theirs = self.store.tiers, [File(*file) for file in ticket["files"]]
        if tiers.accounting.disk + sum(file.size for file in theirs) > tiers.limits.disk:
            raise OSError("max-spill leaves no room for them")
        with contextlib.ExitStack() as undo:
            files = []
            for file in theirs:
                files.append(tiers.disk.adopt(file))
                undo.callback(tiers.disk.remove, files[-1])
            form = (
                Bundle(pickle.loads(ticket["skeleton"]), files) if ticket["skeleton"] else files[0]
            )
            undo.pop_all()
        return form

    def discard(self, received: File | Bundle) -> None:
        for file in received.parts if isinstance(received, Bundle) else [received]:
            self.store.tiers.disk.remove(file)
