"""Finding ops by any of the names that exjax, PyTorch and ExecuTorch give them."""

import re
from collections.abc import Iterator

from exjax_ir.errors import InputError
from exjax_ir.graph import DELEGATE, Graph, Node
from exjax_ir.op_def import find_schema
from exjax_ir.quantization import DEQUANTIZE, QUANTIZE

_PREFIX = re.compile(r"^(torch\.ops\.|executorch_exir_dialects_edge__ops_|edge\.)")


def count(graph: Graph, op: object, rewritten: bool) -> int:
    """How many nodes outside delegates have `op` in their name, as whole words. `rewritten`: passes have run."""
    name = _PREFIX.sub("", _text(op))
    if not name:
        raise InputError(f"{op!r} names no op")
    pattern = re.compile(rf"(?<![^_]){re.escape(_flat(name))}(?![^_])")
    names = ([node.op, *(_other_names(node) if rewritten else ())] for node in _outside_delegates(graph))
    return sum(any(pattern.search(_flat(name)) for name in spellings) for spellings in names)


def _text(op: object) -> str:
    """An edge op of ExecuTorch's prints as `<EdgeOpOverload: aten.add.Tensor>` and its schema."""
    edge = re.match(r"<\w+: ([\w.]+)>", str(op))
    return edge[1] if edge else str(op)


def _flat(name: str) -> str:
    return re.sub(r"\.|::", "_", name)


def _outside_delegates(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in () if node.op == DELEGATE else node.subgraphs:
            yield from _outside_delegates(inner)


def _other_names(node: Node) -> Iterator[str]:
    """The passes of exjax and those of ExecuTorch rename different ops."""
    if node.op == "aten.convolution.default":
        dims = node.args["weight"].tensor.rank - 2
        yield f"aten.conv_transpose{dims}d" if node.args["transposed"] else f"aten.conv{dims}d.default"
    if node.op == "aten.constant_pad_nd.default":
        yield "aten.pad.default"
    if node.op in (QUANTIZE, DEQUANTIZE):
        yield f"quantized_decomposed.{node.op.removeprefix('exjax.')}_per_{_granularity(node)}"
    if (schema := find_schema(node.op)) and schema.is_view:
        yield "_copy.".join(node.op.rsplit(".", 1))


def _granularity(node: Node) -> str:
    quantization = node.args["quantization"]
    if not quantization.block:
        return "tensor.default" if quantization.is_fixed else "tensor.tensor"
    return "channel.default" if set(quantization.block) <= {1, None} else "channel_group.default"
