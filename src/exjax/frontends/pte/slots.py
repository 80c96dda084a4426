"""A method's table of values, which its instructions refer to by index."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax.frontends.pte.container import Container
from exjax.frontends.pte.tables import Table, cut
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.limits import MAX_TENSOR_BYTES

MAX_RANK = 16

# The codes of PyTorch's C++ core. Its own quantized dtypes are left out: exports hold plain integers.
_DTYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"))),
    **{9: "complex64", 10: "complex128", 11: "bool", 15: jnp.bfloat16, 27: "uint16", 28: "uint32", 29: "uint64"},
    **{23: jnp.float8_e5m2, 24: jnp.float8_e4m3fn, 25: jnp.float8_e5m2fnuz, 26: jnp.float8_e4m3fnuz},
}


def dtype_of(code: int) -> np.dtype:
    if code not in _DTYPES:
        raise UnsupportedError(f"the dtype with code {code} is not supported")
    return np.dtype(_DTYPES[code])


def checked_bytes(shape: tuple[int, ...], dtype: np.dtype) -> int:
    if len(shape) > MAX_RANK:
        raise FormatError(f"a tensor has {len(shape)} dims, past the limit of {MAX_RANK}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise FormatError(f"a tensor has the sizes {shape}, which are negative or past the limit of 1 TiB")
    return math.prod(shape) * dtype.itemsize


def as_array(data: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return cut(data, 0, checked_bytes(shape, dtype), f"a tensor of sizes {shape}").view(dtype).reshape(shape)


@dataclass(frozen=True)
class References:
    """A list of other slots; -1 stands for `None`."""

    indices: tuple[int, ...]


@dataclass(frozen=True)
class TensorSlot:
    """Slots with the same `address` share memory. A dynamic one has only upper bounds for its `shape`."""

    dtype: np.dtype
    shape: tuple[int, ...]
    dim_order: tuple[int, ...]
    is_dynamic: bool
    name: str
    address: tuple[Any, ...] | None
    data: np.ndarray | None

    @property
    def is_channels_last(self) -> bool:
        """Not so where dims of size 1 make that the plain order too."""
        longer = [dim for dim in self.dim_order if self.shape[dim] > 1]
        return self.dim_order == (0, 2, 3, 1) and longer != sorted(longer)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def read_slots(container: Container, plan: Table) -> list[Any]:
    """A `TensorSlot`, `References`, or a Python constant for each value."""
    arenas = plan.items(8, "q")
    return [_slot(container, arenas, *value.union()) for value in plan.tables(2)]


def _slot(container: Container, arenas: tuple[int, ...], kind: int, table: Table) -> Any:
    match kind:
        case 1:
            return None
        case 2 | 3 | 4:
            return table.number(0, "q?d"[kind - 2])
        case 5:
            return _tensor(container, arenas, table)
        case 6:
            return table.text(0)
        case 8 | 9:
            return table.items(0, "d?"[kind - 8])
        case 7 | 10 | 11:
            return References(table.items(0, "q" if kind == 7 else "i"))
    raise FormatError(f"it has a value of the unknown kind {kind}; upgrade exjax")


def _tensor(container: Container, arenas: tuple[int, ...], table: Table) -> TensorSlot:
    dtype, shape, dim_order = dtype_of(table.number(0, "b")), table.items(2, "i"), table.items(3, "B")
    size, data_index = checked_bytes(shape, dtype), table.number(5)
    if table.number(7, "b"):
        raise UnsupportedError("it holds a sparse tensor")
    if table.number(1, "i") or sorted(dim_order) != list(range(len(shape))):
        raise FormatError(f"a tensor of sizes {shape} has the dim order {dim_order} and offset {table.number(1, 'i')}")
    allocation, extra = table.optional(6), table.optional(9)
    name, is_external = (extra.text(1), extra.number(2, "b")) if extra else ("", False)
    address: tuple[Any, ...] | None = ("named", name) if name else ("constant", data_index) if data_index else None
    if allocation:
        arena, low, high = allocation.numbers(0, 3)
        address = arena, low + (high << 32)
        if size and address[1] + size > arenas[arena]:
            raise FormatError(f"a tensor of sizes {shape} reaches outside its storage of {arenas[arena]} bytes")
    data = None
    if is_external:
        if (data := container.named(name)).size != size:
            raise FormatError(f"{name!r} needs {size} bytes, not the {data.size} given; is the .ptd another model's?")
    elif data_index and allocation:
        data = container.initial_value(extra.number(0, "Q") if extra else 0, data_index)
    elif data_index:
        data = container.constant(data_index)
    if data is not None:
        data = as_array(data, tuple(shape[dim] for dim in dim_order), dtype).transpose(np.argsort(dim_order))
    return TensorSlot(dtype, shape, dim_order, bool(table.number(8, "b")), name, address if size else None, data)
