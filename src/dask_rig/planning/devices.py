"""Which devices a request means, and how to name them to CUDA or ROCm."""

from collections.abc import Sequence

from dask_rig.errors import OptionError
from dask_rig.machine import Gpu, Machine, amd_masks
from dask_rig.machine.mask import find_by_uuid, read_mask
from dask_rig.options import Options
from dask_rig.options.values import GpuChoice
from dask_rig.planning.records import Diagnostics, counted


class Devices:
    """A machine's GPUs, seen through the mask that applies."""

    def __init__(self, machine: Machine, options: Options) -> None:
        self.machine = machine
        given = options.CUDA_VISIBLE_DEVICES
        self.mask = machine.mask if given is None else given
        if machine.vendor == "amd":
            masks = amd_masks.layers(machine, given)
            self._reading = amd_masks.read_layers(machine, masks)
        else:
            masks = {} if self.mask is None else {"CUDA_VISIBLE_DEVICES": self.mask}
            self._reading = read_mask(machine, self.mask)
        self._masks_text = " with ".join(f"{name}={mask!r}" for name, mask in masks.items())
        self._mask_was_given = given is not None
        self.visible = tuple(d for d in self._reading.devices if d.compute_mode != "prohibited")
        self._by_default = tuple(d for d in self.visible if masks or not d.integrated)
        choice = options.gpus if isinstance(options.gpus, tuple) else ()
        self.by_uuid = self._reading.by_uuid or any(isinstance(entry, str) for entry in choice)

    def choose(self, choice: GpuChoice | None) -> tuple[Gpu, ...]:
        if choice == "none":
            return ()
        self._refuse_bad_mask_keyword()
        if choice is not None and not (self._by_default if choice == "all" else self.visible):
            raise OptionError(
                f"GPUs were asked for, but {self.why_none()}; fix that, or ask for CPU workers "
                "with gpus='none' (LocalRigCluster or dask-rig worker)"
            )
        if choice is None or choice == "all":
            return self._by_default
        chosen: list[Gpu] = []
        for entry in choice:
            for device in self._find(entry):
                if device in chosen:
                    raise OptionError(
                        f"gpus names GPU {device.label} twice; name it once, and share it with "
                        "workers_per_gpu"
                    )
                chosen.append(device)
        return tuple(chosen)

    def why_none(self) -> str:
        if not self.machine.gpus:
            return (
                self.machine.driver_problem
                or "this host has no NVIDIA GPU or driver, and no AMD GPU"
            )
        if not self._reading.named:
            return f"{self._masks_text} hides every GPU"
        if self.visible:
            index = self.visible[0].index
            return f"this host's GPU is integrated graphics, used only with gpus=[{index}]"
        if not self._reading.devices:
            return "every visible GPU is in MIG mode with no slices"
        return "every visible GPU is in prohibited compute mode"

    def report_unused(self, diagnostics: Diagnostics) -> None:
        for index, reason in self.machine.lost_gpus.items():
            diagnostics.warn(f"GPU {index} is left out: {reason}")
        for gpu in self._reading.named:
            if gpu.compute_mode == "prohibited":
                diagnostics.warn(f"GPU {gpu.label} is left out: its compute mode is prohibited")
            elif not gpu.devices:
                diagnostics.warn(f"GPU {gpu.label} is left out: it is in MIG mode with no slices")
        used = set(self._by_default)
        if used and (unused := [device for device in self.visible if device not in used]):
            diagnostics.note(
                f"integrated graphics ({labels(unused)}) is used only if gpus names it"
            )
        if self.visible and self._masks_text:
            diagnostics.note(f"{self._masks_text} grants {labels(self.visible)}")
            if self._reading.stopped_at is not None:
                reader = "ROCm" if self.machine.vendor == "amd" else "CUDA"
                diagnostics.warn(
                    f"{reader} reads {self._masks_text} only up to "
                    f"{self._reading.stopped_at!r}, which names no GPU"
                )

    def environment(self, seen: Sequence[Gpu]) -> dict[str, str]:
        """The variables under which a process sees exactly these devices, in order."""
        if self.machine.vendor == "amd":
            inherited = [
                *self.machine.amd_masks,
                *[amd_masks.CUDA] * (self.machine.mask is not None),
            ]
            return amd_masks.environment([gpu.index for gpu in seen], inherited)
        if not seen:
            return {"CUDA_VISIBLE_DEVICES": ""} if self.machine.gpus else {}
        # Some libraries cannot read UUIDs, so use indices wherever they are unambiguous.
        gpus = self.machine.gpus
        plain = all(gpu.index == n and gpu.slices is None for n, gpu in enumerate(gpus))
        by_index = plain and not (self.by_uuid or self.machine.mps or self.machine.lost_gpus)
        names = (str(gpu.index) if by_index else gpu.mask_name for gpu in seen)
        return {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def _refuse_bad_mask_keyword(self) -> None:
        """CUDA would drop the rest of such a list without a word."""
        entry = self._reading.stopped_at
        if self._mask_was_given and entry not in (None, "-1", "NoDevFiles"):
            raise OptionError(
                f"{entry!r} in {self._masks_text} names no GPU; this host has "
                f"{labels(self.machine.gpus)}, and a list takes indices or UUIDs but not both"
            )

    def _find(self, entry: int | str) -> tuple[Gpu, ...]:
        if isinstance(entry, int):
            if entry in self.machine.lost_gpus:
                reason = self.machine.lost_gpus[entry]
                raise OptionError(f"GPU {entry} cannot be used ({reason}); leave it out of gpus")
            matches = [gpu for gpu in self.machine.gpus if gpu.index == entry]
        else:
            kind, _, rest = entry.partition("-")
            matches = find_by_uuid(self.machine, entry) or find_by_uuid(
                self.machine, f"{kind.upper()}-{rest.lower()}"
            )
        offer = f"choose from {labels(self.visible)}"
        if not matches:
            raise OptionError(f"there is no GPU {entry} on this host; {offer}")
        if len(matches) > 1:
            raise OptionError(f"{entry} matches {counted(len(matches), 'GPU')}; give more of it")
        gpu = matches[0]
        if usable := tuple(device for device in gpu.devices if device in self.visible):
            return usable
        if gpu.compute_mode == "prohibited":
            raise OptionError(f"GPU {entry} is in prohibited compute mode; {offer}")
        if not gpu.devices:
            raise OptionError(f"GPU {entry} is in MIG mode with no slices; {offer}")
        raise OptionError(f"GPU {entry} is outside {self._masks_text}; {offer}")


def labels(gpus: Sequence[Gpu]) -> str:
    if not gpus:
        return "no GPU"
    return f"GPU{'s' if len(gpus) > 1 else ''} {', '.join(gpu.label for gpu in gpus)}"
