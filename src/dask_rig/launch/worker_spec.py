"""Turning a slot, and the launcher's present state, into what a worker is started with."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
import dask.config
from distributed import Nanny

from dask_rig.errors import OptionError
from dask_rig.launch import prestart
from dask_rig.options import Options
from dask_rig.options.declarations import Use, names_for
from dask_rig.planning import Slot
from dask_rig.worker.current import SLOT_VARIABLE
from dask_rig.worker.messages import Setup


class WorkerSpec(NamedTuple):
    slot: Slot
    environ: Mapping[str, str]
    setup: Setup
    #: The size of tree at which the keeper kills it.
    memory_ceiling: int | None


def nanny_environ(slot: Slot) -> dict[str, str]:
    """What a Nanny would set for this slot, known before there is one."""
    environ = {}
    for key in ("pre-spawn-environ", "environ"):
        configured = dask.config.get(f"distributed.nanny.{key}").items()
        environ.update({k: os.environ.get(k, str(v)) for k, v in configured if v is not None})
    # The same in every worker, or they would disagree on where a hashed value belongs.
    if environ.get("PYTHONHASHSEED", "0") == "0":
        environ["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", "").lstrip("0") or "6640"
    return {**environ, **slot.env}


def full_environ(own: Mapping[str, str]) -> dict[str, str]:
    environ = {**prestart.ALWAYS_SET, **os.environ, **{k: str(v) for k, v in own.items()}}
    # With this set, distributed would replace the worker's title with its own.
    environ.pop("__DASK_PARENT_PID", None)
    return environ


def config_snapshot(slot: Slot) -> dict[str, Any]:
    """A deep copy, so that restarts keep settings made in a `with dask.config.set` block."""
    config = dask.config.merge(dask.config.config)
    # These name the launching program's own client.
    if str(config.get("scheduler")) in ("dask.distributed", "distributed"):
        config.pop("scheduler")
        config.pop("shuffle", None)
    for key, value in (slot.options.config or {}).items():
        dask.config.update(config, _nested(key, value))
    return config


def _nested(dotted: str, value: Any) -> dict[str, Any]:
    key, dot, rest = dotted.partition(".")
    return {key: _nested(rest, value) if dot else value}


def lifetime_setting(slot: Slot, name: str, config: dict[str, Any]) -> Any:
    own = getattr(slot.options, "lifetime" if name == "duration" else f"lifetime_{name}")
    key = f"distributed.worker.lifetime.{name}"
    return dask.config.get(key, config=config) if own is None else own


def spec_for(
    nanny: Nanny,
    slot: Slot,
    lifetime: float | None,
    by_uuid: bool,
    launcher_id: str,
    past: Mapping[str, Any],
) -> WorkerSpec:
    """Read from the nanny, whose attributes its plugins may have changed.

    `past` is what the worker tells the scheduler of those that had its slot before it.
    """
    options = slot.options
    own_env = dict(nanny.env)
    if by_uuid:
        own_env["CUDA_VISIBLE_DEVICES"] = ",".join(slot.visible_uuids)
    slot = dataclasses.replace(slot, env={name: own_env.get(name, "") for name in slot.env})
    memory_limit = nanny.memory_manager.memory_limit
    arguments = {
        "scheduler_ip": nanny.scheduler_addr,
        "name": nanny.name,
        "nanny": nanny.address if options.nanny else None,
        "nthreads": nanny.nthreads,
        "memory_limit": memory_limit,
        "resources": nanny.resources,
        "local_directory": nanny.local_directory,
        "death_timeout": options.death_timeout,
        "preload": nanny.preload,
        "preload_argv": nanny.preload_argv,
        "security": nanny.security,
        "contact_address": nanny.contact_address,
        "services": nanny.services,
        "validate": nanny.validate,
        "silence_logs": options.silence_logs,
        "lifetime": 0,
        **nanny.worker_kwargs,
    }
    terminate = dask.config.get("distributed.worker.memory.terminate", config=nanny.config)
    enforced = options.nanny and memory_limit and terminate
    return WorkerSpec(
        slot=slot,
        environ={
            **full_environ(own_env),
            SLOT_VARIABLE: json.dumps(slot.describe()),
        },
        memory_ceiling=int(memory_limit * terminate) if memory_limit and enforced else None,
        setup=Setup(
            config=_pickled(nanny.config, "Dask's config"),
            class_and_arguments=_pickled(
                (nanny.Worker, arguments), "the worker's class or arguments"
            ),
            own_env=slot.env,
            has_preloads=bool(nanny.preload),
            options=_plain(options, nanny.scheduler_addr),
            lifetime=lifetime,
            launcher_id=launcher_id,
            launcher_pid=os.getpid(),
            past=past,
        ),
    )


def _plain(options: Options, scheduler_address: str) -> Options:
    """Without the user's own objects, which may be unpickled only after the mask is set."""
    dropped: dict[str, Any] = dict.fromkeys(names_for(Use.OBJECTS))
    protocol = options.protocol or scheduler_address.partition("://")[0]
    return dataclasses.replace(options, protocol=protocol, **dropped)


def _pickled(value: Any, what: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise OptionError(
            f"{what} cannot be sent to a worker process: {error}; create that object in a "
            "plugin or a preload instead"
        ) from error
