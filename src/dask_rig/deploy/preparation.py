"""The steps that every entry point takes before it starts anything."""

import inspect
import logging
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from dask_rig.errors import OptionError, RigWarning
from dask_rig.machine import Machine, probe
from dask_rig.machine.limits import within_totals
from dask_rig.machine.packages import refuse_missing_packages
from dask_rig.options import Options, resolve
from dask_rig.planning import Plan, plan

logger = logging.getLogger("dask_rig")


def prepare(
    given: Mapping[str, Any],
    defaults: Mapping[str, Any],
    check: Callable[[Machine, Options], None],
    scalable: bool = False,
    machine: Machine | None = None,
) -> tuple[Options, Plan]:
    """Resolve, probe and plan, and say what the user should know about the plan."""
    keywords = dict(given)
    if keywords.pop("processes", None) not in (None, True):
        raise OptionError(
            "each dask-rig worker is a process; drop processes=False, or use "
            "distributed.LocalCluster for workers in threads"
        )
    options = resolve(keywords, defaults)
    machine = within_totals(machine or probe(), options)
    check(machine, options)
    planned = plan(machine, options, scalable=scalable)
    for slot in (*planned.slots, *planned.spare):
        refuse_missing_packages(slot.options, bool(slot.gpus))
    for note in planned.notes:
        logger.info("%s", note)
    for warning in planned.warnings:
        warn(warning)
    return options, planned


def warn(message: str) -> None:
    """Attributed to the user's own line."""
    package = os.path.dirname(os.path.dirname(__file__))
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RigWarning, stacklevel=level)
