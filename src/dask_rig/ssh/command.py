"""What a host's shell is given to run."""

import re
import shlex
import sys

from dask_rig.ssh.hosts import Host

# Left to itself, conda keeps the input and output, over which we talk to the process.
_CAPTURING_CONDA = re.compile(
    r"""\b(conda|CONDA_EXE}?)["']?\s+run\b(?!.*--(no-capture-output|live-stream))"""
)


def command_for(host: Host, module: str) -> tuple[str, str]:
    """The command, and what it must be given as input ahead of its settings."""
    command = f"{_python(host.remote_python)} -m {module}"
    if not host.prologue:
        return command, ""
    # Only a login shell has `module`. A prologue may set a token, so it comes as input, which `ps`
    # does not show. The rest of the input is ours, so the prologue must not read it.
    steps = " && ".join(f"eval {shlex.quote(line)}" for line in host.prologue)
    reader = """exec bash -lc 'IFS= read -r -d "" script && eval "$script"'"""
    return reader, f"{{ {steps}; }} </dev/null && {command}\0"


def _python(given: str | None) -> str:
    """A path is quoted; anything else, such as `source env.sh && python`, is shell text."""
    python = given or (sys.executable if sys.platform == "linux" else "python3")
    home, path = ("~/", python[2:]) if python.startswith("~/") else ("", python)
    if (home or path.startswith("/")) and not re.search(r" [/~$]| [^/]*$| && ", path):
        return f"exec {home}{shlex.quote(path)}"
    return _CAPTURING_CONDA.sub(r"\g<0> --no-capture-output", python)
