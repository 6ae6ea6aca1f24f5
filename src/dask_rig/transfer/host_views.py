"""What a CPU worker stores in place of a device value."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distributed.protocol.serialize import dask_deserialize, dask_dumps, dask_loads, dask_serialize

from dask_rig.errors import NoGpuError
from dask_rig.store.packing import Packed, joined
from dask_rig.store.serialization import (
    Bundle,
    Unusable,
    host_equivalent,
    in_one_piece,
    staying_packed,
)


@dataclass(frozen=True, eq=False)
class HostView:
    """A device value on a CPU worker: a host equivalent for its tasks, and the form to pass on.

    The two share their memory.
    """

    value: Any
    form: Packed | Bundle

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
        return HostView(value, Bundle(form.assemble, [part.form for part in parts]))
    if type(form) is not Packed:
        return form
    form, memory = joined(form)
    try:
        return HostView(host_equivalent(form, memory), form)
    except Exception as error:  # Its own unpickling code may need a GPU.
        text = f"a device value cannot be used on a worker with no GPU ({error!r})"
        return HostView(Unusable(NoGpuError(f"{text}; keep its tasks on GPU workers"), form), form)


def _frames_of(view: HostView) -> Any:
    """Only for its worker's own disk."""
    return dask_dumps(view.form)


def _load(header: dict[str, Any], frames: Sequence[Any]) -> Any:
    with staying_packed():
        return host_view_of(dask_loads(header, frames))


dask_serialize.register(HostView, _frames_of)
dask_deserialize.register(HostView, _load)
