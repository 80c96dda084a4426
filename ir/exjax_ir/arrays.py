"""Arrays of other libraries as NumPy arrays, without importing those libraries."""

import sys
from typing import Any

import numpy as np

from exjax_ir.errors import InputError


def is_torch(value: Any, type_name: str = "Tensor") -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, type_name))


def to_dtype(dtype: Any) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch.") if is_torch(dtype, "dtype") else dtype)


def to_numpy(value: Any) -> np.ndarray:
    """Shares memory with `value` where it can."""
    if not is_torch(value):
        return np.asarray(value)
    torch = sys.modules["torch"]
    try:
        dtype = to_dtype(value.dtype)
        if dtype.isbuiltin == 1:
            return value.numpy(force=True)
        # torch cannot hand NumPy a bfloat16 or a float8, but it can hand over their bits.
        return value.detach().view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy(force=True).view(dtype)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"only plain, dense tensors that hold data can be used: {error}") from error
