"""Finding dims of dynamic inputs that cannot vary, since the file marks only whole tensors as dynamic."""

from collections import Counter
from collections.abc import Mapping, Sequence

from exjax.lowering.infer import infer_types
from exjax_ir.errors import ExjaxError
from exjax_ir.graph import Node, Value, map_args
from exjax_ir.program import Program
from exjax_ir.shape.manager import SymbolicDimManager
from exjax_ir.shape.sizes import Expr, Size, substitute, symbols_of
from exjax_ir.types import TensorType, Type

# Tracing takes time, and an input's features meet their first weight early.
_NODES_FOLLOWED = 16


def fixed_sizes(program: Program) -> set[str]:
    """The symbols that a static operand holds at their bounds: the export would have refused to let them vary.

    The kernels tell how dims pass through the first nodes. A size that is missed here fails when the program is traced.
    """
    sizes = SymbolicDimManager.of(program)
    bounds = {name: upper for name, (_, upper) in program.constraints.ranges.items() if upper}
    followed = {value: value.type for value in program.user_inputs.values() if isinstance(value.type, TensorType)}
    visits = Counter[str]()
    for node in program.graph.nodes if bounds else ():
        if node.subgraphs or node.inputs != node.tensors:
            continue
        types = {value: followed.get(value, value.tensor) for value in node.tensors}
        types = {value: type.with_shape(map(sizes.simplify, type.shape)) for value, type in types.items()}
        dynamic = [type for type in types.values() if not type.is_static]
        names = {name for type in dynamic for size in type.shape for name in symbols_of(size)}
        if not names <= bounds.keys() or all(visits[name] >= _NODES_FOLLOWED for name in names):
            continue
        visits.update(names)
        results = _results(node, types, {})
        if results is None and len(dynamic) == 1 < len(types):
            fixed = {name: bounds[name] for name in _held(node, types, {name: bounds[name] for name in sorted(names)})}
            for name, bound in fixed.items():
                sizes.map_equal(sizes.named(name), sizes.constant(bound))
            results = _results(node, types, fixed)
        for value, type in zip(node.outputs, results or ()):
            if isinstance(type, TensorType) and all(not isinstance(size, Expr) or size.name for size in type.shape):
                followed[value] = type
    return {name for name in bounds if not sizes.named(name).is_dynamic}


def _held(node: Node, types: Mapping[Value, TensorType], bounds: Mapping[str, int]) -> list[str]:
    """The symbols that fit at their bound, and on neither side of it. A size of 1 proves nothing, as it broadcasts."""

    def fits(**moved: int) -> bool:
        return _results(node, types, {**bounds, **moved}) is not None

    held = [
        n for n, bound in bounds.items() if not any(fits(**{n: size}) for size in (bound + 1, bound - 1) if size > 1)
    ]
    return held if held and fits() else []


def _results(node: Node, types: Mapping[Value, TensorType], sizes: Mapping[str, Size]) -> Sequence[Type] | None:
    def operand(value: Value) -> Value:
        return Value(value.name, types[value].with_shape(substitute(size, sizes) for size in types[value].shape))

    try:
        return infer_types(node.op, map_args(operand, node.args))
    except ExjaxError:  # reading never needs a kernel, nor one that takes symbolic sizes
        return None
