"""The ops that recurrent layers become on a device: CUDA's fused cells, and cuDNN's and oneDNN's whole layers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from exjax_ir.errors import UnsupportedError
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.nn.recurrent import CELLS, one_layer, whole_sequence
from exjax_kernels.xla.scratch import with_scratch

# By the number that cuDNN and oneDNN have for them.
_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")

Results = list[Array | None]


def _biased(gates: Array, bias: Array | None) -> Array:
    return widen(gates) if bias is None else widen(gates) + widen(bias)


def _like(like: Array, *results: Array | None) -> Results:
    return [None if result is None else cast(result, like.dtype) for result in results]


@kernel("aten._thnn_fused_lstm_cell.default")
def lstm_cell(
    input_gates: Array, hidden_gates: Array, cx: Array, input_bias: Array | None, hidden_bias: Array | None
) -> Results:
    """The last result holds the gates, for the backward pass."""
    from_input, from_hidden = _biased(input_gates, input_bias), _biased(hidden_gates, hidden_bias)
    write, keep, new, read = jnp.split(from_input + from_hidden, 4, -1)
    gates = jnp.concatenate([lax.logistic(write), lax.logistic(keep), jnp.tanh(new), lax.logistic(read)], -1)
    return _like(cx, *CELLS["lstm"](from_input, from_hidden, (cx, widen(cx))), gates)


@kernel("aten._thnn_fused_lstm_cell_backward_impl.default")
def lstm_cell_backward(
    grad_hy: Array | None, grad_cy: Array | None, cx: Array, cy: Array, workspace: Array, has_bias: bool
) -> Results:
    write, keep, new, read = jnp.split(widen(workspace), 4, -1)
    for_hidden, for_cell = (0 if grad is None else widen(grad) for grad in (grad_hy, grad_cy))
    shown = jnp.tanh(widen(cy))
    for_cell += for_hidden * read * (1 - shown**2)
    derivatives = new * write * (1 - write), widen(cx) * keep * (1 - keep), write * (1 - new**2)
    gates = jnp.concatenate([*(for_cell * d for d in derivatives), for_hidden * shown * read * (1 - read)], -1)
    return _like(cx, gates, for_cell * keep, gates.sum(0) if has_bias else None)


@kernel("aten._thnn_fused_gru_cell.default")
def gru_cell(
    input_gates: Array, hidden_gates: Array, hx: Array, input_bias: Array | None, hidden_bias: Array | None
) -> Results:
    """The last result holds the gates, the old state and its share of the new one, for the backward pass."""
    from_input, from_hidden = _biased(input_gates, input_bias), _biased(hidden_gates, hidden_bias)
    (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
    reset, keep = lax.logistic(reset_x + reset_h), lax.logistic(keep_x + keep_h)
    saved = jnp.concatenate([reset, keep, jnp.tanh(new_x + reset * new_h), widen(hx), new_h], -1)
    return _like(hx, *CELLS["gru"](from_input, from_hidden, (widen(hx),)), saved)


@kernel("aten._thnn_fused_gru_cell_backward.default")
def gru_cell_backward(grad_hy: Array, workspace: Array, has_bias: bool) -> Results:
    grad, (reset, keep, new, old, new_h) = widen(grad_hy), jnp.split(widen(workspace), 5, -1)
    for_new = grad * (1 - keep) * (1 - new**2)
    shared = for_new * new_h * reset * (1 - reset), grad * (old - new) * keep * (1 - keep)
    gates = [jnp.concatenate([*shared, last], -1) for last in (for_new, for_new * reset)]
    return _like(grad_hy, *gates, grad * keep, *(part.sum(0) if has_bias else None for part in gates))


def _require_padded(batch_sizes: Sequence[int]) -> None:
    if batch_sizes:
        raise UnsupportedError("a packed sequence is not supported; pass the padded one")


@kernel("aten._cudnn_rnn.default", "aten.miopen_rnn.default")
def cudnn_rnn(input: Array, weight: Sequence[Array], hx: Array, cx: Array | None, ctx: Context, **args: Any) -> Results:
    _require_padded(args["batch_sizes"])
    # This counts the tensors of one layer: two weights, perhaps two biases, and perhaps a projection.
    has_biases = args["weight_stride0"] >= 4
    options = {name: args[name] for name in ("num_layers", "dropout", "train", "bidirectional", "batch_first")}
    cell, state = CELLS[_MODES[args["mode"]]], hx if cx is None else (hx, cx)
    return with_scratch(ctx, *whole_sequence(cell, input, state, weight, has_biases, ctx=ctx, **options))


def _lstm_layer(x: Array, weights: Sequence[Array], state: Sequence[Array], args: Any, ctx: Context) -> Results:
    """oneDNN's layer is always given time first, and a pair of biases even if it has none."""
    _require_padded(args["batch_sizes"])
    used = weights if args["has_biases"] else weights[:2]
    final, output = one_layer(CELLS[_MODES[args["mode"]]], x, tuple(state), used, len(used) > 2, args["reverse"], ctx)
    return _like(x, output, *final)


@kernel("aten.mkldnn_rnn_layer.default")
def mkldnn_rnn_layer(input: Array, hx_: Array, cx_: Array, ctx: Context, **args: Any) -> list[Any]:
    return with_scratch(ctx, *_lstm_layer(input, [args[f"weight{n}"] for n in range(4)], (hx_, cx_), args, ctx))


@kernel("aten.mkldnn_rnn_layer_backward.default")
def mkldnn_rnn_layer_backward(input: Array, hx_: Array, cx_tmp: Array, ctx: Context, **args: Any) -> list[Array]:
    weights = [args[f"weight{n}"] for n in range(1, 5)]
    results, pull_back = jax.vjp(lambda x, w, state: _lstm_layer(x, w, state, args, ctx), input, weights, (hx_, cx_tmp))
    grads = (args[name] for name in ("grad_output", "grad_hy", "grad_cy"))
    given = [jax.tree.map(jnp.zeros_like, result) if grad is None else grad for result, grad in zip(results, grads)]
    return jax.tree.leaves(pull_back(given))
