"""The errors and warnings that dask-rig reports to its users."""

import logging
import os
import sys
from collections.abc import Iterable


class RigError(Exception):
    """A failure whose message is meant to be read without a traceback."""

    def __str__(self) -> str:
        return printable(super().__str__())


class OptionError(RigError, ValueError):
    """A request that cannot be met. Nothing has been started."""


class UnknownOptionError(OptionError, TypeError):
    """An unknown name. Also a TypeError, as for any unexpected keyword."""


class TransportError(OptionError, TypeError):
    """A UCX transport with another protocol. Also a TypeError, as in dask-cuda."""


class LaunchError(RigError, RuntimeError):
    """Workers could not be started or kept running."""


class DeviceMemoryError(MemoryError, RigError):
    """A task, or its inputs, did not fit on the GPU. The library's own error is the cause."""


class NoGpuError(RigError, RuntimeError):
    """A device value reached a process that cannot hold it."""


class DriverError(RigError, RuntimeError):
    """The CUDA driver refused a call."""


class LostValueError(RigError):
    """A stored result can no longer be read."""


class StepCrashError(RigError, RuntimeError):
    """A call of a step ended its process, or broke its CUDA context."""

    #: By SIGKILL, which may have had nothing to do with the call.
    was_killed = False


class StepTimeoutError(RigError, TimeoutError):
    """A call of a step did not return within its `timeout`."""


class TooManyBadRowsError(RigError, RuntimeError):
    """A step failed on more rows than its `max_bad_rows` allows."""


class WriteError(RigError, RuntimeError):
    """`write` cannot use a folder, or cannot continue what is in it."""


class RunError(RigError, RuntimeError):
    """A run cannot be found, read or reached."""


class GangError(RigError, RuntimeError):
    """A gang could not start, or one of its ranks failed."""

    #: Of the first rank to fail, if one did. `exit_code` is negative for a signal.
    rank: int | None = None
    host: str | None = None
    exit_code: int | None = None


class GangCancelledError(GangError):
    """The gang was cancelled."""


class GangInterruptedError(GangError):
    """The gang had to stop, as at a pre-emption, and may not start again."""


class GangTimeoutError(GangError, TimeoutError):
    """The gang did not finish within `timeout`, or report within `stall`."""


class RigWarning(UserWarning):
    """The workers will start, but perhaps not as the user expects."""


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The valid name most like a mistyped one."""
    import difflib

    return next(iter(difflib.get_close_matches(name, list(valid), n=1, cutoff=cutoff)), None)


def missing_extra(feature: str, package: str, extra: str) -> ImportError:
    return ImportError(
        f"{feature} needs {package}; install that, or dask-rig with its [{extra}] extra"
    )


def name_the_host(error: BaseException | None) -> bool:
    """Amends each ModuleNotFoundError among an error and its causes. Returns whether it did."""
    import socket

    seen, is_amended = set(), False
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, ModuleNotFoundError) and " on the host " not in str(error):
            host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
            error.msg = (
                f"{error} on the host {host}, whose Python is {sys.executable}; install it there, "
                "or, if it is your own, keep it in the script's project and out of .gitignore"
            )
            error.args, is_amended = (error.msg,), True
        error = error.__cause__ or error.__context__
    return is_amended


def needs_linux(what: str) -> str:
    return f"{what} needs Linux; from here, start workers over SSH or in a cloud"


class SchedulerTimeoutError(LaunchError, TimeoutError):
    """`death_timeout` passed before workers had reached their scheduler."""


def printable(text: str, keep: str = "\n\t") -> str:
    """With control characters written out, so that another's text cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def _escape(record: logging.LogRecord) -> bool:
    """Our log lines quote workers' names and errors."""
    if (line := printable(said := record.getMessage())) != said:
        record.msg, record.args = line, ()
    return True


logging.getLogger("dask_rig").addFilter(_escape)
