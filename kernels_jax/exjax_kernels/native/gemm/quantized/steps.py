"""The steps of an epilogue that take or give bytes, and the nodes that they serve. Each rounds where JAX does."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from exjax_ir.graph import Node, Value
from exjax_ir.quantization import Quantization
from exjax_kernels.native.language.functions import larger, smaller, where
from exjax_kernels.native.language.values import Ints, Vector

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


def _requantize(x: Vector, scale: float, zero_point: float, quant_min: float, quant_max: float) -> Ints:
    """Quantizes what is not NaN, such as a scaled integer sum."""
    steps = smaller(larger(x * (1 / scale), quant_min - zero_point), quant_max - zero_point)
    return steps.rounded() + int(zero_point)


def requantize(input: Vector, quantization: Quantization) -> Ints:
    return _requantize(input, quantization.scale, quantization.zero_point, *quantization.limits)


def requantize_unsigned(input: Vector, quantization: Quantization) -> Ints:
    """The same, counted from the dtype's lowest value, for a store that saturates at zero. That is shorter."""
    (low, high), zero_point, lowest = quantization.limits, quantization.zero_point, quantization.widest_limits[0]
    steps = input * (1 / quantization.scale)
    steps = larger(steps, float(low - zero_point)) if low > lowest else steps
    return smaller(steps, float(high - zero_point)).rounded() + (zero_point - lowest)


def _quantize(input: Vector, scale: float, zero_point: float, quant_min: float, quant_max: float, **_: Any) -> Ints:
    return where(input.is_nan(), 0, _requantize(input, scale, zero_point, quant_min, quant_max))


def _dequantize(input: Ints, scale: float, zero_point: float, **_: Any) -> Vector:
    return Vector.of(input - int(zero_point)) * scale


def _add(a: Ints, b: Ints, **grids: float) -> Ints:
    total = _dequantize(a, *_grid(grids, "a_")[:2]) + _dequantize(b, *_grid(grids, "b_")[:2])
    return _requantize(total, *_grid(grids, "out_"))


QUANTIZE, DEQUANTIZE, ADD = (
    f"quantized_decomposed.{name}.default" for name in ("quantize_per_tensor", "dequantize_per_tensor", "add")
)
REQUANTIZE = "native.requantize"  # no node has this op: it is a layer's own last step
ON_BYTES: dict[str, Callable[..., Any]] = {
    QUANTIZE: _quantize,
    REQUANTIZE: requantize,
    DEQUANTIZE: _dequantize,
    ADD: _add,
}


def supports(node: Node) -> bool:
    """Whether the node is such a step, between float32 and bytes."""
    if node.op not in ON_BYTES or len(node.inputs) != len(node.tensors):
        return False
    takes, gives = node.tensors[0].tensor.dtype, node.output.tensor.dtype
    if node.op == ADD:
        is_alike = {value.tensor.dtype for value in node.tensors} == {gives}
        return is_alike and all(_is_grid(*_grid(node.args, prefix), gives) for prefix in ("a_", "b_", "out_"))
    floats, bytes = (takes, gives) if node.op == QUANTIZE else (gives, takes)
    return floats == np.float32 and _is_grid(*_grid(node.args), bytes)


def is_layer(node: Node) -> bool:
    """Whether a quantized linear layer or convolution takes bytes, on grids that a kernel can work with."""
    input, scale, zero_point, output = (node.args[name] for name in ("input", "scale", "zero_point", "output"))
    dtype = input.tensor.dtype
    if isinstance(scale, Value) and isinstance(zero_point, Value):
        shapes = (1,), (*input.tensor.shape[:-1], 1)
        takes = dtype in BYTES and all(
            x.tensor.dtype == np.float32 and x.tensor.shape in shapes for x in (scale, zero_point)
        )
    else:
        takes = _is_grid(scale, zero_point, 0, 0, dtype)
    return takes and (output is None or _is_grid(*output))


def _is_grid(scale: Any, zero_point: Any, quant_min: Any, quant_max: Any, dtype: Any) -> bool:
    """Whether these are constants, and sound ones for a kind of byte."""
    is_whole = all(isinstance(x, int) for x in (zero_point, quant_min, quant_max))
    if dtype not in BYTES or not is_whole or not isinstance(scale, int | float):
        return False
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return 1e-38 < scale < 1e36 and low <= zero_point <= high and low <= quant_min <= quant_max <= high


def _grid(args: Mapping[str, Any], prefix: str = "") -> tuple[Any, Any, Any, Any]:
    scale, zero_point, low, high = (args[prefix + name] for name in ("scale", "zero_point", "quant_min", "quant_max"))
    return scale, zero_point, low, high
