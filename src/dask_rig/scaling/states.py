"""The lives of a fleet and of its groups."""

import enum


class FleetState(enum.Enum):
    STARTING = "its cluster waits for the first workers, and will raise any failure itself"
    START_FAILED = "that failure is about to be raised, so a replacement would be wasted"
    RUNNING = "no start has failed since the last success"
    FAILING = "one has, so the next success ends the back-off"
    CLOSED = "it starts nothing more"


STARTING, START_FAILED, RUNNING, FAILING, CLOSED = FleetState

# The cluster begins and ends its wait; a group fails or is ready; the user scales again.
_EVENTS = ("wait", "waited", "failed", "ready", "reset", "close")
FLEET_MOVES = {
    state: {event: to for event, to in zip(_EVENTS, row, strict=True) if to is not None}
    for state, row in {
        STARTING: (None, RUNNING, START_FAILED, STARTING, STARTING, CLOSED),
        START_FAILED: (None, FAILING, START_FAILED, START_FAILED, STARTING, CLOSED),
        RUNNING: (STARTING, None, FAILING, RUNNING, RUNNING, CLOSED),
        FAILING: (START_FAILED, None, FAILING, RUNNING, RUNNING, CLOSED),
        CLOSED: (CLOSED,) * len(_EVENTS),
    }.items()
}


class GroupState(enum.Enum):
    """Always in this order, though a group may skip the second."""

    STAYING = "it counts toward the size that is wanted"
    LEAVING = "it is handing over, or its loss is being explained"
    STOPPING = "its provider has been told to end it"
