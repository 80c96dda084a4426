"""Hold two to a byte the 4-bit matrices that PyTorch holds as int8."""

import numpy as np

from exjax.lowering.target import Target
from exjax.passes.integers import DEQUANTIZERS, declares_four_bits
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program

rules = Rules()


def pack_nibbles(program: Program, target: Target) -> Program:
    return rewrite(program, target, rules)


@rules.on(op(*DEQUANTIZERS, input=Var("integers")).where(declares_four_bits))
def _halved(b: Rewriter, node: Node, integers: Value) -> Value | None:
    type = integers.tensor
    if integers not in b.weights or type.rank != 2 or 0 in type.shape or type.shape[1] % 2:
        return None
    array = np.asarray(b.weights[integers])
    if array.min() < -8 or array.max() > 7:  # nothing holds a weight to the range that it declares
        return None
    halved = type.with_shape((type.shape[0], type.shape[1] // 2)).with_dtype(np.uint8)
    unpacked = b.add("exjax.unpack_int4", type, packed=b.add_once("exjax.pack_int4", halved, self=integers))
    return b.add(node.op, node.output.type, **{**node.args, "input": unpacked})
