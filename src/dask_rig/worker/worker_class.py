"""The class that a worker is made from: the user's, with ours in front."""

from typing import Any

from distributed import Worker
from distributed.utils import import_term

from dask_rig.errors import OptionError
from dask_rig.worker.board import Board
from dask_rig.worker.store_mixin import StoreMixin


def compose(given: Any, board: Board, with_store: bool) -> Any:
    base = import_term(given) if isinstance(given, str) else given
    if not (isinstance(base, type) and issubclass(base, Worker)):
        raise OptionError(f"worker_class must be a subclass of distributed.Worker, not {given!r}")

    def note_scratch(worker: Worker, folder: str) -> None:
        # The moment it is made, since a preload may crash the rest of the constructor.
        board.record_scratch(folder)
        vars(worker)["local_directory"] = folder

    namespace = {
        "__module__": base.__module__,
        "local_directory": property(lambda worker: vars(worker)["local_directory"], note_scratch),
    }
    return type(base.__name__, (StoreMixin, base) if with_store else (base,), namespace)
