"""Putting a file's integers and scales into an exported program, in the form that `exjax.quantize` writes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from exjax.backends import make_target
from exjax.frontends.gguf.formats import Quantized
from exjax.frontends.gguf.weights import Weight
from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.canonicalize.decompose import decompose
from exjax.passes.layers import as_layer
from exjax.passes.rewrite import Rewriter, constant_weights, with_graph
from exjax_ir.graph import Node, Value, map_args
from exjax_ir.program import InputKind, Program, map_methods
from exjax_ir.quantization import DEQUANTIZE
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.xla.quantized.narrow import ROUND

_INPUT_BITS, _INPUT_GROUP = 16, 32


def with_integers(program: Program, weights: Mapping[str, Weight]) -> Program:
    """`weights` are by the names of the parameters."""
    if not weights:
        return program
    target, arrays = make_target(None, "cpu"), dict[str, Any]()
    return map_methods(lambda method: _Writer(decompose(method, target), target, weights, arrays).write(), program)


class _Writer(Rewriter):
    """Copies one method. All methods share the `arrays` that it adds, by their names."""

    def __init__(self, program: Program, target: Target, weights: Mapping[str, Weight], arrays: dict[str, Any]) -> None:
        # Nested graphs get rewriters of their own, and stay as they are.
        super().__init__(lambda b, node: self.visit(node) if b is self else None, target, constant_weights(program))
        self.program, self.arrays = program, arrays
        self.stored = {value: weights[name] for name, value in program.weight_inputs.items() if name in weights}
        # A tied weight goes by its first name in every method.
        self.names = {weight: name for name, weight in reversed(list(weights.items()))}
        self.buffers: dict[str, Value] = {}

    def write(self) -> Program:
        """The integers are buffers, so that `to_jax` neither bakes them in nor offers them to be differentiated."""
        program = with_graph(self.program, self.copy(self.program.graph), self.new_weights, InputKind.BUFFER)
        return remove_dead_code(program, self.target)

    def visit(self, node: Node) -> Value | tuple[Value, ...] | None:
        if node.has(Trait.GROUPED) and (weight := self.stored.get(node.args["weight"])):
            return self.experts(node, weight)
        layer = as_layer(node) if node.has(Trait.PRODUCT) else None
        if layer and (weight := self.stored.get(layer.weight)) and layer.axis == weight.moves.transposes:
            (matrix,), input = self.parts(weight, layer.weight.tensor.dtype), layer.input
            if weight.moves.columns is not None:  # a block's columns must stay together, so the input's move instead
                input = self.columns(input, f"{self.names[weight]}_inputs", np.argsort(weight.moves.columns))
            args = {"input": self.rounded(input), "weight": self.there_and_back(matrix) if layer.axis else matrix}
            return self.add("aten.linear.default", node.output.type, **args, bias=layer.bias)
        if self.stored.keys().isdisjoint(node.inputs):
            return None
        return self.add_node(node.op, map_args(self.floats, node.args), node.types).outputs

    def experts(self, node: Node, weight: Weight) -> Value:
        """If the gate and up projections have different formats, each is a product of its own."""
        input, type, results = self.rounded(node.args["input"]), node.output.tensor, []
        for stack in self.parts(weight, node.args["weight"].tensor.dtype):
            part_type = type.with_shape((type.shape[0], stack.tensor.shape[1]))
            results.append(self.add(node.op, part_type, **{**node.args, "input": input, "weight": stack}))
        return self.joined(results, type)

    def floats(self, value: Value) -> Value:
        if not (weight := self.stored.get(value)):
            return value
        result = self.joined(self.parts(weight, value.tensor.dtype), value.tensor)
        if weight.moves.columns is not None:
            result = self.columns(result, f"{self.names[weight]}_columns", weight.moves.columns)
        return self.transpose(result) if weight.moves.transposes else result

    def parts(self, weight: Weight, dtype: np.dtype) -> list[Value]:
        name = self.names[weight]
        return [self.dequantized(part, f"{name}_{n}" if n else name, dtype) for n, part in enumerate(weight.quantized)]

    def dequantized(self, source: Quantized, name: str, dtype: np.dtype) -> Value:
        def table(table: Any, name: str) -> Value:
            return (
                self.dequantized(table, name, table.dtype) if isinstance(table, Quantized) else self.buffer(name, table)
            )

        args = {"input": self.buffer(f"{name}_int", source.integers), "scales": table(source.scales, f"{name}_scale")}
        if source.offsets is not None:
            args["offsets"] = table(source.offsets, f"{name}_offset")
        type = TensorType(dtype, source.quantization.unpacked_shape(source.integers.shape))
        return self.add(DEQUANTIZE, type, **args, quantization=source.quantization, dtype=dtype)

    def buffer(self, name: str, array: Any) -> Value:
        if name not in self.buffers:
            array = self.arrays.setdefault(name, array)
            self.buffers[name] = self.add_weight(name, TensorType(array.dtype, array.shape), array)
        return self.buffers[name]

    def rounded(self, input: Value) -> Value:
        """To 16 bits, which loses next to nothing, so that a kernel may multiply in integers."""
        if input.tensor.dtype != np.float32:
            return input
        return self.add_once(ROUND, input.type, self=input, bits=_INPUT_BITS, group_size=_INPUT_GROUP, dim=-1)

    def columns(self, value: Value, name: str, order: np.ndarray) -> Value:
        index = self.buffer(name, order.astype(np.int32))
        return self.add("aten.index_select.default", value.type, self=value, dim=value.tensor.rank - 1, index=index)

    def joined(self, values: list[Value], type: TensorType) -> Value:
        return self.add("aten.cat.default", type, tensors=tuple(values), dim=1) if len(values) > 1 else values[0]
