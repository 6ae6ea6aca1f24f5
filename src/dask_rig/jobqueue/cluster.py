"""What the cluster classes of all the queues share."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from dask_jobqueue.core import Job
from distributed import Scheduler, Security

from dask_rig._upstream import jobqueue as upstream
from dask_rig.deploy import scheduler
from dask_rig.deploy.grouped import GroupCluster, take_timing
from dask_rig.deploy.job_paths import NAMING_FILES
from dask_rig.deploy.preparation import warn
from dask_rig.deploy.remote import remote_options
from dask_rig.errors import OptionError
from dask_rig.jobqueue.arguments import Arguments
from dask_rig.jobqueue.backend import Jobs
from dask_rig.jobqueue.queues.base import QueueSystem
from dask_rig.jobqueue.script import Script, warnings_for
from dask_rig.jobqueue.sizing import agreed_gpus, agreed_nodes, size_job
from dask_rig.network import keys
from dask_rig.options import values
from dask_rig.options.command_line import as_flags, pack
from dask_rig.scaling.policy import GroupSize

if TYPE_CHECKING:
    from dask_rig.options import keywords

_FOR_BASE_CLASS = ("name", "loop", "asynchronous", "silence_logs")
_NO_ADDRESS, _NO_NAME = "tcp://scheduler:8786", "dummy-name"


class QueueCluster(GroupCluster):
    """Submits and scales one of dask-jobqueue's job classes. See docs/batch-queues.md."""

    queue_system: QueueSystem
    job_cls: type[Job]
    group_unit = "jobs"
    waits_for_first_workers = False

    def __init__(
        self,
        n_workers: int = 0,
        job_cls: type[Job] | None = None,
        *,
        gpus_per_job: int | None = None,
        gpu_type: str | None = None,
        nodes_per_job: int | None = None,
        node_launcher: str | None = None,
        drain_signal: Any = None,
        poll_interval: float | str | None = None,
        shared_temp_directory: str | os.PathLike[str] | None = None,
        scheduler_options: Mapping[str, Any] | None = None,
        scheduler_cls: Callable[..., Scheduler] = scheduler.make_scheduler,
        **rest: "Unpack[keywords.Queue]",
    ) -> None:
        given: dict[str, Any] = dict(rest)
        given.update(
            shared_temp_directory=shared_temp_directory, scheduler_options=scheduler_options
        )
        # Its own, since one may remember what it learns of the site.
        system = self.queue_system = type(self.queue_system)()
        job_cls = job_cls or self.job_cls
        target, timing = self.parse_target("", {"n_workers": n_workers}), take_timing(given)
        interval = values.checked("poll_interval", values.duration, poll_interval)
        if interval == 0:
            raise OptionError("poll_interval=0 would flood the queue; give a time, such as '60s'")
        arguments = Arguments(job_cls, given)
        arguments.check_size()
        arguments.for_job.update(system.changes_to(arguments.setting))
        plain = arguments.plain_job(job_cls)
        nodes = agreed_nodes(nodes_per_job, system.nodes_in(plain))
        system.ask_for_nodes(plain, nodes)
        in_directives = system.gpus_in(plain)
        gpus = agreed_gpus(gpus_per_job, gpu_type, in_directives)
        options, written = remote_options(
            arguments.worker_options(bool(gpus.number)), arguments.worker_defaults()
        )
        per_node, sizes = size_job(
            options, gpus.number or 0, plain.worker_cores, plain.worker_memory
        )
        shape = GroupSize(*(amount * nodes for amount in per_node))
        if re.search(r"\$\(\w", str(written.get("local_directory"))):
            warn(
                "no command in local_directory is run; export its result in job_script_prologue, "
                "and name that variable"
            )

        self.shared_temp_directory = arguments.setting("shared_temp_directory")
        shared = keys.shared_folder(self.shared_temp_directory)
        self.handover_folder = str(shared)
        self.may_have_gpus = bool(gpus.number)
        self._keys = keys.KeyFiles(
            keys.security_across_hosts(options),
            shared,
            "give a shared_temp_directory that the nodes can read",
        )
        try:
            security = self._keys.security
            tls_files = _tls_files(security, keys.protocol_of(options, security))
            for_launcher = {**written, **sizes, **tls_files}
            files = list(_files_among(for_launcher))
            # Other users can read a job's command line, with `ps` or by asking the queue.
            flags, private = as_flags(for_launcher)
            if private:
                files.append(self._keys.write("dask-rig-options", pack(private)))
                flags += ["--options-file", files[-1]]
            if sizes["gpus"] == "all" and options.CUDA_VISIBLE_DEVICES is None:
                flags.append(f"--job-gpus={gpus.number}")
            prologue_file = None
            if (prologue := upstream.prologue_of(plain)) and system.passes_prologue(nodes):
                prologue_file = self._keys.write("dask-rig-prologue", "\n".join([*prologue, ""]))
                files.append(prologue_file)
            self.job_cls = Script(
                system=system,
                program=arguments.program(),
                flags=flags,
                files=files,
                prologue_file=prologue_file,
                gpus=None if in_directives else gpus,
                nodes=nodes,
                node_launcher=values.checked("node_launcher", values.text, node_launcher),
                warnings=warnings_for(system, plain, drain_signal),
            ).job_class(job_cls)
            self._job_arguments = {**arguments.for_job, "processes": per_node.workers}
            # So that directives which cannot be written are refused before anything starts.
            self._make_job()
            self._jobs = Jobs(system, self._make_job, system.walltime_of(plain), nodes, interval)
            self.set_up_fleet(self._jobs, timing, options, shape, target)
            own = {"silence_logs": "error", **arguments.for_cluster}
            settings = scheduler.settings_among(own, arguments.setting("scheduler_options"))
            settings = scheduler.reachable_settings(settings, options, security)
            self._dashboard_address = settings["dashboard_address"]
            super().__init__(
                make_scheduler=lambda: scheduler_cls(**settings),
                security=security,
                **{name: own[name] for name in _FOR_BASE_CLASS if name in own},
            )
        except BaseException:
            self._keys.remove()
            raise

    def _make_job(self, name: str = _NO_NAME) -> Job:
        try:
            address = self.scheduler.contact_address or self.scheduler.address
        except (AttributeError, ValueError):  # It has not started.
            address = _NO_ADDRESS
        return self.job_cls(address, name=name, **self._job_arguments)

    def job_script(self) -> str:
        """What is submitted for each job, but for the job's name."""
        return str(self._make_job().job_script())

    @property
    def job_header(self) -> str | None:
        """The script's directives."""
        return self._make_job().job_header  # type: ignore[no-any-return]

    @property
    def job_name(self) -> str:
        return str(self._make_job().job_name)

    def scale(  # type: ignore[override]
        self,
        n: int | None = None,
        jobs: int | None = None,
        memory: int | str | None = None,
        cores: int | None = None,
    ) -> Any:
        """Have at least this much. Jobs that leave hand their results over first."""
        return super().scale(n, jobs=jobs, memory=memory, cores=cores)

    async def before_close(self) -> None:
        await super().before_close()
        await self._jobs.close()
        self._keys.remove()


def _tls_files(security: Security, protocol: str) -> dict[str, Any]:
    files = security.get_tls_config_for_role("worker")
    named = {"tls_ca_file": files["ca_file"], "tls_cert": files["cert"]}
    named["tls_key"] = files["key"] or files["cert"]
    return named if files["cert"] and protocol in ("tls", "wss") else {}


def _files_among(options: Mapping[str, Any]) -> Iterator[str]:
    for value in filter(None, map(options.get, NAMING_FILES)):
        paths = [value] if isinstance(value, str | os.PathLike) else value
        yield from (os.path.abspath(path) for path in paths if os.path.isfile(path))
