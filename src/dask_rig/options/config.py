"""The `rig` section of Dask's config.

Dask says what is in force. It does not keep how a value was spelled, so that is looked up in its
files and variables.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dask_rig.errors import OptionError
from dask_rig.options.names import canonical
from dask_rig.options.spelling import NAMED, as_typed, read_as_text, was_made_from


def load() -> None:
    """Dask reads its files and variables as it is imported, and fails if it cannot."""
    try:
        import dask.config  # noqa: F401
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        reason = re.sub(r'\s+in "<unicode string>"(.*):\n.*\n.*', r"\1", str(error))
        fix = "correct or remove it"
        if not isinstance(error, ValueError):  # Dask names no file then.
            fix = "check its files and DASK_ variables, and quote keys such as ON, NO or 3"
        raise OptionError(
            f"Dask cannot read its config: {' '.join(reason.split())}; {fix}"
        ) from None


def section() -> dict[str, Any]:
    load()
    import dask.config

    in_force = dask.config.get("rig", None) or {}
    if not isinstance(in_force, Mapping):
        raise OptionError("Dask's config key 'rig' must hold option names; write a mapping")
    written = [*_in_files(), *_in_variables()] if in_force else []
    found = {}
    for key, value in in_force.items():
        name = canonical(str(key))
        sources = [text for option, text in written if option == name]
        # As for the flag, a number in this variable is an index, and none is a choice.
        if name == "gpus" and was_made_from(value, os.environ.get("DASK_RIG__GPUS")):
            value = sources[-1]
        found[key] = as_typed(name, value, sources)
    return found


def with_names_as_typed(key: str) -> dict[str, Any]:
    """One of Dask's own mappings, where a name from a variable is also in its own case."""
    import dask.config

    configured = dict(dask.config.get(key))
    names = _variables(key)
    return {**configured, **{n: configured[n.lower()] for n in names if n.lower() in configured}}


def _in_files() -> Iterator[tuple[str | None, Any]]:
    """In Dask's order, in which the later wins."""
    import dask.config

    for place in map(Path, dask.config.paths):
        inside = (p for p in place.glob("*") if p.suffix.lower() in (".json", ".yaml", ".yml"))
        for path in sorted(inside) if os.path.isdir(place) else [place]:
            # One that has gone or been spoiled since Dask read it has nothing to add.
            with contextlib.suppress(OSError, ValueError):
                whole = read_as_text(source) if "rig" in (source := path.read_text()) else None
                if isinstance(whole, Mapping) and isinstance(whole.get("rig"), Mapping):
                    yield from ((canonical(str(key)), text) for key, text in whole["rig"].items())


def _variables(key: str) -> dict[str, str]:
    """Those under that key, by the rest of their names."""
    prefix = f"dask_{key.replace('.', '__')}__"
    ours = (n for n in os.environ if n.startswith("DASK_") and n.lower().startswith(prefix))
    return {name[len(prefix) :]: os.environ[name] for name in ours}


def _in_variables() -> Iterator[tuple[str | None, Any]]:
    from dask.config import interpret_value

    for variable, text in _variables("rig").items():
        key, _, name = variable.partition("__")
        if isinstance(unquoted := interpret_value(text), str):
            text = unquoted
        if not name or canonical(key) in NAMED:
            yield canonical(key), {name: text} if name else text
