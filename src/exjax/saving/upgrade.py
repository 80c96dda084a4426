"""Nodes as earlier versions wrote them.

Up to 3 they had no `Quantization`, up to 4 none of GGUF's tables, and up to 5 no argument of attention after `safe`.
"""

from typing import Any

import numpy as np

from exjax_ir.graph import Value
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.op_def import op_def
from exjax_ir.quantization import DEQUANTIZE, Quantization
from exjax_ir.schema import REQUIRED
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType

_FLOAT32 = np.dtype(np.float32)


def upgraded(b: GraphBuilder, op: str, args: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Today's op and arguments for the node. Nodes that it needs before it are added to `b`."""
    if op in (DEQUANTIZE, "exjax.narrow_linear"):
        later = ["offsets"] if op == DEQUANTIZE else ["offsets", "table_quantization", "super_scales", "super_offsets"]
        args = dict.fromkeys(later) | args
    if op == "exjax.attention" and (schema := op_def(op).schema):
        return op, {name: p.default for name, p in schema.parameters.items() if p.default is not REQUIRED} | args
    if op_def(op).has(Trait.QUANTIZED) and isinstance(args.get("output"), tuple):
        scale, zero_point, *limits, dtype = args["output"]
        return op, args | {"output": Quantization(dtype, limits=tuple(limits), scale=scale, zero_point=zero_point)}
    if op == "exjax.narrow_linear" and "quantization" not in args:
        return op, args | {"quantization": _quantization(**args)}
    if op in ("exjax.narrow_layer", "exjax.byte_layer"):
        is_convolution = any(node.has(Trait.CONVOLUTION) for node in args["graph"].nodes)
        return "exjax.convolution" if is_convolution else "exjax.linear", args
    if op == "exjax.narrow_filter":
        return "aten.reshape.default", {"self": _dequantized(b, args), "shape": args["shape"]}
    if op == "exjax.narrow_embedding":
        defaults = {"padding_idx": -1, "scale_grad_by_freq": False, "sparse": False}
        return "aten.embedding.default", {"weight": _dequantized(b, args), "indices": args["indices"], **defaults}
    return op, args


def _quantization(weight: Value, scales: Value | None, zero_points: Value | None, **_: Any) -> Quantization:
    """A matrix of uint8 held two int4 in each byte."""
    dtype = weight.tensor.dtype
    integers = Quantization(np.dtype(np.int8), 4) if dtype == np.uint8 else Quantization(dtype)
    if scales is None:
        return integers
    depth, groups = integers.unpacked_shape(weight.tensor.shape)[1], scales.tensor.shape[1]
    block = 1, None if groups == 1 else depth // groups
    return integers.with_tables(block, scales.tensor, zero_points and zero_points.tensor)


def _dequantized(b: GraphBuilder, args: dict[str, Any]) -> Value:
    weight, quantization = args["weight"], _quantization(**args)
    type = TensorType(_FLOAT32, quantization.unpacked_shape(weight.tensor.shape))
    tables = {name: args[name] for name in ("scales", "zero_points")}
    return b.add(DEQUANTIZE, type, input=weight, quantization=quantization, dtype=_FLOAT32, **tables)
