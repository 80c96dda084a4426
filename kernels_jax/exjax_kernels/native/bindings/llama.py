"""ExecuTorch's attention to a cache."""

from typing import Any

import numpy as np
from jax import Array

from exjax_ir.graph import Node
from exjax_kernels.context import Context
from exjax_kernels.native.bindings import native
from exjax_kernels.native.layers.attention import attention
from exjax_kernels.native.runtime.cpu import supported_host
from exjax_kernels.xla.nn.llama import spans


def _is_float32(node: Node) -> bool:
    floats = (node.args[name] for name in ("query", "key", "value", "attn_mask"))
    return all(x is None or x.tensor.dtype == np.float32 for x in floats)


@native("llama.custom_sdpa.default", layout=lambda node: ({}, ()), condition=_is_float32)
def custom_sdpa(
    query: Array,
    key: Array,
    value: Array,
    start_pos: Any,
    attn_mask: Array | None,
    drpout_p: float,
    is_causal: bool,
    scale: float | None,
    ctx: Context,
) -> Array:
    seen = spans(query, key, start_pos, attn_mask, is_causal, ctx)
    return attention(supported_host(), query, key, value, attn_mask, scale=scale, by_position=(True,) * 4, spans=seen)
