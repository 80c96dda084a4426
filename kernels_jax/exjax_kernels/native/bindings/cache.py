"""Attention to the filled part of a cache."""

import numpy as np
from jax import Array

from exjax_ir.graph import Node
from exjax_kernels.context import Context
from exjax_kernels.native.bindings import native
from exjax_kernels.native.bindings.single import attention_layout, by_position
from exjax_kernels.native.layers.attention import attention
from exjax_kernels.native.runtime.cpu import supported_host


def _is_plain(node: Node) -> bool:
    floats = (node.args[name] for name in ("query", "key", "value", "bias"))
    return node.args["sinks"] is None and all(x is None or x.tensor.dtype == np.float32 for x in floats)


@native("exjax.cached_attention", layout=attention_layout, condition=_is_plain)
def cached_attention(
    query: Array,
    key: Array,
    value: Array,
    first: Array,
    stop: Array,
    bias: Array | None,
    scale: float,
    softcap: float | None,
    sinks: None,
    ctx: Context,
) -> Array:
    assert ctx.node
    flags = (*by_position(ctx.node).values(), True)
    return attention(
        supported_host(), query, key, value, bias, scale=scale, by_position=flags, spans=(first, stop), softcap=softcap
    )
