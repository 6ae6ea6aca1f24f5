"""From the keywords of one pool to the job that is submitted for each of its groups."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from dask_jobqueue.core import Job
from distributed import Security

from dask_rig._upstream import jobqueue as upstream
from dask_rig.deploy.job_paths import NAMING_FILES
from dask_rig.deploy.preparation import warn
from dask_rig.deploy.remote import remote_options
from dask_rig.jobqueue.arguments import OF_A_POOL, Arguments
from dask_rig.jobqueue.queues.base import QueueSystem
from dask_rig.jobqueue.script import Script, warnings_for
from dask_rig.jobqueue.sizing import agreed_gpus, agreed_nodes, size_job
from dask_rig.network import keys
from dask_rig.options import values
from dask_rig.options.command_line import as_flags, pack
from dask_rig.scaling.policy import GroupSize
from dask_rig.scaling.pools import planned_workers

NO_NAME = "dummy-name"


class JobTemplate:
    def __init__(
        self,
        system: QueueSystem,
        job_cls: type[Job],
        given: Mapping[str, Any],
        key_files: keys.KeyFiles,
        pool: str,
        tag: str,
    ) -> None:
        """What may be secret goes into `key_files`."""
        self.system = system
        arguments = Arguments(job_cls, {k: v for k, v in given.items() if k not in OF_A_POOL})
        arguments.check_size()
        arguments.for_job.update(system.changes_to(arguments.setting))
        plain = arguments.plain_job(job_cls)
        nodes = self.nodes = agreed_nodes(given["nodes_per_job"], system.nodes_in(plain))
        system.ask_for_nodes(plain, nodes)
        in_directives = system.gpus_in(plain)
        gpus = agreed_gpus(given["gpus_per_job"], given["gpu_type"], in_directives)
        options, written = remote_options(
            arguments.worker_options(bool(gpus.number)), arguments.worker_defaults()
        )
        slots, sizes = size_job(options, gpus.number or 0, plain.worker_cores, plain.worker_memory)
        self.options, self.workers = options, planned_workers(slots, nodes)
        per_node = (len(slots), plain.worker_cores, plain.worker_memory)
        self.shape = GroupSize(*(amount * nodes for amount in per_node))
        self.walltime = system.walltime_of(plain)
        if re.search(r"\$\(\w", str(written.get("local_directory"))):
            warn(
                "no command in local_directory is run; export its result in job_script_prologue, "
                "and name that variable"
            )

        security, ending = key_files.security, f"-{pool}" * bool(pool)
        tls_files = _tls_files(security, keys.protocol_of(options, security))
        for_launcher = {**written, **sizes, **tls_files}
        files = list(_files_among(for_launcher))
        # Other users can read a job's command line, with `ps` or by asking the queue.
        flags, private = as_flags(for_launcher)
        if private:
            files.append(key_files.write(f"dask-rig-options{ending}", pack(private)))
            flags += ["--options-file", files[-1]]
        if sizes["gpus"] == "all" and options.CUDA_VISIBLE_DEVICES is None:
            flags.append(f"--job-gpus={gpus.number}")
        prologue_file = None
        if (prologue := upstream.prologue_of(plain)) and system.passes_prologue(nodes):
            text = "\n".join([*prologue, ""])
            files.append(prologue_file := key_files.write(f"dask-rig-prologue{ending}", text))
        self._job_cls = Script(
            system=system,
            program=arguments.program(),
            flags=flags,
            files=files,
            prologue_file=prologue_file,
            gpus=None if in_directives else gpus,
            nodes=nodes,
            node_launcher=values.checked("node_launcher", values.text, given["node_launcher"]),
            warnings=warnings_for(system, plain, given["drain_signal"]),
            tag=tag,
        ).job_class(job_cls)
        self._job_arguments = {**arguments.for_job, "processes": len(slots)}

    def make(self, scheduler: str, name: str) -> Job:
        return self._job_cls(scheduler, name=name, **self._job_arguments)


def _tls_files(security: Security, protocol: str) -> dict[str, Any]:
    files = security.get_tls_config_for_role("worker")
    named = {"tls_ca_file": files["ca_file"], "tls_cert": files["cert"]}
    named["tls_key"] = files["key"] or files["cert"]
    return named if files["cert"] and protocol in ("tls", "wss") else {}


def _files_among(options: Mapping[str, Any]) -> Iterator[str]:
    for value in filter(None, map(options.get, NAMING_FILES)):
        paths = [value] if isinstance(value, str | os.PathLike) else value
        yield from (os.path.abspath(path) for path in paths if os.path.isfile(path))
