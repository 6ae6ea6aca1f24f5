"""Finding AMD GPUs in the kernel's KFD topology, and reading their counters. No library."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from dask_rig.machine.records import Findings, Gpu, Reading
from dask_rig.options.values import cpu_list

_KFD = "sys/class/kfd/kfd"
_PCI = "sys/bus/pci/devices"
# Public and private frame buffer; the other heaps are the host's memory, or scratch.
_VRAM_HEAPS = (1, 2)
# The graphics inside desktop and laptop processors, by gfx_target_version.
_INTEGRATED = frozenset(
    {80001, 90002, 90009, 90012, 100103, 100303, 100305, 100306, 100307, 110003}
    | set(range(110500, 110504))
)
_MI300A = 0x74A0

Properties = dict[str, int]
NO_ACCESS = (
    "this host has AMD GPUs, but /dev/kfd or /dev/dri/renderD* cannot be opened "
    "(join their group, usually render, or pass both to the container)"
)


def find_gpus(root: Path) -> Findings:
    """In the runtime's order, which leaves out what this process may not open."""
    nodes = list(_gpu_nodes(root))
    usable = [
        (node, facts)
        for node, facts in nodes
        if _may_open(root / "dev/kfd")
        and _may_open(root / f"dev/dri/renderD{facts.get('drm_render_minor')}")
    ]
    if not usable and any(not _is_integrated(facts) for _, facts in nodes):
        return Findings(problem=NO_ACCESS)
    ids = Counter(facts.get("unique_id", 0) for _, facts in usable)
    cards = Counter(_card(root, facts) for _, facts in nodes)
    gpus = []
    for index, (node, facts) in enumerate(usable):
        card, unique_id = _card(root, facts), facts.get("unique_id", 0)
        # Some cards have no id, and partitions of one card may share theirs.
        has_uuid = unique_id and ids[unique_id] == 1
        gpus.append(
            Gpu(
                vendor="amd",
                index=index,
                uuid=f"GPU-{unique_id:016x}" if has_uuid else f"KFD-{card.name}-{node.name}",
                name=_text(card / "product_name") or _architecture(facts),
                memory=_vram(node),
                cpus=cpu_list(_text(card / "local_cpulist")),
                integrated=_is_integrated(facts),
                unified=_is_integrated(facts) or facts.get("device_id") == _MI300A,
                # The counters are the whole card's, and would misdescribe a partition.
                sysfs=str(card) if cards[card] == 1 and card.is_dir() else None,
            )
        )
    return Findings(tuple(gpus))


def read(gpu: Gpu) -> Reading:
    if gpu.sysfs is None:
        return Reading()
    texts = (_text(Path(gpu.sysfs, name)) for name in ("gpu_busy_percent", "mem_info_vram_used"))
    return Reading(*(int(text) if text.isdecimal() else None for text in texts))


def is_lost(gpu: Gpu) -> bool:
    """Whether the card has left the bus."""
    return gpu.sysfs is not None and not os.path.isdir(gpu.sysfs)


def processes_using(gpu: Gpu) -> set[int]:
    """The kernel lists a process until it has freed its memory, on whichever card."""
    if gpu.sysfs is None:
        return set()
    root = Path(gpu.sysfs).parents[len(Path(_PCI).parts)]
    return {int(entry.name) for entry in _numbered(root / _KFD / "proc")}


def _gpu_nodes(root: Path) -> Iterator[tuple[Path, Properties]]:
    for node in _numbered(root / _KFD / "topology/nodes"):
        # A node that the device cgroup denies cannot be read, and a CPU has no SIMDs.
        if (facts := _properties(node)).get("simd_count"):
            yield node, facts


def _numbered(folder: Path) -> list[Path]:
    try:
        numbers = sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    except OSError:
        return []
    return [folder / str(number) for number in numbers]


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _properties(folder: Path) -> Properties:
    lines = map(str.split, _text(folder / "properties").splitlines())
    return {line[0]: int(line[1]) for line in lines if len(line) == 2 and line[1].isdecimal()}


def _may_open(device: Path) -> bool:
    return os.access(device, os.R_OK | os.W_OK)


def _card(root: Path, facts: Properties) -> Path:
    """Its PCI folder. A partition has its own number where the function would be."""
    location = facts.get("location_id", 0)
    slot = f"{facts.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}"
    exact = root / _PCI / f"{slot}.{location & 7}"
    return exact if (exact / "drm").is_dir() else root / _PCI / f"{slot}.0"


def _vram(node: Path) -> int | None:
    banks = map(_properties, _numbered(node / "mem_banks"))
    sizes = (bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _VRAM_HEAPS)
    return sum(sizes) or None


def _is_integrated(facts: Properties) -> bool:
    return facts.get("gfx_target_version") in _INTEGRATED or bool(facts.get("cpu_cores_count"))


def _architecture(facts: Properties) -> str:
    if not (version := facts.get("gfx_target_version")):
        return "AMD GPU"
    return f"AMD gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
