"""Arrays of other libraries, such as torch and CuPy: where they are, and moving them.

The host is the memory that NumPy and the kernels read. A device is any other, usually a GPU's.
"""

__lazy_modules__ = ["array_api_compat"]  # NumPy input never needs it

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import array_api_compat
import numpy as np
from sklearn import get_config

from fastlr.errors import Argument, InputError

_MIN_NARROWED_ROWS = 100_000


class Device(NamedTuple):
    """An array API namespace, and one of its devices."""

    xp: Any
    handle: Any

    def upload(self, values: Any, dtype: Any = None) -> Any:
        """Return NumPy's `values` on this device, maybe without a copy. Others pass through."""
        if self.xp is np or not isinstance(values, np.ndarray):
            return values
        array = self.xp.asarray(np.require(values, requirements=["C", "W"]), device=self.handle)
        return array if dtype is None else self.xp.astype(array, dtype, copy=False)

    def zeros(self, *shape: int) -> Any:
        """Return float64 zeros."""
        return self.xp.zeros(shape, dtype=self.xp.float64, device=self.handle)

    def take(self, array: Any, index: Any, axis: int = 0) -> Any:
        """Select along `axis` by a slice, or by integers on the host or on this device."""
        if self.xp is np:  # which also serves SciPy's sparse matrices
            return array[(slice(None),) * axis + (index,)]
        if isinstance(index, slice):  # the standard leaves slices beyond the end undefined
            return array[(slice(None),) * axis + (slice(*index.indices(array.shape[axis])), ...)]
        return self.xp.take(array, self.upload(index), axis=axis)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current device, and turn its out-of-memory errors into `MemoryError`."""
        is_cupy = array_api_compat.is_cupy_namespace(self.xp)
        try:
            with self.handle if is_cupy else contextlib.nullcontext():
                yield
        except (MemoryError, RuntimeError) as error:
            if type(error).__name__ != "OutOfMemoryError":  # the name in both torch and CuPy
                raise
            raise MemoryError(
                f"The device {self.handle} ran out of memory. fastlr needs about 2 GB beside "
                "X. Free other arrays, store X in a smaller dtype, or pass X on the CPU."
            ) from error


HOST = Device(np, "cpu")


def _is_tensor(values: Any) -> bool:
    return isinstance(values, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_cupy(values: Any) -> bool:
    return type(values).__module__.partition(".")[0] in ("cupy", "cupyx")


def is_foreign_array(values: Any) -> bool:
    """Tell whether `values` is an array of torch, of CuPy or of another array API library."""
    if values is None or isinstance(values, (np.ndarray, np.generic)):
        return False
    is_standard = hasattr(type(values), "__array_namespace__") and hasattr(values, "__dlpack__")
    return is_standard or _is_tensor(values) or _is_cupy(values)


def is_on_device(values: Any) -> bool:
    """Tell whether `values` is an array that NumPy cannot read."""
    if not is_foreign_array(values):
        return False
    if _is_tensor(values):
        return bool(values.device.type != "cpu")
    if _is_cupy(values):
        return True
    try:
        np.asarray(values[(slice(0),) * values.ndim])
    except RuntimeError, TypeError:
        return True
    return False


def get_device(array: Any) -> Device:
    """Return the device of an array. That of NumPy's arrays and SciPy's matrices is `HOST`."""
    if not is_foreign_array(array):
        return HOST
    return Device(array_api_compat.array_namespace(array), array_api_compat.device(array))


def get_output_device(X: Any) -> Device:
    """Return where the predictions for X belong. For CPU tensors, that is scikit-learn's rule."""
    is_followed = is_foreign_array(X) and (is_on_device(X) or get_config()["array_api_dispatch"])
    return get_device(X) if is_followed else HOST


def is_dispatched(X: Any) -> bool:
    """Tell whether results must follow X, under scikit-learn's array API dispatch."""
    return is_foreign_array(X) and get_config()["array_api_dispatch"]


def is_dispatched_float32(X: Any) -> bool:
    """Tell whether results must follow a float32 X. For any other dtype they stay float64."""
    return is_dispatched(X) and X.dtype == get_device(X).xp.float32


def convert_for_dispatch(values: Any, X: Any, allows_float32: bool = True) -> Any:
    """Give `values` the device and dtype of X, if it `is_dispatched`."""
    if not is_dispatched(X):
        return values
    device = get_device(X)
    with device.activate():
        values = device.upload(values)
        if allows_float32 and is_dispatched_float32(X) and values.dtype == device.xp.float64:
            return device.xp.astype(values, X.dtype)
    return values


def make_device_error(feature: Any, alternative: str = "") -> InputError:
    """Return the error for a `feature` that needs X on the host."""
    ending = f", or {alternative}." if alternative else "."
    return InputError(t"{feature} is not supported with X on a device. Pass X on the CPU{ending}")


def detach_array(name: str, array: Any) -> Any:
    """Return a foreign array without its autograd history, and reject a sparse one."""
    is_tensor = _is_tensor(array)
    if str(array.layout) != "torch.strided" if is_tensor else hasattr(array, "nnz"):
        raise InputError(
            t"{Argument(name)} is a sparse array of torch or CuPy, and only dense ones are "
            t"supported. Make it dense, or pass a SciPy sparse matrix, which is fitted on the CPU."
        )
    return array.detach() if is_tensor else array


def to_host(values: Any) -> Any:
    """Return a foreign array in NumPy, with bfloat16 as float32, and anything else as it is."""
    if type(values) is np.ndarray and values.dtype.isbuiltin == 1:
        return values
    if _is_tensor(values):
        values = values.detach().cpu()
        is_narrow = values.dtype.is_floating_point and values.dtype.itemsize < 4
        return (values.float() if is_narrow else values).numpy()
    if is_foreign_array(values):
        if _is_cupy(values):
            values = values.get()
        else:
            values = np.from_dlpack(values, device="cpu") if is_on_device(values) else values
        values = np.asarray(values)
    is_bfloat16 = isinstance(values, np.ndarray) and values.dtype.type.__name__ == "bfloat16"
    return values.astype(np.float32) if is_bfloat16 else values


def narrow_labels(y: Any) -> tuple[Any, np.dtype[Any] | None]:
    """Return integers on a device as bytes if they fit, with their own dtype; else `y` and None.

    Copying and encoding int64 labels on the host takes longer than several passes on a GPU.
    """
    if not (is_on_device(y) and y.ndim == 1 and y.shape[0] >= _MIN_NARROWED_ROWS):
        return y, None
    xp = get_device(y).xp
    if y.dtype in (xp.int32, xp.int64) and 0 <= int(xp.min(y)) <= int(xp.max(y)) < 256:
        return xp.astype(y, xp.uint8), to_host(y[:1]).dtype
    return y, None


def take_labels(classes: np.ndarray, indices: Any) -> Any:
    """Return ``classes[indices]`` where `indices` is, or on the host if they are not numbers."""
    if isinstance(indices, np.ndarray) or classes.dtype.kind not in "biuf":
        return classes[to_host(indices)]
    device = get_device(indices)
    return device.upload(classes)[indices]


def _name_location(values: Any) -> str:
    """Return a name of the memory that holds `values`, which is the same in all libraries."""
    if not is_on_device(values):
        return "the CPU"
    return f"cuda:{values.device.id}" if _is_cupy(values) else str(values.device)


def move_arguments_to_host(X: Any, **arguments: Any) -> list[Any]:
    """Return the values of `arguments` on the host, which validates and encodes them.

    A foreign array must be where X is. NumPy arrays, lists and series go with any X.
    """
    for name, values in arguments.items():
        if is_foreign_array(values):
            detach_array(name, values)
            expected = _name_location(detach_array("X", X) if is_foreign_array(X) else X)
            if (found := _name_location(values)) != expected:
                raise InputError(
                    t"X is on {expected}, but {Argument(name)} is on {found}. Move them to one "
                    t"device, or pass {Argument(name)} as a NumPy array."
                )
    return [to_host(values) for values in arguments.values()]
