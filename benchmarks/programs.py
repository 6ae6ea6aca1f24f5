"""Ordinary programs beside LocalCluster, as installed and with its allocator set as ours is."""

import statistics
import sys

from harness import contender, environment, medians, parse_arguments

DATA_PROGRAMS = "anomaly", "stencil", "reversal", "rechunk", "groupby", "shuffle", "broadcast"
KEEPING = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}
SWITCHES = "keep_freed_memory", "same_host_transfers", "shuffle_in_memory"


def main():
    arguments = parse_arguments(
        __doc__,
        programs={"nargs": "+", "help": "run only these"},
        switches={"action": "store_true", "help": "also with each one off in turn"},
    )

    def case(tool, variables=None, **options):
        details = {"tool": tool, "options": options, "only": arguments.programs}
        env = {**environment(), "CUDA_VISIBLE_DEVICES": ""}
        details["environ"] = variables or {}
        return contender("programs_case.py", sys.executable, details, env)

    sides = {
        "LocalCluster": case("local"),
        "with MALLOC_*": case("local", KEEPING),
        "dask-rig": case("dask-rig"),
        # These leave no memory outside the workers' limits, which is where shuffles keep shards.
        "default limits": case("dask-rig", memory_limit="auto"),
    }
    for switch in SWITCHES if arguments.switches else ():
        sides[f"no {switch}"] = case("dask-rig", **{switch: False})
    figures = medians(sides, arguments.repeat, warm_up=False)
    peer = figures["LocalCluster"]
    print(f"\nTwo workers of one thread; seconds, and MiB. Medians of {arguments.repeat}.")
    print(f"{'':10}" + "".join(f"{name:>24}" for name in figures))
    for key in peer:
        is_memory = key in ("peak", "rest")
        cells = (
            f"{own[key]:.0f} ({own[key] / peer[key]:.2f} of it)"
            if is_memory
            else f"{own[key]:.2f} ({peer[key] / own[key]:.2f}x)"
            for own in figures.values()
        )
        print(f"{key:10}" + "".join(f"{cell:>24}" for cell in cells))
    if timed := [name for name in DATA_PROGRAMS if name in peer]:
        means = (
            statistics.geometric_mean(peer[name] / own[name] for name in timed)
            for own in figures.values()
        )
        print(f"{'mean':10}" + "".join(f"{mean:23.2f}x" for mean in means))


if __name__ == "__main__":
    main()
