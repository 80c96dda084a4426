"""The weights that quantizing leaves as they were: those in float, each with its reason, and those in integers."""

from collections.abc import Iterator, Mapping, Sequence

from exjax.passes.rewrite import constant_weights
from exjax.quantization.report import FloatReport
from exjax.quantization.sites import SMALLEST_HELD
from exjax_ir.graph import Node, Value, needed_nodes
from exjax_ir.program import Program
from exjax_ir.quantization import DEQUANTIZE
from exjax_ir.traits import Trait


def left_in_float(methods: Sequence[Program], reasons: Mapping[str, str]) -> list[FloatReport]:
    """Of a quantized program. `reasons` are by the weights' names, for those that a site could have rounded."""
    total = sum({id(weight): weight.nbytes for method in methods for weight in method.weights.values()}.values())
    found = {}
    for method in methods:
        for name, value, reader in _matrices(method):
            weight = method.weights[name]
            is_narrow = value.tensor.dtype.itemsize == 1 or (reader and reader.has(Trait.QUANTIZED))
            if value.tensor.is_floating and weight.size >= SMALLEST_HELD and not is_narrow:
                reason = reasons.get(value.name) or _reason(reader)
                found[id(weight)] = FloatReport(name, weight.nbytes / total, reason)
    return sorted(found.values(), key=lambda weight: -weight.share)


def _reason(reader: Node | None) -> str:
    return f"{reader.op.split('.')[1]} reads it, and cannot take integers" if reader else "the program returns it"


def already_quantized(method: Program) -> list[str]:
    """Of a program that is about to be quantized."""
    return [
        name
        for name, value, reader in _matrices(method)
        if value.tensor.dtype.itemsize == 1 and reader and reader.has(Trait.QUANTIZED, Trait.DECOMPRESS, Trait.PRODUCT)
    ]


def _matrices(method: Program) -> Iterator[tuple[str, Value, Node | None]]:
    """The constant weights of several dims that are no table of scales, each with an op that does more than view it."""
    nodes, users, constant = method.graph.nodes, method.graph.users(), set(constant_weights(method))
    for node in nodes:
        constant.update(node.outputs if constant.issuperset(node.inputs) else ())
    tables = {table for node in nodes if node.op == DEQUANTIZE for table in node.tensors[1:]} & constant
    tables.update(value for node in needed_nodes(nodes, list(tables)) for value in node.inputs)
    for name, value in method.weight_inputs.items():
        if value in constant and value.tensor.rank > 1 and value not in tables:
            reader = next(iter(users[value]), None)
            while reader and reader.has(Trait.RESHAPE, Trait.PERMUTE, Trait.CAST, Trait.EXPAND, Trait.SLICES):
                reader = next(iter(users[reader.output]), None)
            yield name, value, reader
