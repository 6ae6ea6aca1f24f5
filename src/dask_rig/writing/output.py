"""The folder that a run writes: whose it is, which partitions are finished, and starting afresh."""

import collections
import dataclasses
import json
import re
import uuid
from dataclasses import dataclass
from typing import Any

from dask_rig.errors import WriteError
from dask_rig.pipeline.files import RECORDS, TEMPORARY, Folder
from dask_rig.writing.fingerprint import Fingerprint
from dask_rig.writing.sinks.base import MARKERS, Sink

VERSION = 1
MANIFEST = f"{RECORDS}/manifest.json"
BAD_ROWS = f"{RECORDS}/bad-rows"
CHECKSUMS = f"{RECORDS}/checksums"
PERMITS = f"{RECORDS}/run"

_PART = re.compile(r"part-\d+\.(parquet|jsonl)")
_MARKER = re.compile(r"(\d+)-(\d+)-(\d+)")


@dataclass(frozen=True)
class Manifest:
    run: str
    format: str
    partitions: int
    schema: str
    #: The names in the folder that belong to the output, apart from its parts.
    entries: list[str]
    fingerprint: Fingerprint
    #: From before the first file is removed until the next run's manifest replaces this.
    is_being_cleared: bool = False

    def owns(self, name: str) -> bool:
        return name in self.entries or bool(_PART.fullmatch(name))


def read_versioned(folder: Folder, name: str) -> dict[str, Any] | None:
    if (saved := folder.read(name)) is None:
        return None
    try:
        fields: dict[str, Any] = json.loads(saved)
        version = fields.pop("version")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise WriteError(f"{folder}/{name} is damaged; restore it, or use another path") from None
    if version != VERSION:
        raise WriteError(
            f"{folder}/{name} has format version {version}, and this dask-rig reads {VERSION}; "
            "upgrade dask-rig, or use another path"
        )
    return fields


def write_versioned(folder: Folder, name: str, record: Any) -> None:
    text = json.dumps({"version": VERSION, **vars(record)}, default=vars, indent=1)
    folder.write(name, text.encode())


class Output:
    def __init__(self, folder: Folder, sink: Sink) -> None:
        self.folder, self._sink = folder, sink

    def check_ownership(self) -> Manifest | None:
        """Returns the manifest of the run that is there, if there is one."""
        if self.folder.fs.isfile(self.folder.root):
            raise WriteError(
                f"{self.folder} is a file, and write makes a folder; give another path"
            )
        old = None
        if fields := read_versioned(self.folder, MANIFEST):
            old = Manifest(**{**fields, "fingerprint": Fingerprint(**fields["fingerprint"])})
        # File managers and notebooks leave hidden files, but those of Zarr 2 are data.
        names = (n for n in self.folder.sizes() if n[0] != "." or n.startswith(".z"))
        if others := sorted(n for n in names if n != RECORDS and not (old and old.owns(n))):
            raise WriteError(
                f"{self.folder} holds data that dask_rig.write did not write, such as "
                f"{others[0]!r}; give a new or empty folder, or move that data away"
            )
        return old

    def begin(
        self, fingerprint: Fingerprint, if_changed: str, is_regrouped: bool
    ) -> dict[int, int]:
        """Returns the rows of each partition that is finished. The caller holds the lease."""
        sink, old = self._sink, self.check_ownership()
        new = Manifest(
            uuid.uuid4().hex, sink.format, sink.partitions, sink.schema, sink.entries, fingerprint
        )
        finished = self._finished(old) if old and not old.is_being_cleared else {}
        changes = _changes(old, new) if old else []
        if old and finished and changes and if_changed != "restart":
            layouts = [(each.format, each.partitions, each.schema) for each in (old, new)]
            can_keep = layouts[0] == layouts[1]
            can_keep &= fingerprint.has_the_rows_of(old.fingerprint, is_regrouped)
            if if_changed != "keep" or not can_keep:
                raise self._mixing(old, new, len(finished), can_keep)
        elif changes:
            finished = {}
        # A Zarr store is made anew, so a leftover task's marker could stand for a deleted chunk.
        if old and not changes and not old.is_being_cleared and (finished or not sink.entries):
            new = old
        self.folder.remove(f"{PERMITS}/{n}" for n in self.folder.sizes(PERMITS) if n != new.run)
        if old and not finished:
            self._clear(old)
        # Killed tasks leave these. The lease's own may go too, and is written again in a second.
        self.folder.remove(f"{TEMPORARY}/{name}" for name in self.folder.sizes(TEMPORARY))
        write_versioned(self.folder, MANIFEST, new)
        self.folder.write(f"{PERMITS}/{new.run}", b"")
        self.folder = dataclasses.replace(self.folder, permit=f"{PERMITS}/{new.run}")
        if not finished:
            sink.create(self.folder)
        return finished

    def _finished(self, manifest: Manifest) -> dict[int, int]:
        """A part counts if its marker gives its size, so not if it was cut short or replaced."""
        sizes = self.folder.sizes()
        by_number = {
            int(n[5:].partition(".")[0]): s for n, s in sizes.items() if _PART.fullmatch(n)
        }
        found = collections.defaultdict(list)
        for marker in filter(None, map(_MARKER.fullmatch, self.folder.sizes(MARKERS))):
            number, size, rows = map(int, marker.groups())
            if by_number.get(number, 0 if manifest.entries else None) == size:
                found[number].append((rows, marker[0]))
        if manifest.entries and manifest.entries[0] not in sizes:
            return {}
        # Two attempts gave files of one size with different rows, and either may be there.
        unsure = [name for own in found.values() if len(own) > 1 for _, name in own]
        self.folder.remove(f"{MARKERS}/{name}" for name in unsure)
        return {number: own[0][0] for number, own in found.items() if len(own) == 1}

    def _clear(self, old: Manifest) -> None:
        write_versioned(self.folder, MANIFEST, dataclasses.replace(old, is_being_cleared=True))
        self.folder.remove([MARKERS, BAD_ROWS, CHECKSUMS], recursive=True)
        names = list(filter(old.owns, self.folder.sizes()))
        self.folder.remove(names, recursive=bool(old.entries))

    def _mixing(self, old: Manifest, new: Manifest, count: int, can_keep: bool) -> WriteError:
        ways = "give if_changed='restart' to delete them and start afresh, or use another path"
        if new.fingerprint.may_be_random(old.fingerprint):
            ways = (
                "if the collection is random, as a sample with no seed is, its partitions cannot "
                f"be reproduced, so give it a seed; to go on, {ways}"
            )
        if can_keep:
            ways += ", or give if_changed='keep' to keep them and compute only the rest"
        else:
            ways += " (they cannot be kept, since partitions may now have other rows or columns)"
        return WriteError(
            f"{self.folder} has {count:,} of {old.partitions:,} partitions from a different run: "
            f"{', and '.join(_changes(old, new))}; {ways}"
        )


def _changes(old: Manifest, new: Manifest) -> list[str]:
    changes = new.fingerprint.changes_since(old.fingerprint)
    if old.partitions != new.partitions:
        changes.append(f"there are now {new.partitions:,} partitions")
    if (old.format, old.schema) != (new.format, new.schema):
        changes.append(f"the output is now {new.schema:.200}, where it was {old.schema:.200}")
    return changes
