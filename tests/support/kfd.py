"""Made-up sysfs trees of AMD hosts, and torch's host memory standing in for their GPUs."""

from dask_rig.store import register_adapter
from dask_rig.store.adapters.torch import TorchAdapter

GiB = 2**30


def amd_host(root, *gpus, cpu_nodes=2):
    """Each GPU is a dict of KFD properties, and of these: `denied` by the cgroup, `unopenable`
    for want of its device file, `memory`, `cpus` and `name`. Returns the root.
    """

    def write(name, text=""):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")

    def write_properties(folder, **facts):
        write(f"{folder}/properties", "\n".join(f"{key} {n}" for key, n in facts.items()))

    nodes = "sys/class/kfd/kfd/topology/nodes"
    write("dev/kfd")
    for number in range(cpu_nodes):
        write_properties(f"{nodes}/{number}", cpu_cores_count=32, simd_count=0)
        write_properties(f"{nodes}/{number}/mem_banks/0", heap_type=0, size_in_bytes=256 * GiB)
    for number, given in enumerate(gpus):
        node = f"{nodes}/{cpu_nodes + number}"
        facts = {
            "cpu_cores_count": 0,
            "simd_count": 416,
            "gfx_target_version": 90010,
            "device_id": 0x740F,
            # Falling, since KFD's order need not be the bus's.
            "location_id": (0xC0 - number) << 8,
            "domain": 0,
            "drm_render_minor": 128 + number,
            "local_mem_size": 0,
            "unique_id": 0xAB00000000000000 + (number << 48),
            **given,
        }
        card = f"sys/bus/pci/devices/0000:{facts['location_id'] >> 8:02x}:00.0"
        write(f"{card}/drm/card{number}/dev")
        write(f"{card}/local_cpulist", facts.pop("cpus", ""))
        write(f"{card}/gpu_busy_percent", 10 + number)
        write(f"{card}/mem_info_vram_used", (1 + number) * GiB)
        if name := facts.pop("name", None):
            write(f"{card}/product_name", name)
        if not facts.pop("unopenable", False):
            write(f"dev/dri/renderD{facts['drm_render_minor']}")
        memory = facts.pop("memory", 64 * GiB)
        write_properties(f"{node}/mem_banks/0", heap_type=1, size_in_bytes=memory)
        write_properties(f"{node}/mem_banks/1", heap_type=4, size_in_bytes=65536)
        if facts.pop("denied", False):
            (root / node / "properties").mkdir()  # Unreadable, even for root.
        else:
            write_properties(node, **facts)
    return root


class HostTensors(TorchAdapter):
    device_type = "cpu"


def dask_setup(worker):
    register_adapter(HostTensors)
