"""A blob's header, and its table of tensors."""

from __future__ import annotations

import enum
import struct
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from exjax.frontends.pte.container import Container
from exjax.frontends.pte.slots import as_array, checked_bytes
from exjax.frontends.pte.tables import Table, cut
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.quantization import Quantization, by_channel, unpack

FLOAT32 = np.dtype("float32")

# By datatype. The 4-bit ones are unpacked, and the dynamically quantized one is only a step between floats.
_DTYPES = {1: "float32", 2: "float16", 3: "int8", 4: "uint8", 5: "int32", 6: "int8", 7: "int32", 8: "int8", 9: "int8"}
_DTYPES |= {10: "int8", 12: "int32", 14: "bfloat16"}
_FOUR_BIT = (8, 10)
_INPUT, _OUTPUT = 1, 2
# ExecuTorch's runtime makes a scale a bfloat16 by raising it this much, and cutting it off.
_NUDGE = np.float32(1.00389105)


class _Scheme(enum.Enum):
    PER_CHANNEL = 1
    PER_TENSOR = 2
    DYNAMIC = 3
    PER_GROUP = 4


@dataclass(frozen=True)
class Tensor:
    """`input` and `output` are positions among the arguments of the delegate's call.

    One whose `quantization` has blocks but no `scales` is quantized dynamically. 4-bit `data` is unpacked.
    """

    dtype: np.dtype
    dims: tuple[int, ...]
    quantization: Quantization | None
    scales: np.ndarray | None
    data: np.ndarray | None
    input: int | None
    output: int | None


class Blob:
    def __init__(self, container: Container, blob: np.ndarray) -> None:
        self._container, self._inline = container, blob[:0]
        if blob[4:8].tobytes() == b"XH00":
            start, size, data_start, data_size = struct.unpack_from("<IIIQ", blob.data, 10)
            self._inline = cut(blob, data_start if data_size else 0, data_size, "an XNNPACK delegate")
            blob = cut(blob, start, size, "an XNNPACK delegate")
        if (identifier := blob[4:8].tobytes()) not in (b"XN00", b"XN01"):
            raise FormatError(f"an XNNPACK delegate is damaged, or newer than this exjax: its format is {identifier!r}")
        graph = Table.root(blob)
        self._constants = graph.tables(8)
        self.nodes = graph.tables(1)
        self.tensors = dict(self._tensor(*value.union()) for value in graph.tables(2))

    def _constant(self, index: int) -> np.ndarray:
        entry = self._constants[index]
        if key := entry.text(2):
            return self._container.named(key)
        return cut(self._inline, entry.number(0, "Q"), entry.number(1, "Q"), "an XNNPACK constant")

    def _tensor(self, kind: int, outer: Table) -> tuple[int, Tensor]:
        table = outer if kind == 1 else outer.table(0)
        datatype, dims = table.number(0, "h"), table.items(2)
        constant, position, flags, identifier = table.numbers(3, 4)
        if datatype not in _DTYPES:
            raise UnsupportedError(f"an XNNPACK delegate has the datatype {datatype}, which is not supported")
        dtype = np.dtype(_DTYPES[datatype])
        checked_bytes(dims, dtype)
        quantization, scales, data = None, None, None
        if kind != 1:
            integers = Quantization(dtype, limits=(-8, 7) if datatype in _FOUR_BIT else ())
            quantization, scales = self._quantization(_Scheme(outer.number(1, "B")), outer.table(2), dims, integers)
        if constant:
            source = self._constant(constant)
            data = _unpacked(source, dims) if datatype in _FOUR_BIT else as_array(source, dims, dtype)
        input, output = (position if flags & flag else None for flag in (_INPUT, _OUTPUT))
        return identifier, Tensor(dtype, dims, quantization, scales, data, input, output)

    def _quantization(
        self, scheme: _Scheme, table: Table, dims: tuple[int, ...], integers: Quantization
    ) -> tuple[Quantization, np.ndarray | None]:
        """And its scales, if the file holds a table of them."""
        if scheme is _Scheme.PER_TENSOR:
            return replace(integers, scale=table.number(0, "f"), zero_point=table.number(1, "i")), None
        if scheme is _Scheme.DYNAMIC:
            sharing = min(table.number(0), len(dims))  # the last dims, which share a scale
            return replace(integers, block=(1,) * (len(dims) - sharing) + (None,) * sharing), None
        axis = table.number(1)
        if scheme is _Scheme.PER_CHANNEL:
            source = self._constant(index) if (index := table.number(2)) else table.array(0, "f").view(np.uint8)
            scales = as_array(source, (dims[axis],), FLOAT32)
            return integers.with_tables(by_channel(axis, len(dims)), scales, None), scales
        group_size = table.number(2)
        if index := table.number(4):
            source = self._constant(index)
        elif not (source := table.array(3, "H")).size:  # older files hold them inline, as bfloat16 or as floats
            source = ((table.array(0, "f") * _NUDGE).view(np.uint32) >> 16).astype(np.uint16)
        scales = as_array(source.view(np.uint8), (dims[0], dims[1] // group_size), np.dtype(jnp.bfloat16))
        return integers.with_tables((1, group_size), scales, None), scales


def _unpacked(source: np.ndarray, dims: tuple[int, ...]) -> np.ndarray:
    """Each row is whole bytes, with the earlier item in the low half, and 8 added to each."""
    rows, columns = dims[0], int(np.prod(dims[1:]))
    packed = as_array(source, (rows, (columns + 1) // 2), np.dtype("uint8"))
    return unpack(packed << 4 | packed >> 4, 4)[:, :columns].reshape(dims)
