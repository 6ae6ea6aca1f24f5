"""Showing how a run is going: a bar in a terminal or a notebook, and lines in a log."""

import collections
import html
import sys
import time
from typing import Any

import rich.console
import rich.live
import rich.progress_bar
import rich.table
import rich.text
from dask.utils import format_time

from dask_rig.errors import printable
from dask_rig.planning.records import counted

_RATE_SECONDS, _STALL_SECONDS = 60.0, 10.0
# A log gets its first lines soon, and then fewer: a run of three days leaves some 900.
_FIRST_LINE_SECONDS, _LONGEST_GAP_SECONDS = 5.0, 300.0


class Progress:
    def __init__(self, path: str, partitions: int, finished: dict[range, int]) -> None:
        self.path, self.partitions = path, partitions
        self.done, self.rows, self.bad_rows = sum(map(len, finished)), sum(finished.values()), 0
        self._samples = collections.deque([(time.monotonic(), self.done, self.rows)])

    def add(self, partitions: int, rows: int) -> None:
        self.done, self.rows, now = self.done + partitions, self.rows + rows, time.monotonic()
        self._samples.append((now, self.done, self.rows))
        while len(self._samples) > 16 and self._samples[1][0] < now - _RATE_SECONDS:
            self._samples.popleft()

    def activity(self) -> dict[str, Any]:
        """As `status` lists it."""
        since, done, rows = self._samples[0]
        now, last, finished = time.monotonic(), self._samples[-1][0], self.done - done
        rate, left = 0.0, None
        text = f"Writing {self.path}: {self.done:,} of {self.partitions:,} partitions"
        if finished and now - last < max(
            _STALL_SECONDS, 3 * (last - since) / (len(self._samples) - 1)
        ):
            span = max(now - since, 1e-6)
            rate, left = (self.rows - rows) / span, (self.partitions - self.done) * span / finished
            speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
            text += f", {speed} rows/s, {format_time(left)} left"
        else:
            text += ", 0 rows/s"
        text += f", {counted(self.bad_rows, 'bad row')}" * bool(self.bad_rows)
        return {
            "text": printable(text),
            "path": self.path,
            "partitions": self.partitions,
            "done": self.done,
            "rows": self.rows,
            "rows_per_second": rate,
            "seconds_left": left,
            "bad_rows": self.bad_rows,
        }


class Display:
    """It shows nothing."""

    def update(self, activity: dict[str, Any]) -> None:
        pass

    def close(self, summary: str) -> None:
        pass


def choose_display() -> Display:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel"):
        return _Notebook()
    return _Terminal() if sys.stderr.isatty() else _Log()


class _Log(Display):
    def __init__(self) -> None:
        self._gap = _FIRST_LINE_SECONDS
        self._due = time.monotonic() + self._gap

    def update(self, activity: dict[str, Any]) -> None:
        if (now := time.monotonic()) >= self._due:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), activity["text"], file=sys.stderr, flush=True)
            self._gap = min(2 * self._gap, _LONGEST_GAP_SECONDS)
            self._due = now + self._gap

    def close(self, summary: str) -> None:
        print(time.strftime("%Y-%m-%d %H:%M:%S"), summary, file=sys.stderr, flush=True)


class _Terminal(Display):
    def __init__(self) -> None:
        console = rich.console.Console(stderr=True)
        # Standard output may be a file, which must keep what the script prints.
        self._live = rich.live.Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()
        )
        self._live.start()

    def update(self, activity: dict[str, Any]) -> None:
        row = rich.table.Table.grid(padding=(0, 1))
        bar = rich.progress_bar.ProgressBar(activity["partitions"], activity["done"], width=20)
        row.add_row(bar, rich.text.Text(activity["text"]))
        self._live.update(row, refresh=True)

    def close(self, summary: str) -> None:
        self._live.stop()
        print(summary, file=sys.stderr)


class _Notebook(Display):
    """Plain HTML, which needs no widgets."""

    def __init__(self) -> None:
        self._handle = sys.modules["IPython.display"].display(
            {"text/plain": ""}, raw=True, display_id=True
        )

    def update(self, activity: dict[str, Any]) -> None:
        bar = f'<progress value="{activity["done"]}" max="{activity["partitions"]}"></progress>'
        text = activity["text"]
        self._handle.update(
            {"text/html": f"{bar} {html.escape(text)}", "text/plain": text}, raw=True
        )

    def close(self, summary: str) -> None:
        self._handle.update({"text/plain": summary}, raw=True)
