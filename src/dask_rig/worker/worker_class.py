"""The class that a worker is made from: the user's, with ours in front."""

import contextvars
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed import Worker
from distributed.utils import import_term

from dask_rig._upstream.distributed import runs_in_executor
from dask_rig.errors import OptionError
from dask_rig.process.shared_page import SharedPage

#: The key of the task that `Worker.execute` is about to submit, by the event loop's thread.
_unsubmitted: contextvars.ContextVar[dict[int, Key]] = contextvars.ContextVar("unsubmitted")


def take_task_key() -> Key | None:
    """In an executor's `submit`: the key, if what is being submitted is the run of a task."""
    return _unsubmitted.get({}).pop(threading.get_ident(), None)


class _KeyMixin(Worker if TYPE_CHECKING else object):  # type: ignore[misc]
    async def execute(self, key: Key, *, stimulus_id: str) -> Any:
        reset = _unsubmitted.set(
            {threading.get_ident(): key} if runs_in_executor(self, key) else {}
        )
        try:
            return await super().execute(key, stimulus_id=stimulus_id)
        finally:
            _unsubmitted.reset(reset)


def compose(
    given: Any, page: SharedPage, mixins: tuple[type, ...], after_preloads: Callable[[], object]
) -> Any:
    base = import_term(given) if isinstance(given, str) else given
    if not (isinstance(base, type) and issubclass(base, Worker)):
        raise OptionError(f"worker_class must be a subclass of distributed.Worker, not {given!r}")

    def note_scratch(worker: Worker, folder: str) -> None:
        # The moment it is made, since a preload may crash the rest of the constructor.
        page.record_scratch(folder)
        vars(worker)["local_directory"] = folder

    def note_preloads(worker: Worker, preloads: Any) -> None:
        # Their top levels have just run, and the rest of a subclass's constructor is to come.
        vars(worker)["preloads"] = preloads
        after_preloads()

    namespace = {
        "preloads": property(lambda worker: vars(worker)["preloads"], note_preloads),
        "__module__": base.__module__,
        "local_directory": property(lambda worker: vars(worker)["local_directory"], note_scratch),
    }
    return type(base.__name__, (*mixins, _KeyMixin, base), namespace)
