"""Python stacks: of this process, and of one that cannot answer because a thread holds the GIL.

The second kind comes from `faulthandler`, on a signal. That reads other threads' frames without a
lock, so it is used only after a request that needs the GIL has gone unanswered.
"""

import contextlib
import faulthandler
import os
import re
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Sequence
from traceback import FrameSummary

import psutil

# No queue, terminal or common library uses this one.
_SIGNAL = signal.SIGRTMIN + 7 if sys.platform == "linux" else None
_DUMP_SECONDS, _POLL_SECONDS = 1.0, 0.05
_DUMPED_FRAME = re.compile(r'^ +File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_DASK = re.compile(r"-packages/(dask|distributed|tornado)/")
#: In a worker's scratch folder.
WORKER_FILE = "stacks.txt"

Frames = Sequence[FrameSummary]


def of_this_process(all_threads: bool) -> str:
    """The main thread's, and perhaps those of the others that run the user's code."""
    frames = sys._current_frames()  # noqa: SLF001
    threads = [each for each in threading.enumerate() if each.ident in frames]
    named = [(each.name, traceback.extract_stack(frames[each.ident or 0])) for each in threads]
    return _of_threads(named[0][1], named[1:] if all_threads else [])


def dump_on_signal(descriptor: int, spare_this_thread: bool = False) -> None:
    """Let `dump` see this process, through that open file.

    A signal can cut a system call short. To spare this thread, and those that it starts later,
    first start one that only waits.
    """
    if _SIGNAL is not None:
        faulthandler.register(_SIGNAL, descriptor, all_threads=True)
        if spare_this_thread:
            signal.pthread_sigmask(signal.SIG_BLOCK, [_SIGNAL])
        os.write(descriptor, b"\n")  # Until now the signal would have been fatal.


def dump_to_file_on_signal(path: str, spare_this_thread: bool = False) -> None:
    with contextlib.suppress(OSError):  # A full disk must not stop the work.
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        dump_on_signal(descriptor, spare_this_thread)


def dump(pid: int, descriptor: int, with_main_thread: bool = True) -> str:
    """The stacks of a process that has not answered, or why there are none. Takes up to 1 s."""
    text, start = b"", os.fstat(descriptor).st_size
    try:
        if start and _SIGNAL is not None and psutil.Process(pid).status() != psutil.STATUS_STOPPED:
            os.kill(pid, _SIGNAL)
            deadline = time.monotonic() + _DUMP_SECONDS
            while time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                before, text = text, os.pread(descriptor, 2**22, start)
                if text and text == before:
                    break
        if not (threads := _parse(text.decode(errors="replace"))):
            return f"It does not answer, and its process ({pid}) is {psutil.Process(pid).status()}."
    except (ProcessLookupError, psutil.Error):
        return "Its process has ended."
    main = threads.pop() if with_main_thread else []
    stacks = _of_threads(main, [("", frames) for frames in threads])
    return f"It does not answer, so one of these calls holds the GIL.\n{stacks}".rstrip()


def dump_from_file(pid: int, path: str, with_main_thread: bool = True) -> str:
    try:
        with open(path, "rb") as file:
            return dump(pid, file.fileno(), with_main_thread)
    except OSError:
        return "It does not answer."


def _parse(dumped: str) -> list[Frames]:
    """faulthandler lists the newest thread first, and the innermost call."""
    threads = [_DUMPED_FRAME.findall(text)[::-1] for text in dumped.split("\n\n")]
    return [
        [FrameSummary(_unescape(path), int(line), _unescape(name)) for path, line, name in frames]
        for frames in threads
        if frames
    ]


def _unescape(text: str) -> str:
    return re.sub(r"\\(x\w{2}|u\w{4}|U\w{8})", lambda found: chr(int(found[1][1:], 16)), text)


def _of_threads(main: Frames, others: Iterable[tuple[str, Frames]]) -> str:
    parts = [_format(_from_users_code(main) or main[-1:])]
    for name, frames in others:
        if own := _from_users_code(frames):
            parts.append(f"{f'Thread {name}' if name else 'A thread'}:\n{_format(own)}")
    return "\n".join(filter(None, parts))


def _from_users_code(frames: Frames) -> Frames:
    """Without the outer calls that only lead to it."""
    paths = [frame.filename for frame in frames]
    # Our own processes begin in `python -c`, and a user's function may come from there too.
    first = next((n for n, path in enumerate(paths) if path != "<string>"), 0)
    start = next((n for n in range(first, len(paths)) if not _is_machinery(paths[n])), len(paths))
    return frames[start:]


def _is_machinery(path: str) -> bool:
    is_python = path.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    is_ours = path.startswith(_PACKAGE + os.sep) or _DASK.search(path) is not None
    return is_ours or (is_python and "-packages/" not in path)


def _format(frames: Frames) -> str:
    return "".join(traceback.format_list(list(frames))).rstrip()


def grouped(stacks: Sequence[str]) -> list[list[int]]:
    """The positions of like stacks, the smallest group first. Hosts' folders may differ."""
    groups = defaultdict(list)
    for position, stack in enumerate(stacks):
        groups[re.sub(r'File ".*/', "", stack)].append(position)
    return sorted(groups.values(), key=len)
