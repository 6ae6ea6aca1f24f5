"""dask-rig's one scheduler extension. All that it runs in a scheduler is a `Part` of this.

`install` adds a part, in the scheduler's process. Another process has that called for it, after
a check of versions: with `ensure_installed`, or by putting a `Requirement` in a task graph.
"""

import pickle
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict, TypeVar

import dask.config
from dask.utils import parse_timedelta
from distributed import Scheduler, SchedulerPlugin, Status
from distributed.scheduler import TaskState
from tornado.ioloop import PeriodicCallback

from dask_rig import __version__
from dask_rig._upstream import patches
from dask_rig._upstream.distributed import SchedulerRpc, schedulers_on_this_loop
from dask_rig.demand import Demand
from dask_rig.errors import RigError

#: Of the extension among the scheduler's plugins, and of its `Installed` in the metadata.
NAME = "dask-rig"
#: In a worker's start-up information.
VERSION_KEY = "rig_version"

P = TypeVar("P", bound="Part")


class ExtensionError(RigError, RuntimeError):
    """The scheduler cannot run dask-rig, or two of the cluster's processes differ in version."""


class Part(SchedulerPlugin):
    """One job in the scheduler. Dask calls its plugin hooks, but `start` only if it has yet to."""

    name: ClassVar[str]
    #: How often `tick` is called, if at all.
    tick_seconds: ClassVar[float | None] = None

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    def handlers(self) -> Mapping[str, Callable[..., Any]]:
        """The requests that it answers. To replace one of Dask's takes a patch."""
        return {}

    def tick(self) -> None:
        pass

    def workers_wanted(self, seconds: float) -> int:
        """The least that an adaptive cluster should have, to do the work within that time."""
        return 0

    def demands(self, seconds: float) -> Iterable[Demand]:
        """The same by kind of worker, for a cluster that has several pools."""
        return ()

    def answers_for(self, task: TaskState) -> bool:
        """Whether `demands` covers this task, which then is not counted as others are."""
        return False


class Installed(TypedDict):
    version: str
    #: Their names.
    parts: list[str]


class Extension(SchedulerPlugin):
    def __init__(self) -> None:
        self.parts: dict[str, Part] = {}
        self._scaling_parts: list[Part] = []

    async def start(self, scheduler: Scheduler) -> None:
        self.restart(scheduler)

    def restart(self, scheduler: Scheduler) -> None:
        """A scheduler empties its metadata when it starts or restarts."""
        self._scheduler = scheduler
        scheduler.handlers["rig_install_part"] = self._install_by_path
        scheduler.set_metadata([NAME], Installed(version=__version__, parts=list(self.parts)))

    def add(self, part: Part) -> None:
        scheduler, handlers = self._scheduler, part.handlers()
        assert handlers.keys().isdisjoint(scheduler.handlers), "replacing a handler takes a patch"
        if type(part).workers_wanted is not Part.workers_wanted:
            if not self._scaling_parts:
                self._raise_adaptive_target()
            self._scaling_parts.append(part)
        self.parts[part.name] = part
        scheduler.add_plugin(part, name=part.name)
        scheduler.handlers.update(handlers)
        if part.tick_seconds is not None:
            timer = PeriodicCallback(part.tick, part.tick_seconds * 1000)
            scheduler.periodic_callbacks[part.name] = timer
            if scheduler.status == Status.running:
                scheduler.loop.add_callback(scheduler.start_periodic_callbacks)
        self.restart(scheduler)

    def _install_by_path(self, path: str) -> None:
        _install_on_request(self._scheduler, path)

    def _raise_adaptive_target(self) -> None:
        scheduler = self._scheduler
        usual = scheduler.adaptive_target

        def raised(target_duration: Any = None) -> int:
            duration = target_duration or dask.config.get("distributed.adaptive.target-duration")
            wanted = (p.workers_wanted(parse_timedelta(duration)) for p in self._scaling_parts)
            return int(max(usual(target_duration=target_duration), *wanted))

        # For Kubernetes there is another handler, which turns the method's answer into pods.
        if scheduler.handlers.get("adaptive_target") == usual:
            patches.apply(
                patches.ADAPTIVE_TARGET, scheduler.handlers, adaptive_target=lambda _: raised
            )
        patches.apply(patches.ADAPTIVE_TARGET, scheduler, adaptive_target=lambda _: raised)


def install(scheduler: Scheduler, part: type[P], *arguments: Any) -> P:
    """The scheduler's one instance of `part`, made now if need be, before or after its start."""
    if (present := find(scheduler, part)) is not None:
        return present
    if not isinstance(extension := scheduler.plugins.get(NAME), Extension):
        extension = Extension()
        scheduler.add_plugin(extension, name=NAME)
        extension.restart(scheduler)
    extension.add(made := part(scheduler, *arguments))
    return made


def find(scheduler: Scheduler, part: type[P]) -> P | None:
    present = scheduler.plugins.get(part.name)
    return present if isinstance(present, part) else None


def parts_of(scheduler: Scheduler) -> list[Part]:
    return [plugin for plugin in scheduler.plugins.values() if isinstance(plugin, Part)]


async def installed(scheduler: SchedulerRpc) -> Installed | None:
    """What a scheduler has. Any scheduler can be asked, and nothing is installed."""
    try:
        found: Installed | None = await scheduler.get_metadata(keys=[NAME], default=None)
    except ValueError:  # It is among the scheduler's `blocked_handlers`.
        return None
    return found


async def has(scheduler: SchedulerRpc, name: str) -> bool:
    """Whether the part of this name is there, in this version of dask-rig."""
    return includes(await installed(scheduler), name)


def includes(found: Installed | None, name: str) -> bool:
    return found is not None and found["version"] == __version__ and name in found["parts"]


async def ensure_installed(scheduler: SchedulerRpc, part: type[Part]) -> None:
    """Through an rpc, such as `client.scheduler`. Raises ExtensionError if that cannot be done."""
    patches.raise_earlier_error()
    if (found := await installed(scheduler)) is None:
        try:
            plugin = pickle.dumps(Extension())
            await scheduler.register_scheduler_plugin(plugin=plugin, name=NAME, idempotent=True)
        except (ImportError, AttributeError, ValueError) as error:
            raise ExtensionError(
                f"the scheduler cannot load dask-rig ({error}); install dask-rig {__version__} "
                "where it runs, and start it with `--preload dask_rig.monitor`"
            ) from error
        found = await scheduler.get_metadata(keys=[NAME])
    check_versions(("this program", __version__), ("the scheduler", found["version"]))
    if part.name not in found["parts"]:
        path = f"{part.__module__.partition('.')[2]}:{part.__name__}"
        await scheduler.rig_install_part(path=path)


@dataclass(frozen=True)
class Requirement:
    """In a graph, it installs a part in the scheduler that unpickles it, before any task is known.

    A collection may be built before there is a client, and Dask has no hook for its submission.
    """

    #: Within dask_rig, as "module:Class", so that a worker need not import it.
    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_requirement, (self.path, __version__)


def _load_requirement(path: str, version: str) -> Requirement:
    schedulers = schedulers_on_this_loop()
    here = "the scheduler" if schedulers else "this worker"
    check_versions(("the client", version), (here, __version__))
    for scheduler in schedulers:
        _install_on_request(scheduler, path)
    return Requirement(path)


def _install_on_request(scheduler: Scheduler, path: str) -> None:
    part = pkgutil.resolve_name(f"dask_rig.{path}")
    if not (isinstance(part, type) and issubclass(part, Part)):
        raise ExtensionError(f"{path} is not a part of dask-rig's scheduler extension")
    if find(scheduler, part) is None:
        # Those that join from now on check for themselves.
        for worker in scheduler.workers.values():
            theirs = worker.extra.get(VERSION_KEY, __version__)
            check_versions((f"worker {worker.name}", theirs), ("the scheduler", __version__))
        install(scheduler, part)


def check_versions(one: tuple[str, str], other: tuple[str, str]) -> None:
    """Each is a process, and its version of dask-rig."""
    if one[1] != other[1]:
        raise ExtensionError(
            f"{one[0]} has dask-rig {one[1]}, and {other[0]} has {other[1]}; install the same "
            "version for the client, the scheduler and the workers"
        )
