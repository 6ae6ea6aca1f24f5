"""What a look-up of one of the script's names needs of distributed's insides."""

from typing import Any

from dask.typing import Key
from distributed import Client, Scheduler
from distributed.utils import thread_state  # type: ignore[attr-defined]


def running_task() -> tuple[Key, float] | None:
    """Its key and start, so different for each run. None in a thread that runs no task."""
    started = getattr(thread_state, "start_time", None)
    return None if started is None else (thread_state.key, started)


def is_subscribed(client: Client, topic: str) -> bool:
    return topic in client._event_handlers


def subscribers(scheduler: Scheduler, topic: str) -> set[str]:
    """The ids of those clients that are still connected."""
    return scheduler._broker._topics[topic].subscribers & scheduler.client_comms.keys()


def send_event(scheduler: Scheduler, client: str, topic: str, message: Any) -> None:
    """To one subscriber, and not to the scheduler's log."""
    scheduler.client_send(client, {"op": "event", "topic": topic, "event": (0, message)})
