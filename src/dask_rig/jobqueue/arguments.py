"""Telling dask-jobqueue's keywords from dask-rig's, and reading those that mean the same."""

import os
import shlex
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import dask.config
from dask_jobqueue.core import Job

from dask_rig.deploy.remote import WORKER_MODULE, keywords_of, refuse_near_misses
from dask_rig.errors import OptionError
from dask_rig.options import values
from dask_rig.options.declarations import Use, names_for
from dask_rig.options.flags import from_flags
from dask_rig.options.resolve import canonical

_FOR_WORKERS = names_for(Use.JOBQUEUE)
FOR_CLUSTER = {
    *("name", "loop", "asynchronous", "silence_logs", "config_name", "shared_temp_directory"),
    *("host", "dashboard_address", "scheduler_options"),
}
#: dask-rig's own keywords for a job.
OF_A_POOL = ("gpus_per_job", "gpu_type", "nodes_per_job", "node_launcher", "drain_signal")
_IN_DIRECTIVES = ("job_name", "queue", "account", "project", "log_directory", "walltime", "name")
_STOCK_COMMAND = "distributed.cli.dask_worker"


class Arguments:
    """A cluster's keywords, in three parts."""

    def __init__(self, job_cls: type[Job], given: Mapping[str, Any]) -> None:
        of_job = keywords_of(job_cls.__mro__)
        self.for_cluster: dict[str, Any] = {}
        self.for_job: dict[str, Any] = {}
        self.for_workers: dict[str, Any] = {}
        for name, value in given.items():
            if name in _IN_DIRECTIVES and not str(value).isprintable():
                raise OptionError(f"bad {name} {value!r}: it must be one line of plain text")
            if name in FOR_CLUSTER:
                self.for_cluster[name] = value
            elif name in of_job and name not in _FOR_WORKERS:
                self.for_job[name] = value
            else:
                self.for_workers[name] = value
        refuse_near_misses(self.for_workers, of_job | FOR_CLUSTER | set(OF_A_POOL))
        self._section = self.for_cluster.get("config_name") or job_cls.default_config_name()
        if dask.config.get(f"jobqueue.{self._section}", None) is None:
            raise OptionError(f"Dask's config has no jobqueue.{self._section}; check config_name")
        self.for_job["config_name"] = self._section
        if folder := self.setting("log_directory"):
            self.for_job["log_directory"] = os.path.abspath(os.path.expanduser(folder))
        for name in ("job_extra_directives", "job_script_prologue", "worker_extra_args"):
            if isinstance(self.for_job.get(name), str | int):
                raise OptionError(f"{name} takes a list; put its text in brackets")
        if not isinstance(self.for_cluster.get("scheduler_options") or {}, Mapping):
            raise OptionError("scheduler_options takes a mapping; give keywords and their values")

    def setting(self, name: str) -> Any:
        """From the keywords, else from dask-jobqueue's config."""
        given = self.for_job.get(name, self.for_cluster.get(name))
        return dask.config.get(f"jobqueue.{self._section}.{name}", None) if given is None else given

    def worker_defaults(self) -> dict[str, Any]:
        configured = {name: self.setting(name) for name in _FOR_WORKERS}
        return {name: value for name, value in configured.items() if value is not None}

    def worker_options(self, has_gpus: bool) -> dict[str, Any]:
        extra = self.setting("worker_extra_args") or self.setting("extra") or ()
        options = from_flags([word for entry in extra for word in _words(str(entry))])
        if repeated := options.keys() & map(canonical, self.for_workers):
            raise OptionError(
                f"{min(repeated)} is a keyword and in worker_extra_args too; keep one"
            )
        # A site's configured number is for CPU jobs.
        processes = self.for_job.get("processes") if has_gpus else self.setting("processes")
        if processes is not None:
            options["n_workers"] = processes
        return {**options, **self.for_workers}

    def program(self) -> str:
        """`python` may be shell text, such as a container's command."""
        python = str(self.setting("python") or sys.executable)
        module = self.setting("worker_command") or _STOCK_COMMAND
        python = shlex.quote(python) if os.path.exists(python) else python
        return f"{python} -m {WORKER_MODULE if module == _STOCK_COMMAND else module}"

    def check_size(self) -> None:
        """A memory of 0 is all of a node's."""
        for name, parse in [
            ("cores", values.whole_number(1, 65535)),
            ("memory", lambda size: values.byte_count(values.host_size(size))),
        ]:
            self.for_job[name] = values.checked(name, parse, self.setting(name))
            if self.for_job[name] is None:
                raise OptionError(
                    f"a job's size is missing its {name}; give both cores and memory, such as 8 "
                    "and '24GB'"
                )

    def plain_job(self, job_cls: type[Job]) -> Job:
        """As dask-jobqueue alone would make it. Its warnings come with the real ones."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return job_cls("tcp://scheduler", name="job", **{**self.for_job, "processes": 1})
        except (ValueError, TypeError, OSError) as error:
            raise OptionError(str(error)) from None
        except KeyError as error:  # HTCondor's are deleted by name.
            raise OptionError(
                f"job_directives_skip names {error}, which cannot be skipped; leave it out"
            ) from None


def _words(entry: str) -> list[str]:
    """dask-jobqueue joins entries into a shell line, so one may be "--flag value", or quoted."""
    is_quoted = len(entry) > 1 and entry[0] == entry[-1] and entry[0] in "'\""
    try:
        return shlex.split(entry) if entry.startswith("-") or is_quoted else [entry]
    except ValueError:
        return [entry]
