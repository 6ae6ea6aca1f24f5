"""Paths that were written on one host, as another should read them."""

import contextlib
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dask_rig.deploy.remote import with_job_variables
from dask_rig.errors import LaunchError
from dask_rig.options.command_line import unpack
from dask_rig.options.declarations import TLS_FILES

#: The options that may name files of the submitting host.
NAMING_FILES = (*TLS_FILES, "preload", "preload_nanny")
# As in ${A:-${B:-/tmp}} or ${A%/}, with nothing that could end a quote or begin a command.
_INNERMOST = re.compile(r"\$\{\w+[-:=?+%#/^,](?:[^{}'\"`()\\]|\$\{\w+\})*\}")
_SHELL_SECONDS = 30.0
_ONE_SHELL_WORD = re.compile(r"[^\s'\"`;&|<>()\\]*")


def scratch_path(path: str) -> str:
    """With this host's variables. One that a shell could not have read as a word is mostly text."""
    if len(path) > 2 and path[0] == path[-1] == '"':  # As dask-jobqueue needs for a space.
        path = path[1:-1]
    expand = os.path.expandvars if _ONE_SHELL_WORD.fullmatch(path) else with_job_variables
    # Once for each that may lie within another, as in ${A:-${B:-/tmp}}.
    for _ in range(path.count("${")):
        path = _INNERMOST.sub(_as_the_shell_reads, path)
    return expand(path)


def _as_the_shell_reads(expression: re.Match[str]) -> str:
    """Left as it is if it needs a variable that is not set."""
    # -p, so that no start-up file can print.
    command = ["/bin/bash", "-puc", f'printf %s "{expression[0]}"']
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, timeout=_SHELL_SECONDS, check=True)
        return os.fsdecode(done.stdout)
    return expression[0]


def _transferred(path: str) -> str:
    """The copy that HTCondor brought, if it did."""
    if folder := os.environ.get("_CONDOR_SCRATCH_DIR"):
        copy = os.path.join(folder, os.path.basename(path))
        return copy if os.path.isfile(copy) else path
    return path


def transferred_files(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that name files, with the paths that those have here."""
    if "_CONDOR_SCRATCH_DIR" not in os.environ:
        return {}
    named = {name: options[name] for name in NAMING_FILES if options.get(name)}
    return {
        name: _transferred(os.fspath(own))
        if isinstance(own, str | os.PathLike)
        else [_transferred(os.fspath(path)) for path in own]
        for name, own in named.items()
    }


def options_from_file(path: str) -> dict[str, Any]:
    """Those that the submitting host kept off the job's command line."""
    try:
        return unpack(Path(_transferred(path)).read_text())
    except OSError as error:
        raise LaunchError(
            f"cannot read the workers' options from {path} ({error.strerror}); unless the cluster "
            "has closed, give it a shared_temp_directory that the nodes can read"
        ) from None
