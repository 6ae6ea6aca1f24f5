"""The shell text with which a job's script becomes its launcher, or starts one on each node."""

import os
import re
import shlex
from collections.abc import Collection

_LAUNCHERS = ("srun", "mpirun", "mpiexec", "aprun", "jsrun", "blaunch", "pbsdsh")


def _last_program(text: str) -> tuple[int, str]:
    """Where the last command's program begins, after any variables set for it, and its name."""
    found, begins, is_first = (0, ""), 0, True
    for gap in re.finditer(r"(?:&&|[\s;|])+|$", text):
        word = text[begins : gap.start()]
        try:
            shlex.split(word)
        except ValueError:  # The gap is quoted.
            continue
        if word.count("$(") > word.count(")") or word.count("`") % 2:
            continue
        if word and is_first and not re.match(r"\w+=", word):
            found, is_first = (begins, word), False
        begins, is_first = gap.end(), is_first or bool(gap[0].strip(" \t"))
    return found


def with_exec(text: str) -> str:
    """Some queues signal only the script's own process, so that must become the launcher."""
    begins, program = _last_program(text)
    if program in ("", "exec"):
        return text
    keyword = "exec"
    if re.fullmatch(r"[\w.-]+", program) and not re.fullmatch(r"python[\d.]*|env", program):
        # It may be a shell function, as modules for containers define, which exec cannot run.
        keyword = f"`command -v {program} | grep -q / && echo exec`"
    return f"{text[:begins]}{keyword} {text[begins:]}"


def spans_nodes(text: str) -> bool:
    """As with python="srun python", by which dask-jobqueue's users reach a job's other nodes."""
    return os.path.basename(_last_program(text)[1]) in _LAUNCHERS


def on_every_node(launcher: str, command: str, has_environment: bool) -> str:
    """Without the script's environment, each node begins as the job did: with a login shell."""
    return f"{launcher} /bin/bash {'-c' if has_environment else '-lc'} {shlex.quote(command)}"


def waiting_through(warnings: Collection[str], command: str, relay: str) -> str:
    """A job ends with its script, which must therefore wait while the nodes drain."""
    return "\n".join(
        [
            f"{command} &",
            "nodes=$!",
            f"trap {shlex.quote(relay or ':')} {' '.join(warnings)}",
            "until wait $nodes; do status=$?; kill -0 $nodes 2>/dev/null || exit $status; done",
        ]
    )


def source(path: str) -> str:
    """Runs the job's prologue from that file, whose path is shell text."""
    stderr = "cannot read job_script_prologue; give a shared_temp_directory that nodes can read"
    return f"test -r {path} || {{ echo {shlex.quote(stderr)} >&2; exit 1; }}; . {path}"
