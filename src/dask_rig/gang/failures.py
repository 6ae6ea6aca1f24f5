"""How an attempt at a gang can end without results, in the scheduler."""

from typing import Any


class Failure(Exception):
    def __init__(self, message: str, can_retry: bool = False, **details: Any) -> None:
        super().__init__(message)
        self.can_retry, self.details = can_retry, {"message": message, **details}


class Interruption(Failure):
    """A notice ended a gang that is written for that, through no fault of its own."""


class NotStarted(Exception):
    """A notice came, or a worker was lost, before the function was called."""
