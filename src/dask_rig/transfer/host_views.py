"""What a CPU worker stores in place of a device value."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed.protocol.serialize import dask_deserialize, dask_dumps, dask_loads, dask_serialize

from dask_rig.errors import NoGpuError
from dask_rig.store.lazy import split
from dask_rig.store.packing import HostPart, Packed, joined, repack_from_host
from dask_rig.store.serialization import (
    Bundle,
    Unusable,
    host_equivalent,
    in_one_piece,
    staying_packed,
)


@dataclass(eq=False)
class HostView:
    """A device value on a CPU worker: a host equivalent for its tasks, and the form to pass on.

    The two share their memory.
    """

    value: Any
    form: Packed | Bundle
    #: A Packed's parts, or a Bundle's.
    parts: dict[int, HostPart] = field(default_factory=dict)
    views: list["HostView"] = field(default_factory=list)
    is_exposed: bool = False

    def expose(self) -> Any:
        for view in (self, *self.views):
            view.is_exposed = True
        return self.value

    def current_form(self) -> Packed | Bundle:
        """With what tasks have done to the value."""
        if not self.is_exposed:
            return self.form
        if isinstance(self.form, Bundle):
            views = {id(view.value): view for view in self.views}
            skeleton, items = split(self.value, lambda item: id(item) in views)
            return Bundle(skeleton, [views[id(item)].current_form() for item in items])
        # Pickle would not ask about bytes, which stand for an RMM buffer.
        is_bytes = any(type(part.value) is bytes for part in self.parts.values())
        if not is_bytes and type(self.value) is not Unusable:
            with contextlib.suppress(Exception):  # Its own pickling code may need a GPU.
                return repack_from_host(self.form, self.value, self.parts)
        return self.form

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.form)

    def __reduce__(self) -> Any:
        raise TypeError("it is saved as frames, so that no search looks inside it")


def host_view_of(arrived: Any) -> Any:
    """What a CPU worker stores, of what came while `staying_packed`."""
    form = in_one_piece(arrived)
    if type(form) is Bundle:
        parts = list(map(host_view_of, form.parts))
        value = form.assemble([part.value for part in parts])
        return HostView(value, Bundle(form.assemble, [part.form for part in parts]), views=parts)
    if type(form) is not Packed:
        return form
    form, memory = joined(form)
    made: dict[int, HostPart] = {}
    try:
        return HostView(host_equivalent(form, memory, made), form, made)
    except Exception as error:  # Its own unpickling code may need a GPU.
        text = f"a device value cannot be used on a worker with no GPU ({error!r})"
        return HostView(Unusable(NoGpuError(f"{text}; keep its tasks on GPU workers"), form), form)


def _frames_of(view: HostView) -> Any:
    """Only for its worker's own disk."""
    return dask_dumps(view.current_form())


def _load(header: dict[str, Any], frames: Sequence[Any]) -> Any:
    with staying_packed():
        return host_view_of(dask_loads(header, frames))


dask_serialize.register(HostView, _frames_of)
dask_deserialize.register(HostView, _load)
