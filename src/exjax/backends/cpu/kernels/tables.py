"""Look-ups in a table that is tied to a linear layer, and so is held once, in that layer's packing."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax.backends.cpu.kernels.registries import native
from exjax_ir.graph import Node
from exjax_kernels.context import Context
from exjax_kernels.registry import Declared
from exjax_kernels.xla.nn.embedding import table_rows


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
    missing = np.nan if type.is_floating else 0  # for integers, it is their scales that are NaN
    return jnp.where((rows < type.shape[0])[..., None], found, jnp.asarray(missing, weight.dtype))
