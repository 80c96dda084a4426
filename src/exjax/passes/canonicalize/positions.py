"""Keep on the device a position that `.item()` reads, as in `cache[:, at : at + n]`, so that no new one compiles.

The number stays on the host if anything else needs it, as a size does.
"""

from dataclasses import replace

import numpy as np

from exjax.lowering.target import Target
from exjax.passes.patterns import op
from exjax.passes.rewrite import Replacement, Rewriter, with_graph
from exjax_ir.graph import Argument, Graph, Node, Value, stated, values_in
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_ir.types import ScalarType, TensorType

_ON_TENSORS = {
    **{f"operator.{name}": f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")},
    "operator.mod": "aten.remainder.Tensor",
    "operator.and_": "aten.bitwise_and.Tensor",
    "operator.or_": "aten.bitwise_or.Tensor",
    "operator.min": "aten.minimum.default",
    "operator.max": "aten.maximum.default",
}
_SLICES = ("aten.slice.Tensor", "aten.slice_copy.Tensor", "aten.slice_scatter.default")
_RANGES = ("aten.sym_constrain_range.default", "aten.sym_constrain_range_for_size.default")
# The arguments of each op that may be positions on the device.
_POSITIONS = {
    **dict.fromkeys(_SLICES, ("start", "end")),
    **dict.fromkeys(_RANGES, ("size",)),
    **dict.fromkeys(("aten.select.int", "aten.select_copy.int", "aten.select_scatter.default"), ("index",)),
    **dict.fromkeys(("aten.narrow.default", "aten.narrow_copy.default"), ("start",)),
    "aten._assert_scalar.default": ("self",),
}
_SUM = op("operator.add").named("sum")
_INDEX, _FLAG = TensorType(np.dtype("int64"), ()), TensorType(np.dtype("bool"), ())


def keep_positions_on_device(program: Program, target: Target) -> Program:
    if not (moved := _movable(program.graph, target)):
        return program
    tensors: dict[Value, Value] = {}

    def rule(b: Rewriter, node: Node) -> Replacement:
        if b is not rewriter or node.name not in moved:
            return None

        def tensor(number: Argument) -> Value:
            if isinstance(number, Value) and number in tensors:
                return tensors[number]
            is_flag = isinstance(number, bool) or getattr(getattr(number, "type", None), "kind", "") == "bool"
            type = _FLAG if is_flag else _INDEX
            return b.add("aten.scalar_tensor.default", type, s=number, dtype=type.dtype)

        if node.has(Trait.ITEM):
            source = node.args["self"]
            single = b.add("aten.reshape.default", source.tensor.with_shape(()), self=source, shape=())
            tensors[node.output] = b.cast(single, _INDEX.dtype)
        elif node.op in _ON_TENSORS:
            first, second = map(tensor, node.args.values())
            type = _FLAG if node.output.type.kind == "bool" else _INDEX  # type: ignore[union-attr]
            tensors[node.output] = b.add(_ON_TENSORS[node.op], type, self=first, other=second)
        else:
            return _use(b, node, tensor(node.args[_positions(node)[0]]))
        return None  # the number stays, for the removal of dead code

    rewriter = Rewriter(rule, target, {})
    return with_graph(program, rewriter.copy(program.graph))


def _positions(node: Node) -> tuple[str, ...]:
    return ("start_pos",) if node.has(Trait.CACHE) else _POSITIONS.get(node.op, ())


def _movable(graph: Graph, target: Target) -> set[str]:
    """The names of the items that are only used as positions, and of the nodes that use them."""
    has_cache = any(node.has(Trait.CACHE) for node in graph.nodes)
    items: dict[Value, frozenset[Node]] = {}
    needed: set[Node] = set()
    for node in graph.nodes:
        if node.has(Trait.ITEM) and node.outputs and node.args["self"].tensor.dtype.kind in "iu":
            items[node.output] = frozenset([node])
        elif used := frozenset().union(*(items.get(value, ()) for value in node.inputs)):
            others = values_in(tuple(argument for name, argument in node.args.items() if name not in _positions(node)))
            is_host_slice = node.op in _SLICES and not _is_movable_slice(node, has_cache, items)
            if node.op in _ON_TENSORS and all(map(_is_whole, node.args.values())):
                items[node.output] = used
            elif is_host_slice or target.is_overridden(node) or any(value in items for value in others):
                needed |= used
    needed.update(item for value in values_in(graph.outputs) for item in items.get(value, ()))
    movable = {value for value, sources in items.items() if sources - needed}
    users = (node for node in graph.nodes if any(node.args[name] in movable for name in _positions(node)[:1]))
    return {node.name for node in (*users, *(value.node for value in movable)) if node}


def _is_whole(number: Argument) -> bool:
    if isinstance(number, Value):
        return isinstance(number.type, ScalarType) and number.type.kind != "float"
    return isinstance(number, int)


def _length(node: Node) -> Argument:
    """Of a slice: what its end adds to its start, or else what the graph states."""
    terms = list(found["sum"].args.values()) if (found := _SUM.match(node.args["end"])) else []
    if node.args["start"] in terms:
        return terms[terms[0] is node.args["start"]]
    size = _stated_length(node)
    return size if isinstance(size, int) else None


def _stated_length(node: Node) -> Argument:
    return node.args.get("src", node.output).tensor.shape[node.args["dim"]]


def _is_movable_slice(node: Node, has_cache: bool, items: dict[Value, frozenset[Node]]) -> bool:
    """A slice that may run past the end is shorter then. A position in a cache may not, whatever its file states."""
    if node.args["start"] not in items:
        return False
    length = _length(node)
    if node.args["step"] != 1 or length is None or length in items:
        return False
    return has_cache or _stated_length(node) == stated(length)


def _use(b: Rewriter, node: Node, position: Value) -> Replacement:
    args = node.args
    if node.has(Trait.CACHE):
        return b.append(replace(node, args={**args, "start_pos": position})).outputs
    if node.op in _RANGES:
        for relation, bound in (("ge", args["min"]), ("le", args["max"])):
            if bound is not None:
                inside = b.add(f"aten.{relation}.Scalar", _FLAG, self=position, other=bound)
                message = f"a number from .item() is outside the range from {args['min']} to {args['max']}"
                b.add_node("aten._assert_async.msg", {"self": inside, "assert_msg": message}, [])
        return ()
    if "assert_msg" in args:
        return b.add_node("aten._assert_async.msg", {"self": position, "assert_msg": args["assert_msg"]}, []).outputs
    whole, dim = args["self"], args["dim"] % args["self"].tensor.rank
    if "index" in args:
        indices = (*[None] * dim, position)
    elif "src" in args:
        type = _INDEX.with_shape([_stated_length(node)])  # type: ignore[list-item]
        steps = b.add("aten.arange.default", type, end=_length(node), dtype=type.dtype)
        indices = (*[None] * dim, b.add("aten.add.Tensor", type, self=steps, other=position))
    else:
        length = args["length"] if "length" in args else _length(node)
        return b.add("aten.narrow.Tensor", node.output.type, self=whole, dim=dim, start=position, length=length)
    if "src" in args:
        values = b.cast(args["src"], whole.tensor.dtype)
        return b.add("aten.index_put.default", node.output.type, self=whole, indices=indices, values=values)
    return b.add("aten.index.Tensor", node.output.type, self=whole, indices=indices)
