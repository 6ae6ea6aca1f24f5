"""dask-cloudprovider's keywords, with their defaults from its config."""

import abc
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from dask_rig._upstream import cloudprovider
from dask_rig.errors import OptionError
from dask_rig.options import values

cloudprovider.load_config()

Role = Literal["scheduler", "worker"]
Vendor = Literal["nvidia", "amd"]
VmTypes = str | Sequence[str]

# dask-cloudprovider's defaults for these are out of date, or suit only some types of VM.
_OWN_DEFAULTS = {"docker_image", "source_image", "vm_image", "disk_type", "on_host_maintenance"}
# These add to what the config has.
_MERGED = {"instance_tags", "volume_tags", "instance_labels", "vm_image"}


@dataclasses.dataclass(kw_only=True, repr=False)
class Settings(abc.ABC):
    """Each field is a keyword. There is no repr, since several can hold secrets."""

    #: Under `cloudprovider` in Dask's config.
    config_sections: ClassVar[tuple[str, ...]]
    #: Keywords that also come with scheduler_ and worker_ in front.
    by_role: ClassVar[tuple[str, ...]] = ()
    #: Keywords that say in whose account and network the VMs are, which all must share.
    of_place: ClassVar[tuple[str, ...]]

    auto_shutdown: bool = True
    bootstrap: bool = True
    debug: bool = False
    docker_args: str = ""
    docker_image: str | None = None
    env_vars: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    extra_bootstrap: Sequence[str | Sequence[Any]] = ()

    @classmethod
    def keywords(cls) -> set[str]:
        return {field.name for field in dataclasses.fields(cls)}

    @classmethod
    def for_whole_cluster(cls) -> set[str]:
        return {*cls.of_place, *(name for name in cls.keywords() if name.startswith("scheduler_"))}

    @classmethod
    def for_workers(cls, keyword: str) -> str:
        """What the keyword means where only workers are spoken of, as in a pool."""
        return f"worker_{keyword}" if keyword in cls.by_role else keyword

    @classmethod
    def read(cls, keywords: Mapping[str, Any]) -> Self:
        given = {name: value for name, value in keywords.items() if value is not None}
        chosen, found = {}, {}
        for name, section in itertools.product(cls.keywords(), cls.config_sections):
            value, is_default = cloudprovider.read_config(f"{section}.{name}")
            if value in (None, ""):
                continue
            if not is_default:
                chosen[name] = value
            elif name not in _OWN_DEFAULTS:
                found[name] = value
        for name in cls.by_role:
            for own in (f"scheduler_{name}", f"worker_{name}"):
                if name in given and own in given:
                    raise OptionError(f"{name} is for every VM; give it or {own}, not both")
                for source in (given, chosen):
                    if name in source:
                        source.setdefault(own, source[name])
        for name, value in (*chosen.items(), *given.items()):
            found[name] = {**found.get(name, {}), **value} if name in _MERGED else value
        return cls(**found)

    def __post_init__(self) -> None:
        # No message may quote a value.
        if not isinstance(self.env_vars, Mapping):
            raise OptionError("env_vars must be a mapping; give one of names to values")
        self.env_vars = {str(name): str(value) for name, value in self.env_vars.items()}
        for name, value in self.env_vars.items():
            if not name or "=" in name or "\0" in name + value:
                raise OptionError(
                    f"env_vars cannot set {name.partition('=')[0]!r}; give names without '=', "
                    "and no NUL character"
                )
        self.types("worker")

    def types(self, role: Role) -> tuple[str, ...]:
        """In order of preference."""
        given = self.type_keyword(role)
        listed = given if isinstance(given, list | tuple) else [given]
        types = tuple(values.checked("type of VM", values.text, each) for each in listed)
        if not types or not all(types):
            raise OptionError("a type of VM is missing; give one at least")
        return types

    @property
    def asks_for_spot(self) -> bool:
        """By a keyword of this cloud's own."""
        return False

    @abc.abstractmethod
    def type_keyword(self, role: Role) -> VmTypes: ...

    @abc.abstractmethod
    def gpu_vendor(self, role: Role, type: str) -> Vendor | None: ...
