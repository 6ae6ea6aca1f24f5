"""Which workers a gang's ranks go on. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask_rig.machine import amd_masks


@dataclass(frozen=True)
class RankSlot:
    """Room for one rank: a physical GPU, a worker's share of one, or a worker of a CPU cluster."""

    #: The launcher. Its workers count as one host, since they share one set of devices.
    node: str
    hostname: str
    #: The first runs the rank. Any others share its GPU, and are held too.
    workers: tuple[str, ...]
    uuid: str | None = None
    #: Whether a worker's context shuts other processes out of the GPU.
    is_locked: bool = False
    #: How a mask names the GPU, where UUIDs are not needed. Not every AMD GPU has one.
    index: int | None = None
    is_amd: bool = False


def slots_of(
    workers: Mapping[str, Mapping[str, Any]],
    among: Collection[str] | None = None,
    is_sharing: bool = False,
) -> list[RankSlot]:
    """From each worker's introduction, by address. With any GPU, only GPUs count.

    Only the workers in `among` may run ranks. With `is_sharing`, each is a slot by itself.
    """
    among = workers if among is None else among
    users_of = defaultdict(list)
    for address, worker in workers.items():
        for gpu in worker["gpus"]:
            users_of[worker["hostname"], gpu["uuid"]].append((address, gpu))
    slots = {}
    for (hostname, _), users in users_of.items():
        users.sort(key=lambda user: (user[0] not in among, workers[user[0]]["launcher"]))
        address, gpu = users[0]
        if address in among:
            is_amd = gpu["vendor"] == "amd"
            by_index = all(workers[at]["masks_by_index"] for at, _ in users)
            slot = RankSlot(
                workers[address]["launcher"],
                hostname,
                tuple(at for at, _ in users),
                gpu["mask_name"],
                any(own["is_locked"] for _, own in users),
                gpu["index"] if is_amd or by_index else None,
                is_amd,
            )
            slots[slot] = gpu
    in_order = sorted(slots, key=lambda slot: (slot.node, slots[slot]["index"]))
    if not in_order:
        allowed = ((at, worker) for at, worker in workers.items() if at in among)
        return [RankSlot(w["launcher"], w["hostname"], (at,)) for at, w in allowed]
    chosen: dict[object, RankSlot] = {}
    for slot in in_order:
        if is_sharing:
            for at in (at for at in slot.workers if at in among):
                chosen.setdefault(at, replace(slot, workers=(at,)))
        else:
            # A process can use one slice only, so LOCAL_RANK could name no second one.
            chosen.setdefault(slot.node if slots[slot]["is_slice"] else slot, slot)
    return list(chosen.values())


def choose(slots: Sequence[RankSlot], held: Collection[str], size: int) -> list[RankSlot] | None:
    """Free slots in rank order, contiguous per host and on as few hosts as may be.

    Shares of a GPU that is in use are taken only when no GPU is used less.
    """
    is_taken = {slot: any(worker in held for worker in slot.workers) for slot in slots}
    in_use: Counter[object] = Counter(
        (slot.hostname, slot.uuid) for slot in slots if slot.uuid and is_taken[slot]
    )
    usable = [slot for slot in slots if not slot.is_locked and not is_taken[slot]]
    least = min((in_use[slot.hostname, slot.uuid] for slot in usable), default=0)
    free = defaultdict(list)
    for slot in usable:
        if in_use[slot.hostname, slot.uuid] == least:
            free[slot.node].append(slot)
    roomy = [group for group in free.values() if len(group) >= size]
    groups = [min(roomy, key=len)] if roomy else sorted(free.values(), key=len, reverse=True)
    chosen = [slot for group in groups for slot in group][:size]
    return chosen if len(chosen) == size else None


def uuid_mask(slots: Sequence[RankSlot], own: RankSlot) -> str:
    """The gang's GPUs on that slot's host, in a form that stays true if CUDA renumbers them."""
    return ",".join(str(slot.uuid) for slot in slots if slot.node == own.node)


def rank_environments(
    slots: Sequence[RankSlot], run_id: str, attempt: int, retries: int
) -> list[dict[str, str]]:
    """torchrun's variables, but for the master's address."""
    nodes = list(dict.fromkeys(slot.node for slot in slots))
    environments = []
    for rank, slot in enumerate(slots):
        local = [other for other in slots if other.node == slot.node]
        variables = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), len(slots)),
            "LOCAL_RANK": local.index(slot),
            "LOCAL_WORLD_SIZE": len(local),
            "GROUP_RANK": nodes.index(slot.node),
            "GROUP_WORLD_SIZE": len(nodes),
            "ROLE_NAME": "default",
            "TORCHELASTIC_RUN_ID": run_id,
            "TORCHELASTIC_RESTART_COUNT": attempt,
            "TORCHELASTIC_MAX_RESTARTS": retries,
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        # The same list for every rank of the host, so that LOCAL_RANK is its device.
        indices = ",".join(str(other.index) for other in local)
        if slot.is_amd:
            variables[amd_masks.ROCR] = indices
        elif slot.uuid:
            # DeepSpeed and vLLM call int() on the entries.
            by_index = all(other.index is not None for other in local)
            variables["CUDA_VISIBLE_DEVICES"] = indices if by_index else uuid_mask(slots, slot)
            variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        environments.append({name: str(value) for name, value in variables.items()})
    return environments
