"""Each worker's name and ports."""

import itertools
from collections import Counter
from collections.abc import Sequence

from dask_rig.errors import OptionError
from dask_rig.options import Options
from dask_rig.planning.placement import Placement
from dask_rig.planning.records import Name, counted

Ports = tuple[int, ...]


def names(placements: Sequence[Placement], options: Options, starting: int) -> list[Name]:
    """Names for the placements, of which the first `starting` start now."""
    cpu_numbers = itertools.count()
    labels = [
        "gpu" + "+".join(gpu.label for gpu in placement.gpus)
        if placement.gpus
        else f"cpu{next(cpu_numbers)}"
        for placement in placements
    ]
    uses, seen = Counter(labels), Counter[str]()
    chosen: list[Name] = []
    for position, (placement, label) in enumerate(zip(placements, labels, strict=True)):
        name = placement.options.name
        if name is None:
            name = f"{label}-{seen[label]}" if uses[label] > 1 else label
        elif name == options.name and (starting > 1 or position > 0):
            name = f"{name}-{position}"
        seen[label] += 1
        chosen.append(name)
    for name, count in Counter(chosen).items():
        if count > 1:
            raise OptionError(f"{count} workers would be named {name!r}; give each its own name")
    return chosen


def assign_ports(placements: Sequence[Placement]) -> list[tuple[Ports, Ports]]:
    """Each placement's worker and nanny ports. No port goes to two, even where ranges overlap."""
    pools = [
        (
            placement.options.worker_port or (),
            (placement.options.nanny and placement.options.nanny_port) or (),
        )
        for placement in placements
    ]
    servers = sorted(
        ((position, kind) for position, pair in enumerate(pools) for kind in (0, 1) if pair[kind]),
        key=lambda server: len(pools[server[0]][server[1]]),
    )
    ranges = {pool: iter(pool) for pair in pools for pool in pair}
    remaining = {(position, kind): ranges[pools[position][kind]] for position, kind in servers}
    assigned: list[tuple[list[int], list[int]]] = [([], []) for _ in placements]
    taken: set[int] = set()
    while remaining:
        for (position, kind), ports in list(remaining.items()):
            port = next((port for port in ports if port not in taken), None)
            if port is not None:
                taken.add(port)
                assigned[position][kind].append(port)
            elif assigned[position][kind]:
                del remaining[position, kind]
            else:
                first = pools[position][kind][0]
                raise OptionError(
                    f"{('worker_port', 'nanny_port')[kind]} has too few ports for "
                    f"{counted(len(placements), 'worker')}; give a range, as in "
                    f"{first}:{first + len(servers) - 1}"
                )
    return [(tuple(worker), tuple(nanny)) for worker, nanny in assigned]
