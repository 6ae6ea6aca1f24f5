"""The `rig` section of Dask's config, with names and values as its files and variables have them.

Dask says what is in force, since a program may have changed it. Whatever is still as Dask read it
is read again, from where it was written.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dask_rig.errors import OptionError
from dask_rig.options.meaning import meant
from dask_rig.options.names import canonical
from dask_rig.options.spelling import Guess, as_guessed, as_typed, read_variable, read_yaml

#: The options whose keys are the user's own names.
_NAMED = ("env", "resources")


class _Written(NamedTuple):
    option: str | None
    tree: Any
    #: For one entry of a named option: its name, and the key that Dask files it under.
    name: str | None = None
    key: str | None = None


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
    if not in_force:
        return {}
    try:
        return _read_again(in_force)
    except RecursionError:
        raise OptionError(
            "Dask's config has a value under 'rig' that holds itself; remove that alias"
        ) from None


def _read_again(in_force: Mapping[str, Any]) -> dict[str, Any]:
    import dask.config

    files, variables = list(_sections_in_files()), _variables("rig")
    from_variables = dask.config.collect_env(variables).get("rig", {})
    as_read = dask.config.merge(*map(as_guessed, files), from_variables)
    written = [*(each for file in files for each in _in_file(file)), *_in_variables(variables)]
    return {key: _as_written(str(key), value, as_read, written) for key, value in in_force.items()}


def with_names_as_typed(key: str) -> dict[str, Any]:
    """One of Dask's own mappings, where a name from a variable is also in its own case."""
    import dask.config

    configured = dict(dask.config.get(key))
    names = (variable.split("__", key.count(".") + 1)[-1] for variable in _variables(key))
    return {**configured, **{n: configured[n.lower()] for n in names if n.lower() in configured}}


def _as_written(key: str, value: Any, as_read: dict[str, Any], written: list[_Written]) -> Any:
    option = canonical(key)
    own = [each for each in written if option and each.option == option]
    read = _entry(as_read, key)
    if option in _NAMED and isinstance(value, Mapping) and isinstance(read, Mapping):
        changed = {k: item for k, item in value.items() if not _same(item, _entry(read, str(k)))}
        kept = {_folded(str(k)) for k in value.keys() - changed.keys()}
        entries = {e.name: e.tree for e in own if e.key is not None and _folded(e.key) in kept}
        return {**meant(option, entries), **changed}
    # Dask merges a mapping from all its sources, so the last alone may not be all of it.
    is_whole = own and (not isinstance(value, Mapping) or _same(value, as_guessed(own[-1].tree)))
    return meant(option, own[-1].tree) if is_whole and _same(value, read) else value


def _folded(key: str) -> str:
    """Dask does not tell dashes from underscores."""
    return key.replace("-", "_")


def _entry(mapping: Mapping[Any, Any], key: str) -> Any:
    return next((mapping[own] for own in mapping if _folded(str(own)) == _folded(key)), ...)


def _same(one: Any, other: Any) -> bool:
    """To which 1, 1.0 and True differ."""
    return type(one) is type(other) and (repr(one) == repr(other) or bool(one == other))


def _sections_in_files() -> Iterator[Mapping[Any, Any]]:
    """In Dask's order, in which the later wins."""
    import dask.config
    import yaml

    for place in map(Path, dask.config.paths):
        inside = (p for p in place.glob("*") if p.suffix.lower() in (".json", ".yaml", ".yml"))
        for path in sorted(inside) if os.path.isdir(place) else [place]:
            # One that has gone or been spoiled since Dask read it has nothing to add.
            with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
                whole = read_yaml(text) if "rig" in (text := path.read_text()) else None
                if isinstance(whole, Mapping) and isinstance(whole.get("rig"), Mapping):
                    yield whole["rig"]


def _in_file(own: Mapping[Any, Any]) -> Iterator[_Written]:
    for key, tree in own.items():
        yield from _entries(canonical(as_typed(key)), tree)


def _entries(option: str | None, tree: Any) -> Iterator[_Written]:
    inner = tree.value if isinstance(tree, Guess) else tree
    if option in _NAMED and isinstance(inner, Mapping):
        yield from (_Written(option, inner[k], as_typed(k), str(as_guessed(k))) for k in inner)
    else:
        yield _Written(option, tree)


def _variables(key: str) -> dict[str, str]:
    prefix = f"dask_{key.replace('.', '__')}__"
    ours = (name for name in os.environ if name.startswith("DASK_"))
    return {name: os.environ[name] for name in ours if name.lower().startswith(prefix)}


def _in_variables(variables: Mapping[str, str]) -> Iterator[_Written]:
    for variable, text in variables.items():
        _, key, *rest = variable.split("__", 2)
        option, tree = canonical(key), read_variable(text)
        if rest and option in _NAMED:
            yield _Written(option, tree, rest[0], re.split(r"__|\.", rest[0].lower())[0])
        elif option == "gpus" and isinstance(tree, Guess):
            # As for the flag, a number is an index and none is a choice.
            yield _Written(option, text)
        elif not rest:
            yield from _entries(option, tree)
