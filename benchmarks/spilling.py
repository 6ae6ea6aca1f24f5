"""Spilling speed beside dask-cuda and bare driver calls, and its cost as keys multiply."""

from harness import (
    HERE,
    contender,
    environment,
    medians,
    parse_arguments,
    print_table,
    python_for,
    sized,
)

# Slow, so that the simulator's own copying fits within it.
LINK_GBPS = 0.5
UNITS = {"speed": "GB/s", "time": "s", "cost": "us"}


def main():
    arguments = parse_arguments(__doc__)
    env = environment(None if arguments.real_gpus else "one")
    arrays = {
        "library": arguments.library or ("cupy" if arguments.real_gpus else "numba"),
        "mebibytes": arguments.mebibytes or (512 if arguments.real_gpus else sized(32, 2)),
    }
    arrays["kernels"] = bool(arguments.real_gpus) and arrays["library"] == "cupy"

    def case(tool, env=env, **details):
        details = {"tool": tool, "examples": str(HERE.parent / "examples"), **arrays, **details}
        return contender("spilling_case.py", python_for(tool, arguments), details, env)

    size, where = arrays["mebibytes"], "a real GPU" if arguments.real_gpus else "the simulator"
    tools = ("dask-cuda", "dask-rig")
    sections = {
        f"Reading 24 arrays of {size} MiB in turn under a {4 * size} MiB limit, on {where}": {
            tool: case(tool, work="read") for tool in (*tools, "bare")
        },
        f"A computation on 3 times that limit, checked against NumPy, on {where}": {
            tool: case(tool, work="compute") for tool in tools
        },
        "One set, get and delete, each of which spills": {
            f"{keys:,} keys": case("store", keys=keys) for keys in sized((10_000, 100_000), (2000,))
        },
    }
    if arguments.real_gpus:
        sharing = {"n_workers": 2, "workers_per_gpu": 2, "device_memory_limit": None}
        sections[f"{size} MiB between two workers of one card, within its limit"] = {
            name: case("dask-rig", work="send", options={**sharing, "cuda_ipc": is_on})
            for name, is_on in [("through the host", False), ("by IPC", True)]
        }
    else:
        slow = {**environment("eight"), "GPUSIM_COPY_GBPS": str(LINK_GBPS)}
        kernel = {"work": "overlap", "kernel_ms": round(size * 2**20 / LINK_GBPS / 1e6)}
        pair = {"n_workers": 2, "device_memory_limit": None}
        link = f"a simulated link of {LINK_GBPS} GB/s"
        sections[f"Kernels as long as a copy, on 3 times the limit, with {link}"] = {
            "dask-cuda": case("dask-cuda", slow, **kernel),
            "no overlap_copies": case(
                "dask-rig", slow, options={"overlap_copies": False}, **kernel
            ),
            "dask-rig": case("dask-rig", slow, **kernel),
        }
        sections[f"{size} MiB from GPU to GPU, with {link}"] = {
            "dask-cuda": case("dask-cuda", slow, work="send", options=pair),
            "no cuda_ipc": case("dask-rig", slow, work="send", options={**pair, "cuda_ipc": False}),
            "dask-rig": case("dask-rig", slow, work="send", options=pair),
        }
    for title, contenders in sections.items():
        if arguments.only.lower() in title.lower():
            print_table(title, medians(contenders, arguments.repeat), UNITS, ["speed"])


if __name__ == "__main__":
    main()
