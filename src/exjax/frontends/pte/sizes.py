"""Finding dims of dynamic inputs that cannot vary, since the file marks only whole tensors as dynamic."""

import itertools
from collections.abc import Sequence

from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_ir.shape.sizes import Expr, Size
from exjax_ir.traits import Trait

_KEEP_SHAPE = ("aten.native_layer_norm.default", "aten._softmax.default", "aten._log_softmax.default")


def fixed_sizes(program: Program) -> set[str]:
    """The symbols that meet a static size in a broadcast or a layer: the export would have refused to let them vary.

    Dims are followed only through common ops. A size that is missed here fails when the program is traced.
    """
    fixed: set[str] = set()
    shapes: dict[Value, Sequence[Size]] = {}

    def shape(value: Value) -> Sequence[Size]:
        return shapes.get(value, value.tensor.shape)

    def meet(*sizes: Size) -> Size:
        names = [size.name for size in sizes if isinstance(size, Expr) and size.name in program.constraints.ranges]
        if static := [size for size in sizes if isinstance(size, int) and size != 1]:
            fixed.update(filter(None, names))
            return static[0]
        return Expr("symbol", (names[0],)) if names else next((size for size in sizes if size != 1), 1)

    def result(node: Node) -> Sequence[Size] | None:
        match node.op, node.args:
            case "aten.linear.default", {"input": input, "weight": weight}:
                meet(shape(input)[-1], shape(weight)[-1])
                return (*shape(input)[:-1], *shape(weight)[:-1])
            case ("aten.mm.default", {"self": a, "mat2": b}) | ("aten.addmm.default", {"mat1": a, "mat2": b}):
                meet(shape(a)[1], shape(b)[0])
                return shape(a)[0], shape(b)[1]
            case "aten.convolution.default", {"input": input, "weight": weight, "transposed": False, "groups": groups}:
                meet(shape(input)[1], shape(weight)[1] * groups)
            case "aten.embedding.default", {"weight": weight, "indices": indices}:
                return (*shape(indices), shape(weight)[1])
            case "aten.permute.default", {"self": input, "dims": dims}:
                return [shape(input)[dim] for dim in dims]
            case op, _ if op in _KEEP_SHAPE:
                return shape(node.tensors[0])
            case _ if node.has(Trait.POINTWISE):
                columns = itertools.zip_longest(*(shape(value)[::-1] for value in node.tensors), fillvalue=1)
                return [meet(*column) for column in columns][::-1]
        return None

    for node in program.graph.nodes:
        if (sizes := result(node)) is not None:
            shapes[node.output] = sizes
    return fixed
