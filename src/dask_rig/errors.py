"""The errors and warnings that dask-rig reports to its users."""

from collections.abc import Iterable


class RigError(Exception):
    """A failure whose message is meant to be read without a traceback."""


class OptionError(RigError, ValueError):
    """A request that cannot be met. Nothing has been started."""


class UnknownOptionError(OptionError, TypeError):
    """An unknown name. Also a TypeError, as for any unexpected keyword."""


class LaunchError(RigError, RuntimeError):
    """Workers could not be started or kept running."""


class RigWarning(UserWarning):
    """The workers will start, but perhaps not as the user expects."""


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The valid name most like a mistyped one."""
    import difflib

    return next(iter(difflib.get_close_matches(name, list(valid), n=1, cutoff=cutoff)), None)
