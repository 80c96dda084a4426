"""The rule "tensor": as in Megatron, one layer is split by its columns and the next by its rows.

Each device then computes its own heads, or its part of an inner width, and one all-reduce sums the second layer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from exjax.runtime.sharding.pieces import Pieces, attends, pieces_of
from exjax.runtime.sharding.products import Layer, as_layer, as_product
from exjax.runtime.sharding.stored import Dims, from_weights, stored_dims
from exjax_ir.graph import Node, Value, is_tensor
from exjax_ir.program import Program
from exjax_ir.traits import Trait

_MOVES = Trait.RESHAPE, Trait.PERMUTE, Trait.COPY, Trait.DROPOUT, Trait.QUANTIZED


@dataclass
class _Reach:
    """What becomes of a layer's columns. `readers` are the layers that sum over them, each with the number of pieces.

    `biases` are the weights that are added to them, each with its dim.
    """

    layer: Layer
    readers: dict[Layer, int] = field(default_factory=dict)
    biases: Dims = field(default_factory=list)
    is_residual: bool = False
    is_attended: bool = False
    is_activated: bool = False
    is_normalized: bool = False
    is_summand: bool = False


def split_tensors(program: Program, count: int) -> Iterator[tuple[Value, int]]:
    """Weights of the graph, each with the dim to split into `count` parts. The first answer for a weight counts."""
    flow = _Flow(program)
    columns, rows = set[Layer](), set[Layer]()
    for reach in flow.candidates():
        if reach.layer in rows or not columns.isdisjoint(reach.readers):
            continue
        columns.add(reach.layer)
        rows.update(reach.readers)
        readers = [reader for reader, pieces in reach.readers.items() if pieces % count == 0]
        own = stored_dims(reach.layer.weight, reach.layer.columns, count) if readers or not reach.readers else []
        yield from own
        for weight, dim in [*reach.biases, *((reader.weight, reader.rows) for reader in readers)] if own else ():
            yield from stored_dims(weight, dim, count)
    for table in flow.vocabularies():
        yield from stored_dims(table, 0, count)


class _Flow:
    def __init__(self, program: Program) -> None:
        self.nodes, self.weights = program.graph.nodes, from_weights(program)
        self.layers = {node: layer for node in self.nodes if (layer := as_layer(node, self.weights))}
        self.last_use = {value: index for index, node in enumerate(self.nodes) for value in node.tensors}

    def candidates(self) -> list[_Reach]:
        """The layers that could be split by columns. The surest come first, since a layer can have only one role.

        Two layers with nothing between them are the factors of one, as in LoRA, and their narrow middle stays whole.
        """
        reaches = [self._follow(index) for index, node in enumerate(self.nodes) if node in self.layers]
        pairs = [reach for reach in reaches if reach.readers and not reach.is_residual]
        inner = self._before_layers()
        return [
            *(reach for reach in pairs if reach.is_attended),
            *(reach for reach in pairs if reach.is_activated and not reach.is_normalized),
            *(reach for reach in reaches if reach.layer.node.output not in inner and not reach.is_summand),
            *(reach for reach in pairs if reach.is_activated and not reach.is_summand),
        ]

    def vocabularies(self) -> list[Value]:
        """The longest tables. Looking up in a split one takes an all-reduce, which one of positions does not repay."""
        tables = [node.args["weight"] for node in self.nodes if node.has(Trait.LOOKS_UP)]
        tables = [table for table in tables if table in self.weights and table.tensor.is_static]
        longest = max((table.tensor.shape[0] for table in tables), default=0)
        return [table for table in tables if table.tensor.shape[0] == longest]

    def _before_layers(self) -> set[Value]:
        """The values that some layer depends on. A layer whose result is not among them is a head of the model."""
        found: set[Value] = set()
        for node in reversed(self.nodes):
            if node in self.layers or not found.isdisjoint(node.outputs):
                found.update(node.tensors)
        return found

    def _follow(self, start: int) -> _Reach:
        layer = self.layers[self.nodes[start]]
        reach, result = _Reach(layer), layer.node.output
        width = result.tensor.shape[layer.output_dim]
        if layer.bias and layer.bias in self.weights and layer.bias.tensor.shape[-1:] == (width,):
            reach.biases.append((layer.bias, layer.bias.tensor.rank - 1))
        known = {result: {layer.output_dim: width}} if isinstance(width, int) else {}
        later: set[Value] = set()  # what is computed from the readers' results
        index, end = start, self.last_use.get(result, start)
        while index < end and not reach.is_residual:
            node = self.nodes[index := index + 1]
            reader = self.layers.get(node)
            if reader and (count := known.get(reader.input, {}).get(reader.input_dim)):
                reach.readers[reader] = count
                later.add(node.output)
                continue
            if not later.isdisjoint(node.tensors):
                later.update(node.outputs)
            if not known.keys().isdisjoint(node.tensors):
                found = {
                    value: pieces for value in filter(is_tensor, node.outputs) if (pieces := pieces_of(value, known))
                }
                known |= found
                self._note(reach, node, known, later)
                end = max([end, *(self.last_use.get(value, end) for value in found)])
        return reach

    def _note(self, reach: _Reach, node: Node, known: Mapping[Value, Pieces], later: set[Value]) -> None:
        if not any(map(is_tensor, node.outputs)):
            return
        pieces = known.get(node.output, {})
        if node.op == "aten.add.Tensor":
            for other in (value for value in node.tensors if value not in known):
                dims = [dim + other.tensor.rank - node.output.tensor.rank for dim in pieces]
                if dims and min(dims) >= 0 and other.tensor.shape[min(dims)] != 1:
                    reach.biases += [(other, min(dims))] * (other in self.weights)
                    reach.is_summand |= other not in self.weights
                    reach.is_residual |= other in later
            return
        reach.is_attended |= bool(pieces) and (attends(node) or as_product(node) is not None)
        reach.is_normalized |= node.has(Trait.ROW_NORM) or (not pieces and node.has(Trait.NEEDS_RANGE))
        reach.is_activated |= not node.has(*_MOVES)
