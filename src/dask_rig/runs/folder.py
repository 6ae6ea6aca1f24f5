"""Making, finding, reading and writing runs' folders."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from dask_rig.errors import OptionError, RunError, nearest
from dask_rig.project.sources import RUNS_MARKER
from dask_rig.runs.records import FORMAT_VERSION, Attempt, Description, Ending, Outcome, Submission

ROOT_VARIABLE = "DASK_RIG_RUNS"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_TAIL_BYTES = 16384

Record = TypeVar("Record", Description, Submission, Attempt, Outcome)


def root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE) or "~/.dask-rig/runs").expanduser().absolute()


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise OptionError(
            f"bad name {name[:80]!r}: begin with a letter, and use up to 64 letters, digits, "
            "hyphens and underscores"
        )


def name_from(text: str) -> str:
    """The nearest valid name."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-")[:40] or "run"
    return name if _NAME.fullmatch(name) else f"run-{name}"


class Run:
    def __init__(self, path: Path, description: Description | None = None) -> None:
        self.path, self.name = path, path.name
        #: Holds keys and other secrets, and is removed when the run ends.
        self.private = path / "private"
        self.code, self.logs, self.output = path / "code", path / "logs", path / "output.log"
        if (found := description or self._read_record("run", Description)) is None:
            raise RunError(f"{path} is not the folder of a run; move it away")
        self.description = found

    @classmethod
    def create(cls, description: Description, name: str) -> "Run":
        """Raises FileExistsError if the name is taken."""
        root().mkdir(mode=0o700, parents=True, exist_ok=True)
        (root() / RUNS_MARKER).touch()
        draft = cls(Path(tempfile.mkdtemp(prefix=".new-", dir=root())), description)
        try:
            draft.private.mkdir(mode=0o700)
            draft.write("run", dataclasses.asdict(description))
            draft.path.rename(root() / name)
        except OSError as error:
            shutil.rmtree(draft.path, ignore_errors=True)
            raise FileExistsError(name) if (root() / name).exists() else error from None
        return cls(root() / name, description)

    @property
    def is_submitted(self) -> bool:
        return self.description.script is not None

    def read(self, name: str) -> dict[str, Any] | None:
        path = self.path / f"{name}.json"
        try:
            fields: dict[str, Any] = json.loads(path.read_bytes())
            version = fields.pop("version")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            raise RunError(f"{self.path} belongs to another user; only they can use it") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise RunError(f"cannot read {path} ({error}); move that run's folder away") from None
        if version != FORMAT_VERSION:
            raise RunError(
                f"{path} has version {version}, and this dask-rig reads {FORMAT_VERSION}; use the "
                "dask-rig that wrote it"
            )
        return fields

    def write(self, name: str, fields: Mapping[str, Any], replace: bool = True) -> None:
        """A reader sees all of it or none."""
        path = self.path / f"{name}.json"
        descriptor, draft = tempfile.mkstemp(prefix=".", dir=path.parent)
        try:
            with open(descriptor, "w") as file:
                json.dump({"version": FORMAT_VERSION, **fields}, file, default=repr, skipkeys=True)
            (os.replace if replace else os.link)(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _read_record(self, name: str, kind: type[Record]) -> Record | None:
        if (fields := self.read(name)) is None:
            return None
        known = {field.name for field in dataclasses.fields(kind)}
        try:
            return kind(**{key: value for key, value in fields.items() if key in known})
        except TypeError:
            raise RunError(f"{self.path / name}.json is incomplete; move that run away") from None

    def submission(self, number: int) -> Submission | None:
        return self._read_record(f"job-{number}", Submission)

    def note_submission(self, number: int, job_id: str) -> None:
        self.write(f"job-{number}", dataclasses.asdict(Submission(job_id=job_id, at=time.time())))

    def attempts(self) -> list[Attempt]:
        found = (self._read_record(f"attempt-{number}", Attempt) for number in itertools.count(1))
        return list(filter(None, itertools.takewhile(bool, found)))

    def save_attempt(self, attempt: Attempt) -> None:
        self.write(f"attempt-{attempt.number}", dataclasses.asdict(attempt))

    def outcome(self) -> Outcome | None:
        with contextlib.suppress(OSError):
            os.listdir(self.path)  # Or NFS would go on saying that the file is missing.
        return self._read_record("outcome", Outcome)

    def conclude(self, state: Ending, reason: str = "", **rest: Any) -> Outcome:
        """The first outcome stands, and is the one that is returned."""
        outcome = Outcome(state=state, reason=reason, **{"at": time.time(), **rest})
        with contextlib.suppress(FileExistsError):
            self.write("outcome", dataclasses.asdict(outcome), replace=False)
        return self.outcome() or outcome

    def remove_keys(self) -> None:
        shutil.rmtree(self.private, ignore_errors=True)

    def job_ids(self) -> set[str]:
        """Of its drivers and its workers."""
        attempts = self.attempts()
        drivers = filter(None, map(self.submission, range(1, len(attempts) + 2)))
        ids = [job for each in attempts for job in (each.job_id, *each.worker_jobs)]
        return {*filter(None, ids), *(each.job_id for each in drivers)}

    def end_of_output(self) -> str:
        with contextlib.suppress(OSError), self.output.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return log.read().decode(errors="replace")
        return ""


def all_runs() -> list[Run]:
    """Those that can be read, the latest first."""
    return sorted(_readable(), key=lambda run: -run.description.created)


def _readable() -> Iterator[Run]:
    for path in root().glob("[!.]*"):
        with contextlib.suppress(RunError):
            yield Run(path)


def find(name: str) -> Run:
    """By its name, or by the id of one of its jobs."""
    if re.fullmatch(r"\w[\w.-]{0,99}", name) and os.path.isdir(root() / name):
        return Run(root() / name)
    runs = all_runs()
    for run in runs:
        with contextlib.suppress(RunError):
            # HTCondor's ids end in ".0", and PBS's in the server's name, which people leave out.
            ids = {job.partition(".")[0] for job in run.job_ids()}
            if name == run.description.name or name.partition(".")[0] in ids:
                return run
    close = nearest(name[:100], (run.name for run in runs), cutoff=0.7)
    fix = f"did you mean {close!r}?" if close else "`dask-rig list` shows those that there are"
    raise RunError(f"no run in {root()} has the name or job id {name[:100]!r}; {fix}")
