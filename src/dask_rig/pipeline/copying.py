"""Deep copies of batches and results, with any tensors in them copied to where they belong."""

import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from dask_rig.rows import library_of

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})
_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, np.dtype)


def is_on_device(value: object) -> bool:
    return library_of(value) in ("cupy", "cudf")


def _is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_tensor(value: object) -> bool:
    """An array of a library that can keep it on a GPU."""
    is_array = library_of(value) in ("cupy", "jax", "jaxlib", "numba") and hasattr(value, "shape")
    return is_array or _is_torch(value)


def as_numpy(value: Any) -> Any:
    """A tensor as NumPy's array, which may share its memory. Anything else as it is."""
    if not _is_tensor(value):
        return value
    if _is_torch(value):
        tensor = value.detach().cpu().to_dense()
        # NumPy has no bfloat16 or float8.
        is_small_float = tensor.is_floating_point() and tensor.element_size() < 4
        if is_small_float and str(tensor.dtype) != "torch.float16":
            tensor = tensor.float()
        return tensor.numpy(force=True)
    if library_of(value) == "cupy":
        return value.get()
    return value.copy_to_host() if library_of(value) == "numba" else np.asarray(value)


def _torch_copy(tensor: Any, device: Any) -> Any:
    copy, parameter = tensor.detach().to(device, copy=True), sys.modules["torch"].nn.Parameter
    return parameter(copy, tensor.requires_grad) if isinstance(tensor, parameter) else copy


def _on_its_device(tensor: Any) -> Any:
    if _is_torch(tensor):
        return _torch_copy(tensor, tensor.device).requires_grad_(tensor.requires_grad)
    if library_of(tensor) != "numba":
        return tensor.copy()
    copy = sys.modules["numba.cuda"].device_array_like(tensor)
    copy.copy_to_device(tensor)
    return copy


def _to_numpy(tensor: Any) -> Any:
    return np.array(as_numpy(tensor))[()]


def _to_host(tensor: Any) -> Any:
    return _torch_copy(tensor, "cpu") if _is_torch(tensor) else _to_numpy(tensor)


def copy_of(value: Any) -> Any:
    """Tensors stay on their devices."""
    return _copy(value, _on_its_device)


def host_copy(value: Any) -> Any:
    """torch's tensors become CPU tensors, and those of other libraries NumPy's."""
    return _copy(value, _to_host)


def numpy_copy(value: Any) -> Any:
    """All tensors become NumPy's arrays or scalars."""
    return _copy(value, _to_numpy)


def _copy(value: Any, copy_tensor: Callable[[Any], Any]) -> Any:
    if type(value) is list and _IMMUTABLE.issuperset(map(type, value)):
        return list(value)
    if type(value) is list and all(type(v) is np.ndarray and not v.dtype.hasobject for v in value):
        return [each.copy(order="K") for each in value]
    # Pickle walks any object, cycles included, many times faster than copy.deepcopy.
    file = io.BytesIO()
    writer = _Writer(file, copy_tensor)
    writer.dump(value)
    file.seek(0)
    return _Reader(file, writer.set_aside).load()


def _set_aside(index: int) -> Any:
    """Only its name is used: `_Reader` puts a look-up in its place."""


class _Writer(pickle.Pickler):
    """Arrays are copied directly, and what cannot be copied, such as a lock, is shared."""

    def __init__(self, file: io.BytesIO, copy_tensor: Callable[[Any], Any]) -> None:
        super().__init__(file, protocol=4)
        self._copy_tensor = copy_tensor
        self.set_aside: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is _set_aside:
            return NotImplemented
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            value = value.copy(order="K")
        elif isinstance(value, memoryview):
            value = memoryview(np.array(value))  # type: ignore[arg-type]
        elif isinstance(value, _SHARED):
            pass
        elif _is_tensor(value):
            value = self._copy_tensor(value)
        elif isinstance(reduced := _reduced(value), tuple):
            return reduced
        self.set_aside.append(value)
        return _set_aside, (len(self.set_aside) - 1,)


def _reduced(value: object) -> object:
    try:
        return value.__reduce_ex__(4)
    except (TypeError, RuntimeError, ValueError, pickle.PicklingError):
        return None


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, set_aside: list[Any]) -> None:
        super().__init__(file)
        self._set_aside = set_aside

    def find_class(self, module: str, name: str) -> Any:
        return self._set_aside.__getitem__
