"""For `jit_unspill`: lists, tuples and dicts that load a device value when it is taken out.

A task only ever holds real values. Proxies for arrays cannot be made safe: compiled code
trusts them and crashes, and autograd passes them by.
"""

import copy
import operator
from collections.abc import (
    Callable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSequence,
    Sequence,
)
from dataclasses import dataclass
from typing import Any

from dask.sizeof import sizeof

from dask_rig.store.placeholder import Placeholder


@dataclass(frozen=True, eq=False, repr=False)
class LazyItem(Placeholder):
    """What a lazy container holds in place of a value, which lives as long as this does."""

    entry: Any
    lend: Callable[[], Any]
    host_form: Callable[[], Any]

    def packed_form(self) -> Any:
        return self.host_form()

    def __sizeof__(self) -> int:
        return int(self.entry.size)

    def __repr__(self) -> str:
        return f"<{self.entry.label}, loaded on use>"

    def __reduce__(self) -> Any:
        return operator.itemgetter(0), ([self.lend()],)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch reads a list's items directly, as in `torch.cat`, and so meets these."""
        return function(*unwrap(args), **unwrap(kwargs or {}))


# All that compiled code says of an item that it does not expect.
LazyItem.__name__ = "value that is not loaded; pass its container through dask_rig.store.unwrap"


def _loaded(item: Any) -> Any:
    return item.lend() if type(item) is LazyItem else item


def _comparing(compare: Callable[[Any, Any], Any]) -> Any:
    return lambda lazy, other: compare(_PLAIN[type(lazy)](lazy), other)


class _LazySequence(Sequence[Any]):
    _plain: Any

    def __len__(self) -> int:
        return int(self._plain.__len__(self))

    def __getitem__(self, index: Any) -> Any:
        item = self._plain.__getitem__(self, index)
        return contain(item) if isinstance(index, slice) else _loaded(item)

    def __iter__(self) -> Iterator[Any]:
        return map(_loaded, self._plain.__iter__(self))

    def __add__(self, other: Any) -> Any:
        return contain(_raw(self) + _raw(other))

    def __radd__(self, other: Any) -> Any:
        return contain(_raw(other) + _raw(self))

    def __mul__(self, times: Any) -> Any:
        return contain(_raw(self) * times)

    __rmul__ = __mul__

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = (
        _comparing(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")
    )

    def __copy__(self) -> Any:
        return type(self)(_raw(self))  # type: ignore[call-arg]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain, (_raw(self),)


class LazyTuple(_LazySequence, tuple[Any, ...]):
    _plain = tuple

    def __hash__(self) -> int:
        return hash(tuple(self))


class LazyList(_LazySequence, list[Any]):
    _plain = list
    copy = _LazySequence.__copy__
    remove = MutableSequence.remove

    def __radd__(self, other: Any) -> Any:
        """This is also how `other += self` comes, which must change `other` in place."""
        self[:] = list(self)
        return NotImplemented

    def pop(self, index: Any = -1) -> Any:
        return _loaded(list.pop(self, index))

    def extend(self, items: Iterable[Any]) -> None:
        list.extend(self, _raw(items))

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        list.sort(self, key=lambda item: (key or _loaded)(_loaded(item)), reverse=reverse)


class LazyDict(dict[Any, Any]):
    # These go through __getitem__, which dict's own do not.
    setdefault, __eq__ = MutableMapping.setdefault, Mapping.__eq__
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]

    def __getitem__(self, key: Any) -> Any:
        return _loaded(dict.__getitem__(self, key))

    def __iter__(self) -> Iterator[Any]:
        # Being overridden is what makes dict(self) and **self ask for each value.
        return dict.__iter__(self)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __or__(self, other: Any) -> Any:
        return contain(_raw(self) | _raw(other))

    def __ror__(self, other: Any) -> Any:
        return contain(_raw(other) | _raw(self))

    def pop(self, *args: Any) -> Any:
        return _loaded(dict.pop(self, *args))

    def popitem(self) -> tuple[Any, Any]:
        key, item = dict.popitem(self)
        return key, _loaded(item)

    def copy(self) -> "LazyDict":
        return LazyDict(dict.items(self))

    __copy__ = copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (_raw(self),)


_LAZY: dict[type, Any] = {list: LazyList, tuple: LazyTuple, dict: LazyDict}
_PLAIN = {lazy: plain for plain, lazy in _LAZY.items()}


def _raw(container: Any) -> Any:
    """A lazy container as a plain one, lazy items and all."""
    plain: Any = _PLAIN.get(type(container))
    if plain is None:
        return container
    return plain(dict.items(container) if plain is dict else plain.__iter__(container))


def _items(container: Any) -> list[Any]:
    return list(container.values() if type(container) is dict else container)


def contain(plain: Any) -> Any:
    """The container itself, unless it has lazy items to hide."""
    return _LAZY[type(plain)](plain) if LazyItem in map(type, _items(plain)) else plain


def converter_to(plain: type) -> Callable[[Any], Any]:
    """In place of `list` or `tuple`, which would load every item."""
    return lambda items: contain(plain(_raw(items)))


def map_nested(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to all that is in nested lists, tuples and dicts, but not their subclasses."""
    raw = _raw(value)
    if type(raw) not in _LAZY:
        return change(value)
    old = _items(raw)
    new = [map_nested(item, change) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    return contain(type(raw)(zip(raw, new, strict=True) if type(raw) is dict else new))


def as_pytrees_in_jax() -> None:
    import jax

    for lazy in _PLAIN:
        jax.tree_util.register_pytree_node(lazy, _as_one_child, lambda _, only: only[0])


def as_pytrees_in_torch() -> None:
    from torch.utils._pytree import register_pytree_node

    for lazy in _PLAIN:
        register_pytree_node(lazy, _as_one_child, lambda only, _: next(iter(only)))


def _as_one_child(lazy: Any) -> tuple[list[Any], None]:
    """These libraries go by exact types, and would take a whole container for one array."""
    return [unwrap(lazy)], None


def unwrap(value: Any) -> Any:
    """The value with every lazy container in it loaded, as a plain list, tuple or dict."""
    raw = _raw(value)
    if not isinstance(raw, list | tuple | dict):
        return _loaded(value)
    old = list(raw.values() if isinstance(raw, dict) else raw)
    new = list(map(unwrap, old))
    if all(map(operator.is_, old, new)):
        return raw
    if isinstance(raw, tuple):
        return tuple.__new__(type(raw), new)
    changed = copy.copy(raw)
    for place, item in zip(raw if isinstance(raw, dict) else range(len(new)), new, strict=True):
        changed[place] = item
    return changed


@dataclass(frozen=True)
class _Hole:
    number: int


@dataclass(frozen=True)
class Skeleton:
    """Containers, with holes where their device values were."""

    frame: Any

    def __sizeof__(self) -> int:
        return int(sizeof(self.frame))

    def __call__(self, parts: Sequence[Any]) -> Any:
        def fill(item: Any) -> Any:
            return parts[item.number] if type(item) is _Hole else item

        return map_nested(self.frame, fill)


def split(
    value: Any, is_part: Callable[[Any], bool] = lambda _: False
) -> tuple[Skeleton, list[Any]]:
    """Take a container's lazy items out of it, and any others that pass that test."""
    parts: dict[int, tuple[_Hole, Any]] = {}

    def take(item: Any) -> Any:
        if type(item) is not LazyItem and not is_part(item):
            return item
        return parts.setdefault(id(item), (_Hole(len(parts)), item))[0]

    return Skeleton(map_nested(value, take)), [item for _, item in parts.values()]
