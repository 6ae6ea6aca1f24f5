"""Giving an option its value as it was typed.

YAML, JSON and Dask's variables guess a value's type before anyone knows what it is for: `8.10`
becomes 8.1, `OFF` False and `0,1` a tuple. So the source is also read as plain text, and that text
replaces each value that was made from it.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dask_rig.errors import OptionError
from dask_rig.options import values
from dask_rig.options.declarations import DECLARATIONS
from dask_rig.options.names import canonical

#: The options whose keys are the user's own names.
NAMED = ("env", "resources")


def read_as_text(source: str) -> Any:
    """With every scalar a string, or None if it is no YAML. JSON and most Python literals are."""
    import yaml

    class Loader(yaml.SafeLoader):
        yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012

    with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
        return yaml.load(source, Loader)
    return None


def as_typed(name: str | None, value: Any, sources: Sequence[Any]) -> Any:
    """`sources` is what was written for that option, as text, in the order in which it was read."""
    if name is None or value is None or not sources:
        return value
    last = sources[-1]
    if name == "workers":
        return _workers(value, _structure(last))
    if name in NAMED and isinstance(value, Mapping):
        return _named(name, value, sources)
    parse = DECLARATIONS[name].parse
    takes_objects = parse in (values.anything, values.mapping) and not name.endswith("_argv")
    # A bare number of GPUs stays one, to be refused as it is in Python.
    if takes_objects or (name == "gpus" and not isinstance(value, list | tuple)):
        return value
    readings = [last] if was_made_from(value, last) else []
    if isinstance(value, list | tuple):
        texts = _structure(last)
        texts = texts if isinstance(texts, list) and len(texts) == len(value) else value
        readings.insert(
            0, [t if was_made_from(v, t) else v for v, t in zip(value, texts, strict=True)]
        )
    # The guess is last, for what only it can read: 1:30:00 is a time in YAML.
    for reading in (*readings, value):
        with contextlib.suppress(ValueError):
            parse(reading)
            return reading
    return readings[-1] if readings else value


def _structure(source: Any) -> Any:
    """A variable holds a whole list or mapping as one string."""
    return read_as_text(source) if isinstance(source, str) else source


def was_made_from(value: Any, text: Any) -> bool:
    """Otherwise the program has set it since."""
    import yaml
    from dask.config import interpret_value

    for read in (str, interpret_value, yaml.safe_load) if isinstance(text, str) else ():
        with contextlib.suppress(yaml.YAMLError, ValueError, TypeError, RecursionError):
            if repr(read(text)) == repr(value):  # To which 1, 1.0 and True differ.
                return True
    return False


def _named(option: str, in_force: Mapping[Any, Any], sources: Sequence[Any]) -> dict[Any, Any]:
    mappings = (own for own in map(_structure, sources) if isinstance(own, Mapping))
    written = [(name, text) for own in mappings for name, text in own.items()]
    kept: set[int] = set()
    changed = {}
    for key, value in in_force.items():
        texts = {(name, n): text for n, (name, text) in enumerate(written) if _has_key(name, key)}
        if isinstance(value, list | dict) and any(not isinstance(t, str) for t in texts.values()):
            raise OptionError(
                f"bad {option}: the value of {key} was read as a collection; quote it"
            )
        # Dask nests a name such as DASK_ARRAY__X.
        is_nested = isinstance(value, dict) and any(re.search(r"__|\.", name) for name, _ in texts)
        if is_nested or any(was_made_from(value, text) for text in texts.values()):
            kept.update(n for _, n in texts)
        else:
            changed[key] = value
    return {**dict(written[n] for n in sorted(kept)), **changed}


def _has_key(name: str, key: Any) -> bool:
    """Dask lowers the case of a variable's name, and does not tell dashes from underscores."""
    if not isinstance(key, str):
        return was_made_from(key, name)
    forms = name, re.split(r"__|\.", name.lower())[0]
    return key.replace("-", "_") in (form.replace("-", "_") for form in forms)


def _workers(value: Any, texts: Any) -> Any:
    def entry(own: Any, text: Any) -> Any:
        if not (isinstance(own, Mapping) and isinstance(text, Mapping)):
            return own
        return {k: as_typed(canonical(str(k)), v, [text.get(k)]) for k, v in own.items()}

    def spec(parts: Any, text: Any) -> Any:
        if not (isinstance(parts, Mapping) and isinstance(text, Mapping)):
            return parts
        return {key: entry(part, text.get(key)) for key, part in parts.items()}

    if isinstance(value, str):
        texts = read_as_text(value)
        with contextlib.suppress(ValueError, RecursionError):  # The parser says what is wrong.
            value = json.loads(value)
    if isinstance(value, Mapping) and isinstance(texts, Mapping):
        return {label: spec(parts, texts.get(str(label))) for label, parts in value.items()}
    if isinstance(value, list | tuple) and isinstance(texts, list) and len(texts) == len(value):
        return list(map(entry, value, texts))
    return value
