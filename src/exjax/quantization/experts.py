"""What a mixture of experts needs: its stacks as grouped linear layers, and its routers found."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from exjax.lowering.target import Target
from exjax.passes.patterns import op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax.quantization.sites import SMALLEST_HELD, Kind, Site, weight_origins
from exjax_ir.graph import Node, Value, is_tensor
from exjax_ir.program import InputKind, Program
from exjax_ir.traits import Trait
from exjax_ir.types import ScalarType, TensorType
from exjax_kernels.xla.linalg.grouped import GROUPED_LINEAR

_BATCHED = op("aten.bmm.default", "aten.matmul.default")


def group_batched_products(program: Program, target: Target) -> Program:
    """A batched product with a stack of weights, as Llama 4's experts are, is a grouped one whose groups are equal."""
    origins, parameters = weight_origins(program, target), set(program.inputs(InputKind.PARAMETER).values())

    def reads_a_stack(node: Node) -> bool:
        input, stack = (value.tensor.shape for value in node.inputs)
        is_stack = origins.get(node.inputs[1]) in parameters and node.output.tensor.is_floating
        return is_stack and len(input) == len(stack) == 3 and input[0] == stack[0] and math.prod(stack) >= SMALLEST_HELD  # type: ignore[operator]

    names = {node.name for node in program.graph.nodes if _BATCHED.matches(node) and reads_a_stack(node)}
    rules = Rules()

    @rules.on(_BATCHED)
    def group(b: Rewriter, node: Node) -> Value | None:
        return _grouped(b, node) if node.name in names and b.is_constant(node.inputs[1]) else None

    return rewrite(program, target, rules) if names else program


def _grouped(b: Rewriter, node: Node) -> Value:
    input, stack = node.inputs
    count, depth, width = stack.tensor.shape
    height = input.tensor.shape[1]
    size: Any = height
    if not isinstance(height, int):
        size = b.add("aten.sym_size.int", ScalarType("int", height), self=input, dim=1)
    integers = TensorType(np.dtype(np.int32), (count,))
    numbers = b.add("aten.arange.start", integers, start=1, end=count + 1, dtype=integers.dtype)
    ends = b.add("aten.mul.Tensor", integers, self=numbers, other=size)

    def shaped(*shape: Any) -> TensorType:
        return TensorType(input.tensor.dtype, shape)

    rows = b.add("aten.reshape.default", shaped(count * height, depth), self=input, shape=(-1, depth))
    weight = b.add_once("aten.transpose.int", shaped(count, width, depth), self=stack, dim0=1, dim1=2)
    result = b.add(GROUPED_LINEAR, shaped(count * height, width), input=rows, weight=weight, ends=ends)
    return b.add("aten.reshape.default", node.output.type, self=result, shape=(count, size, width))


def routers(program: Program, sites: Collection[Site]) -> list[Site]:
    """The layers whose scores decide which experts a token gets: a choice, such as `topk`, leads from them to a stack.

    The least error may swap a token's experts, and a router is a thousandth of their size.
    """
    stacks = [node for node in program.graph.nodes if node.has(Trait.GROUPED)]
    routed, scores = set[Value](), set[Value]()
    for node in reversed(program.graph.nodes):
        if node.has(Trait.GROUPED):
            routed.update(node.tensors)
        elif not node.has(Trait.PRODUCT, Trait.EINSUM, Trait.SIZE):
            is_routed = not routed.isdisjoint(node.outputs)
            if not scores.isdisjoint(node.outputs) or (is_routed and _chooses(node)):
                scores.update(node.tensors)
            if is_routed:
                routed.update(node.tensors)
    # A few models score some more experts than they hold, which do nothing.
    most: Any = 2 * max((node.args["weight"].tensor.shape[0] for node in stacks), default=0)  # type: ignore[type-var]
    layers = (site for site in sites if site.kind is Kind.LINEAR and site.node.output in scores)
    return [site for site in layers if site.node.output.tensor.shape[-1] <= most]


def _chooses(node: Node) -> bool:
    gives_positions = any(is_tensor(value) and value.tensor.dtype.kind in "iu" for value in node.outputs)
    return gives_positions and any(value.tensor.is_floating for value in node.tensors)
