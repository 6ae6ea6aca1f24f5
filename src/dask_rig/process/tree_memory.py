"""How much memory a worker and its descendants use, with shared pages counted once.

PSS is the right measure, but costs about 12 ms per GiB to read. RSS is nearly free.
So each poll reads RSS and subtracts each process's discount (RSS - PSS), and PSS is
read again only now and then: sooner when the tree has changed.
"""

import os
import re
import time

from dask_rig.process import trees

_PAGE = os.sysconf("SC_PAGE_SIZE")
_RESIDENT, _OF_FILES = 1, 2
# Each activity rests for this many times its own duration.
_REST_WHEN_STEADY, _REST_WHEN_CHANGED, _REST_BETWEEN_SCANS = 400, 10, 400
_LEAST_STEADY_SECONDS, _MOST_SCAN_SECONDS = 1.0, 2.0


class TreeMemory:
    """Lives in the keeper. Make it before forking the worker, then `follow` that."""

    def __init__(self) -> None:
        self._unrelated = trees.all_pids()
        self._discounts: dict[int, int] = {}
        self._last_created = b""
        self._next_scan = 0.0
        self._measured_at = 0.0
        self._measuring_took = 0.0
        self._measured_signs: dict[int, int] = {}
        #: How many live processes the last poll found, besides the worker.
        self.others = 0

    def follow(self, worker: int) -> None:
        self._worker = worker
        self._discounts[worker] = 0

    def poll(self, exactly: bool = False) -> tuple[int, int]:
        """The tree's bytes, and the worker's own RSS."""
        self._find_new_processes()
        rss = {pid: _rss(pid) for pid in self._discounts}
        if exactly or self._is_time_to_measure(rss):
            self._measure(rss)
        self.others = sum(size > 0 for pid, size in rss.items() if pid != self._worker)
        total = sum(max(0, size - self._discounts[pid]) for pid, size in rss.items())
        return total, rss.get(self._worker, 0)

    def _find_new_processes(self) -> None:
        started = time.monotonic()
        if started < self._next_scan:
            return
        # The last field is the newest pid, where the kernel keeps count.
        created = trees.read(".", "loadavg").rpartition(b" ")[2].strip()
        if created == self._last_created and created not in (b"", b"0"):
            return
        self._last_created = created
        spent = time.process_time()
        present = trees.all_pids()
        self._unrelated &= present
        self._discounts = {pid: n for pid, n in self._discounts.items() if pid in present}
        new = {pid: trees.stat(pid) for pid in present - self._unrelated - set(self._discounts)}
        parents = {pid: found.parent for pid, found in new.items() if found}
        # Orphans come to the keeper, so ancestry never needs a second look.
        while placed := [pid for pid, parent in parents.items() if parent not in parents]:
            for pid in placed:
                parent = parents.pop(pid)
                if parent == os.getpid() or parent in self._discounts:
                    # A fork begins with its parent's pages; charge only growth until measured.
                    self._discounts[pid] = _rss(pid)
                elif parent in self._unrelated or parent == 0 or trees.stat(parent):
                    self._unrelated.add(pid)
                else:
                    self._last_created = b""  # Its parent has just died; look again.
        rest = _REST_BETWEEN_SCANS * (time.process_time() - spent)
        self._next_scan = started + min(_MOST_SCAN_SECONDS, rest)

    def _is_time_to_measure(self, rss: dict[int, int]) -> bool:
        before, signs = self._measured_signs, _signs_of_sharing(rss)
        changed = signs.keys() != before.keys() or any(
            abs(size - before[pid]) > before[pid] / 10 for pid, size in signs.items()
        )
        if changed:
            rest = _REST_WHEN_CHANGED * self._measuring_took
        else:
            rest = max(_LEAST_STEADY_SECONDS, _REST_WHEN_STEADY * self._measuring_took)
        return time.monotonic() - self._measured_at > rest

    def _measure(self, rss: dict[int, int]) -> None:
        spent = time.process_time()
        for pid in rss:
            rollup = trees.read(pid, "smaps_rollup")
            kib = dict(re.findall(rb"^(Rss|Pss): +(\d+)", rollup, re.MULTILINE))
            self._discounts[pid] = (int(kib[b"Rss"]) - int(kib[b"Pss"])) * 1024 if kib else 0
            rss[pid] = _rss(pid)
        self._measured_signs = _signs_of_sharing(rss)
        self._measured_at = time.monotonic()
        self._measuring_took = time.process_time() - spent


def resident_under(root: int) -> int:
    """A rough size of a process's descendants, with shared pages counted in each."""
    return sum(map(_rss, trees.descendants(root)))


def _signs_of_sharing(rss: dict[int, int]) -> dict[int, int]:
    """What a process allocates while it is alone is its own, and leaves its discount as it was."""
    return rss if len(rss) > 1 else {pid: _statm(pid, _OF_FILES) for pid in rss}


def _rss(pid: int) -> int:
    return _statm(pid, _RESIDENT)


def _statm(pid: int, field: int) -> int:
    fields = trees.read(pid, "statm").split()
    return int(fields[field]) * _PAGE if fields else 0
