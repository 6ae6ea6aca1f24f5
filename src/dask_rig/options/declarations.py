"""The Options record. Each field is the only declaration of its option."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from dask_rig.options import values
from dask_rig.options.values import MAX_WORKERS, GpuChoice, Size


class Use(enum.Flag):
    """What is done with an option besides planning, for `names_for`."""

    NONE = 0
    #: One of the three files that TLS needs.
    TLS = enum.auto()
    #: A switch for one of UCX's transports.
    UCX = enum.auto()
    #: Needed to reach a scheduler.
    CONNECT = enum.auto()
    #: A cluster that spans hosts sends what this comes to, not this.
    SETTLED = enum.auto()
    #: Under srun or mpirun it describes the scheduler, not the workers.
    SCHEDULER = enum.auto()
    #: It may hold the user's own objects, which a worker unpickles only after its mask is set.
    OBJECTS = enum.auto()
    #: dask-jobqueue has it too, but only to pass it to the workers.
    JOBQUEUE = enum.auto()
    #: It bears on a host's fitness. Others, such as ports, may be in use by a running cluster.
    DOCTOR = enum.auto()
    #: It means nothing on an AMD GPU.
    NVIDIA = enum.auto()
    #: It may hold a token or a password, so no repr, message or command line shows its value.
    SECRET = enum.auto()


_TLS_FILE = Use.TLS | Use.CONNECT | Use.SETTLED | Use.SCHEDULER | Use.OBJECTS


@dataclass(frozen=True)
class Declaration:
    parse: Callable[[Any], Any]
    help: str
    default: Any = None
    #: What the flag takes. None for a switch.
    metavar: str | None = None
    aliases: tuple[str, ...] = ()
    #: Flags other than the name's own. None if the option is for Python alone.
    flags: tuple[str, ...] | None = ()
    repeatable: bool = False
    #: Whether an entry of `workers` may override it.
    per_worker: bool = False
    #: Whether None switches it off, rather than meaning "not given".
    none_is_off: bool = False
    uses: Use = Use.NONE
    #: The package that a GPU worker needs for it.
    needs: str | None = None


def option(parse: Callable[[Any], Any], help: str, *, default: Any = None, **details: Any) -> Any:
    declaration = Declaration(parse, help, default, **details)
    is_shown = Use.SECRET not in declaration.uses
    return dataclasses.field(default=default, repr=is_shown, metadata={"declaration": declaration})


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked for, parsed. See docs/options.md."""

    # Which workers
    gpus: GpuChoice | None = option(
        values.gpu_choice,
        "Which GPUs to use, in order: indices as nvidia-smi or ROCm counts (0-3,6), UUIDs, all or "
        "none. Default: those visible, or CPU workers if there are none.",
        metavar="LIST",
        per_worker=True,
        uses=Use.DOCTOR,
    )
    CUDA_VISIBLE_DEVICES: str | None = option(
        values.device_mask,
        "Replaces the inherited variable of this name: text, or a list of indices or UUIDs.",
        flags=None,
    )
    n_workers: int | None = option(
        values.worker_count,
        f"How many workers, up to {MAX_WORKERS}. Default (auto): one per GPU, or the cores "
        "split as LocalCluster does. A negative number means cores + 1 + that number.",
        metavar="N|auto",
        aliases=("nworkers", "nprocs"),
        flags=("--nworkers", "--nprocs"),
    )
    workers_per_gpu: int | None = option(
        values.whole_number(1, MAX_WORKERS),
        "Workers that share each GPU and split its memory limit.",
        metavar="N",
    )
    gpus_per_worker: int | None = option(
        values.whole_number(1, MAX_WORKERS), "GPUs that each worker owns.", metavar="N"
    )
    cpu_workers: int = option(
        values.whole_number(0, MAX_WORKERS),
        "Further workers that see no GPU.",
        default=0,
        metavar="N",
    )
    workers: tuple[Mapping[str, Any], ...] | None = option(
        values.worker_overrides,
        'Unlike workers, each with its own overrides: [{"gpus": [0]}, {"gpus": "none"}]. '
        "Dask's spec form, a mapping of cls and opts, works too.",
        metavar="JSON",
        uses=Use.SECRET | Use.OBJECTS,
    )
    visibility: Literal["own", "all"] | None = option(
        values.one_of("own", "all"),
        "Whether a worker sees only its own GPUs, or all chosen GPUs with its own first. "
        "Default: own, but all with NVLink and for the two CUDA classes.",
        metavar="own|all",
        per_worker=True,
    )
    name: str | int | None = option(
        values.worker_name,
        "The worker's name. Several workers are called NAME-0, NAME-1 and so on.",
        metavar="NAME",
        per_worker=True,
    )

    total_cores: int | None = option(
        values.whole_number(1, values.MAX_THREADS),
        "Plan for at most this many of the host's cores.",
        metavar="N",
    )
    total_memory: Size = option(
        values.host_size,
        "Plan for at most this much of the host's memory: a size, a fraction or a percentage.",
        metavar="SIZE",
    )

    # What each worker gets
    nthreads: int | None = option(
        values.thread_count,
        "Threads per worker. Default (0): one for a GPU worker, else a share of the cores.",
        metavar="N",
        aliases=("threads_per_worker",),
        flags=("--threads-per-worker",),
        per_worker=True,
    )
    library_threads: int | Literal["auto"] | None = option(
        values.library_threads,
        "Threads that OpenMP, BLAS and Numba may use in a worker, unless you set their variables; "
        "auto divides the cores by the workers' threads. Default: 1.",
        metavar="N|auto",
        per_worker=True,
    )
    memory_limit: Size | Literal["auto"] = option(
        values.host_memory,
        "Host memory per worker, its child processes included: a size, a fraction or "
        "percentage of the host's, auto for an even share, or 0 for no limit.",
        default="auto",
        metavar="SIZE",
        per_worker=True,
        none_is_off=True,
        uses=Use.DOCTOR,
    )
    device_memory_limit: Size = option(
        values.device_memory,
        "GPU memory per worker: a size, a fraction or percentage of its share of its card, "
        "auto for the whole share, or 0 for no limit.",
        default="80%",
        metavar="SIZE",
        per_worker=True,
        none_is_off=True,
        uses=Use.DOCTOR,
    )
    resources: Mapping[str, float] | None = option(
        values.resources,
        "Dask resources of each worker, as in 'SSD=1 MEM=10e9'. Each also offers GPU or CPU.",
        metavar="TEXT",
        per_worker=True,
    )
    env: Mapping[str, str] | None = option(
        values.environment,
        "Environment variables for the workers. Their values are treated as secrets.",
        metavar="KEY=VALUE",
        repeatable=True,
        per_worker=True,
        uses=Use.SECRET | Use.DOCTOR,
    )
    cpu_affinity: bool = option(
        values.boolean,
        "Keep each GPU worker on the CPUs near its GPU.",
        default=True,
        per_worker=True,
    )
    create_cuda_context: bool = option(
        values.boolean,
        "Create a CUDA context when a GPU worker starts, and watch its health.",
        default=True,
        per_worker=True,
    )
    local_directory: str | None = option(
        values.path,
        "Where scratch folders go. Default: Dask's temporary-directory.",
        metavar="DIR",
        per_worker=True,
        uses=Use.JOBQUEUE | Use.DOCTOR,
    )

    # Spilling
    retry_on_oom: bool = option(
        values.boolean,
        "Run a task once more, after spilling, if it runs out of GPU memory. "
        "This repeats its side effects.",
        default=False,
        per_worker=True,
    )
    jit_unspill: bool = option(
        values.boolean,
        "Bring the arrays in a task's list, tuple or dict back one by one, as it takes them out.",
        default=False,
        flags=("--enable-jit-unspill/--disable-jit-unspill",),
    )
    shared_filesystem: bool = option(
        values.boolean,
        "Pass results that are on disk between workers by file. They must all see each "
        "other's local_directory.",
        default=False,
    )
    pinned_memory_limit: Size = option(
        values.size,
        "Pinned host memory that a GPU worker may keep spilled results in: a size, or a part "
        "of its memory_limit.",
        default="25%",
        metavar="SIZE",
        per_worker=True,
        none_is_off=True,
    )
    log_spilling: bool = option(
        values.boolean,
        "Log each move between device, host and disk.",
        default=False,
        per_worker=True,
    )

    # Speed
    keep_freed_memory: bool | None = option(
        values.boolean,
        "Keep freed host memory for reuse while there is work, and room. Default: in workers "
        "of up to 4 threads.",
        per_worker=True,
    )
    same_host_transfers: bool = option(
        values.boolean,
        "Within a host, read large values from the sender's memory, and keep a broadcast once.",
        default=True,
    )
    shuffle_in_memory: bool = option(
        values.boolean,
        "Keep the shards of P2P shuffles and rechunks in host memory while there is room.",
        default=True,
        per_worker=True,
    )
    overlap_copies: bool = option(
        values.boolean,
        "While a task runs, spill for the next ones and load their inputs onto the GPU.",
        default=True,
        per_worker=True,
    )
    cuda_ipc: bool = option(
        values.boolean,
        "Within a host, send device values from GPU to GPU, where the driver allows it.",
        default=True,
    )

    # Allocators
    rmm_pool_size: Size = option(
        values.size,
        "Give each GPU worker an RMM pool: a size, or a part of its share of its card.",
        metavar="SIZE",
        per_worker=True,
        uses=Use.DOCTOR,
        needs="rmm",
    )
    rmm_maximum_pool_size: Size = option(
        values.size_from(values.LEAST_DEVICE_MEMORY),
        "How far that pool, or rmm_async, may grow.",
        metavar="SIZE",
        per_worker=True,
        uses=Use.DOCTOR,
        needs="rmm",
    )
    rmm_managed_memory: bool = option(
        values.boolean,
        "Have RMM allocate CUDA managed memory.",
        default=False,
        per_worker=True,
        uses=Use.DOCTOR,
        needs="rmm",
    )
    rmm_async: bool = option(
        values.boolean,
        "Have RMM use CUDA's stream-ordered pool.",
        default=False,
        per_worker=True,
        uses=Use.DOCTOR,
        needs="rmm",
    )
    rmm_release_threshold: Size = option(
        values.size,
        "How much memory rmm_async keeps from the driver when it is not in use. Default: a "
        "sixteenth of the worker's share.",
        metavar="SIZE",
        per_worker=True,
        needs="rmm",
    )
    rmm_allocator_external_lib_list: tuple[str, ...] | None = option(
        values.libraries,
        "Libraries that should allocate through RMM: cupy, torch or both.",
        metavar="NAMES",
        flags=("--set-rmm-allocator-for-libs",),
        repeatable=True,
        per_worker=True,
        needs="rmm",
    )
    rmm_log_directory: str | None = option(
        values.path,
        "Write each worker's RMM allocations to a file here.",
        metavar="DIR",
        per_worker=True,
        needs="rmm",
    )
    rmm_track_allocations: bool = option(
        values.boolean,
        "Count RMM's allocations, for Dask's dashboard.",
        default=False,
        per_worker=True,
        needs="rmm",
    )
    enable_cudf_spill: bool = option(
        values.boolean,
        "Let cuDF spill its own buffers, in place of the store.",
        default=False,
        per_worker=True,
        needs="cudf",
    )
    cudf_spill_stats: int = option(
        values.whole_number(0, 9),
        "The level of cuDF's spilling statistics.",
        default=0,
        metavar="N",
        per_worker=True,
        needs="cudf",
    )

    # What runs in each worker
    pre_import: tuple[str, ...] | None = option(
        values.module_names,
        "Modules to import before a worker starts, with commas between them.",
        metavar="MODULES",
        repeatable=True,
        per_worker=True,
        uses=Use.DOCTOR,
    )
    preload: tuple[str, ...] | None = option(
        values.scripts,
        "A Dask preload for each worker: a module, a file or source text.",
        metavar="MODULE",
        repeatable=True,
        per_worker=True,
        uses=Use.SECRET,
    )
    preload_argv: Any = option(
        values.anything,
        "Arguments for a preload's click command. On the command line they come last.",
        flags=None,
        per_worker=True,
        uses=Use.SECRET,
    )
    preload_nanny: tuple[str, ...] | None = option(
        values.scripts,
        "A Dask preload for each nanny. Nannies run in the launching process.",
        metavar="MODULE",
        repeatable=True,
        per_worker=True,
        uses=Use.SECRET,
    )
    preload_nanny_argv: Any = option(
        values.anything,
        "Arguments for a nanny preload.",
        flags=None,
        per_worker=True,
        uses=Use.SECRET,
    )
    worker_class: type | str | None = option(
        values.class_or_name,
        "A subclass of distributed.Worker, or its dotted name.",
        metavar="CLASS",
        per_worker=True,
        uses=Use.OBJECTS,
    )
    data: Any = option(
        values.anything,
        "Where a worker keeps results, as for distributed.Worker.",
        flags=None,
        per_worker=True,
        uses=Use.SECRET | Use.OBJECTS,
    )
    config: Mapping[str, Any] | None = option(
        values.mapping,
        "Dask settings for the workers alone.",
        flags=None,
        per_worker=True,
        uses=Use.SECRET | Use.OBJECTS,
    )
    silence_logs: int | str | None = option(
        values.anything,
        "The lowest level that workers print. The cluster classes default to warnings.",
        flags=None,
        per_worker=True,
    )
    worker_kwargs: Mapping[str, Any] | None = option(
        values.mapping,
        "Further arguments for the worker class. Those that it names, such as plugins, "
        "can also be given directly.",
        flags=None,
        per_worker=True,
        uses=Use.SECRET | Use.OBJECTS,
    )

    # Network
    scheduler_file: str | None = option(
        values.path,
        "A JSON file that holds the scheduler's address.",
        metavar="FILE",
        uses=Use.CONNECT | Use.SETTLED | Use.SCHEDULER,
    )
    host: str | None = option(
        values.text,
        "The address to listen on. Default: the one that reaches the scheduler; "
        "loopback for a local cluster.",
        metavar="HOST",
        per_worker=True,
        uses=Use.SCHEDULER,
    )
    interface: str | None = option(
        values.text,
        "The network interface to listen on, such as ib0.",
        metavar="NAME",
        per_worker=True,
        uses=Use.JOBQUEUE,
    )
    protocol: str | None = option(
        values.text, "tcp, tls or ucx. Default: the scheduler's.", metavar="NAME", uses=Use.JOBQUEUE
    )
    enable_tcp_over_ucx: bool | None = option(values.boolean, "Use UCX, over TCP.", uses=Use.UCX)
    enable_infiniband: bool | None = option(
        values.boolean, "Use UCX, with InfiniBand.", uses=Use.UCX
    )
    enable_nvlink: bool | None = option(
        values.boolean, "Use UCX, with NVLink between GPUs.", uses=Use.UCX | Use.NVIDIA
    )
    enable_rdmacm: bool | None = option(
        values.boolean, "Have UCX connect through RDMACM.", uses=Use.UCX
    )
    ucx_net_devices: Any = option(
        values.net_devices,
        "The network device for UCX, which also picks the worker's interface: a name, a "
        "function of the GPU's index, or auto to leave it to UCX.",
        metavar="NAME",
        aliases=("net_devices",),
        flags=("--net-devices",),
        per_worker=True,
        uses=Use.OBJECTS,
    )
    worker_port: tuple[int, ...] | None = option(
        values.ports,
        "A port or a range (9000:9100) for the workers. Default: any.",
        metavar="PORTS",
        per_worker=True,
    )
    nanny_port: tuple[int, ...] | None = option(
        values.ports,
        "A port or a range for the nannies. Default: any.",
        metavar="PORTS",
        aliases=("port",),
        per_worker=True,
    )
    listen_address: str | None = option(
        values.text,
        "The full address that a lone worker binds, as in tcp://0.0.0.0:9000.",
        metavar="ADDRESS",
    )
    contact_address: str | None = option(
        values.text,
        "The address at which others reach a lone worker. Needs listen_address.",
        metavar="ADDRESS",
    )
    dashboard: bool = option(
        values.boolean,
        "Serve each worker's own dashboard, if bokeh is installed. Off for the cluster classes.",
        default=True,
    )
    dashboard_address: str | None = option(
        values.text,
        "Where a worker's dashboard listens. Default: any port on the worker's own address, or "
        "with TLS on loopback.",
        metavar="ADDRESS",
        per_worker=True,
    )
    dashboard_prefix: str | None = option(
        values.text, "A URL prefix for the workers' dashboards.", metavar="PREFIX"
    )
    security: Any = option(
        values.anything,
        "A distributed.Security or its arguments. True gives a local cluster throw-away keys.",
        flags=None,
        uses=Use.SECRET | Use.CONNECT | Use.SETTLED | Use.OBJECTS | Use.JOBQUEUE,
    )
    tls_ca_file: str | None = option(
        values.existing_file,
        "The certificate authority for TLS, as PEM. Give all three TLS files or none.",
        metavar="FILE",
        uses=_TLS_FILE,
    )
    tls_cert: str | None = option(
        values.existing_file, "The certificate for TLS, as PEM.", metavar="FILE", uses=_TLS_FILE
    )
    tls_key: str | None = option(
        values.existing_file, "The private key for TLS, as PEM.", metavar="FILE", uses=_TLS_FILE
    )
    scheduler_sni: str | None = option(
        values.text,
        "The server name to ask for in TLS, if not the scheduler's.",
        metavar="NAME",
        uses=Use.CONNECT,
    )

    # Starting and stopping
    nanny: bool = option(
        values.boolean,
        "Restart workers that die, and serve nanny plugins.",
        default=True,
        uses=Use.JOBQUEUE,
    )
    restart_limit: int = option(
        values.whole_number(0, 1000),
        "How often in a row to restart a worker that dies soon after starting.",
        default=5,
        metavar="N",
        per_worker=True,
    )
    multiprocessing_method: Literal["forkserver", "spawn"] = option(
        values.one_of("forkserver", "spawn", fork="forkserver"),
        "forkserver (or fork) forks workers from one template process; "
        "spawn starts each one afresh.",
        default="forkserver",
        metavar="METHOD",
        uses=Use.DOCTOR,
    )
    death_timeout: float | None = option(
        values.duration,
        "How long to wait for the scheduler. Default: Dask's connect timeout (30s), "
        "and start_timeout for a scheduler file to appear.",
        metavar="TIME",
        uses=Use.JOBQUEUE,
    )
    start_timeout: float = option(
        values.duration,
        "How long a worker may take to import, set up and register.",
        default="10m",
        metavar="TIME",
    )
    drain_timeout: float = option(
        values.duration,
        "How long leaving workers may take to hand their results to others.",
        default="25s",
        metavar="TIME",
    )
    lifetime: float | None = option(
        values.duration,
        "Drain and stop each worker after this long.",
        metavar="TIME",
        per_worker=True,
    )
    lifetime_stagger: float | None = option(
        values.duration,
        "Vary each lifetime at random by up to this much.",
        metavar="TIME",
        per_worker=True,
    )
    lifetime_restart: bool | None = option(
        values.boolean, "Replace a worker whose lifetime is over.", per_worker=True
    )
    pid_file: str | None = option(
        values.path, "A file that holds the launcher's process id while it runs.", metavar="FILE"
    )

    @property
    def uses_ucx(self) -> bool:
        return (self.protocol or "").startswith("ucx")

    def __post_init__(self) -> None:
        for name, declaration in DECLARATIONS.items():
            value = getattr(self, name)
            if value is None and not declaration.none_is_off:
                value = declaration.default
            if value is None:
                continue
            is_secret = Use.SECRET in declaration.uses
            parsed = values.checked(name, declaration.parse, value, is_secret=is_secret)
            object.__setattr__(self, name, parsed)
        if self.protocol is None and any(getattr(self, name) for name in UCX_TRANSPORTS):
            object.__setattr__(self, "protocol", "ucx")


DECLARATIONS: dict[str, Declaration] = {
    field.name: field.metadata["declaration"] for field in dataclasses.fields(Options)
}


def names_for(use: Use) -> tuple[str, ...]:
    return tuple(name for name, declaration in DECLARATIONS.items() if use in declaration.uses)


UCX_TRANSPORTS, TLS_FILES = names_for(Use.UCX), names_for(Use.TLS)


def flags_of(name: str) -> tuple[str, ...]:
    """An option's command-line spellings, its own first. A switch's are "--on/--off"."""
    declaration, own = DECLARATIONS[name], name.replace("_", "-")
    if declaration.flags is None:
        return ()
    if declaration.metavar is None:
        off = own.replace("enable-", "disable-") if own.startswith("enable-") else f"no-{own}"
        own = f"{own}/--{off}"
    return f"--{own}", *declaration.flags
