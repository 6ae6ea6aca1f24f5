"""The parts of an evicted value that something else in the process still refers to.

An actor, a global or another result may go on writing to such an array. So it, and not the copy
that eviction made, is the truth, and loading the value gives that very array back.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Survivors:
    #: A weak reference to each of the packed value's parts.
    sources: Sequence[Callable[[], Any]]
    #: The value itself, if it was referred to as a whole.
    whole: Any = None
    _held: list[Any] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.whole is not None or any(source() is not None for source in self.sources)

    def hold(self) -> None:
        """Or a write would be lost when its writer lets go."""
        if self.whole is None:
            self._held = [part for source in self.sources if (part := source()) is not None]

    @property
    def is_abandoned(self) -> bool:
        """Whether only this holds some of them, which can then be saved and freed."""
        # One reference is ours, and one is the argument.
        if self.whole is not None:
            return sys.getrefcount(self.whole) <= 2
        return any(sys.getrefcount(self._held[n]) <= 2 for n in range(len(self._held)))
