"""What a plan is made of: its slots, and its notes and warnings."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dask_rig.machine import Gpu
from dask_rig.machine.description import describe, gpu_from
from dask_rig.machine.records import Vendor
from dask_rig.options import Options

Name = str | int


@dataclass(frozen=True, kw_only=True)
class Slot:
    """One worker's part of a host. A replacement worker gets the same slot."""

    name: Name
    #: The GPUs that are this worker's to use; tasks land on the first.
    gpus: tuple[Gpu, ...]
    cpus: tuple[int, ...]
    nthreads: int
    #: Bytes, or None for no limit.
    memory_limit: int | None
    device_memory_limit: int | None
    resources: Mapping[str, float] = field(hash=False)
    #: Not in the repr, since `env=` often holds tokens.
    env: Mapping[str, str] = field(hash=False, repr=False)
    #: How many workers use its first GPU, this one included.
    sharers: int = 1
    #: The UUIDs of the GPUs in its mask, in order.
    visible_uuids: tuple[str, ...] = ()
    #: Bytes, or None where there is no such pool.
    pinned_memory_limit: int | None = None
    rmm_pool_size: int | None = None
    rmm_maximum_pool_size: int | None = None
    rmm_release_threshold: int | None = None
    #: The network interface to listen on, if one was chosen.
    interface: str | None = None
    #: Ports to choose from. Empty means any.
    worker_ports: tuple[int, ...] = ()
    nanny_ports: tuple[int, ...] = ()
    #: The host's options with this worker's overrides. They stay in the launcher.
    options: Options = field(default_factory=Options, repr=False, compare=False)

    @property
    def vendor(self) -> Vendor | None:
        """Of its GPUs, if it has any."""
        return self.gpus[0].vendor if self.gpus else None

    def describe(self, hide_env: bool = False) -> dict[str, Any]:
        """The slot as JSON values. `hide_env` masks the values that were given in `env=`."""
        names = [field.name for field in dataclasses.fields(self) if field.name != "options"]
        gpus = [
            {"memory": None, **describe(gpu), "vendor": gpu.vendor, "cpus": list(gpu.cpus)}
            for gpu in self.gpus
        ]
        hidden = (self.options.env or {}) if hide_env else {}
        env = {name: "<hidden>" if name in hidden else value for name, value in self.env.items()}
        return {**{name: getattr(self, name) for name in names}, "gpus": gpus, "env": env}

    @classmethod
    def from_description(cls, described: Mapping[str, Any]) -> "Slot":
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in described.items()
        }
        fields["gpus"] = tuple(map(gpu_from, fields["gpus"]))
        return cls(**fields)


@dataclass
class Diagnostics:
    """Collects a plan's notes and warnings, each once."""

    notes: dict[str, None] = field(default_factory=dict)
    warnings: dict[str, None] = field(default_factory=dict)

    def note(self, message: str) -> None:
        self.notes[message] = None

    def warn(self, message: str) -> None:
        self.warnings[message] = None


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
