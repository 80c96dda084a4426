"""Weights that torchao has wrapped in tensor subclasses, or packed in a layout that only its machine's torch knows."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from exjax.frontends import torch_private
from exjax.lowering.target import Target
from exjax.passes.rewrite import Rewriter, with_graph
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Node, Value
from exjax_ir.program import InputKind, Program
from exjax_ir.quantization import DEQUANTIZE, Quantization, pack_int4, unpack
from exjax_ir.types import TensorType

_INT4_PRODUCTS = ("aten._weight_int4pack_mm_for_cpu.default", "aten._weight_int4pack_mm.default")


def with_plain_tensors(exported: Any) -> Any:
    """torch opens the subclasses when it decomposes, also if it is to decompose no op."""
    if not _subclasses(exported):
        return exported
    name, tensor = next(iter(_subclasses(exported).items()))
    try:
        plain = exported.run_decompositions({})
    except Exception as error:
        raise UnsupportedError(f"torch cannot open {name!r}, which is a {type(tensor).__name__}: {error}") from error
    for name, tensor in _subclasses(plain).items():
        raise UnsupportedError(f"{name!r} is a {type(tensor).__name__}; export the model with plain tensors")
    return plain


def _subclasses(exported: Any) -> dict[str, Any]:
    tensors = exported.state_dict | exported.constants
    return {name: tensor for name, tensor in tensors.items() if hasattr(tensor, "__tensor_flatten__")}


def open_int4_products(program: Program, tensors: Mapping[str, Any]) -> Program:
    """Their weights are (integer − 8) · scale + offset, with a scale and an offset for each group of a row."""
    if not any(node.op in _INT4_PRODUCTS for node in program.graph.nodes):
        return program
    names = {v: name for name, v in program.inputs(*InputKind).items() if name in tensors}
    layout = cache(_layout)

    def rule(b: Rewriter, node: Node) -> Value | None:
        if node.op not in _INT4_PRODUCTS or node.args["mat2"] not in names:
            return None
        call = b.call_operator
        x, size, tables = b.cast(node.args["self"], np.float32), node.args["qGroupSize"], node.args["qScaleAndZeros"]
        opaque, (groups, rows, _) = tensors[name := names[node.args["mat2"]]], tables.tensor.shape
        items = np.empty(rows * groups * size, np.int8)
        items[layout(rows, groups * size, opaque.shape, opaque.device)] = _nibbles(opaque)
        packed = pack_int4(items.reshape(rows, -1))
        pairs = b.add_weight(f"{name}.rows", TensorType(packed.dtype, packed.shape), packed)
        by_row = call("aten.permute.default", [b.cast(tables, np.float32), (2, 1, 0)])
        scales, offsets = (call("aten.select.int", [by_row, 0, part]) for part in (0, 1))
        int4 = Quantization(items.dtype, bits=4).with_tables((1, size), scales.tensor, None)
        type = scales.tensor.with_shape((rows, groups * size))
        weight = b.add(DEQUANTIZE, type, input=pairs, quantization=int4, dtype=type.dtype, scales=scales)
        sums = call("aten.sum.dim_IntList", [call("aten.unflatten.int", [x, 1, (groups, size)]), (2,)])
        total = call("aten.add.Tensor", [call("aten.linear.default", pair) for pair in ([x, weight], [sums, offsets])])
        return b.cast(total, node.output.tensor.dtype)

    rewriter = Rewriter(rule, Target(), {})
    opened = with_graph(program, rewriter.copy(program.graph), rewriter.new_weights)
    used = {value for node in opened.graph.nodes for value in node.inputs}
    dropped = {node.args["mat2"] for node in program.graph.nodes if node.op in _INT4_PRODUCTS} - used
    return with_graph(opened, replace(opened.graph, inputs=tuple(v for v in opened.graph.inputs if v not in dropped)))


def _nibbles(packed: Any) -> np.ndarray:
    return unpack(packed.detach().cpu().contiguous().numpy().view(np.uint8), 4).reshape(-1)


def _layout(rows: int, columns: int, shape: tuple[int, ...], device: Any) -> np.ndarray:
    """The element that each packed nibble holds. It depends on the processor, so torch packs the elements' numbers."""
    import torch

    numbers = torch.arange(rows * columns, device=device).view(rows, columns)
    found = np.zeros(rows * columns, np.int64)
    for shift in range(0, math.ceil(math.log2(rows * columns)), 4):
        digits = (numbers >> shift) & 15
        if device.type == "cpu":
            packed = torch_private.pack_int4_for_cpu(digits.int(), 1)
        else:
            pairs = torch.from_numpy(pack_int4((digits - 8).to("cpu", torch.int8).numpy())).to(device)
            packed = torch_private.pack_int4(pairs, 2 * shape[-1])
        found |= (_nibbles(packed).astype(np.int64) + 8) << shift
    return found
