"""What a cluster is working on, and what has recently ended, as entries for any view.

Any client can publish an activity, so a field of an unexpected type is ignored.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dask.utils import format_bytes, format_time

from dask_rig.monitor.status import Status
from dask_rig.monitor.wording import first_line, span
from dask_rig.planning.records import counted

_MOST_OF_A_KIND = 10


class Detail(NamedTuple):
    #: The same from one update to the next, so that a page can keep it open.
    key: str
    summary: str
    lines: list[str]


class Entry(NamedTuple):
    text: str
    #: How much is done, from 0 to 1.
    fraction: float | None = None
    details: Sequence[Detail] = ()
    #: These two are for work that has ended.
    outcome: str = ""
    age: str = ""


def running(status: Status) -> Iterator[Entry]:
    """Work that is under way, or that waits to start."""
    # A worker goes on naming its gang until its next heartbeat.
    over = [each.get("id") for each in _ended(status)]
    for gang in (each for each in status["gangs"] if each["id"] not in over):
        retry = f", retry {gang['attempt']}" if gang["attempt"] else ""
        yield Entry(
            f"Gang {gang['name']} ({gang['id'][:8]}): {counted(gang['size'], 'rank')}, "
            f"running for {format_time(gang['seconds'])}{retry}"
        )
    for kind, activities in status["activities"].items():
        listed = [each for each in activities if not each.get("outcome")]
        for each in listed[:_MOST_OF_A_KIND]:
            yield Entry(first_line(each["text"]), _fraction(each), list(_slow_calls(each)))
        if (more := len(listed) - _MOST_OF_A_KIND) > 0:
            yield Entry(f"... and {more} more {kind.replace('_', ' ')}")
    for store in status["parked"]:
        yield Entry(
            f"The handover store on {store['host']} holds {format_bytes(store['bytes'])} of "
            "results, until a worker joins to take them"
        )


def recent(status: Status) -> Iterator[Entry]:
    """The latest first."""
    for each in sorted(_ended(status), key=lambda each: -_number(each, "ended_at")):
        ended_at = _number(each, "ended_at")
        yield Entry(
            first_line(each["text"]),
            details=list(_retries_and_error(each)),
            outcome=str(each["outcome"]),
            age=f"{span(status['time'] - ended_at)} ago" if ended_at else "",
        )


def _ended(status: Status) -> list[dict[str, Any]]:
    kinds = status["activities"].values()
    return [each for listed in kinds for each in listed if each.get("outcome")]


def _fraction(activity: Mapping[str, Any]) -> float | None:
    total = _number(activity, "partitions")
    return _number(activity, "done") / total if total > 0 else None


def _slow_calls(activity: Mapping[str, Any]) -> Iterator[Detail]:
    calls = [each for each in _list(activity, "slow_calls") if isinstance(each, Mapping)]
    for call in sorted(calls, key=lambda each: -_number(each, "seconds"))[:_MOST_OF_A_KIND]:
        partition, seconds = call.get("partition"), _number(call, "seconds")
        yield Detail(
            f"{activity.get('name')} {partition}",
            f"Stack of the slow call for partition {partition}, now at {span(seconds)}",
            str(call.get("stack", "")).splitlines(),
        )


def _retries_and_error(activity: Mapping[str, Any]) -> Iterator[Detail]:
    if retries := _list(activity, "retries"):
        lines = [f"{number}. {first_line(why)}" for number, why in enumerate(retries, 1)]
        yield Detail(f"{activity.get('id')} retries", "The reason for each retry", lines)
    if len(lines := str(activity.get("error")).splitlines()) > 1:
        yield Detail(f"{activity.get('id')} error", "The whole error", lines)


def _number(fields: Mapping[str, Any], name: str) -> float:
    value = fields.get(name)
    return value if isinstance(value, int | float) and math.isfinite(value) else 0


def _list(fields: Mapping[str, Any], name: str) -> Sequence[Any]:
    value = fields.get(name)
    return value if isinstance(value, list | tuple) else ()
