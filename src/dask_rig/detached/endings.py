"""Why a driver that left no outcome has ended, and whether its run goes on. No I/O."""

import signal

from dask_rig.runs.records import Attempt, Description, Ending

_SLACK_SECONDS = 120.0
_LINES, _TRACEBACK_LINES = 10, 40
_ENDINGS: dict[str, Ending] = {
    "pre-empted": "pre-empted",
    "out of time": "out of time",
    "cancelled": "cancelled",
    "node failure": "failed",
}
_REASONS = {
    "pre-empted": "was pre-empted",
    "out of time": "reached its walltime",
    "cancelled": "was cancelled",
    "node failure": "lost its node",
}


def cause_of(attempt: Attempt, said: str | None, is_requeued: bool, note: str) -> str | None:
    """`said` is the cause that the queue gives now, and `note` any other word of its own."""
    if cause := attempt.cause or said:
        return cause
    # The deadline was reckoned once Python had started, and a killed driver was last seen earlier.
    if attempt.deadline is not None:
        slack = min(_SLACK_SECONDS, (attempt.deadline - attempt.started) / 3)
        if attempt.seen > attempt.deadline - slack:
            return "out of time"
    # Grid Engine sends SIGUSR1 before it suspends a job in favour of another.
    if is_requeued or attempt.signal == "SIGUSR1":
        return "pre-empted"
    return "cancelled" if attempt.signal and not note else None


def failure_of(status: int, output: str) -> str:
    """Of a script that ended by itself: its last traceback, or else its last lines."""
    reason = f"the script exited with status {status}"
    if status == 128 + signal.SIGKILL:
        reason = "the script was killed, perhaps for outgrowing its job's memory"
    _, heading, rest = output.rpartition("Traceback (most recent call last):\n")
    lines = (heading + rest).rstrip().splitlines()[-(_TRACEBACK_LINES if heading else _LINES) :]
    return "\n".join([reason, *lines])


def goes_on(description: Description, attempt: Attempt, cause: str | None) -> bool:
    is_no_fault = cause in ("pre-empted", "out of time", "node failure")
    return is_no_fault and attempt.number <= description.resubmissions


def what_happened(attempt: Attempt, cause: str | None, note: str = "") -> str:
    who = f"job {attempt.job_id}" if attempt.job_id else f"process {attempt.pid} on {attempt.host}"
    if cause in _REASONS:
        return f"{who} {_REASONS[cause]}"
    return f"{who} ended without an outcome ({note or 'it was killed, or its host failed'})"


def ending_of(
    description: Description, attempt: Attempt, cause: str | None, note: str = ""
) -> tuple[Ending, str]:
    reason = what_happened(attempt, cause, note)
    if description.script is not None and cause not in (None, "cancelled"):
        if attempt.number <= description.resubmissions:
            reason += ", and the job that was to continue the run has ended too"
        elif description.resubmissions:
            reason += ", and no resubmission is left; submit it again, with a higher --resubmit"
        else:
            reason += "; with --resubmit N, the script would have been run again"
    return _ENDINGS.get(cause or "", "failed"), reason
