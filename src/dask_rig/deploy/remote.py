"""Options for workers on hosts that we have not seen: checked here, and parsed again there."""

import inspect
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from dask_rig.errors import OptionError, UnknownOptionError, nearest
from dask_rig.machine import Gpu, Machine
from dask_rig.options import DECLARATIONS, Options
from dask_rig.options.declarations import Use, names_for
from dask_rig.options.resolve import canonical, from_keywords, merged, with_overrides

WORKER_MODULE = "dask_rig.cli.worker"
# Dask serves a worker's metrics over plain HTTP, with or without its dashboard.
REMOTE_DEFAULTS = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
# These name this program's own client, account or keys, or have been sent as options.
_NOT_FORWARDED = (
    *("rig", "scheduler", "shuffle", "scheduler-address", "scheduler_address", "cloudprovider"),
    *(f"distributed.comm.tls.{role}" for role in ("client", "scheduler", "worker")),
)


def remote_options(
    given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> tuple[Options, dict[str, Any]]:
    """The options, and the same as written, with paths still relative to the other host."""
    written = merged(given, {**REMOTE_DEFAULTS, **(defaults or {})})
    options = from_keywords(written, {})
    each = [with_overrides(options, entry) for entry in options.workers or ()]
    if any(own.name is not None for own in (options, *each)):
        raise OptionError("these workers are named after their cluster; give that a name instead")
    if options.n_workers == 0:
        raise OptionError("0 workers on each host leaves none; give a positive number, or auto")
    return options, {name: written[name] for name in written if name not in names_for(Use.SETTLED)}


def forwarded_config() -> dict[str, Any]:
    """Dask's config, less its defaults, which would replace what the hosts' own files say."""
    import dask.config

    def changed(now: Mapping[str, Any], usual: object, path: str) -> dict[str, Any]:
        usual = usual if isinstance(usual, Mapping) else {}
        return {
            key: changed(value, usual.get(key), f"{path}{key}.")
            if isinstance(value, dict)
            else value
            for key, value in now.items()
            if f"{path}{key}" not in _NOT_FORWARDED and (key not in usual or usual[key] != value)
        }

    return changed(dask.config.config, dask.config.merge(*dask.config.defaults), "")


def without_launcher_class(worker_class: type | str | None) -> dict[str, Any]:
    """Stock clusters take the class that launches workers, which here is always ours."""
    name = getattr(worker_class, "__name__", str(worker_class)).rpartition(".")[2]
    is_launcher = worker_class is None or name in ("Nanny", "RigWorker", "CUDAWorker")
    return {} if is_launcher else {"worker_class": worker_class}


def keywords_of(classes: Iterable[type]) -> set[str]:
    """What their constructors name."""
    constructors = filter(inspect.isfunction, (vars(cls).get("__init__") for cls in classes))
    specs = map(inspect.getfullargspec, constructors)
    return {name for spec in specs for name in (*spec.args[1:], *spec.kwonlyargs)}


def refuse_near_misses(names: Iterable[str], stock_names: Collection[str]) -> None:
    """Or a slip in a keyword of the queue or the cloud would be taken for one of our options."""
    for name in names:
        close = nearest(name, [*stock_names, *DECLARATIONS], cutoff=0.8)
        if canonical(name) is None and close in stock_names and close != name:
            raise UnknownOptionError(f"unknown option {name!r}; did you mean {close!r}?")


def wants_gpus(options: Options) -> bool:
    named = options.gpus not in (None, "none")
    return bool(named or options.workers_per_gpu or options.gpus_per_worker)


def hypothetical_machine(cores: int, memory: int, gpus: int) -> Machine:
    """For finding out, before a host is asked for, how many workers the options make."""
    cards = (Gpu(index=n, uuid=f"GPU-{n:08}", memory=2**44) for n in range(gpus))
    return Machine(cpus=tuple(range(cores)), memory=memory, gpus=tuple(cards))


def with_job_variables(path: str) -> str:
    """Fills in ${NAME}, and $NAME where it is a whole part, as in /scratch/$USER.

    Node-local scratch has no other name. Any other dollar sign is just text.
    """

    def value_of(match: re.Match[str]) -> str:
        return os.environ.get(match[1] or match[2], match[0])

    return re.sub(r"\$\{(\w+)\}|(?<![^/])\$(\w+)(?![^/])", value_of, path)
