"""Which tasks start workers, and with what. No I/O.

The tasks of a node that see the same GPUs form a group. Its first task starts all the
group's workers, on the cores and memory of them all.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Offer(NamedTuple):
    """What one task finds."""

    node: str
    gpus: Sequence[str]
    cpus: Sequence[int]
    cores: int
    #: What all the node's tasks have between them, where that is limited.
    node_cores: float
    node_memory: int


class Grant(NamedTuple):
    cpus: Sequence[int]
    cores: int
    memory: int
    #: Set if another group has taken some of the GPUs that this one sees.
    gpus: Sequence[str] | None


def assign(offers: Sequence[Offer]) -> list[Grant | None]:
    """By rank. None for a task that starts nothing."""
    nodes: defaultdict[str, defaultdict[frozenset[str], list[int]]]
    nodes = defaultdict(lambda: defaultdict(list))
    for rank, offer in enumerate(offers):
        nodes[offer.node][frozenset(offer.gpus)].append(rank)
    grants: list[Grant | None] = [None] * len(offers)
    for groups in nodes.values():
        taken: set[str] = set()
        working = []
        for seen, ranks in groups.items():
            own = [uuid for uuid in offers[ranks[0]].gpus if uuid not in taken]
            taken.update(own)
            if own or len(groups) == 1:
                working.append((ranks, None if len(own) == len(seen) else own))
        on_node = [offers[rank] for ranks, _ in working for rank in ranks]
        node_cores = min(len(_cpus(on_node)), *(offer.node_cores for offer in on_node))
        node_memory = min(offer.node_memory for offer in on_node)
        for ranks, gpus in working:
            group, part = [offers[rank] for rank in ranks], len(ranks) / len(on_node)
            cores = min(len(_cpus(group)), sum(offer.cores for offer in group), node_cores * part)
            grants[ranks[0]] = Grant(
                _cpus(group), max(1, int(cores)), int(node_memory * part), gpus
            )
    return grants


def _cpus(offers: Sequence[Offer]) -> list[int]:
    return sorted({cpu for offer in offers for cpu in offer.cpus})
