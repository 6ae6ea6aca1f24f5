"""The stacks of a gang's ranks as text, in which the odd one stands out. No I/O."""

import itertools
import textwrap
from collections.abc import Sequence

from dask_rig.gang.queue import listed
from dask_rig.process.stacks import grouped


def describe(stacks: Sequence[str], hosts: Sequence[str]) -> str:
    """Both are by rank."""
    parts = []
    for ranks in grouped(stacks):
        who = f"Rank {ranks[0]}" if len(ranks) == 1 else f"Ranks {_as_ranges(ranks)}"
        where = listed([hosts[rank] for rank in ranks])
        stack = textwrap.indent(textwrap.dedent(stacks[ranks[0]]), "  ")
        parts.append(f"{who} of {len(stacks)}, on {where}:\n{stack}")
    return "\n\n".join(parts)


def _as_ranges(numbers: Sequence[int]) -> str:
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ranges = [[number for _, number in run] for _, run in runs]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ranges)
