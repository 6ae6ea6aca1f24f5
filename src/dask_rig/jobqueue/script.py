"""What dask-rig makes of the script that dask-jobqueue would submit."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dask_jobqueue.core import Job

from dask_rig._upstream import jobqueue as upstream
from dask_rig.deploy.queue_warnings import warning_signal
from dask_rig.jobqueue import commands, shell
from dask_rig.jobqueue.queues.base import GpuRequest, QueueSystem
from dask_rig.options import values


def warnings_for(system: QueueSystem, job: Job, drain_signal: object) -> list[str]:
    """The names of the signals on which a job drains."""
    given = drain_signal if isinstance(drain_signal, list | tuple | set) else [drain_signal]
    found = [values.checked("drain_signal", warning_signal, value) for value in given]
    for name in ("TERM", *system.warnings_in(job)):
        with contextlib.suppress(ValueError):  # A directive may name KILL, or a command.
            found.append(warning_signal(name))
    return sorted({signum.name.removeprefix("SIG") for signum in found if signum})


@dataclass(frozen=True, kw_only=True)
class Script:
    system: QueueSystem
    #: Shell text that runs the launcher, and the launcher's options.
    program: str
    flags: Sequence[str]
    #: The files of this host that the options name.
    files: Sequence[str]
    #: Holds job_script_prologue, where that would otherwise be part of a command line.
    prologue_file: str | None
    #: None if the user's own directives ask for them.
    gpus: GpuRequest | None
    nodes: int
    node_launcher: str | None
    warnings: Sequence[str]
    #: How the tag of each job of the cluster begins.
    tag: str

    def job_class(self, stock: type[Job]) -> type[Job]:
        finish, prefix = self._finish, self.tag

        class RigJob(upstream.calling_through(commands.call_for_job), stock):  # type: ignore[misc]
            def __init__(self, scheduler: str, name: str, **arguments: Any) -> None:
                super().__init__(scheduler, name=name, **arguments)
                #: Finds the job in the queue, should its id never reach us.
                digest = hashlib.sha256(f"{scheduler} {name}".encode()).hexdigest()
                self.tag = f"{prefix}-{digest[:16]}"
                finish(self, scheduler, name)

            @contextlib.contextmanager
            def job_file(self) -> Iterator[str]:
                """Unlike dask-jobqueue's, it is closed to other users."""
                with tempfile.NamedTemporaryFile("w", prefix=self.tag, suffix=".sh") as file:
                    print(self.job_script(), end="", file=file, flush=True)
                    yield file.name

        RigJob.__name__ = stock.__name__
        return RigJob

    def _finish(self, job: Job, scheduler: str, name: str) -> None:
        system = self.system
        system.ask_for_nodes(job, self.nodes)
        if self.gpus and self.gpus.number:
            system.ask_for_gpus(job, self.gpus)
        system.send_files(job, self.files)
        system.add_tag(job)
        words = [scheduler, "--name", name, f"--job-nodes={self.nodes}"]
        words += [f"--job-warning={warning}" for warning in self.warnings if warning != "TERM"]
        arguments = system.join([*words, "--managed", *self.flags])
        system.finish_script(job, self._command(job, arguments))

    def _command(self, job: Job, arguments: str) -> str:
        system, command = self.system, f"{shell.with_exec(self.program)} {arguments}"
        if self.nodes > 1 and shell.spans_nodes(self.program) and not self.node_launcher:
            return command
        if self.prologue_file:
            command = f"{system.source(self.prologue_file)}; {command}"
        if self.nodes == 1:
            return command
        launcher = system.node_launcher(job, self.node_launcher)
        command = shell.on_every_node(launcher, command, system.passes_environment)
        return shell.waiting_through(self.warnings, command, system.relay)
