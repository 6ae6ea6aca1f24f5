"""Setting a library up when it is first imported, rather than importing it ourselves."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

_waiting: defaultdict[str, list[Callable[[], object]]] = defaultdict(list)


def when_imported(module: str | None, action: Callable[[], object]) -> None:
    """At once if it already is. An action that fails is logged, and the import stands."""
    if module is None or module in sys.modules:
        _perform(module, action)
        return
    _waiting[module].append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _perform(module: str | None, action: Callable[[], object]) -> None:
    try:
        action()
    except Exception as error:
        import logging  # Late, since `import dask_rig` imports this module.

        logging.getLogger("dask_rig").warning("could not set up %s: %r", module, error)


class _Finder:
    def __init__(self) -> None:
        self._asking_others = threading.local()

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> Any:
        if fullname not in _waiting or getattr(self._asking_others, "now", False):
            return None
        self._asking_others.now = True
        try:
            # Not importlib's own search. That imports the parent, which another thread may be
            # doing, and waiting for it here, under the import lock, would stop both for good.
            found = (finder.find_spec(fullname, path, target) for finder in list(sys.meta_path))
            spec = next(filter(None, found), None)
        finally:
            self._asking_others.now = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: Any) -> Any:
        return self._real.create_module(spec)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        for action in _waiting.pop(name, ()):
            _perform(name, action)


_finder = _Finder()
