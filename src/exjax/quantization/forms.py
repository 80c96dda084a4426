"""The forms that a site can take, written as quantize and dequantize nodes around the float op."""

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.layers import TRANSPOSED_CONVOLUTION, TRANSPOSED_STACK, LayerOperands
from exjax.passes.rewrite import Rewriter, constant_weights, with_graph
from exjax.quantization.rounding import GROUP_SIZE
from exjax.quantization.sites import Kind, Rows, Site
from exjax.quantization.weights import Weights
from exjax_ir.graph import Node, Value, map_args
from exjax_ir.program import InputKind, Program
from exjax_ir.quantization import DEQUANTIZE, QUANTIZE, Quantization
from exjax_ir.types import TensorType
from exjax_kernels.xla.quantized.narrow import ROUND

# Sixteen bits lose next to nothing to an outlier, so their groups can be longer, which is faster.
_LONG_GROUP = 64


class Form(enum.StrEnum):
    """Of the forms that one scheme allows, the safer come later."""

    STATIC = "int8"
    DYNAMIC = "int8-dynamic"
    WEIGHTS = "int8-weights"
    INT4 = "int4-weights"
    FLOAT = "float"


def bits_of(site: Site, rows: Rows, form: Form) -> int:
    """In 4 bits the channels come first, and only a layer's weight can be brought back from that order."""
    is_layer = site.layer or TRANSPOSED_CONVOLUTION.matches(site.node)
    return 4 if form is Form.INT4 and (is_layer or not rows.axis) else 8


def _is_transposed(stack: Value) -> bool:
    """Whether the model holds these N × K matrices as K × N."""
    found = TRANSPOSED_STACK.match(stack)
    return found is not None and not _is_transposed(found["stack"])


class FormWriter(Rewriter):
    """Copies a program, with each site of `forms` in its form.

    For the static forms, `ranges` has those of the activations, and `drifts` what to take from each layer's result.
    """

    def __init__(
        self,
        program: Program,
        target: Target,
        weights: Weights,
        forms: Mapping[Site, Form],
        ranges: Mapping[Value, Quantization],
        drifts: Mapping[Site, np.ndarray] = {},
    ) -> None:
        # Nested graphs get rewriters of their own, and stay as they are.
        super().__init__(lambda b, node: self.visit(node) if b is self else None, target, constant_weights(program))
        self.program, self.floats, self.forms, self.ranges = program, weights, forms, ranges
        self.drifts = drifts
        self.sites = {site.node.name: site for site in forms}
        self._results = {
            site.result.name: site.result for site, form in forms.items() if site.result and form is Form.STATIC
        }
        self._made: dict[Any, Any] = {}

    def write(self) -> Program:
        """The integers are buffers, so that `to_jax` neither bakes them in nor offers them to be differentiated."""
        program = with_graph(self.program, self.copy(self.program.graph), self.new_weights, InputKind.BUFFER)
        return remove_dead_code(program, self.target)

    def visit(self, node: Node) -> tuple[Value, ...] | None:
        site, result = self.sites.get(node.name), self._results.get(node.name)
        if site is None and result is None:
            return None
        outputs = self.in_form(site, node, self.forms[site]) if site else self.append(node).outputs
        return (self.static(outputs[0], self.ranges[result]),) if result else outputs

    def in_form(self, site: Site, node: Node, form: Form) -> tuple[Value, ...]:
        """`node` is the site's, with arguments from the new graph."""
        current = dict(zip(site.node.inputs, node.inputs))
        if form is Form.FLOAT:
            return self.append(node).outputs
        if site.layer:
            return (self._layer(site, site.layer, node, form),)
        if site.kind is Kind.WEIGHTLESS:
            current |= {value: self.static(current[value], self.ranges[value]) for value in site.inputs}
        else:
            current |= {value: self._input(site, current[value], form) for value in site.inputs}
            current |= {value: self._dequantized(site, value, form) for value in site.weights}
        return self.add_node(node.op, map_args(current.__getitem__, site.node.args), node.types).outputs

    def _input(self, site: Site, input: Value, form: Form) -> Value:
        if form is Form.STATIC:
            return self.static(input, self.ranges[site.inputs[0]])
        if form is Form.DYNAMIC:
            return self._rounded(input, 8, GROUP_SIZE)
        if input.tensor.dtype != np.float32:
            return input
        group_size = GROUP_SIZE if form is Form.INT4 else _LONG_GROUP
        return self._rounded(input, 16, group_size, dim=1 if site.kind is Kind.CONVOLUTION else -1)

    def _layer(self, site: Site, layer: LayerOperands, node: Node, form: Form) -> Value:
        current = dict(zip(site.node.inputs, node.inputs))
        input, bias = self._input(site, current[layer.input], form), layer.bias and current[layer.bias]
        bias = self._bias(layer, bias, self.drifts.get(site) if form is Form.STATIC else None)
        weight = self._dequantized(site, layer.weight, form)
        if site.kind is Kind.LINEAR:
            weight = self.there_and_back(weight) if layer.axis else weight
            return self.add("aten.linear.default", node.output.type, input=input, weight=weight, bias=bias)
        return self.add(node.op, node.output.type, **{**node.args, "input": input, "weight": weight, "bias": bias})

    def _bias(self, layer: LayerOperands, bias: Value | None, drift: np.ndarray | None) -> Value | None:
        """One that is computed from weights becomes a buffer: the float weight would otherwise stay in the program."""
        if layer.bias and layer.bias.node and layer.bias in self.floats.origins:
            values = self.floats.floats(layer.bias)
            return self._buffer(
                layer.weight, "bias", values if drift is None else (values - drift).astype(values.dtype)
            )
        if drift is None:
            return bias
        correction = self._buffer(layer.weight, "correction", (-drift).astype(layer.weight.tensor.dtype))
        return self.add("aten.add.Tensor", bias.type, self=bias, other=correction) if bias else correction

    def static(self, value: Value, quantization: Quantization) -> Value:
        if (value, quantization) not in self._made:
            type = value.tensor
            integers = self.add(QUANTIZE, type.with_dtype(quantization.dtype), input=value, quantization=quantization)
            result = self.add(DEQUANTIZE, type, input=integers, quantization=quantization, dtype=type.dtype)
            self._made[value, quantization] = self._made[result, quantization] = result
        return self._made[value, quantization]

    def _rounded(self, value: Value, bits: int, group_size: int, dim: int = -1) -> Value:
        return self.add_once(ROUND, value.type, self=value, bits=bits, group_size=group_size, dim=dim)

    def _buffer(self, weight: Value, suffix: str, array: np.ndarray) -> Value:
        name = self.floats.store.name(array, f"{self.floats.origins[weight].name}_{suffix}")
        if name not in self._made:
            self._made[name] = self.add_weight(name, TensorType(array.dtype, array.shape), array)
        return self._made[name]

    def _dequantized(self, site: Site, weight: Value, form: Form) -> Value:
        """A matrix comes back with its channels first. Every use of a tied weight shares its integers and tables."""
        rows = site.rows(weight)
        integers, quantization, scales, zero_points = self.floats.rounded(rows, bits_of(site, rows, form))
        args = {
            "input": self._buffer(weight, "int", integers),
            "scales": self._buffer(weight, "scale", scales),
            "zero_points": None if zero_points is None else self._buffer(weight, "zero_point", zero_points),
        }
        type = weight.tensor.with_shape(quantization.unpacked_shape(integers.shape))
        result = self.add(DEQUANTIZE, type, **args, quantization=quantization, dtype=type.dtype)
        if type.rank == weight.tensor.rank:
            return self.there_and_back(result) if rows.is_stack and _is_transposed(weight) else result
        first, second, *window = weight.tensor.shape
        if rows.axis == 0:
            return self.reshape(result, weight.tensor.shape)
        return self.transpose(self.reshape(result, (second, first, *window)))
