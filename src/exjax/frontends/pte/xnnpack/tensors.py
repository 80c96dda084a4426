"""A blob's tensors as values of the IR: in PyTorch's order, and as floats between dequantize and quantize."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from exjax.frontends.pte.memory import Memory
from exjax.frontends.pte.xnnpack.blob import FLOAT32, Tensor
from exjax_ir.errors import FormatError
from exjax_ir.graph import Argument, Value
from exjax_ir.program import InputKind
from exjax_ir.quantization import DEQUANTIZE, QUANTIZE, Quantization, by_channel, pack_int4
from exjax_ir.types import TensorType

Axes = tuple[int, ...]

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


class Tensors:
    """A transpose to NHWC only marks its result: the value stays NCHW, as the ops that follow it here want it.

    `axes` always says how to permute a tensor as XNNPACK has it; `()` leaves it so.
    """

    def __init__(self, memory: Memory, tensors: dict[int, Tensor], slots: Sequence[int]) -> None:
        self.memory, self.builder, self.all, self.slots = memory, memory.builder, tensors, slots
        self._held: dict[int, tuple[Value, Axes]] = {}
        self._loaded: dict[tuple[int, Axes], Value] = {}

    def axes(self, *ids: int) -> Axes:
        """The order in which these tensors can be had without a transpose."""
        orders = {self._hold(id)[1] for id in ids if self.all[id].data is None}
        return TO_NCHW if orders == {TO_NCHW} else ()

    def load(self, id: int, axes: Axes = ()) -> Value:
        """A tensor as floats. A constant of lower rank than `axes` is first given leading dims, as in a broadcast."""
        if (id, axes) not in self._loaded:
            tensor = self.all[id]
            quantization = tensor.quantization
            if tensor.data is None:
                value = self._arranged(id, axes)
                value = self._dequantized(value, quantization) if quantization and not quantization.block else value
            else:
                data = tensor.data.reshape((1,) * (len(axes) - tensor.data.ndim) + tensor.dims)
                channels = quantization.block.index(1) if quantization and quantization.block else 0
                axis = channels + data.ndim - len(tensor.dims)
                value = self.constant(id, data.transpose(axes) if axes else data, axes.index(axis) if axes else axis)
            self._loaded[id, axes] = value
        return self._loaded[id, axes]

    def constant(self, id: int, data: np.ndarray, axis: int = 0) -> Value:
        """A constant whose `data` has been rearranged, so that its channels are along `axis`."""
        b, quantization, scales = self.builder, self.all[id].quantization, self.all[id].scales
        if quantization is None:
            return b.weight(data)
        if data.dtype == np.int32:  # a bias, which exports have as floats
            floats = data * (quantization.scale if scales is None else scales)
            return b.weight(floats.astype(FLOAT32), InputKind.CONSTANT_TENSOR)
        if None in quantization.block:
            quantization = replace(quantization, block=by_channel(axis, data.ndim))
        if quantization.limits == (-8, 7) and data.ndim == 2 and data.shape[1] % 2 == 0:
            data, quantization = pack_int4(data), replace(quantization, bits=4)
        integers = b.weight(data)
        table = None if scales is None else b.weight(scales, InputKind.CONSTANT_TENSOR)
        return self._dequantized(integers, quantization, table)

    def type(self, id: int, axes: Axes, *operands: Value) -> TensorType:
        """The type of a node's result, before it is quantized. It is dynamic if one of the `operands` is."""
        tensor = self.all[id]
        dims = [tensor.dims[axis] for axis in axes] if axes else tensor.dims
        is_static = all(operand.tensor.is_static for operand in operands)
        dtype = FLOAT32 if tensor.quantization else tensor.dtype
        return TensorType(dtype, tuple(size if is_static else self.builder.unknown() for size in dims))

    def store(self, id: int, value: Value, axes: Axes = ()) -> None:
        tensor = self.all[id]
        quantization = tensor.quantization
        if quantization and quantization.block:
            value, axes = self._rounded_dynamically(value, axes, quantization)
        elif quantization:
            value, type = self.builder.cast(value, FLOAT32), value.tensor.with_dtype(tensor.dtype)
            value = self.builder.add(QUANTIZE, type, input=value, quantization=quantization)
        elif value.tensor.is_floating:
            value = self.builder.cast(value, tensor.dtype)
        self._held[id] = value, axes

    def transpose(self, source: int, id: int, perm: Axes) -> None:
        if self.all[source].data is not None:
            return self.store(id, self.load(source, perm))
        value, axes = self._hold(source)
        if perm == TO_NHWC and not axes:
            self._held[id] = value, TO_NCHW
        else:
            self._held[id] = self._arranged(source, perm), ()

    def finish(self) -> None:
        """Write the outputs of the delegate's call."""
        results = {}
        for id, tensor in self.all.items():
            if tensor.output is not None:
                slot = self.memory.tensor(index := self.slots[tensor.output])
                value = self.builder.cast(self._arranged(id, TO_NCHW if slot.is_channels_last else ()), slot.dtype)
                results[index] = value if slot.is_dynamic else self.builder.view(value, slot.shape)
        for index, value in results.items():
            self.memory.write(index, value)

    def _hold(self, id: int) -> tuple[Value, Axes]:
        if id not in self._held:
            tensor = self.all[id]
            if tensor.input is None:
                raise FormatError(f"an XNNPACK delegate is damaged: its tensor {id} is read before it is written")
            # XNNPACK sees memory, so a channels-last input is NHWC to it. It has no tensors of rank 0.
            index = self.slots[tensor.input]
            slot, value = self.memory.tensor(index), self.memory.value(index)
            self._held[id] = value if slot.shape else self.builder.view(value, (1,)), TO_NCHW * slot.is_channels_last
        return self._held[id]

    def _arranged(self, id: int, axes: Axes) -> Value:
        value, held = self._hold(id)
        physical = TO_NHWC if held else tuple(range(value.tensor.rank))
        return self.builder.permute(value, [physical[axis] for axis in axes] if axes else physical)

    def _dequantized(
        self, value: Value, quantization: Quantization, scales: Value | None = None, zero_points: Value | None = None
    ) -> Value:
        type = TensorType(FLOAT32, quantization.unpacked_shape(value.tensor.shape))
        args = {"quantization": quantization, "scales": scales, "zero_points": zero_points}
        return self.builder.add(DEQUANTIZE, type, input=value, **args, dtype=FLOAT32)

    def _rounded_dynamically(self, value: Value, axes: Axes, quantization: Quantization) -> tuple[Value, Axes]:
        """Quantized and dequantized again, with a scale for each row, or for each image of a convolution."""
        b, start = self.builder, quantization.block.count(1)
        if axes and start > 1:
            value, axes = b.permute(value, TO_NHWC), ()
        rows = value = b.cast(value, FLOAT32)
        shape = value.tensor.shape
        if start < len(shape) - 1:
            flat = TensorType(FLOAT32, (*shape[:start], math.prod(shape[start:])))
            rows = b.add("aten.flatten.using_ints", flat, self=rows, start_dim=start)
        types = [TensorType(np.dtype(name), (*shape[:start], 1)) for name in ("float64", "int64")]
        choose = "quantized_decomposed.choose_qparams_per_token_asymmetric.default"
        scales, zero_points = b.add_node(choose, {"input": rows, "dtype": quantization.dtype}, types).outputs
        quantization = quantization.with_tables((1,) * start + (None,) * (len(shape) - start), *types)
        args: dict[str, Argument] = {"quantization": quantization, "scales": scales, "zero_points": zero_points}
        integers = b.add(QUANTIZE, value.tensor.with_dtype(quantization.dtype), input=value, **args, rounds_last=True)
        return self._dequantized(integers, quantization, scales, zero_points), axes
