"""What a group's launchers and the cluster agree on: their names, and their warnings."""

from collections.abc import Container

#: The scheduler's metadata under this key holds, by launcher, what it got less of than was asked.
WARNINGS_KEY = "dask-rig-warnings"
#: Of the events in which a launcher gives its name, and the notice on which it drains.
NOTICES_TOPIC = "dask-rig-notices"
#: Any other notice is a signal's name.
SPOT_NOTICE = "spot"


def on_node(group: str, node: str) -> str:
    """The launcher's name, in a group that has several nodes."""
    return f"{group}@{node}"


def group_of(launcher: str, groups: Container[str]) -> str | None:
    return next((name for name in (launcher, launcher.rpartition("@")[0]) if name in groups), None)


def names_of_workers(launcher: str, count: int) -> list[str]:
    return [f"{launcher}-{n}" for n in range(count)] if count > 1 else [launcher]


def group_of_worker(worker: str, groups: Container[str]) -> str | None:
    """The reverse of `names_of_workers`, so a worker that is only named alike is in no group."""
    launcher, _, number = worker.rpartition("-")
    return group_of(worker, groups) or (group_of(launcher, groups) if number.isdigit() else None)
