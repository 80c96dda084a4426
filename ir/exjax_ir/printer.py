"""Graphs as readable text."""

from collections.abc import Iterator, Sequence

import numpy as np

from exjax_ir.errors import printable
from exjax_ir.graph import Argument, Graph, Node
from exjax_ir.op_def import find_schema
from exjax_ir.quantization import Quantization


def format_argument(argument: Argument) -> str:
    if isinstance(argument, tuple):
        return f"[{', '.join(map(format_argument, argument))}]"
    return str(argument) if isinstance(argument, np.dtype | Quantization) else repr(argument)


def format_node(node: Node) -> str:
    """One line, without nested graphs or the arguments that have their default."""
    schema = find_schema(node.op)
    args = ", ".join(
        f"{name}={format_argument(argument)}"
        for name, argument in node.args.items()
        if not isinstance(argument, Graph) and not (schema and schema.is_default(name, argument))
    )
    results = ", ".join(f"{value!r}: {value.type}" for value in node.outputs)
    return f"{results and results + ' = '}{'edge.' * node.edge}{node.op}({args})"


def format_graph(graph: Graph, input_notes: Sequence[str] = ()) -> str:
    return printable("\n".join(_lines(graph, input_notes)))


def _lines(graph: Graph, input_notes: Sequence[str] = ()) -> Iterator[str]:
    for value, note in zip(graph.inputs, input_notes or ["input"] * len(graph.inputs)):
        yield f"{value!r}: {value.type} = {note}"
    for node in graph.nodes:
        yield format_node(node)
        for name, argument in node.args.items():
            if isinstance(argument, Graph):
                yield f"  {name}:"
                yield from (f"    {line}" for line in _lines(argument))
    yield f"return {', '.join(map(format_argument, graph.outputs))}"
