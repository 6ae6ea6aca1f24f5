"""For each GPU library: how to put numbers on the GPU, double them there, and read them back."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy


class Library(NamedTuple):
    name: str
    #: What is installed when it can use a GPU.
    module: str
    upload: Callable[[Any], Any]
    download: Callable[[Any], Any]
    #: None if it has no kernels.
    double: Callable[[Any], Any] | None = lambda array: array * 2
    #: Whether a worker with no GPU gets a placeholder for its values.
    has_placeholder: bool = True


def _jax_upload(host: Any) -> Any:
    import jax

    return jax.device_put(host, jax.devices("gpu")[0])


def _numba_double(array: Any) -> Any:
    from numba import cuda

    def kernel(source: Any, target: Any) -> None:
        n = cuda.grid(1)
        if n < source.size:
            target[n] = 2 * source[n]

    doubled = cuda.device_array_like(array)
    cuda.jit(kernel).forall(array.size)(array, doubled)
    return doubled


LIBRARIES = (
    Library(
        "torch",
        "torch",
        lambda host: import_module("torch").from_numpy(host).cuda(),
        lambda tensor: tensor.cpu().numpy(),
    ),
    Library("CuPy", "cupy", lambda host: import_module("cupy").asarray(host), lambda a: a.get()),
    Library(
        "Numba",
        "numba_cuda",
        lambda host: import_module("numba.cuda").to_device(host),
        lambda array: array.copy_to_host(),
        _numba_double,
    ),
    Library("JAX", "jax", _jax_upload, numpy.asarray),
    Library(
        "RMM",
        "rmm",
        lambda host: import_module("rmm").DeviceBuffer.to_device(host.tobytes()),
        lambda buffer: buffer.copy_to_host(),
        double=None,
    ),
    Library(
        "cuDF",
        "cudf",
        lambda host: import_module("cudf").Series(host),
        lambda series: series.to_numpy(),
        has_placeholder=False,
    ),
)
