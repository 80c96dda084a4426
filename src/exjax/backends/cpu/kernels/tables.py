"""Look-ups in a table that is tied to a linear layer, and so is held once, in that layer's packing."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax.backends.cpu.kernels.registries import native
from exjax_ir.graph import Node
from exjax_kernels.context import Context
from exjax_kernels.registry import Declared
from exjax_kernels.xla.indexing.gather import take_rows
from exjax_kernels.xla.nn.embedding import table_rows
from exjax_kernels.xla.quantized.narrow import EMBEDDING, dequantized


def _packed_table(node: Node) -> Declared:
    return {"weight": node.args["weight"].tensor.layout}, ()


def _is_packed(node: Node) -> bool:
    return node.args["weight"].tensor.packing is not None


@native("aten.embedding.default", layout=_packed_table, condition=_is_packed)
def packed_embedding(weight: Array, indices: Array, ctx: Context, **_: Any) -> Array:
    assert ctx.node
    type = ctx.node.args["weight"].tensor
    rows = table_rows(indices, type.shape[0], ctx)
    found = type.packing.rows(weight, rows, type.shape)
    return jnp.where((rows < type.shape[0])[..., None], found, jnp.asarray(np.nan, weight.dtype))


def _as_they_are(node: Node) -> Declared:
    return {name: value.tensor.layout for name, value in node.args.items() if name != "indices" and value}, ()


@native(EMBEDDING, layout=_as_they_are, condition=lambda node: any(value.tensor.packing for value in node.tensors))
def packed_narrow_embedding(indices: Array, ctx: Context, **tables: Array | None) -> Array:
    assert ctx.node
    args, size = ctx.node.args, ctx.node.args["weight"].tensor.shape[0]
    rows = table_rows(indices, size, ctx)

    def look_up(name: str) -> Any:
        if (table := tables[name]) is None:
            return None
        packing = args[name].tensor.packing
        return packing.rows(table, rows, args[name].tensor.shape) if packing else take_rows(table, rows)

    floats = dequantized(*map(look_up, ("weight", "scales", "zero_points")))
    return jnp.where((rows < size)[..., None], floats, np.float32(np.nan))
