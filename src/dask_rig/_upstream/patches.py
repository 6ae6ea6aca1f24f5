"""Every change that dask-rig makes to the insides of Dask, cloudpickle and multiprocessing.

A patch is a row here, and is made by `apply`. docs/changes.md lists the rows. This module imports
none of those libraries, so that a process pays only for the patches that it applies.
"""

import contextlib
import functools
import inspect
import logging
import pkgutil
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any, Literal, NamedTuple

from dask_rig.errors import LaunchError

logger = logging.getLogger("dask_rig")

#: The oldest and the newest. Others are not refused: the checks decide.
TESTED_VERSIONS = {"distributed": ("2026.7.1", "2026.11.0"), "cloudpickle": ("3.0.0", "3.1.3")}


class Has(NamedTuple):
    """`path`, as "module:name.name", exists, and takes these parameters among others."""

    path: str
    parameters: str = ""

    def failure(self) -> str | None:
        found = pkgutil.resolve_name(self.path)
        wanted = self.parameters.split()
        taken = inspect.signature(found).parameters if wanted else ()
        missing = [name for name in wanted if name not in taken]
        return f"{self.path} does not take {', '.join(missing)}" if missing else None


class Uses(NamedTuple):
    """The function at `path` refers to these names, so a replacement is not bypassed."""

    path: str
    names: str

    def failure(self) -> str | None:
        used = set(_names_in(inspect.unwrap(pkgutil.resolve_name(self.path)).__code__))
        missing = [name for name in self.names.split() if name not in used]
        return f"{self.path} does not use {', '.join(missing)}" if missing else None


def _names_in(constant: object) -> Iterator[str]:
    if isinstance(constant, CodeType):
        yield from _names_in(constant.co_names + constant.co_consts)
    elif isinstance(constant, tuple):
        for each in constant:
            yield from _names_in(each)
    elif isinstance(constant, str):
        yield constant


class Patch(NamedTuple):
    where: Literal["your program", "scheduler", "worker", "scheduler and worker"]
    #: This and `reason` are Markdown, for users.
    target: str
    reason: str
    #: If a check fails, one for correctness is an error, and any other is left out.
    purpose: Literal["correctness", "speed", "monitoring"]
    checks: tuple[Has | Uses, ...]
    #: Such as "dask/distributed#1".
    issue: str | None = None
    #: Optional packages, without which its target cannot be imported, and is not used.
    needs: tuple[str, ...] = ()


def apply(patch: Patch, owner: Any = None, /, **wrappers: Callable[[Any], Any]) -> bool:
    """Replace each named attribute of `owner`, or item of a dict, by `wrapper(original)`.

    With no wrappers it only checks, for a change that is not a replacement. Returns whether the
    patch is in force. Applied again to a class or module, it replaces its earlier self.
    """
    is_dict = isinstance(owner, dict)
    absent = [name for name in wrappers if not (name in owner if is_dict else hasattr(owner, name))]
    if cause := failure_of(patch) or (absent and f"there is no {', '.join(absent)}"):
        if patch.purpose == "correctness":
            _errors[patch] = f"{describe(patch, cause)}; {install_tested_versions()}"
            raise LaunchError(_errors[patch])
        logger.info("%s; that patch is switched off", describe(patch, cause))
        return False
    for name, wrap in wrappers.items():
        if is_dict:
            owner[name] = wrap(owner[name])
            continue
        original = getattr(owner, name)
        if isinstance(owner, type | ModuleType):
            original = _originals.setdefault((patch, owner, name), original)
        setattr(owner, name, wrap(original))
    return True


_originals: dict[tuple[Patch, object, str], object] = {}
_errors: dict[Patch, str] = {}


def raise_earlier_error() -> None:
    """Before anything starts. Some patches are applied during an import, which must not fail."""
    for text in _errors.values():
        raise LaunchError(text)


@functools.cache  # Once it is applied, a check would see the replacement.
def failure_of(patch: Patch) -> str | None:
    """Why it cannot be applied to the installed libraries, if it cannot."""
    for check in patch.checks if all(map(find_spec, patch.needs)) else ():
        try:
            if failure := check.failure():
                return failure
        except (ImportError, AttributeError, TypeError, ValueError):
            return f"{check.path} is missing, or is no longer a function"
    return None


def describe(patch: Patch, cause: str) -> str:
    target = patch.target.replace("`", "")
    return f"dask-rig cannot patch {installed_versions()}, since {cause} (the patch: {target})"


def installed_versions() -> str:
    from importlib import metadata

    installed = []
    for package in TESTED_VERSIONS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed.append(f"{package} {metadata.version(package)}")
    return " and ".join(installed)


def install_tested_versions() -> str:
    ranges = (f"{name} {first} to {last}" for name, (first, last) in TESTED_VERSIONS.items())
    return f"upgrade dask-rig, or install versions that it is tested with: {', '.join(ranges)}"


def table() -> dict[str, Patch]:
    return {name: row for name, row in globals().items() if isinstance(row, Patch)}


_SCHEDULER, _WORKER = "distributed:Scheduler", "distributed:Worker"
_SHUFFLE = "distributed.shuffle._core:ShuffleRun"
_ROWS = "distributed.shuffle._shuffle:DataFrameShuffle"
_RECHUNK = "distributed.shuffle._rechunk"
_SHUFFLE_PLUGIN = "distributed.shuffle._scheduler_plugin:ShuffleSchedulerPlugin"
_MONITOR = "distributed.system_monitor:SystemMonitor"
_FRAMES = "dask.dataframe.dask_expr"
_NVML = "distributed.diagnostics.nvml"
_TCP = "distributed.comm.tcp:TCP"
_CLOUDPICKLE = "cloudpickle.cloudpickle"

# In your program.

CLUSTER_RECONCILING = Patch(
    "your program",
    "`SpecCluster`'s private methods, in dask-rig's subclasses",
    "Dask's own close a worker without retiring it, and can close a later worker of the same name.",
    "correctness",
    (
        Uses("distributed:SpecCluster._correct_state", "_correct_state_internal"),
        Uses("distributed:SpecCluster._correct_state", "_correct_state_waiting"),
        Uses("distributed:SpecCluster._start", "_lock"),
        Uses("distributed:SpecCluster._close", "_correct_state shutdown_scheduler"),
        Has("distributed:SpecCluster._update_worker_status", "op msg"),
    ),
)
NO_GPU_METRICS = Patch(
    "your program",
    "`nvml` in `distributed.system_monitor`, while a scheduler or nanny is made",
    "Dask would look up the first entry of `CUDA_VISIBLE_DEVICES`, and fail on a UUID's prefix, "
    "on -1 or on a lost GPU.",
    "correctness",
    (
        Uses(f"{_MONITOR}.__init__", "nvml device_get_count"),
        Uses(f"{_NVML}:init_once", "NVML_STATE DISABLED_LIBRARY_NOT_FOUND"),
    ),
)
SAME_HOST_MESSAGES = Patch(
    "your program",
    "`TCP.write`, `TCP.read` and `TCP.handshake_info`, in workers too",
    "A large message is [read from the sender's memory](speed.md#within-a-host) within a host. "
    "A peer without dask-rig is served as before.",
    "speed",
    (
        Has(f"{_TCP}.write", "msg serializers on_error"),
        Has(f"{_TCP}.read", "deserializers"),
        Uses("distributed.comm.core:connect", "handshake_info remote_info"),
        Has("distributed.comm.utils:to_frames", "msg allow_offload"),
    ),
)
DEVICE_SERIALIZATION = Patch(
    "your program",
    "The serialisation family `dask`, in workers too",
    "Device values are copied to the host before Dask's own serialisers see them.",
    "correctness",
    (
        Has("distributed.protocol.serialize:dask_dumps", "x context"),
        Has("distributed.protocol.serialize:dask_loads", "header frames"),
    ),
)
GATHER_REFUSES_GANGS = Patch(
    "your program",
    "`gather` of a client that has submitted a gang",
    "It would return a gang unfinished, as it does anything that is not a Dask future.",
    "correctness",
    (Has("distributed:Client.gather", "futures"),),
)
SCRIPT_DEFINITIONS = Patch(
    "your program",
    "cloudpickle's `Pickler.reducer_override` and its ids for classes, once dask-rig is imported",
    "A task takes [the script's cached functions and classes](scripts.md) along, as they are when "
    "it is submitted. cloudpickle sends the first by name, and overwrites the second in place.",
    "correctness",
    (
        Uses(f"{_CLOUDPICKLE}:_class_getnewargs", "_get_or_create_tracker_id"),
        Has(f"{_CLOUDPICKLE}:_make_skeleton_class", "class_tracker_id extra"),
        Has(f"{_CLOUDPICKLE}:_make_skeleton_enum", "class_tracker_id extra"),
        Uses(f"{_CLOUDPICKLE}:_lookup_class_or_track", "_DYNAMIC_CLASS_TRACKER_BY_CLASS"),
        Uses(f"{_CLOUDPICKLE}:_lookup_class_or_track", "_DYNAMIC_CLASS_TRACKER_BY_ID"),
        Uses(f"{_CLOUDPICKLE}:_dynamic_class_reduce", "_class_setstate"),
        Uses(f"{_CLOUDPICKLE}:_function_getstate", "_extract_code_globals __globals__"),
        Has(f"{_CLOUDPICKLE}:_make_function", "code globals"),
        Has(f"{_CLOUDPICKLE}:_lookup_module_and_qualname", "obj"),
        Has(f"{_CLOUDPICKLE}:_is_registered_pickle_by_value", "module"),
    ),
)
SCRIPT_IN_MESSAGES = Patch(
    "your program",
    "`distributed.protocol.pickle.dumps`, `deserialize` in `distributed.scheduler`, and "
    "`SingletonExpr.__new__`",
    "Dask sends the classes in a large array or frame by name. A scheduler in your own process "
    "would keep your own classes and functions in waiting tasks, where later changes reach them.",
    "correctness",
    (
        Uses("distributed.protocol.pickle:dumps", "_always_use_pickle_for"),
        Uses("distributed.protocol.serialize:pickle_dumps", "pickle dumps"),
        Uses(f"{_SCHEDULER}.update_graph", "deserialize"),
        Uses("dask._expr:SingletonExpr.__new__", "_instances __new__"),
    ),
)
SCRIPT_LOOK_UP = Patch(
    "your program",
    "`Client._send_to_scheduler`",
    "Each client answers workers that need [a name from the script](scripts.md), and numbers its "
    "graphs, so that it never gives a task a later definition.",
    "correctness",
    (
        Uses("distributed:Client._graph_to_futures", "_send_to_scheduler update-graph"),
        Uses("distributed:Client.subscribe_topic", "_send_to_scheduler _event_handlers"),
        Has(f"{_SCHEDULER}.update_graph", "stimulus_id"),
        Uses(f"{_SCHEDULER}.subscribe_topic", "_broker"),
        Uses("distributed.broker:Broker._send_to_subscribers", "_topics subscribers event topic"),
    ),
)
ROW_ORDER = Patch(
    "your program",
    "The names of the functions that shuffle and join dataframes, which are only read",
    "A gang's `data=` is refused if its parts come from different plans of a shuffle, since their "
    "rows would not match.",
    "correctness",
    (
        Uses(f"{_FRAMES}._shuffle:P2PShuffle._layer", "_shuffle_transfer"),
        Uses(f"{_FRAMES}._shuffle:TaskShuffle._layer", "_shuffle_group"),
        Uses(f"{_FRAMES}._shuffle:DiskShuffle._layer", "_shuffle_group"),
        Uses(f"{_FRAMES}._merge:HashJoinP2P._layer", "create_assign_index_merge_transfer"),
        Uses(f"{_FRAMES}._merge:BroadcastJoin._layer", "_concat_wrapper"),
    ),
    needs=("pandas", "pyarrow"),
)
SPEC_SIGTERM = Patch(
    "your program",
    "The SIGTERM handler of `dask spec`",
    "Dask does not say which signal came, and SIGTERM must drain the workers.",
    "correctness",
    (Has("distributed._signals:wait_for_signals"),),
)

# In the scheduler.

STEP_SCHEDULING = Patch(
    "scheduler",
    "The records of the tasks in a graph with `map_batches`",
    "Their restrictions are changed, to [place them and hold them back]"
    "(pipelines.md#backpressure). A finished task with a small result, such as a "
    "write, is replaced by that result, so that losing a worker does not repeat it. Tasks are "
    "added to load a model early, and to [fill batches](pipelines.md#batches) from several "
    "partitions.",
    "correctness",
    (
        Uses(f"{_SCHEDULER}.valid_workers", "worker_restrictions resource_restrictions"),
        Uses(f"{_SCHEDULER}._transition_waiting_no_worker", "unrunnable monotonic"),
        Uses(f"{_SCHEDULER}._task_to_msg", "run_spec dependencies"),
        Has(f"{_SCHEDULER}.worker_objective", "ts ws"),
        Has(f"{_SCHEDULER}.is_rootish", "ts"),
        Has(f"{_SCHEDULER}.new_task", "key spec state computation"),
        Has(f"{_SCHEDULER}.client_desires_keys", "keys client"),
        Uses("distributed.scheduler:TaskState.add_dependency", "dependencies dependents"),
    ),
)
ADAPTIVE_TARGET = Patch(
    "scheduler",
    "`Scheduler.adaptive_target`, from the first gang or `map_batches` on",
    "Dask's estimate leaves out waiting gangs, and the tasks of a step that are held back.",
    "correctness",
    (Has(f"{_SCHEDULER}.adaptive_target", "target_duration"),),
)
HIDE_HANDOVER_STORES = Patch(
    "scheduler",
    "The handlers `broadcast` and `ncores`, and `Scheduler.restart_workers`",
    "A [handover store](processes.md) only holds data, so `client.run`, `client.nthreads` and "
    "`client.restart` must not take it for a worker.",
    "correctness",
    (
        Has(f"{_SCHEDULER}.broadcast", "workers hosts serializers"),
        Has(f"{_SCHEDULER}.get_ncores", "workers"),
        Has(f"{_SCHEDULER}.restart_workers", "workers"),
        Uses(f"{_SCHEDULER}.restart", "restart_workers"),
    ),
)
PROMPT_RESTART = Patch(
    "scheduler",
    "`Scheduler.restart_workers`",
    "`client.restart` returns as soon as the workers are back. Dask looks for them every 0.2 s, "
    "which is about as long as they take to start.",
    "speed",
    (
        Uses(f"{_SCHEDULER}.restart", "restart_workers"),
        Has(f"{_SCHEDULER}.restart_workers", "workers timeout wait_for_workers on_error"),
    ),
)
CONFIRM_RETIREMENT = Patch(
    "scheduler",
    "The handler `retire_workers`",
    "Dask would count a copy on a frozen worker, so the other holders are asked first, and a "
    "result is copied if none of them answers.",
    "correctness",
    (Has(f"{_SCHEDULER}.retire_workers", "workers names close_workers remove stimulus_id"),),
)
AWAIT_PROXIED_REQUESTS = Patch(
    "scheduler",
    "The handler `proxy`",
    "It is replaced, since Dask's logs an error for each request that is cut off. A closing "
    "scheduler also waits a moment for these requests.",
    "monitoring",
    (Has(f"{_SCHEDULER}.proxy", "msg worker serializers"),),
)
LOOSE_RESTRICTIONS = Patch(
    "scheduler",
    "`Scheduler.bulk_schedule_unrunnable_after_adding_worker`",
    "A task with `allow_other_workers` that met a moment with no workers would wait for ever.",
    "correctness",
    (
        Uses(
            f"{_SCHEDULER}.handle_worker_status_change",
            "bulk_schedule_unrunnable_after_adding_worker",
        ),
    ),
)
SHUFFLE_RECEIVERS = Patch(
    "scheduler",
    "The shuffle plugin's `_calculate_worker_for`",
    "Dask would assign a P2P shuffle's outputs to workers that cannot run them: handover stores, "
    "leaving workers, and those without the resources that the shuffle asks for.",
    "correctness",
    (
        Uses(f"{_SHUFFLE_PLUGIN}._create", "_calculate_worker_for"),
        Uses(f"{_SHUFFLE_PLUGIN}._calculate_worker_for", "worker_restrictions"),
    ),
)
SHUFFLE_RESTART = Patch(
    "scheduler",
    "The handler `task-erred`",
    "A P2P shuffle that is left with results of a stopped run starts again, up to 3 times, "
    "instead of failing.",
    "correctness",
    (Has(f"{_SHUFFLE_PLUGIN}._restart_shuffle", "id scheduler stimulus_id"),),
)
DEPARTED_PEERS = Patch(
    "scheduler and worker",
    "`connect` and `remove` of the connection pool",
    "A worker that has just been removed is dialled for 2 s, not for the whole connect timeout.",
    "speed",
    (
        Has("distributed.core:ConnectionPool.connect", "addr timeout"),
        Has("distributed.core:ConnectionPool.remove", "addr"),
    ),
)
LATE_HANDSHAKES = Patch(
    "scheduler and worker",
    "`TLSListener._prepare_stream`",
    "A handshake that fails after its listener has stopped would print a traceback.",
    "monitoring",
    (Has("distributed.comm.tcp:TLSListener._prepare_stream", "stream address"),),
)
SPILL_TOTALS = Patch(
    "scheduler",
    "The handler `heartbeat_worker`",
    "The spilling of workers that dask-rig did not start is added up, since each heartbeat has "
    "only what is new.",
    "monitoring",
    (
        Has(f"{_SCHEDULER}.heartbeat_worker", "address metrics"),
        Uses(f"{_WORKER}.get_metrics", "digests_total_since_heartbeat"),
    ),
)
METRICS_ROUTE = Patch(
    "scheduler",
    "The HTTP route `/metrics`",
    "It gains dask-rig's figures. A collector in Prometheus' registry would be shared by all the "
    "schedulers of a process.",
    "monitoring",
    (Has("distributed.http.scheduler.prometheus:routes"),),
)
NAVIGATION_BAR = Patch(
    "scheduler",
    "The list of pages in the dashboard's navigation bar",
    "It gains the Rig page.",
    "monitoring",
    (),  # A check would import bokeh. `monitor.routes` looks for the list itself.
)
KUBERNETES_PODS = Patch(
    "scheduler",
    "The handlers `workers_to_close`, `retire_workers` and `adaptive_target`, and their HTTP "
    "routes, only with `--preload dask_rig.kubernetes`",
    "Dask's Kubernetes operator takes each worker for a pod, so it is answered in pods.",
    "correctness",
    (
        Has(f"{_SCHEDULER}.workers_to_close", "n target attribute"),
        Has(f"{_SCHEDULER}.retire_workers", "workers names"),
        Has(f"{_SCHEDULER}.adaptive_target", "target_duration"),
    ),
)

# In workers: tasks and connections.

TASK_EXECUTORS = Patch(
    "worker",
    "`submit` of its thread pools",
    "Running tasks are counted for the launcher, and kept off a broken CUDA context.",
    "correctness",
    (
        Uses(f"{_WORKER}.execute", "executors op task-finished result actual_exception thread"),
        Has(f"{_WORKER}.execute", "key stimulus_id"),
    ),
)
LAZY_INPUTS = Patch(
    "worker",
    "The lists, tuples and dicts in a task's arguments, only with `jit_unspill`",
    "Their items are loaded when the task first reads them.",
    "correctness",
    (Uses("dask._task_spec:NestedContainer.__init__", "constructor"),),
)
UNPICKLING_ERRORS = Patch(
    "worker",
    "`pickle` in `distributed.protocol.core`, and `read` of the scheduler's connection",
    "A task that cannot be unpickled fails by itself. In Dask it ends the worker.",
    "correctness",
    (
        Uses("distributed.protocol.core:loads", "pickle loads"),
        Has(f"{_WORKER}.handle_scheduler", "comm"),
    ),
    "dask/distributed#1341",
)
SCATTERED_DEVICE_VALUES = Patch(
    "worker",
    "`read` of a CPU worker's incoming connections",
    "A device value that is scattered to a worker without a GPU stays in its host form.",
    "correctness",
    (Has(f"{_WORKER}.handle_comm", "comm"),),
)
CLOSE_REQUEST = Patch(
    "worker",
    "The stream handler `close`",
    "The launcher is told that the scheduler dismissed the worker, so that it starts no other.",
    "correctness",
    (Uses(f"{_SCHEDULER}.close_worker", "close"),),
)
FETCH_OF_DELIVERED_VALUE = Patch(
    "worker",
    "Its record of the fetches that are under way",
    "A value that is pushed to the worker while it is being fetched is taken off that fetch. "
    "Otherwise the worker crashes if the value is released before the fetch ends.",
    "correctness",
    (
        Has("distributed.worker_state_machine:TaskState.coming_from"),
        Has("distributed.worker_state_machine:WorkerState.in_flight_workers"),
        Has("distributed.worker_state_machine:WorkerState.in_flight_tasks"),
    ),
)

# In workers: memory and figures.

READ_WITH_FULL_DISK = Patch(
    "worker",
    "`slow_to_fast` of Dask's own spill buffer",
    "Reading a spilled value would fail when no other can be spilled in its place.",
    "correctness",
    (Uses("zict:Buffer.__getitem__", "slow_to_fast"),),
)
TREE_MEMORY = Patch(
    "worker",
    "`SystemMonitor.get_process_memory`",
    "Spilling, pausing and the dashboard count the memory of the worker's child processes too.",
    "correctness",
    (
        Uses(f"{_MONITOR}.update", "get_process_memory"),
        Uses("distributed.worker_memory:WorkerMemoryManager.memory_monitor", "get_process_memory"),
    ),
    "dask/distributed#1949",
)
FREED_MEMORY = Patch(
    "worker",
    "`SystemMonitor.get_process_memory`, with `keep_freed_memory`",
    "[Freed blocks](speed.md#freed-memory) are returned before they could make Dask spill.",
    "speed",
    TREE_MEMORY.checks,
)
GPU_METRICS = Patch(
    "worker",
    "`one_time`, `real_time` and `NVML_STATE` in `distributed.diagnostics.nvml`",
    "GPU figures come from the worker's own GPU, by UUID. Dask fails on some masks, and reads an "
    "empty one as GPU 0.",
    "correctness",
    (
        Uses("distributed.worker:add_gpu_metrics", "one_time real_time"),
        Uses(f"{_NVML}:init_once", "NVML_STATE DISABLED_CONFIG DISABLED_LIBRARY_NOT_FOUND"),
    ),
)
IDLE_PROFILER = Patch(
    "worker",
    "The profiler's timer",
    "It stops while the worker is idle, when it would take half of the worker's CPU time.",
    "speed",
    (Uses(f"{_WORKER}.__init__", "periodic_callbacks profile"),),
)

# In workers: shuffles.

SHUFFLE_IN_MEMORY = Patch(
    "worker",
    "`DiskShardsBuffer` in `distributed.shuffle._core`",
    "A P2P shuffle's shards [start in memory](speed.md#shuffles-and-rechunks), and go to disk when "
    "there is no more room.",
    "speed",
    (
        Uses(f"{_SHUFFLE}.__init__", "DiskShardsBuffer directory read"),
        Has("distributed.shuffle._disk:DiskShardsBuffer._process", "id shards"),
        Uses("distributed.shuffle._disk:DiskShardsBuffer.read", "_inputs_done raise_on_exception"),
        Has("distributed.shuffle._disk:DiskShardsBuffer.process", "id shards size"),
        Has(f"{_SHUFFLE}.deserialize"),
    ),
    "dask/distributed#7572",
)
SHUFFLE_ONE_SORT = Patch(
    "worker",
    "`DataFrameShuffleRun` in `distributed.shuffle._shuffle`, for pandas",
    "A subclass [sorts each row once](speed.md#shuffles-and-rechunks), where Dask sorts it three "
    "times. The messages and the order of the rows are the same.",
    "speed",
    (
        Uses(f"{_ROWS}Spec.create_run_on_worker", "DataFrameShuffleRun"),
        Uses(f"{_ROWS}Run.__init__", "column meta partitions_of drop_column"),
        Uses(f"{_ROWS}Run._shard_partition", "split_by_worker serialize_table"),
        Uses(f"{_ROWS}Run._receive", "_repartition_buffers _write_to_disk"),
        Uses(f"{_ROWS}Run._repartition_buffers", "buffers_to_table split_by_partition"),
        Uses(f"{_ROWS}Run._get_output_partition", "_read_from_disk DataUnavailable"),
        Uses("distributed.shuffle._arrow:buffers_to_table", "deserialize_table concat_tables"),
        Uses("distributed.shuffle._disk:DiskShardsBuffer._process", "pickle_bytelist"),
        Has("distributed.shuffle._pickle:unpickle_bytestream"),
    ),
)
RECHUNK_ON_HOST = Patch(
    "worker",
    "`_shard_partition` and `_get_output_partition` of `ArrayRechunkRun`",
    "A P2P rechunk splits and joins CuPy arrays on the host. Dask would keep the shards on the "
    "GPU, outside any limit, and cannot send them.",
    "correctness",
    (
        Has(f"{_RECHUNK}:ArrayRechunkRun._shard_partition", "data partition_id"),
        Has(f"{_RECHUNK}:ArrayRechunkRun._get_output_partition", "partition_id key"),
        Uses(f"{_RECHUNK}:ArrayRechunkRun._get_output_partition", "_read_from_disk convert_chunk"),
    ),
)
SHUFFLE_OWN_SHARDS = Patch(
    "worker",
    "`ShuffleRun.send`",
    "Dask sends a worker's own shards to it through a socket, and holds on to a rechunk's last "
    "ten messages after they have arrived.",
    "speed",
    (
        Has(f"{_SHUFFLE}.send", "address shards"),
        Has(f"{_SHUFFLE}.receive"),
        Uses(f"{_SHUFFLE}.__init__", "send local_address"),
        Uses(f"{_RECHUNK}:ArrayRechunkRun._shard_partition", "defaultdict list append"),
    ),
)

# In workers: starting, and the script's functions.

QUICK_YAML = Patch(
    "worker",
    "`yaml.safe_load`, while the template process imports Dask",
    "Dask parses its defaults with PyYAML's slow loader, which is a twelfth of the whole import.",
    "speed",
    (Has("yaml:safe_load", "stream"),),
)
CLOUDPICKLE_REBUILDING = Patch(
    "worker",
    "cloudpickle's `_function_setstate`, `_class_setstate` and `_make_typevar`",
    "[The script's functions and classes](scripts.md) are noted as they arrive, so that plain "
    "`pickle` can save them.",
    "correctness",
    (
        Has("cloudpickle.cloudpickle:_function_setstate", "obj state"),
        Has("cloudpickle.cloudpickle:_class_setstate", "obj state"),
        Has("cloudpickle.cloudpickle:_make_typevar"),
    ),
)
CHILD_PICKLING = Patch(
    "worker",
    "`reducer_override` of `multiprocessing`'s and joblib's picklers, and the process's `_config`",
    "[A task's child processes](processes.md) get the script's functions by value.",
    "correctness",
    (
        Has("multiprocessing.reduction:ForkingPickler.dumps"),
        Uses("multiprocessing.process:BaseProcess.__init__", "_config"),
    ),
)
