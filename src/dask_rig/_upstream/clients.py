"""What a look-up of one of the script's names needs of distributed's insides.

It does not import distributed, which a task's child process may never need.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dask.typing import Key
    from distributed import Client, Scheduler


def running_task() -> tuple[Key, float] | None:
    """Its key and start, so different for each run. None in a thread that runs no task."""
    state: Any = getattr(sys.modules.get("distributed.utils"), "thread_state", None)
    started = getattr(state, "start_time", None)
    return None if started is None else (state.key, started)


def may_skip_cloudpickle(value: Any) -> bool:
    """Whether Dask sends it with plain pickle when it is large, whatever it holds."""
    is_plain = sys.modules["distributed.protocol.pickle"]._always_use_pickle_for
    return not isinstance(value, str | bytes) and bool(is_plain(value))


def is_subscribed(client: Client, topic: str) -> bool:
    return topic in client._event_handlers


def subscribers(scheduler: Scheduler, topic: str) -> set[str]:
    """The ids of those clients that are still connected."""
    return scheduler._broker._topics[topic].subscribers & scheduler.client_comms.keys()


def send_event(scheduler: Scheduler, client: str, topic: str, message: Any) -> None:
    """To one subscriber, and not to the scheduler's log."""
    scheduler.client_send(client, {"op": "event", "topic": topic, "event": (0, message)})
