"""Telling a handover store, which registers as a worker, from a real one."""

from collections.abc import Mapping
from typing import Any

#: What a handover store registers with, as a worker's `extra`.
HANDOVER_STORE: Mapping[str, str] = {"rig_role": "handover-store"}


def is_handover_store(worker: Mapping[str, Any]) -> bool:
    """Takes `WorkerState.extra`, or a worker's entry in the scheduler's `identity`."""
    return HANDOVER_STORE.items() <= worker.items()
