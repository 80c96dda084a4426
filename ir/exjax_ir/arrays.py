"""Arrays of other libraries as NumPy arrays, without importing those libraries."""

import operator
import sys
from typing import Any

import numpy as np

from exjax_ir.errors import InputError
from exjax_ir.layout import convert
from exjax_ir.types import TensorType

_IN_32_BITS = {
    "float64": "float32",
    "bfloat16": "float32",
    "float16": "float32",
    "complex128": "complex64",
    "int64": "int32",
    "uint64": "uint32",
}


def can_store(stored: np.dtype, dtype: np.dtype) -> bool:
    """Whether a weight of `dtype` may be held in an array of the type `stored`."""
    return stored == dtype or (dtype == np.float32 and stored.name in ("bfloat16", "float16"))


def is_torch(value: Any, type_name: str = "Tensor") -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, operator.attrgetter(type_name)(torch))


def to_dtype(dtype: Any) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch.") if is_torch(dtype, "dtype") else dtype)


def to_numpy(value: Any) -> np.ndarray:
    """Shares memory with `value` where it can. If several processes hold parts of it, all of them must ask."""
    if not is_torch(value):
        return np.asarray(_gathered(value))
    torch = sys.modules["torch"]
    try:
        dtype = to_dtype(value.dtype)
        if dtype.isbuiltin == 1:
            return value.numpy(force=True)
        # torch cannot hand NumPy a bfloat16 or a float8, but it can hand over their bits.
        return value.detach().view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy(force=True).view(dtype)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"only plain, dense tensors that hold data can be used: {error}") from error


def _gathered(value: Any) -> Any:
    jax = sys.modules.get("jax")
    if not jax or not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer) or value.is_fully_addressable:
        return value
    with jax.enable_x64(True):
        return jax.device_put(value, value.sharding.update(spec=jax.sharding.PartitionSpec()))


def checked_copy(name: str, value: Any, type: TensorType, stored: np.dtype) -> np.ndarray:
    """A copy of a weight, in the type's layout. It may come in 32 bits, as JAX holds it with x64 off or to train.

    It may also come in the narrower type that the weight is `stored` in now, and then keeps that.
    """
    try:
        array = to_numpy(value)
    except (InputError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"`{name}` must be an array, {type}: {error}") from error
    dtypes = stored.name, type.dtype.name, _IN_32_BITS.get(type.dtype.name)
    if array.shape != type.shape or array.dtype.name not in dtypes:
        raise InputError(
            f"`{name}` is {array.dtype.name}{list(array.shape)}, but must be {type.with_shape(type.shape)}"
        )
    return np.array(convert(array, (), type.layout), stored if array.dtype == stored else type.dtype, order="C")
