"""What differs between batch systems."""

import abc
import contextlib
import re
import shlex
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from dask_jobqueue.core import Job

from dask_rig._upstream import jobqueue as upstream
from dask_rig.errors import LaunchError, OptionError, nearest
from dask_rig.jobqueue import shell
from dask_rig.scaling.backend import GroupStatus

#: Of a job that the queue says nothing about. It has ended, unless the listing is older than it.
UNLISTED = GroupStatus("ended", "the queue no longer lists it")


class GpuRequest(NamedTuple):
    #: For each node. None if a directive asks for GPUs in a way that gives no count.
    number: int | None
    model: str | None = None


class QueueSystem(abc.ABC):
    """Reads and amends the script of one of dask-jobqueue's jobs, and asks the queue about it."""

    #: What begins each directive.
    prefix: ClassVar[str]
    #: The flags whose values dask-jobqueue writes without quotes.
    text_flags: ClassVar[Collection[str]]
    #: Whether the command that reaches other nodes takes the script's variables there.
    passes_environment: ClassVar[bool] = True
    #: What a script does about a warning that only it may have had. That command is $nodes.
    relay: ClassVar[str] = ""
    #: The directive that keeps the queue from starting a job a second time, if there is one.
    no_rerun: ClassVar[str] = ""

    def changes_to(self, setting: Callable[[str], Any]) -> dict[str, Any]:
        """To dask-jobqueue's arguments, where it would write what the queue refuses."""
        return {}

    def nodes_in(self, job: Job) -> int | None:
        """How many the directives ask for, if they say."""
        return None

    def ask_for_nodes(self, job: Job, nodes: int) -> None:
        """The directives do not ask for any other number."""
        return

    @abc.abstractmethod
    def node_launcher(self, job: Job, given: str | None) -> str:
        """Shell text that runs the command after it once on each node. `given` is the user's."""

    def warnings_in(self, job: Job) -> list[str]:
        """The signals, besides SIGTERM, that tell this job of its end."""
        return []

    def passes_prologue(self, nodes: int) -> bool:
        """Whether a command, rather than a script, has to take the prologue to a node."""
        return nodes > 1 and not self.passes_environment

    def source(self, path: str) -> str:
        """Shell text that runs that file, which `send_files` was given."""
        return shell.source(self.join([path]))

    def add_tag(self, job: Job) -> None:
        """Makes `job.tag` show in `own_jobs`. Most queues show the script's name, which has it."""
        return

    @abc.abstractmethod
    async def own_jobs(self, job: Job) -> dict[str, str]:
        """For the id of each of this user's jobs that has not ended, text with its tag, if any."""

    def send_files(self, job: Job, paths: Sequence[str]) -> None:
        """Most queues count on a shared disk."""
        return

    @abc.abstractmethod
    def gpus_in(self, job: Job) -> list[GpuRequest]:
        """One for each directive that asks for GPUs."""

    @abc.abstractmethod
    def ask_for_gpus(self, job: Job, request: GpuRequest) -> None: ...

    @abc.abstractmethod
    def walltime_of(self, job: Job) -> float | None:
        """In seconds."""

    @abc.abstractmethod
    async def survey(self, job: Job, ids: Sequence[str]) -> dict[str, GroupStatus]:
        """By id. `job` is any one of them."""

    @abc.abstractmethod
    async def logs_of(self, job: Job) -> list[Path]:
        """Where its output may be, errors first."""

    def queues_in(self, job: Job) -> list[str]:
        """Those that the directives name, where a name can be looked up in `queue_names`."""
        return []

    async def queue_names(self, job: Job) -> list[str]:
        return []

    async def check_queue(self, job: Job) -> None:
        """Raises OptionError if the site has no such queue. One that will not say is believed."""
        known: list[str] = []
        if named := self.queues_in(job):
            with contextlib.suppress(LaunchError):
                known = list(dict.fromkeys(await self.queue_names(job)))
        for name in (name for name in named if known and name not in known):
            close = nearest(name, known, cutoff=0.7)
            fix = f"did you mean {close!r}?" if close else f"give one of {', '.join(known[:30])}"
            raise OptionError(f"this site has no queue {name!r}; {fix}")

    async def refusal_of(self, job: Job) -> str | None:
        """What the queue says against a job, where it can be asked without queueing one."""
        return None

    @abc.abstractmethod
    def start_after(self, job: Job, other: str) -> None:
        """Keeps it waiting until the job with that id has ended, in whatever way."""

    async def postpone(self, job: Job, id: str, seconds: float) -> None:
        """Where one job cannot wait for another, `start_after` lasts only this much longer."""
        return

    def cancel_command(self, job: Job) -> list[str]:
        return shlex.split(job.cancel_command)

    def join(self, words: Sequence[str]) -> str:
        return shlex.join(words)

    def finish_script(self, job: Job, command: str) -> None:
        upstream.set_command(job, command)
        own = {f"{self.prefix} {directive}" for directive in job.job_extra_directives}
        lines = job.job_header.split("\n")
        job.job_header = "\n".join(line if line in own else self._quoted(line) for line in lines)

    def _quoted(self, line: str) -> str:
        _, flag, value = (*line.split(" ", 2), "", "")[:3]
        if flag not in self.text_flags or not re.search(r"""[\s'"#\\]""", value):
            return line
        return f"{self.prefix} {flag} {self.quote(value)}"

    def quote(self, value: str) -> str:
        mark = "'" if '"' in value else '"'
        if mark in value:
            raise OptionError(f"a directive cannot hold {value}; leave out one kind of quote")
        return f"{mark}{value}{mark}"

    def values_of(self, job: Job, *flags: str) -> Iterator[str]:
        """What the directives give those flags: -t 5, -t5, --time 5 or --time=5."""
        for line in job.job_header.split("\n"):
            try:
                words = shlex.split(line.removeprefix(self.prefix), comments=True)
            except ValueError:
                continue
            for word, following in zip(words, [*words[1:], ""], strict=False):
                for flag in flags:
                    joined = f"{flag}=" if len(flag) > 2 else flag
                    if word == flag or word.startswith(joined):
                        yield following if word == flag else word.removeprefix(joined)

    def count_of(self, job: Job, *flags: str) -> int | None:
        """The last, which is the one that counts."""
        return [None, *(int(n) for n in self.values_of(job, *flags) if n.isdigit())][-1]

    def drop_directive(self, job: Job, pattern: str) -> None:
        """One that dask-jobqueue wrote, never the user's."""
        own = {f"{self.prefix} {directive}" for directive in job.job_extra_directives}
        unwanted = re.compile(f"{re.escape(self.prefix)} {pattern}").fullmatch
        lines = job.job_header.split("\n")
        job.job_header = "\n".join(line for line in lines if line in own or not unwanted(line))

    def add_directive(self, job: Job, directive: str) -> None:
        line = f"{self.prefix} {directive}"
        if not is_skipped(job, line):
            job.job_header += f"\n{line}"


def needs_node_launcher(why: str) -> OptionError:
    return OptionError(
        f"{why}; give node_launcher, a command that runs its arguments once on each of a job's "
        "nodes, such as 'mpirun --map-by ppr:1:node --bind-to none'"
    )


def is_skipped(job: Job, directive: str) -> bool:
    return any(skip in directive for skip in job.job_directives_skip)


def seconds_in(text: str, units: Sequence[int]) -> float | None:
    """For fields such as 1:30:00, whose last has the last of these units."""
    if not re.fullmatch(r"[\d.:]+", text) or text.count(":") >= len(units):
        return None
    fields = reversed(text.split(":"))
    return sum(float(n or 0) * unit for n, unit in zip(fields, units[::-1], strict=False)) or None


def local_time(text: str, form: str) -> float | None:
    try:
        return time.mktime(time.strptime(text.strip(), form))
    except (ValueError, OverflowError):
        return None


def log_folder(job: Job) -> Path:
    return Path(job.log_directory or ".")
