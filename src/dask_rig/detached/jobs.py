"""A submitted run's driver job, and the shell text that it and the workers' jobs begin with."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from dask_jobqueue.core import Job

from dask_rig.deploy.remote import keywords_of
from dask_rig.detached.settings import Settings
from dask_rig.errors import OptionError, nearest
from dask_rig.jobqueue import shell
from dask_rig.jobqueue.arguments import Arguments
from dask_rig.jobqueue.single_job import Queue
from dask_rig.runs.environment import JOB_TAG_VARIABLE
from dask_rig.runs.folder import Run

SETTINGS = "private/settings"
_DRIVER_SIZE = {"cores": 2, "memory": "8GB"}
_INHERITED = (
    *("queue", "account", "project", "walltime", "python", "shebang", "config_name", "disk"),
    *("job_script_prologue", "job_extra_directives", "job_directives_skip", "use_stdin"),
    *("submit_command_extra", "cancel_command_extra", "lsf_units"),
)
# They describe this host, this login or the job that we are in, or the shell sets them itself.
_NOT_PASSED_ON = re.compile(
    r"(HOSTNAME|HOST|PWD|OLDPWD|SHLVL|_|TMPDIR|TMP|TEMP|DISPLAY|KRB5CCNAME|SHELLOPTS|BASHOPTS"
    r"|E?UID|PPID|NCPUS|NHOSTS|NSLOTS|NQUEUES|QUEUE|PE|PE_HOSTFILE|JOB_(ID|NAME|SCRIPT)"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|DASK_SCHEDULER_ADDRESS)$"
    r"|SSH_|XDG_(RUNTIME|SESSION)|DBUS_|BASH_(?!ENV$)|_DASK_RIG_|_CONDOR_|PMIX?_|OMPI_COMM"
    r"|SLURM(?!_CONF|_CLUSTERS)|PBS_(?!CONF|DEFAULT|SERVER)|LSB_(?!DEFAULT)"
    r"|SGE_(?!ROOT|CELL|CLUSTER_NAME|QMASTER_PORT|EXECD_PORT)"
)


def driver_keywords(settings: Settings, queue: Queue) -> dict[str, Any]:
    known = keywords_of(queue.job_cls.__mro__) - {"scheduler", "name"}
    for name in settings.driver.keys() - known:
        close = nearest(name, known, cutoff=0.7)
        fix = f"did you mean {close!r}?" if close else "it takes those of a job, such as memory"
        raise OptionError(f"the driver has no keyword {name!r}; {fix}")
    inherited = {name: settings.cluster[name] for name in _INHERITED if name in settings.cluster}
    disk = {"disk": "1GB"} if "disk" in known else {}
    return {**_DRIVER_SIZE, **disk, **inherited, **settings.driver}


def cluster_keywords(run: Run, settings: Settings, queue: Queue) -> dict[str, Any]:
    """The workers' jobs get the environment as the driver's does, whatever the queue passes on."""
    keywords = {
        "job_name": run.name,
        "log_directory": str(run.logs),
        "shared_temp_directory": str(run.private),
        "dashboard_address": "127.0.0.1:0",
        **settings.cluster,
    }
    path = shlex.quote(str(run.private / "environment"))

    def with_environment(own: Mapping[str, Any]) -> dict[str, Any]:
        prologue = _prologue_of(queue, {**keywords, **own})
        return {**own, "job_script_prologue": [f"test ! -r {path} || . {path}", *prologue]}

    if "pools" not in keywords:
        return with_environment(keywords)
    return {**keywords, "pools": {k: with_environment(v) for k, v in keywords["pools"].items()}}


def _prologue_of(queue: Queue, keywords: Mapping[str, Any]) -> list[str]:
    own = {k: keywords[k] for k in ("job_script_prologue", "config_name") if k in keywords}
    return list(map(str, Arguments(queue.job_cls, own).setting("job_script_prologue") or ()))


def write_scripts(run: Run, settings: Settings, queue: Queue, roots: Sequence[str]) -> None:
    """They are private files, since other users can read a job's script and variables."""
    environ = {
        name: value
        for name, value in os.environ.items()
        if name.isascii() and name.isidentifier() and not _NOT_PASSED_ON.match(name)
    }
    paths = [str(run.code / root) for root in roots] + [environ.get("PYTHONPATH", "")]
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    environ[JOB_TAG_VARIABLE] = tag = str(run.description.job_tag)
    exports = (f"export {name}={shlex.quote(value)}" for name, value in environ.items())
    # Where the queue has passed on a driver's environment, it has the prologue's changes too.
    _write(run, "environment", f'if [ "${{{JOB_TAG_VARIABLE}-}}" != {tag} ]; then', *exports, "fi")
    keywords = {**settings.driver, "worker_command": "dask_rig.cli.driver"}
    program = shell.with_exec(Arguments(queue.job_cls, keywords).program())
    _write(
        run,
        "driver",
        f"exec >>{shlex.quote(str(run.output))} 2>&1",
        f"cd {shlex.quote(run.description.directory)} || exit",
        f". {shlex.quote(str(run.private / 'environment'))}",
        *_prologue_of(queue, keywords),
        f'{program} {shlex.quote(str(run.path))} "$rig_attempt"',
    )


def _write(run: Run, name: str, *lines: str) -> None:
    (run.private / name).touch(0o600)
    (run.private / name).write_bytes(os.fsencode("\n".join([*lines, ""])))


def driver_job(
    run: Run, settings: Settings, queue: Queue, number: int, after: str | None = None
) -> Job:
    keywords = {"job_name": f"{run.name}-driver", "log_directory": str(run.logs), **settings.driver}
    command = f"rig_attempt={number}; . {queue.system.join([str(run.private / 'driver')])}"
    return queue.job(keywords, command, f"{run.description.job_tag}-driver-{number}-", after)
