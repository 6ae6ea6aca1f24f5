"""Values that a task has taken out of a lazy container.

One stays on the device while the task still refers to it, or to a view of it. Evicting it
would free nothing, and would lose whatever the task then wrote to it.
"""

import threading

from dask_rig.store.accounting import Accounting, Entry
from dask_rig.store.synchronization import activity
from dask_rig.store.traversal import count_references

# They are looked over when their number has grown by this much, so that the cost stays linear.
_GROWTH = 1.125


class BorrowedValues:
    def __init__(self, accounting: Accounting) -> None:
        self._accounting = accounting
        #: For each borrower, how many references the value had before it was borrowed.
        self._baselines: dict[tuple[Entry, threading.Thread], int] = {}
        self._still_out = 0
        #: Held until the borrower has its reference, and while references are counted.
        self.lock = threading.RLock()

    def open(self, entry: Entry) -> None:
        """For a live entry that the caller has pinned, and whose value it does not yet refer to."""
        if (use := (entry, threading.current_thread())) not in self._baselines:
            # If another holder let go, the count would say that the borrower had.
            can_count = entry.pins == 1 and not self._accounting.is_shared(entry)
            self._baselines[use] = count_references(entry.value) if can_count else -1
            self._accounting.pin(entry)

    def close_returned(self, thorough: bool = False) -> None:
        with self.lock:
            if thorough or len(self._baselines) > _GROWTH * self._still_out:
                for (entry, borrower), baseline in list(self._baselines.items()):
                    is_over = entry.is_dropped or not borrower.is_alive()
                    if is_over or count_references(entry.value) <= baseline:
                        self._close(entry, borrower)
                self._still_out = len(self._baselines)

    def close_own(self) -> None:
        """This thread's task has ended."""
        with self.lock:
            for entry, borrower in list(self._baselines):
                if borrower is threading.current_thread():
                    self._close(entry, borrower)
            self._still_out = len(self._baselines)

    def _close(self, entry: Entry, borrower: threading.Thread) -> None:
        del self._baselines[entry, borrower]
        activity.note_new_work()
        self._accounting.unpin(entry)
