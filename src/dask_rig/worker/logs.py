"""A worker's log lines."""

import functools
import logging

import dask.config

from dask_rig.errors import printable

_FORMAT_KEY = "distributed.admin.log-format"


def set_up_logs(name: object, lowest_level: int | str | None, log_spilling: bool) -> None:
    """Handlers from a logging config of the user's own keep their formats."""
    plain = dask.config.get(_FORMAT_KEY)
    label = printable(str(name), keep="").replace("%", "%%")
    before, message, after = plain.partition("%(message)s")
    labelled = f"{before}[{label}] {message}{after}"
    dask.config.set({_FORMAT_KEY: labelled})

    # distributed's own silencing ends as the worker closes, before its last lines.
    if lowest_level:
        for handler in logging.getLogger("distributed").handlers:
            handler.setLevel(
                lowest_level.upper() if isinstance(lowest_level, str) else lowest_level
            )

    ours = logging.StreamHandler()
    ours.setFormatter(logging.Formatter(labelled))
    logging.getLogger("dask_rig").addHandler(ours)
    logging.getLogger("dask_rig.store").setLevel(logging.INFO if log_spilling else logging.NOTSET)

    section = dask.config.get("distributed")
    own_setup = any(
        "logging-file-config" in config or "version" in config.get("logging", {})
        for config in (section, dask.config.config)
    )
    if not own_setup:
        for logger in ("distributed", "tornado", "bokeh"):
            for handler in logging.getLogger(logger).handlers:
                handler.setFormatter(logging.Formatter(labelled))


@functools.cache
def ignore_interrupted_messages() -> None:
    """Leaving cuts off a heartbeat that is under way, or lets it find the worker struck off."""
    logging.getLogger("distributed.worker").addFilter(lambda record: record.funcName != "heartbeat")
    logging.getLogger("distributed.batched").setLevel(logging.WARNING)
    # One that was still reading its GPU finds the connections closed, and raises.
    logging.getLogger("tornado.application").addFilter(_is_not_from_heartbeat)


def _is_not_from_heartbeat(record: logging.LogRecord) -> bool:
    """tornado logs the callback that raised, as an argument."""
    return all(getattr(each, "__name__", None) != "heartbeat" for each in record.args or ())
