"""What a template for Dask workers imports and inherits, and starting one ahead of need.

Kept light, so that it can run before any big import.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dask_rig.process import interpreter
from dask_rig.process.interpreter import TemplateProcess

SPARE_SECONDS = 30
OPT_OUT_VARIABLE = "DASK_RIG_NO_PRESTART"

# Variables that count only at exec, or when a shared library is imported. A fork cannot
# be given new values of these, so each combination has a template of its own.
_READ_ONCE = (
    *("LD_", "GLIBC_", "MALLOC_", "MIMALLOC_", "JE_", "PYTHON", "LANG", "LC_", "SSL_", "OPENSSL_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "BLIS_", "NUMEXPR_", "NPY_", "NUMPY_"),
    *("PANDAS_", "ARROW_", "SCIPY_", "TORCH_", "PYTORCH_", "ATEN_", "BOKEH_", "DASK_"),
    # dask.array imports CuPy and, through sparse, Numba, wherever they are installed.
    *("CUPY_", "NUMBA_", "CUDA_PATH", "CUDA_HOME", "NVCC"),
)
# Read when a pool is first used. Sharers of unlike GPUs would each need a template.
_READ_LATER = ("CUPY_GPU_MEMORY_LIMIT",)
# What Dask's nanny sets unless configured otherwise. If this is out of date, the spare
# is merely not used.
_USUAL_NANNY_ENVIRON = {
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "6640",
}
#: Unless the user has set them.
ALWAYS_SET = {
    # As Dask holds OpenMP and BLAS, or each worker would start a thread for every core.
    "NUMBA_NUM_THREADS": "1",
    "RAPIDS_NO_INITIALIZE": "1",
    # setproctitle would otherwise overwrite /proc/PID/environ.
    "SPT_NOENV": "1",
}

# Libraries known to work in a fork taken after their import.
SHAREABLE = (
    *("numpy", "pandas", "pyarrow", "scipy", "torch"),
    *("dask.array", "dask.bag", "dask.dataframe"),
)


def imported_here() -> tuple[str, ...]:
    """What the launching program uses, its tasks probably will."""
    return tuple(name for name in SHAREABLE if name in sys.modules)


def shareable(modules: Iterable[str]) -> tuple[str, ...]:
    packages = tuple(f"{name}." for name in SHAREABLE)
    return tuple(module for module in modules if f"{module}.".startswith(packages))


def read_once(environ: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    early = (item for item in environ.items() if item[0].startswith(_READ_ONCE))
    return frozenset(item for item in early if item[0] not in _READ_LATER)


def start_template(key: frozenset[tuple[str, str]], imports: bool) -> TemplateProcess:
    """For workers with these read-once variables. One without `imports` execs them."""
    if spare := _take_spare():
        if (spare.key, True) == (key, imports) and spare.template.process.poll() is None:
            return spare.template
        spare.template.discard()
    env = {name: value for name, value in os.environ.items() if not name.startswith(_READ_ONCE)}
    env = {**ALWAYS_SET, **env, **dict(key)}
    # pyarrow's allocator would start a thread, which no fork would have anyway.
    env.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    return interpreter.start_template(env, "dask_rig.worker.warm_up" if imports else None)


class _Spare(NamedTuple):
    template: TemplateProcess
    key: frozenset[tuple[str, str]]
    expiry: threading.Timer


_spares: list[_Spare] = []
os.register_at_fork(after_in_child=_spares.clear)


def start_spare(extra_environ: Mapping[str, str] | None = None) -> None:
    """Start a template for the cluster that is probably about to be asked for.

    It pays off only while this process has yet to import distributed itself.
    """
    if _spares or "distributed" in sys.modules or os.environ.get(OPT_OUT_VARIABLE):
        return
    key = read_once({**ALWAYS_SET, **_USUAL_NANNY_ENVIRON, **os.environ, **(extra_environ or {})})
    expiry = threading.Timer(SPARE_SECONDS, discard_spare)
    expiry.daemon = True
    with contextlib.suppress(OSError):  # The real start will say what is wrong.
        _spares.append(_Spare(start_template(key, imports=True), key, expiry))
        expiry.start()


def discard_spare() -> None:
    if spare := _take_spare():
        spare.template.discard()


def _take_spare() -> _Spare | None:
    try:
        spare = _spares.pop()
    except IndexError:
        return None
    spare.expiry.cancel()
    return spare
