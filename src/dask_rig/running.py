"""A script on a cluster that lasts as long as it does. Imports are late, for the start's sake."""

import asyncio
import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dask_rig.allocation.tasks import INSIDE_VARIABLE, Task
from dask_rig.errors import OptionError, printable
from dask_rig.options import resolve

if TYPE_CHECKING:
    from dask_rig.deploy.base import ClusterBase

logger = logging.getLogger("dask_rig")


def cluster_on_this_host(options: dict[str, Any], is_shared: bool) -> "ClusterBase":
    """Loopback does not keep out the other users of a host that `is_shared`."""
    if sys.platform != "linux":
        raise OptionError("workers need Linux; give --hosts that have it")
    from dask_rig.launch import prestart

    prestart.start_spare()
    from dask_rig.deploy.local import LocalRigCluster
    from dask_rig.network import keys

    if is_shared and not keys.is_chosen(resolve(options)):
        options = {**options, "security": True}
    cluster = LocalRigCluster(**options)
    if not cluster.workers:
        cluster.close()
        raise OptionError("that leaves no workers; give --nworkers a positive number")
    return cluster


def cluster_over_ssh(
    options: dict[str, Any],
    hosts: str | None,
    hostfile: str | None,
    remote_python: str | None,
    ssh_config: str | None,
    **keywords: Any,
) -> "ClusterBase":
    if (hosts is None) == (hostfile is None):
        raise OptionError("to use SSH, give either --hosts or --hostfile")
    try:
        from dask_rig.ssh import SSHCluster, read_hostfile
    except ImportError as error:
        raise OptionError(str(error)) from None
    return SSHCluster(
        (hosts or "") if hostfile is None else read_hostfile(hostfile),
        connect_options={"config": [ssh_config]} if ssh_config else None,
        worker_options={"n_workers": options.pop("n_workers", None)},
        remote_python=remote_python,
        **keywords,
        **options,
    )


def cluster_in_allocation(
    task: Task, shared_directory: str | None, flags: dict[str, Any], page: dict[str, Any]
) -> "ClusterBase | None":
    """Only the first task gets a cluster. The others return when it has closed."""
    given = {"silence_logs": logging.WARNING, **flags}
    try:
        options = resolve(given)
    except OptionError:
        if task.rank:
            return None  # The first task says the same.
        raise
    from distributed.utils import silence_logging_cmgr

    from dask_rig.allocation import leader, member
    from dask_rig.network.keys import shared_folder

    folder = shared_folder(shared_directory)
    if task.rank == 0:
        return leader.AllocationCluster(task, folder, options, given, page)
    logger.setLevel(logging.WARNING)
    with silence_logging_cmgr(logging.WARNING), contextlib.suppress(KeyboardInterrupt):
        asyncio.run(member.follow(task, folder, options, given))
    return None


def run_as_client(
    cluster: "ClusterBase",
    script: str,
    arguments: tuple[str, ...],
    on_signal: Callable[[int], None],
) -> int:
    import dask.config

    from dask_rig.deploy.scheduler_cluster import SchedulerCluster
    from dask_rig.network.keys import KeyFiles

    environ = {**os.environ, "DASK_SCHEDULER_ADDRESS": cluster.scheduler_address}
    environ[INSIDE_VARIABLE] = "1"
    if not dask.config.get("distributed.client.preload-argv"):
        preloads = [*dask.config.get("distributed.client.preload"), "dask_rig.script.preload"]
        if isinstance(cluster, SchedulerCluster):  # Its workers may be on other hosts.
            preloads.append("dask_rig.project.preload")
        environ["DASK_DISTRIBUTED__CLIENT__PRELOAD"] = repr(preloads)
    keys = KeyFiles(cluster.security, None)
    try:
        files = keys.security.get_tls_config_for_role("client")
        for kind, key in [("ca_file", "CA_FILE"), ("cert", "CLIENT__CERT"), ("key", "CLIENT__KEY")]:
            if files[kind]:
                environ[f"DASK_DISTRIBUTED__COMM__TLS__{key}"] = files[kind]
        command = [sys.executable, script, *arguments]
        if sys.platform != "linux":
            return _shell_status(subprocess.call(command, env=environ))
        from dask_rig.script.guard import run_guarded

        return run_guarded(command, environ, on_signal)
    finally:
        keys.remove()


def run_as_gang(cluster: "ClusterBase", script: str, arguments: tuple[str, ...]) -> int:
    from distributed import Client

    import dask_rig.gang as gang
    from dask_rig.gang.script import run_script

    with Client(cluster) as client:
        try:
            gang.run(client, run_script, script, arguments)
        except gang.GangError as error:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
            return _shell_status(error.exit_code or 1)
    return 0


def _shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code
