"""Raising the adaptive target, until gangs are a part of the extension."""

from collections.abc import Callable
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Scheduler


def raise_adaptive_target(scheduler: Scheduler, floor: Callable[[float], int]) -> None:
    """To the workers that `floor` wants, given the seconds in which work should be done."""
    usual = scheduler.adaptive_target

    def raised(target_duration: Any = None) -> int:
        duration = target_duration or dask.config.get("distributed.adaptive.target-duration")
        return int(max(usual(target_duration=target_duration), floor(parse_timedelta(duration))))

    # Kubernetes' operator has a handler of its own, which turns the method's answer into pods.
    if scheduler.handlers["adaptive_target"] == usual:
        scheduler.handlers["adaptive_target"] = raised
    vars(scheduler)["adaptive_target"] = raised
