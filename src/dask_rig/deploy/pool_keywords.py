"""Reading `pools=`: the keywords of each pool, which are its own over those of its cluster."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from dask_rig.errors import OptionError, UnknownOptionError, nearest
from dask_rig.options import values
from dask_rig.options.declarations import Use, names_for
from dask_rig.options.resolve import canonical
from dask_rig.scaling.policy import ScalingTarget
from dask_rig.scaling.pools import UNNAMED, Limits

Pools = Mapping[str, Mapping[str, Any]]

_MOST_POOLS = 32
# How the workers reach the scheduler and each other.
_SHARED_OPTIONS = {*names_for(Use.CONNECT), *names_for(Use.UCX), "protocol", "pools"}
group_count = values.whole_number(0, 10**7)


def keywords_by_pool(
    pools: Pools | None,
    given: Mapping[str, Any],
    of_cluster: Collection[str],
    respell: Callable[[str], str] = str,
) -> dict[str, dict[str, Any]]:
    """`of_cluster` cannot differ between pools. `respell` gives keywords' usual names."""
    if pools is None:
        return {UNNAMED: dict(given)}
    if not isinstance(pools, Mapping) or not 0 < len(pools) <= _MOST_POOLS:
        raise OptionError(
            f"pools must map 1 to {_MOST_POOLS} names to their keywords, as in "
            "{'gpu': {...}, 'cpu': {...}}"
        )
    if len(pools) > 1 and given.get("n_workers"):
        raise OptionError("n_workers does not say which pool should have them; give it in a pool")
    found = {}
    for name, own in pools.items():
        _check_name(name, pools)
        with naming_pool(name):
            found[name] = _inherit(given, {} if own is None else own, of_cluster, respell)
    return found


def _check_name(name: object, names: Collection[str]) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]{0,31}", name, re.ASCII)):
        raise OptionError(
            f"bad pool name {name!r:.80}: expected a letter, and then up to 31 letters, digits, "
            "hyphens or underscores"
        )
    other, _, number = name.rpartition("-")
    if number.isdigit() and other in names:
        raise OptionError(
            f"workers of the pools {other} and {name} would have the same names; rename one"
        )


def _inherit(
    given: Mapping[str, Any],
    own: object,
    of_cluster: Collection[str],
    respell: Callable[[str], str],
) -> dict[str, Any]:
    if not isinstance(own, Mapping) or not all(isinstance(name, str) for name in own):
        raise OptionError(f"expected a mapping of keywords to values, not {type(own).__name__}")
    for name in own:
        if name in of_cluster or (canonical(name) or name) in _SHARED_OPTIONS:
            raise OptionError(f"{name} is for the whole cluster; move it out of the pool")

    def meaning(name: str) -> str:
        """A keyword may be spelled in one way for the cluster, and in another for the pool."""
        # A cluster's n_workers is a total, but the option of that name is for one host.
        return f"total {name}" if name == "n_workers" else canonical(name) or respell(name)

    inherited = {meaning(name): value for name, value in given.items()}
    replaced = set(map(meaning, own))
    keywords = {name: value for name, value in given.items() if meaning(name) not in replaced}
    for name, value in own.items():
        shared = inherited.get(meaning(name))
        both_map = isinstance(shared, Mapping) and isinstance(value, Mapping)
        keywords[name] = {**shared, **value} if both_map else value  # type: ignore[dict-item]
    return keywords


@contextlib.contextmanager
def naming_pool(name: str) -> Iterator[None]:
    """An error in the options says which pool it is about."""
    try:
        yield
    except OptionError as error:
        if name == UNNAMED:
            raise
        raise type(error)(f"in the pool {name}: {error}") from None


def take_limits(given: dict[str, Any], unit: str) -> Limits:
    """Removes keywords such as min_jobs and max_jobs."""
    names = (f"min_{unit}", f"max_{unit}")
    least, most = (values.checked(name, group_count, given.pop(name, None)) for name in names)
    for name in given:
        is_limit = re.fullmatch(r"(min|max)(imum)?([_-]?(jobs?|vms?|workers?))?", name)
        if is_limit or nearest(name, names, cutoff=0.85):
            raise UnknownOptionError(
                f"unknown option {name!r}; the limits are {' and '.join(names)}"
            )
    if most is not None and (least or 0) > most:
        raise OptionError(f"{names[0]}={least} is above {names[1]}={most}; swap them")
    return Limits(ScalingTarget(groups=least), ScalingTarget(groups=most))
