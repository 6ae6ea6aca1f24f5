"""Every private name of dask-jobqueue that dask-rig relies on.

The tests that read and submit job scripts fail when one of them changes.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any


def calling_through(call: Callable[[Sequence[str], bool], Awaitable[str]]) -> type:
    """A class to put in front of a Job. `call` takes a command, and whether it is for a shell."""

    class Calls:
        @staticmethod
        async def _call(cmd: Sequence[str], *, shell: bool = False) -> str:
            return await call(cmd, shell)

    return Calls


def prologue_of(job: Any) -> list[str]:
    return list(filter(None, job._job_script_prologue or ()))


def set_command(job: Any, text: str) -> None:
    job._command_template = text
