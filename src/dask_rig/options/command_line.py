"""Options for another host: as flags that people can read, or packed."""

import base64
import contextlib
import os
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

from dask_rig.errors import OptionError
from dask_rig.options.declarations import DECLARATIONS, Use, flags_of


def as_flags(written: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The flags, and the options that are secret or that no flag would carry unchanged."""
    flags, rest = [], {}
    for name, value in written.items():
        if (words := _as_flags(name, value)) is None:
            rest[name] = value
        else:
            flags += words
    return flags, rest


def _as_flags(name: str, value: Any) -> list[str] | None:
    declaration, flags = DECLARATIONS[name], flags_of(name)
    if value is None:
        return [flags[0], "0"] if declaration.none_is_off else []
    if not flags or Use.SECRET in declaration.uses:
        return None
    wanted = declaration.parse(value)
    if declaration.metavar is None:
        return [flags[0].split("/")[not wanted]]
    with contextlib.suppress(TypeError, ValueError):
        texts = _as_texts(name, value)
        read_back = declaration.parse(texts if declaration.repeatable else texts[0])
        if read_back == wanted and all(text.isprintable() for text in texts):
            return [word for text in texts for word in (flags[0], text)]
    return None


def _as_texts(name: str, value: Any) -> list[str]:
    if isinstance(value, str | int | float | os.PathLike):
        return [str(value)]
    items = [f"{k}={v}" for k, v in value.items()] if isinstance(value, Mapping) else value
    texts = list(map(str, items))
    return texts if DECLARATIONS[name].repeatable else [",".join(texts)]


def pack(options: Mapping[str, Any]) -> str:
    import cloudpickle

    try:
        return base64.b64encode(zlib.compress(cloudpickle.dumps(dict(options)))).decode()
    except Exception as error:
        raise OptionError(
            f"one of {', '.join(options)} cannot be sent to another host: {error}; create that "
            "object in a plugin or a preload instead"
        ) from error


def unpack(packed: str) -> dict[str, Any]:
    try:
        return dict(pickle.loads(zlib.decompress(base64.b64decode(packed))))
    except Exception as error:
        raise OptionError(
            f"the options cannot be read here ({error!r}); this host needs the same Python and "
            "packages as the one that made the cluster"
        ) from error
