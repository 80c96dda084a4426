"""Bring attention to one op, `exjax.attention`, with its masks taken apart so that no square one is made."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from exjax.lowering.target import Target
from exjax.passes.attention import spelled
from exjax.passes.attention.call import Call, attend
from exjax.passes.attention.conditions import Condition, Known
from exjax.passes.attention.elements import Scores
from exjax.passes.attention.masks import Added, Flags
from exjax.passes.attention.reading import Reader
from exjax.passes.attention.weights import SOFTMAXES
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.patterns import op
from exjax.passes.rewrite import Rewriter, Rules, foldable_weights, relink, rewrite, with_graph
from exjax_ir.graph import Graph, Node, Source, Value
from exjax_ir.program import InputKind, Program
from exjax_ir.shape.sizes import Size
from exjax_kernels.dtypes import compute_type

_SDPA = "aten.scaled_dot_product_attention.default"


def unify_attention(program: Program, target: Target) -> Program:
    if not any(node.op in (_SDPA, *SOFTMAXES) for node in program.graph.walk()):
        return program
    rules, askers, bands = Rules(), dict[Node, set[Scores]](), dict[Value, Known]()
    constants = _constants(program, target)

    def reader_for(b: Rewriter, shape: tuple[Size, ...]) -> Reader:
        return Reader(Scores(b, shape, askers), constants, bands)

    @rules.on(op(_SDPA).where(_has_heads))
    def whole(b: Rewriter, node: Node) -> Value | None:
        if b.target.may_be_overridden(node):
            return None
        reader = reader_for(b, (*node.args["query"].tensor.shape[:3], node.args["key"].tensor.shape[2]))
        return attend(reader, _call_of(node, reader.scores), node.output.tensor)

    @rules.on(*spelled.PRODUCTS)
    def spelled_out(b: Rewriter, node: Node, left: Value, right: Value) -> Value | None:
        return spelled.gather(partial(reader_for, b), b, node, left, right)

    # The rules count the uses of the scores, and dead nodes must not add to them.
    program = rewrite(remove_dead_code(program, target), target, rules)
    shared = {node for node, layers in askers.items() if len(layers) > 1}
    return remove_dead_code(with_graph(program, _hoisted(program.graph, shared)), target)


def _constants(program: Program, target: Target) -> dict[Value, Any]:
    """In training, each call brings the parameters and the buffers."""
    tensors = program.inputs(InputKind.CONSTANT_TENSOR).items()
    own = {value: program.weights[name] for name, value in tensors if name not in program.written_buffers}
    return own | foldable_weights(program, target)


def _has_heads(node: Node) -> bool:
    """Whether all operands have four dims, none is broadcast, and its numbers are known."""
    query, key, value, result = (x.tensor.shape for x in (*node.tensors[:3], node.output))
    if {len(query), len(key), len(value)} != {4} or len(node.inputs) != len(node.tensors):
        return False
    is_broadcast = query[:2] != result[:2] or (1 in (key[0], value[0]) and query[0] != 1) or key[1] != value[1]
    return not is_broadcast and (node.args["scale"] is not None or isinstance(query[3], int))


def _call_of(node: Node, scores: Scores) -> Call:
    query, key, value, mask, scale = (node.args[name] for name in ("query", "key", "value", "attn_mask", "scale"))
    scale = max(query.tensor.shape[3], 1) ** -0.5 if scale is None else scale
    call = Call(query, key, value, float(scale), safe=True, dropout_p=node.args["dropout_p"])
    if node.args["is_causal"]:
        call.seen = Condition(right=0)
    if mask is not None:
        element, dtype = scores.of(mask), compute_type(query.tensor.dtype)
        call.masks = [Flags(element, seen=True) if mask.tensor.dtype == bool else Added(element, dtype)]
    return call


def _hoisted(graph: Graph, shared: set[Node]) -> Graph:
    """Each shared node follows its last operand, in that one's module. So the first layer stays like the rest."""
    places = {node: index for index, node in enumerate(graph.nodes)}
    followers: dict[int, list[Node]] = defaultdict(list)
    stand_ins: dict[Value, Value] = {}
    for node in filter(shared.__contains__, graph.nodes):
        after = max((places[value.node] for value in node.inputs if value.node), default=-1)
        places[node] = after
        followers[after].append(replace(node, source=graph.nodes[after].source if after >= 0 else Source()))
        stand_ins.update(zip(node.outputs, followers[after][-1].outputs))
    nodes = list(followers[-1])
    for index, node in enumerate(graph.nodes):
        nodes += [] if node in shared else [node, *followers[index]]
    return relink(graph.inputs, nodes, graph.outputs, stand_ins) if stand_ins else graph
