"""Which of the waiting gangs may start, and what keeps each of the others. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dask_rig.gang import placement
from dask_rig.gang.placement import RankSlot
from dask_rig.planning.records import counted

_MOST_NAMED = 4


class GangRequest(NamedTuple):
    #: What other gangs' reasons call it.
    label: str
    #: None means all that there is.
    size: int | None
    #: The names, addresses or hosts that it may use. None means any.
    among: tuple[str, ...] | None = None
    #: Whether one worker's share of a GPU will do.
    is_sharing: bool = False
    #: Whether it waits for a GPU even where there is none yet, rather than take CPU workers.
    needs_gpu: bool = False


class Decision(NamedTuple):
    size: int | None
    #: Empty if it cannot start.
    slots: Sequence[RankSlot] = ()
    #: Why not.
    reason: str = ""
    #: What to do about it, if the cluster could not take it even when idle.
    fix: str | None = None
    #: Whether waiting is of no use.
    is_refused: bool = False


class _Candidates(NamedTuple):
    """The part of the cluster that one kind of request may use."""

    slots: list[RankSlot]
    usable: list[RankSlot]
    #: The entries of `among` that match no worker.
    missing: list[str]


def schedule(
    requests: Sequence[GangRequest],
    workers: Mapping[str, Mapping[str, Any]],
    holders: Mapping[str, str],
) -> Iterator[Decision]:
    """In order: one that has to wait keeps all that it could use from those behind it.

    `workers` has their introductions, each with its `name` and `host`, and `holders` the label
    of the gang that holds each. Both are by address.
    """
    holders = dict(holders)
    reserved: dict[str, str] = {}
    by_kind: dict[object, _Candidates] = {}
    first_in_line: dict[object, str] = {}
    for request in requests:
        if (kind := (request.among, request.is_sharing, request.needs_gpu)) not in by_kind:
            by_kind[kind] = _candidates_for(request, workers)
        candidates = by_kind[kind]
        size = request.size or (None if candidates.missing else len(candidates.slots) or None)
        if size is None or size > len(candidates.usable):
            yield _too_small(request, size, candidates, workers)
        elif kind in first_in_line:
            yield Decision(size, reason=f"it is behind {first_in_line[kind]}")
        elif chosen := placement.choose(candidates.usable, {*holders, *reserved}, size):
            holders.update((at, request.label) for slot in chosen for at in slot.workers)
            yield Decision(size, chosen)
        else:
            yield Decision(
                size, reason=_why_blocked(request, size, candidates.usable, holders, reserved)
            )
            first_in_line[kind] = request.label
            reserved = {
                at: request.label for slot in candidates.usable for at in slot.workers
            } | reserved


def _candidates_for(request: GangRequest, workers: Mapping[str, Mapping[str, Any]]) -> _Candidates:
    known_as = {
        address: {address, address.partition("://")[2], w["name"], w["host"], w["hostname"]}
        for address, w in (workers.items() if request.among else ())
    }
    wanted = set(request.among or ())
    among = {at for at, names in known_as.items() if names & wanted} if wanted else None
    slots = placement.slots_of(workers, among, request.is_sharing)
    slots = [slot for slot in slots if slot.uuid or not request.needs_gpu]
    missing = sorted(wanted.difference(*known_as.values()))
    return _Candidates(slots, [slot for slot in slots if not slot.is_locked], missing)


def _too_small(
    request: GangRequest,
    size: int | None,
    candidates: _Candidates,
    workers: Mapping[str, Mapping[str, Any]],
) -> Decision:
    if size and size <= len(candidates.slots):
        host = next(slot.hostname for slot in candidates.slots if slot.is_locked)
        reason = (
            f"a GPU of {host} is in exclusive-process mode and its worker holds the context, "
            "so no rank can use it"
        )
        fix = "start the workers with create_cuda_context=False (--no-create-cuda-context)"
        return Decision(size, reason=reason, fix=fix, is_refused=True)
    if candidates.missing:
        names = listed([worker["name"] for worker in workers.values()]) or "none yet"
        reason = f"no worker has the name, address or host {listed(candidates.missing)}"
        return Decision(
            size, reason=reason, fix=f"the names are {names}; fix workers, or raise wait"
        )
    where = "the workers that it names have" if request.among else "the cluster has"
    reason = f"{where} {counted(len(candidates.usable), _unit(request, candidates.slots))} for it"
    fix = "lower size, add workers, or raise wait"
    reason += ", and ranks cannot share one" * bool(candidates.usable)
    return Decision(size, reason=reason, fix=fix)


def _why_blocked(
    request: GangRequest,
    size: int,
    slots: Sequence[RankSlot],
    holders: Mapping[str, str],
    reserved: Mapping[str, str],
) -> str:
    addresses = [at for slot in slots for at in slot.workers]
    free = sum(not any(at in holders for at in slot.workers) for slot in slots)
    if free >= size:
        return f"it is behind {listed([reserved[at] for at in addresses if at in reserved])}"
    others = listed([holders[at] for at in addresses if at in holders])
    needed = counted(size, _unit(request, slots))
    return f"it needs {needed}, with {free} free and the rest held by {others}"


def _unit(request: GangRequest, slots: Sequence[RankSlot]) -> str:
    if not (request.needs_gpu or (slots and slots[0].uuid)):
        return "dask-rig worker"
    return "GPU worker" if request.is_sharing else "GPU"


def listed(names: Collection[str]) -> str:
    distinct = sorted(set(names))
    more = len(distinct) - _MOST_NAMED
    return ", ".join(distinct[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
