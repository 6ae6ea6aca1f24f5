"""What the planner returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import overload

from dask_rig.planning.records import Slot
from dask_rig.planning.table import html_of


@dataclass(frozen=True, kw_only=True)
class Plan(Sequence[Slot]):
    """The slots to start, as a sequence, with the reasons for them."""

    slots: tuple[Slot, ...]
    #: Further slots like them, for a cluster that scales up.
    spare: tuple[Slot, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.slots)

    def __iter__(self) -> Iterator[Slot]:
        return iter(self.slots)

    @overload
    def __getitem__(self, index: int) -> Slot: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Slot]: ...
    def __getitem__(self, index: int | slice) -> Slot | Sequence[Slot]:
        return self.slots[index]

    def _repr_html_(self) -> str:
        return html_of(self.slots, self.notes, self.warnings)
