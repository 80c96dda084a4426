"""Hold two to a byte the 4-bit matrices that PyTorch holds as int8."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from exjax._support.weights import owned
from exjax.passes.rewrite import relink
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program, map_methods
from exjax_ir.quantization import UNPACK, pack_int4
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType


def with_nibbles(program: Program) -> Program:
    """Such a weight keeps its name, and is unpacked where the graph starts."""
    packed = {}
    for method in (program, *program.methods.values()):
        for name in set(_declared(method)).difference(program.written_buffers):
            if id(method.weights[name]) not in packed:
                packed[id(method.weights[name])] = _packed(method.weights[name])
    halved = {key: array for key, array in packed.items() if array is not None}
    return map_methods(lambda method: _unpacking(method, halved), program) if halved else program


def _declared(method: Program) -> Iterator[str]:
    names = {value: name for name, value in method.weight_inputs.items()}
    for node in method.graph.nodes:
        integers, low, high = (node.args.get(name) for name in ("input", "quant_min", "quant_max"))
        is_narrow = node.has(Trait.DECOMPRESS) and type(low) is type(high) is int and -8 <= low <= high < 8
        if is_narrow and integers in names and not integers.tensor.is_permuted:
            yield names[integers]


def _packed(weight: np.ndarray) -> np.ndarray | None:
    """Nothing holds a weight to the range that it declares."""
    if weight.dtype != np.int8 or weight.ndim != 2 or not weight.size or weight.shape[1] % 2:
        return None
    integers = owned(weight)
    return pack_int4(integers) if integers.min() >= -8 and integers.max() <= 7 else None


def _unpacking(method: Program, halved: Mapping[int, np.ndarray]) -> Program:
    weights, inputs, nodes = dict(method.weights), dict[Value, Value](), list[Node]()
    for name, value in method.weight_inputs.items():
        if id(weights[name]) in halved:
            weights[name] = array = halved[id(weights[name])]
            inputs[value] = Value(value.name, TensorType(array.dtype, array.shape))
            nodes.append(Node(f"{value.name} unpacked", UNPACK, {"packed": inputs[value]}, [value.type]))
    graph, stand_ins = method.graph, {value: node.output for value, node in zip(inputs, nodes)}
    linked = relink([inputs.get(v, v) for v in graph.inputs], [*nodes, *graph.nodes], graph.outputs, stand_ins)
    return replace(method, graph=linked, weights=weights)
