"""The folder that a run writes: whose it is, which partitions are finished, and starting afresh."""

import collections
import dataclasses
import itertools
import json
import re
import uuid
from collections.abc import Iterator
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
FINGERPRINTS = f"{RECORDS}/fingerprints"
#: Empty files named START-STOP-SIZE. Each says that a part begins at every SIZE in that range.
BOUNDS = f"{RECORDS}/bounds"
PERMITS = f"{RECORDS}/run"

_PART = re.compile(r"part-\d+\.(parquet|jsonl)")
_BOUNDS = re.compile(r"(\d+)-(\d+)-(\d+)")
_MARKER = re.compile(r"(\d+)-(\d+)-(\d+)-(\d+)")


@dataclass(frozen=True)
class Manifest:
    run: str
    format: str
    partitions: int
    schema: str
    #: The names in the folder that belong to the output, apart from its parts.
    entries: list[str]
    #: From before the first file is removed until the next run's manifest replaces this.
    is_being_cleared: bool = False

    @property
    def layout(self) -> tuple[str, int, str]:
        return self.format, self.partitions, self.schema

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
        #: The rows of each finished part, and the other parts whose bounds are fixed.
        self.finished: dict[range, int] = {}
        self.unfinished: list[range] = []
        #: The first partition that is in no part yet.
        self.planned_until = 0
        self._blocks: Iterator[tuple[int, Fingerprint]] = iter(())
        self._blocks_saved = self._saved_until = 0

    def check_ownership(self) -> Manifest | None:
        """Returns the manifest of the run that is there, if there is one."""
        if self.folder.fs.isfile(self.folder.root):
            raise WriteError(
                f"{self.folder} is a file, and write makes a folder; give another path"
            )
        old = None
        if fields := read_versioned(self.folder, MANIFEST):
            old = Manifest(**fields)
        # File managers and notebooks leave hidden files, but those of Zarr 2 are data.
        names = (n for n in self.folder.sizes() if n[0] != "." or n.startswith(".z"))
        if others := sorted(n for n in names if n != RECORDS and not (old and old.owns(n))):
            raise WriteError(
                f"{self.folder} holds data that dask_rig.write did not write, such as "
                f"{others[0]!r}; give a new or empty folder, or move that data away"
            )
        return old

    def begin(
        self, blocks: Iterator[tuple[int, Fingerprint]], if_changed: str, is_regrouped: bool
    ) -> None:
        """Find what is finished, reading `blocks` as far as needed. The caller has the lease."""
        sink, old = self._sink, self.check_ownership()
        new = Manifest(uuid.uuid4().hex, sink.format, sink.partitions, sink.schema, sink.entries)
        saved = self._saved_fingerprints() if old and not old.is_being_cleared else []
        found, self._blocks = list(itertools.islice(blocks, max(1, len(saved)))), blocks
        is_usable = old is not None and not old.is_being_cleared
        parts = self._parts() if is_usable else []
        finished = self._finished(old, parts) if old else {}
        before, now = Fingerprint.of_all(saved), Fingerprint.of_all(each for _, each in found)
        if changes := old and _changes(old, before, new, now):
            # A file may only have moved to a later block. And nothing is deleted that one reads.
            for block in blocks if finished else ():
                found.append(block)
                now.files.update({p: s for p, s in block[1].files.items() if p in before.files})
            if old and finished and if_changed != "restart":
                can_keep = old.layout == new.layout and now.has_the_rows_of(before, is_regrouped)
                if if_changed != "keep" or not can_keep:
                    count, listed = sum(map(len, finished)), _changes(old, before, new, now)
                    raise self._mixing(old, count, listed, can_keep, now.may_be_random(before))
            else:
                finished, parts = {}, []
        # A Zarr store is made anew, so a leftover task's marker could stand for a deleted chunk.
        elif old and (finished or not sink.entries):
            new = old
        self.folder.remove(f"{PERMITS}/{n}" for n in self.folder.sizes(PERMITS) if n != new.run)
        if old and not finished:
            self._clear(old, keeps_bounds=not changes)
        # Killed tasks leave these. The lease's own may go too, and is written again in a second.
        self.folder.remove(f"{TEMPORARY}/{name}" for name in self.folder.sizes(TEMPORARY))
        write_versioned(self.folder, MANIFEST, new)
        self.folder.write(f"{PERMITS}/{new.run}", b"")
        self.folder = dataclasses.replace(self.folder, permit=f"{PERMITS}/{new.run}")
        for block in found:
            self._save_fingerprint(*block, is_there=bool(saved) and not changes)
        if not finished:
            sink.create(self.folder)
        self.finished, self.unfinished = finished, [each for each in parts if each not in finished]
        self.planned_until = parts[-1].stop if parts else 0

    def plan(self, partitions: range, size: int) -> list[range]:
        """Fix their parts' bounds: a killed run may still commit one, and none may overlap."""
        self.save_fingerprints(partitions.stop)
        self.folder.write(f"{BOUNDS}/{partitions.start}-{partitions.stop}-{size}", b"")
        self.planned_until = max(self.planned_until, partitions.stop)
        return [partitions[at : at + size] for at in range(0, len(partitions), size)]

    def save_fingerprints(self, until: int) -> None:
        """Before those partitions' inputs are read, so that a later change to one is noticed."""
        while self._saved_until < until:
            self._save_fingerprint(*next(self._blocks), is_there=False)

    def _save_fingerprint(self, stop: int, fingerprint: Fingerprint, is_there: bool) -> None:
        if not is_there:
            write_versioned(self.folder, f"{FINGERPRINTS}/{self._blocks_saved}.json", fingerprint)
        self._blocks_saved, self._saved_until = self._blocks_saved + 1, stop

    def _saved_fingerprints(self) -> list[Fingerprint]:
        saved = (read_versioned(self.folder, f"{FINGERPRINTS}/{n}.json") for n in itertools.count())
        return [Fingerprint(**(fields or {})) for fields in itertools.takewhile(bool, saved)]

    def _parts(self) -> list[range]:
        cuts = {0}
        for found in filter(None, map(_BOUNDS.fullmatch, self.folder.sizes(BOUNDS))):
            start, stop, size = map(int, found.groups())
            cuts.update(range(start, stop, size), [stop])
        return list(itertools.starmap(range, itertools.pairwise(sorted(cuts))))

    def _finished(self, manifest: Manifest, parts: list[range]) -> dict[range, int]:
        """A part counts if its marker gives its size, so not if it was cut short or replaced."""
        sizes, planned = self.folder.sizes(), set(parts)
        by_start = {int(n[5:].partition(".")[0]): s for n, s in sizes.items() if _PART.fullmatch(n)}
        found = collections.defaultdict(list)
        for marker in filter(None, map(_MARKER.fullmatch, self.folder.sizes(MARKERS))):
            start, stop, size, rows = map(int, marker.groups())
            is_there = by_start.get(start, 0 if manifest.entries else None) == size
            if is_there and range(start, stop) in planned:
                found[range(start, stop)].append((rows, marker[0]))
        if manifest.entries and manifest.entries[0] not in sizes:
            return {}
        # Two attempts gave files of one size with different rows, and either may be there.
        unsure = [name for own in found.values() if len(own) > 1 for _, name in own]
        self.folder.remove(f"{MARKERS}/{name}" for name in unsure)
        return {part: own[0][0] for part, own in found.items() if len(own) == 1}

    def _clear(self, old: Manifest, keeps_bounds: bool) -> None:
        write_versioned(self.folder, MANIFEST, dataclasses.replace(old, is_being_cleared=True))
        others = [] if keeps_bounds else [BOUNDS, FINGERPRINTS]
        self.folder.remove([MARKERS, BAD_ROWS, CHECKSUMS, *others], recursive=True)
        names = list(filter(old.owns, self.folder.sizes()))
        self.folder.remove(names, recursive=bool(old.entries))

    def _mixing(
        self, old: Manifest, count: int, changes: list[str], can_keep: bool, may_be_random: bool
    ) -> WriteError:
        ways = "give if_changed='restart' to delete them and start afresh, or use another path"
        if may_be_random:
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
            f"{', and '.join(changes)}; {ways}"
        )


def _changes(old: Manifest, before: Fingerprint, new: Manifest, now: Fingerprint) -> list[str]:
    changes = now.changes_since(before)
    if old.partitions != new.partitions:
        changes.append(f"there are now {new.partitions:,} partitions")
    if (old.format, old.schema) != (new.format, new.schema):
        changes.append(f"the output is now {new.schema:.200}, where it was {old.schema:.200}")
    return changes
