"""RNN, GRU and LSTM. A layer is one matrix product over the whole sequence, and then a scan."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.half import reused
from exjax_kernels.xla.linalg.matmul import dot
from exjax_kernels.xla.nn.dropout import keep_mask

# The hidden state, and for an LSTM the cell state too.
State = tuple[Array, ...]
# From the input's and the hidden state's contributions to the gates, and the old state, to the new state.
Cell = Callable[[Array, Array, State], State]


def _tanh(from_input: Array, from_hidden: Array, state: State) -> State:
    return (jnp.tanh(from_input + from_hidden),)


def _relu(from_input: Array, from_hidden: Array, state: State) -> State:
    return (jax.nn.relu(from_input + from_hidden),)


def _gru(from_input: Array, from_hidden: Array, state: State) -> State:
    (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
    new = jnp.tanh(new_x + lax.logistic(reset_x + reset_h) * new_h)
    return (new + lax.logistic(keep_x + keep_h) * (state[0] - new),)


def _lstm(from_input: Array, from_hidden: Array, state: State) -> State:
    write, keep, new, read = jnp.split(from_input + from_hidden, 4, -1)
    memory = lax.logistic(keep) * state[1] + lax.logistic(write) * jnp.tanh(new)
    return lax.logistic(read) * jnp.tanh(memory), memory


def _linear(x: Array, weight: Array, bias: Array | None, ctx: Context) -> Array:
    """States and gates are wide. Only what is multiplied is rounded to a half type."""
    y = dot(cast(x, weight.dtype), weight, (((x.ndim - 1,), (1,)), ((), ())), ctx)
    return y if bias is None else y + widen(bias)


def _states(hx: Array | Sequence[Array]) -> State:
    return tuple(hx) if isinstance(hx, Sequence) else (hx,)


def one_step(
    cell: Cell,
    input: Array,
    hx: Array | Sequence[Array],
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None,
    b_hh: Array | None,
    ctx: Context,
) -> Array | State:
    state = tuple(map(widen, _states(hx)))
    state = cell(_linear(input, w_ih, b_ih, ctx), _linear(state[0], w_hh, b_hh, ctx), state)
    state = tuple(cast(part, input.dtype) for part in state)
    return state if isinstance(hx, Sequence) else state[0]


def one_layer(
    cell: Cell, x: Array, state: State, params: Sequence[Array], has_biases: bool, reverse: bool, ctx: Context
) -> tuple[State, Array]:
    """One direction of one layer. `params` are two weights, two biases if any, and an LSTM's projection if any."""
    w_ih, w_hh, *rest = params
    b_ih, b_hh, *projection = rest if has_biases else (None, None, *rest)
    weight, bias = reused(w_hh), None if b_hh is None else widen(b_hh)
    projector = reused(params[-1]) if projection else None

    def step(state: State, from_input: Array) -> tuple[State, Array]:
        hidden, *memory = cell(from_input, _linear(state[0], weight(), bias, ctx), state)
        hidden = _linear(hidden, projector(), None, ctx) if projector else hidden
        return (hidden, *memory), hidden

    return lax.scan(step, tuple(map(widen, state)), _linear(x, w_ih, b_ih, ctx), reverse=reverse)


def whole_sequence(
    cell: Cell,
    input: Array,
    hx: Array | Sequence[Array],
    params: Sequence[Array],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    ctx: Context,
) -> State:
    directions = (False, True) if bidirectional else (False,)
    each = len(params) // (num_layers * len(directions))
    x = input.swapaxes(0, 1) if batch_first else input
    finals: list[State] = []
    for layer in range(num_layers):
        if layer and train and dropout:
            x = x * keep_mask(x.shape, dropout, ctx) / (1 - dropout or 1)
        outputs = []
        for i, reverse in enumerate(directions, len(finals)):
            initial = tuple(part[i] for part in _states(hx))
            final, output = one_layer(cell, x, initial, params[i * each : (i + 1) * each], has_biases, reverse, ctx)
            finals.append(final)
            outputs.append(output)
        x = jnp.concatenate(outputs, -1)
    results = x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*finals))
    return tuple(cast(result, input.dtype) for result in results)


CELLS: dict[str, Cell] = {"rnn_tanh": _tanh, "rnn_relu": _relu, "gru": _gru, "lstm": _lstm}
for _name, _cell in CELLS.items():
    kernel(f"aten.{_name}.input")(partial(whole_sequence, _cell))
    kernel(f"aten.{_name}_cell.default")(partial(one_step, _cell))
