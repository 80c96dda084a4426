"""The steps of an epilogue that take or give bytes, and the nodes that they serve. Each rounds where JAX does."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from exjax_ir.graph import Node, Value
from exjax_ir.quantization import DEQUANTIZE, QUANTIZE, Quantization
from exjax_ir.traits import Trait
from exjax_kernels.native.language.functions import larger, smaller, where
from exjax_kernels.native.language.values import Ints, Vector

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


def requantize(input: Vector, quantization: Quantization) -> Ints:
    """Quantizes what is not NaN, such as a scaled integer sum."""
    (low, high), zero_point = quantization.limits, quantization.zero_point
    steps = smaller(larger(input * (1 / quantization.scale), float(low - zero_point)), float(high - zero_point))
    return steps.rounded() + zero_point


def requantize_unsigned(input: Vector, quantization: Quantization) -> Ints:
    """The same, counted from the dtype's lowest value, for a store that saturates at zero. That is shorter."""
    (low, high), zero_point, lowest = quantization.limits, quantization.zero_point, quantization.widest_limits[0]
    steps = input * (1 / quantization.scale)
    steps = larger(steps, float(low - zero_point)) if low > lowest else steps
    return smaller(steps, float(high - zero_point)).rounded() + (zero_point - lowest)


def _quantize(input: Vector, quantization: Quantization, **_: Any) -> Ints:
    return where(input.is_nan(), 0, requantize(input, quantization))


def _dequantize(input: Ints, quantization: Quantization, **_: Any) -> Vector:
    return Vector.of(input - quantization.zero_point) * float(quantization.scale)


def _add(a: Ints, b: Ints, **args: float) -> Ints:
    of_a, of_b, of_sum = _of_a_sum(args, np.int32)
    return requantize(_dequantize(a, of_a) + _dequantize(b, of_b), of_sum)


def _of_a_sum(args: Mapping[str, Any], dtype: Any) -> Iterator[Quantization]:
    """PyTorch's op spells out those of its terms and of its result."""
    for name in "a", "b", "out":
        limits = int(args[f"{name}_quant_min"]), int(args[f"{name}_quant_max"])
        yield Quantization(
            dtype, limits=limits, scale=args[f"{name}_scale"], zero_point=int(args[f"{name}_zero_point"])
        )


ADD = "quantized_decomposed.add.default"
REQUANTIZE = "native.requantize"  # no node has this op: it is a layer's own last step
ON_BYTES: dict[str, Callable[..., Any]] = {
    QUANTIZE: _quantize,
    REQUANTIZE: requantize,
    DEQUANTIZE: _dequantize,
    ADD: _add,
}


def supports(node: Node) -> bool:
    """Whether the node is such a step, between float32 and bytes."""
    if node.op not in ON_BYTES or len(node.inputs) != len(node.tensors) or not node.has(Trait.POINTWISE):
        return False
    takes, gives = node.tensors[0].tensor.dtype, node.output.tensor.dtype
    if node.op == ADD:
        is_alike = {value.tensor.dtype for value in node.tensors} == {gives}
        return is_alike and gives in BYTES and all(map(_is_sound, _of_a_sum(node.args, gives)))
    floats = takes if node.op == QUANTIZE else gives
    return floats == np.float32 and _is_sound(node.args["quantization"])


def is_layer(node: Node) -> bool:
    """Whether a quantized linear layer or convolution takes bytes, with scales that a kernel can work with."""
    input, scale, zero_point, output = (node.args[name] for name in ("input", "scale", "zero_point", "output"))
    if input.tensor.dtype not in BYTES:
        return False
    if isinstance(scale, Value) and isinstance(zero_point, Value):
        shapes = (1,), (*input.tensor.shape[:-1], 1)
        takes = all(x.tensor.dtype == np.float32 and x.tensor.shape in shapes for x in (scale, zero_point))
    else:
        takes = _is_sound(Quantization(input.tensor.dtype, scale=scale, zero_point=zero_point))
    return takes and (output is None or _is_sound(output))


def _is_sound(quantization: Quantization) -> bool:
    """Whether it is of bytes, which hold its zero point and its limits, and has a scale of a usual size."""
    scale, zero_point = quantization.scale, quantization.zero_point
    if quantization.dtype not in BYTES or not isinstance(scale, int | float) or not isinstance(zero_point, int):
        return False
    (low, high), (lowest, highest) = quantization.limits, quantization.widest_limits
    return 1e-38 < scale < 1e36 and lowest <= zero_point <= highest and lowest <= low <= high <= highest
