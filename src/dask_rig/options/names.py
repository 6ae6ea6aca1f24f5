"""The options' names, and what to say of one that is none of them."""

from collections.abc import Callable, Collection

from dask_rig.errors import nearest
from dask_rig.options.declarations import DECLARATIONS

CANONICAL = {
    spelling.lower(): name
    for name, declaration in DECLARATIONS.items()
    for spelling in (name, *declaration.aliases)
}

# Other launchers' names, for which the nearest spelling would be the wrong option.
_MEANT = {
    "ip address hostname node_ip_address": {"host": "the address to listen on"},
    "cores ncores n_cores num_cores cpus ncpus n_cpus num_cpus": {
        "total_cores": "all the workers together",
        "nthreads": "each one",
    },
    "memory mem ram": {"total_memory": "all the workers together", "memory_limit": "each one"},
    "ngpus n_gpus num_gpus gpu_count": {"n_workers": "how many GPUs", "gpus": "which"},
    "device devices device_ids gpu_ids": {"gpus": "which GPUs"},
    "gpu_memory gpu_memory_limit": {"device_memory_limit": "each worker's GPU memory"},
    "processes nprocesses num_workers max_workers n_jobs": {"n_workers": "how many workers"},
    "walltime": {"lifetime": "how long a worker lives"},
    "timeout": {"death_timeout": "reaching the scheduler", "start_timeout": "a worker's start"},
}
_BY_FOREIGN_NAME = {name: ours for names, ours in _MEANT.items() for name in names.split()}
_LONGEST_NAME = 80


def canonical(spelling: str) -> str | None:
    """The option's own name, if there is such an option."""
    return CANONICAL.get(spelling.replace("-", "_").lower())


def advice(
    unknown: str,
    valid: Collection[str],
    show: Callable[[str], str] = repr,
    listing: str = "help(dask_rig.RigWorker)",
) -> str:
    """The fix for an unknown name. Names go in as keywords, and come out through `show`."""
    name = unknown[:_LONGEST_NAME].replace("-", "_")
    ours = _BY_FOREIGN_NAME.get(name.lower(), {})
    if uses := [f"{show(option)} for {what}" for option, what in ours.items() if option in valid]:
        return f"give {', or '.join(uses)}"
    if close := nearest(name, valid, cutoff=0.7):
        return f"did you mean {show(close)}?"
    return f"{listing} lists the options"


def flag_advice(unknown: str, flags: Collection[str], listing: str = "--help") -> str:
    by_keyword = {flag.lstrip("-").replace("-", "_"): flag for flag in flags}
    return advice(unknown.lstrip("-"), by_keyword, by_keyword.__getitem__, listing)
