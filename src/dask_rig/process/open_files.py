"""Flushing and closing the files that a process has left open, as the interpreter's exit would."""

import contextlib
import ctypes
import errno
import gc
import io
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

# Nothing is lost with the first two, and closing the last waits for whoever reads it.
_IGNORED = (io.StringIO, io.BytesIO, io.BufferedRWPair)
_DATA_LOST = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


def flush(close: bool = False) -> None:
    """With `close`, formats such as gzip and zip get their endings. Raises if a disk is full.

    A file that another thread is still working on is not closed, or a part would look whole.
    """
    in_use = _with_wrapped([sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__, *_locals()])
    writers = [(writer, _with_wrapped([writer])) for writer in _writers()]
    # A wrapper goes before what it wraps. The rest of the key settles cycles, as gzip has.
    writers.sort(
        key=lambda w: (-len(w[1]), isinstance(w[0], io.RawIOBase), type(w[0]) is io.BufferedWriter)
    )
    lost = None
    for writer, wrapped in writers:
        try:
            writer.close() if close and wrapped.isdisjoint(in_use) else writer.flush()
        except Exception as error:
            lost = error if getattr(error, "errno", None) in _DATA_LOST else lost
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
    if lost:
        raise lost


def _writers() -> list[Any]:
    """Open files, and objects such as a ZipFile that finish one when they are finalised."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    return [
        each
        for each in objects
        if type(each) in kinds
        and hasattr(type(each), "close")
        and any(map(_is_open_for_writing, [each, *_attributes(each)]))
    ]


def _is_open_for_writing(value: Any) -> bool:
    with contextlib.suppress(Exception):  # A wrapper may be detached, or half built.
        is_file = issubclass(type(value), io.IOBase) and type(value) not in _IGNORED
        return bool(is_file and not value.closed and value.writable())
    return False


def _attributes(value: Any) -> list[Any]:
    with contextlib.suppress(Exception):
        if type(value) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            return gc.get_referents(value)
        return list(vars(value).values())
    return []


def _with_wrapped(values: Iterable[Any]) -> set[int]:
    """The ids of these, and of the files that they write to."""
    found, left = set(), list(values)
    while left:
        if id(value := left.pop()) not in found:
            found.add(id(value))
            if hasattr(type(value), "__del__"):
                left += filter(_is_open_for_writing, _attributes(value))
    return found


def _locals() -> Iterator[Any]:
    """Of the other threads."""
    for thread, innermost in sys._current_frames().items():  # noqa: SLF001
        frame = None if thread == threading.get_ident() else innermost
        while frame is not None:
            yield from list(frame.f_locals.values())
            frame = frame.f_back
