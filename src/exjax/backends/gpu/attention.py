"""Attention by cuDNN."""

import jax
from jax import Array

from exjax_ir.graph import Node
from exjax_kernels.registry import Ability, Registry, kernel

registry = Registry()


def _suits_cudnn(node: Node) -> bool:
    """cuDNN's fused attention takes half types. It treats a wholly masked row differently."""
    query, key, value = (node.args[name].tensor for name in ("query", "key", "value"))
    if node.args["attn_mask"] is not None or node.args["dropout_p"] or query.dtype.itemsize != 2 or query.rank != 4:
        return False
    width = query.shape[-1]
    return query.shape == key.shape == value.shape and isinstance(width, int) and width <= 128 and width % 8 == 0


@kernel(
    "aten.scaled_dot_product_attention.default",
    registry=registry,
    variant="cudnn",
    condition=_suits_cudnn,
    features=["ampere"],
    abilities=Ability.SHARD,
)
def cudnn_attention(
    query: Array, key: Array, value: Array, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Array:
    by_position = (x.swapaxes(1, 2) for x in (query, key, value))
    result = jax.nn.dot_product_attention(*by_position, scale=scale, is_causal=is_causal, implementation="cudnn")
    return result.swapaxes(1, 2)
