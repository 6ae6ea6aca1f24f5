"""From a cluster file and flags to the keywords of the cluster, and of the driver's job."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dask_rig.errors import OptionError, nearest
from dask_rig.options import values

SCHEDULERS = ("slurm", "pbs", "lsf", "sge", "htcondor")
_COMMANDS = {"slurm": "sbatch", "lsf": "bsub", "htcondor": "condor_submit", "pbs": "qsub"}
# What only Python can give, and the words that people know from sbatch.
_REFUSED = {
    **dict.fromkeys(("asynchronous", "loop", "job_cls", "scheduler_cls"), "leave it out"),
    "n_workers": "give min_jobs and max_jobs",
    "pool": "write pools",
    "partition": "write queue",
    "time": "write walltime",
    "mem": "write memory",
    "cpus": "write cores",
    "cpus_per_task": "write cores",
    "gres": "write gpus_per_job",
    "nodes": "write nodes_per_job",
}
_PER_POOL = ("queue", "cores", "memory", "gpus_per_job", "gpu_type", "min_jobs", "max_jobs")
_COUNTS = ("gpus_per_job", "min_jobs", "max_jobs")
_AS_TEXT = ("queue", "account", "project", "walltime", "job_name")


@dataclass(frozen=True)
class Settings:
    scheduler: str
    #: Keywords of the cluster class.
    cluster: dict[str, Any]
    #: Keywords of dask-jobqueue's job class.
    driver: dict[str, Any]
    #: How long an idle job of workers is kept, since another may be long in coming.
    keep_idle: float


def settings_from(
    described: Mapping[str, Any], flags: Mapping[str, Any], driver_flags: Mapping[str, Any]
) -> Settings:
    """Flags replace what the file says."""
    cluster, flags = _keywords(described, "the cluster file"), _keywords(flags, "--set")
    scheduler = _scheduler_named(flags.pop("scheduler", cluster.pop("scheduler", None)))
    driver = _keywords(cluster.pop("driver", {}), "driver") | _keywords(driver_flags, "driver")
    cluster |= flags
    keep_idle = values.checked("keep_idle", values.duration, cluster.pop("keep_idle", "1m"))
    if "pools" in cluster:
        if not isinstance(cluster["pools"], dict) or not cluster["pools"]:
            raise OptionError("pools should give each pool a name, as in `gpu: {cores: 8}`")
        pools = {name: _keywords(own, f"the pool {name}") for name, own in cluster["pools"].items()}
        if len(pools) > 1 and (unclear := flags.keys() & _PER_POOL):
            raise OptionError(
                f"a flag gives {min(unclear)}, but there are several pools; give it in the file"
            )
        cluster["pools"] = {
            name: {key: value for key, value in own.items() if key not in flags}
            for name, own in pools.items()
        }
    _complete_limits(cluster)
    return Settings(scheduler, cluster, driver, keep_idle)


def _complete_limits(cluster: dict[str, Any]) -> None:
    pools = list(cluster.get("pools", {"": cluster}).values())
    # As under `dask-rig run`, the script finds a worker, which scatter and the like need.
    if not any("min_jobs" in own for own in (cluster, *pools)):
        usable = [own for own in pools if {**cluster, **own}.get("max_jobs") != 0] or pools
        min(usable, key=lambda own: bool({**cluster, **own}.get("gpus_per_job")))["min_jobs"] = 1
    # Nobody is watching, so nothing grows without a limit.
    for own in pools:
        if "max_jobs" not in own and "max_jobs" not in cluster:
            own["max_jobs"] = (cluster | own).get("min_jobs") or 1


def _keywords(given: Any, where: str) -> dict[str, Any]:
    if not isinstance(given := {} if given is None else given, Mapping):
        raise OptionError(f"{where} should have keywords and values, as in `{{cores: 8}}`")
    found = {key.replace("-", "_"): value for key, value in given.items() if value is not None}
    for key in given:
        if ":" in key:
            raise OptionError(f"{where} has {key!r:.80}; put a space after the colon")
    for key, value in found.items():
        if key in _REFUSED or (key == "gpus" and type(value) is int):
            raise OptionError(f"{where} cannot have {key}; {_REFUSED.get(key, _REFUSED['gres'])}")
        if key in _COUNTS:
            found[key] = values.checked(key, values.whole_number(0, 10**7), value)
        elif key in _AS_TEXT:
            if not isinstance(value, str | int):
                raise OptionError(f"{where} has {key} {value!r:.80}; give one piece of text")
            found[key] = str(value)
    return found


def _scheduler_named(given: Any) -> str:
    if given is None:
        found = [name for name, command in _COMMANDS.items() if shutil.which(command)]
        found = ["sge" if name == "pbs" and "SGE_ROOT" in os.environ else name for name in found]
        # Slurm comes with imitations of PBS's and LSF's commands.
        if len(found) == 1 or ("slurm" in found and "sge" not in found):
            return found[0]
        raise OptionError(
            f"cannot tell which queue this host has; give --scheduler: {', '.join(SCHEDULERS)}"
        )
    if (name := str(given).lower()) not in SCHEDULERS:
        close = nearest(name, SCHEDULERS, cutoff=0.6)
        fix = f"did you mean {close!r}?" if close else f"give one of {', '.join(SCHEDULERS)}"
        raise OptionError(f"unknown scheduler {name[:40]!r}; {fix}")
    return name
