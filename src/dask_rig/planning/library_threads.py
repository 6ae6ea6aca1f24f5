"""The variables that size the thread pools of the libraries that tasks call."""

import dataclasses
from collections.abc import Mapping

from dask_rig.options import Options
from dask_rig.planning.plans import Plan
from dask_rig.planning.records import Slot

# BLIS, numexpr, PyArrow and torch follow the first.
VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


def environment(options: Options, cores: int, task_threads: int) -> dict[str, str]:
    """Nothing by default: Dask's nanny then holds the first three to 1, and we hold Numba."""
    wanted = options.library_threads
    count = max(1, cores // max(1, task_threads)) if wanted == "auto" else wanted
    return {} if count is None else dict.fromkeys(VARIABLES, str(count))


def yielding_to(environ: Mapping[str, str], planned: Plan) -> Plan:
    """The plan, where the variables that the user has set stay as they are."""
    overruled: dict[str, str] = {}

    def settled(slot: Slot) -> Slot:
        ours = [n for n in VARIABLES if n in slot.env and n not in (slot.options.env or {})]
        theirs = {name: environ[name] for name in ours if environ.get(name)}
        overruled.update(theirs.items() - slot.env.items())
        return dataclasses.replace(slot, env={**slot.env, **theirs}) if theirs else slot

    slots, spare = tuple(map(settled, planned.slots)), tuple(map(settled, planned.spare))
    said = [
        f"{name}={value} in the environment wins over library_threads; unset it to use the option"
        for name, value in sorted(overruled.items())
    ]
    return dataclasses.replace(
        planned, slots=slots, spare=spare, warnings=(*planned.warnings, *said)
    )
