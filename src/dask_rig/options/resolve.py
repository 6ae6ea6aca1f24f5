"""Keywords, Dask's config and an entry point's defaults, merged into one Options."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from dask_rig.errors import OptionError, UnknownOptionError, nearest
from dask_rig.options import config
from dask_rig.options.conflicts import refuse_conflicts
from dask_rig.options.declarations import DECLARATIONS, Options
from dask_rig.options.names import CANONICAL, advice
from dask_rig.options.names import canonical as canonical
from dask_rig.options.spelling import as_typed

CONFIG_VERSION = 1

_DASK_CUDA_KEYS = {"jit_unspill": "jit-unspill", "shared_filesystem": "jit-unspill-shared-fs"}

# Parameters of distributed.Worker that the launcher fills in itself.
_RESERVED = {"self", "scheduler_ip", "scheduler_port", "http_prefix", "handlers"}


def resolve(given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Options:
    """What was given wins over the config, which wins over the defaults."""
    options = Options(**merged(given, defaults))
    refuse_conflicts(options)
    return options


def merged(given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The values that `resolve` would parse, as they were written, by their own names."""
    return {**(defaults or {}), **_from_config(), **_as_fields(given)}


def from_keywords(base: Options | Mapping[str, Any] | None, keywords: Mapping[str, Any]) -> Options:
    """Like resolve, but without reading the config."""
    if not isinstance(base, Options):
        base = Options(**_as_fields(base or {}))
    options = dataclasses.replace(base, **_as_fields(keywords)) if keywords else base
    refuse_conflicts(options)
    return options


def with_overrides(options: Options, overrides: Mapping[str, Any]) -> Options:
    """The options of one entry of `workers`. Mappings merge; other values replace."""
    changes = _as_fields(overrides, options.worker_class)
    for name in changes:
        if not DECLARATIONS[name].per_worker:
            raise OptionError(f"{name} applies to the whole host; move it out of workers=[...]")
    own = Options(**changes)
    for name in changes:
        shared, value = getattr(options, name), getattr(own, name)
        both_map = isinstance(shared, Mapping) and isinstance(value, Mapping)
        changes[name] = {**shared, **value} if both_map else value
    own = dataclasses.replace(options, **changes)
    refuse_conflicts(own)
    return own


def _by_canonical_name(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The known options that were given a value, and whatever is unknown."""
    known: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    unknown = {}
    for key, value in given.items():
        name = canonical(str(key))
        if name is None:
            unknown[str(key)] = value
        elif value is not None or DECLARATIONS[name].none_is_off:
            if name in known and str(known[name]) != str(value):
                raise OptionError(f"{spelled[name]} and {key} are the same option; give only one")
            known[name], spelled[name] = value, key
    return known, unknown


def _as_fields(given: Mapping[str, Any], worker_class: Any = None) -> dict[str, Any]:
    known, unknown = _by_canonical_name(given)
    if isinstance(known.get("workers"), str):
        known["workers"] = as_typed("workers", known["workers"], [known["workers"]])
    if unknown:
        named, takes_more = _worker_parameters(known.get("worker_class", worker_class))
        valid = [*CANONICAL, *named]
        for key in unknown.keys() - named:
            if not takes_more or nearest(key[:80], valid, cutoff=0.8):
                raise UnknownOptionError(f"unknown option {key[:80]!r}; {advice(key, valid)}")
        known["worker_kwargs"] = {**known.get("worker_kwargs", {}), **unknown}
    return known


def _worker_parameters(worker_class: Any) -> tuple[set[str], bool]:
    """The keywords that the worker class names, and whether a custom one takes others."""
    from distributed import Worker

    own_classes = worker_class.__mro__ if isinstance(worker_class, type) else ()
    named: set[str] = set()
    takes_more = isinstance(worker_class, str)
    for cls in {*own_classes, *Worker.__mro__}:
        if inspect.isfunction(init := vars(cls).get("__init__")):
            arguments = inspect.getfullargspec(init)
            named.update(arguments.args, arguments.kwonlyargs)
            takes_more |= bool(arguments.varkw) and not cls.__module__.startswith("distributed.")
    return named - _RESERVED, takes_more


def _from_config() -> dict[str, Any]:
    section = config.section()
    import dask.config

    version = section.pop("version", CONFIG_VERSION)
    if version not in (CONFIG_VERSION, str(CONFIG_VERSION)):
        raise OptionError(
            f"Dask's config has rig.version {version}, and this dask-rig reads version "
            f"{CONFIG_VERSION}; upgrade dask-rig"
        )
    known, unknown = _by_canonical_name(section)
    for name, key in _DASK_CUDA_KEYS.items():
        if (value := dask.config.get(key, None)) is not None:
            known.setdefault(name, value)
    for key in unknown:
        fix = advice(key, CANONICAL, lambda name: repr(f"rig.{name.replace('_', '-')}"))
        raise UnknownOptionError(f"unknown key 'rig.{key}' in Dask's config; {fix}")
    try:
        Options(**known)
    except OptionError as error:
        raise OptionError(f"in Dask's config (rig.* or DASK_RIG__*): {error}") from None
    return known
