"""What a check has to say."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    #: A problem makes the host unfit. Under a warning, workers run, but worse than they could.
    level: Literal["ok", "warning", "problem"]
    check: str
    message: str
    #: What to do about it. Every warning and problem has one. The name is a key of `--json`.
    mend: str | None = None


def ok(check: str, message: str) -> Finding:
    return Finding("ok", check, message)


def warning(check: str, message: str, fix: str) -> Finding:
    return Finding("warning", check, message, fix)


def problem(check: str, message: str, fix: str) -> Finding:
    return Finding("problem", check, message, fix)
