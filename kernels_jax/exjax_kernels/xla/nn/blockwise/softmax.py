"""A softmax with a running maximum, and its derivative, which computes each block's scores again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from exjax_kernels.dtypes import cast, widen
from exjax_kernels.settings import standard_settings
from exjax_kernels.xla.nn.blockwise.grid import Grid
from exjax_kernels.xla.nn.blockwise.reduction import SUM, Arrays, Blockwise, Reduction
from exjax_kernels.xla.nn.blockwise.scores import AXES, BY_QUERY, Attention, Operands, group_size


class Attended(NamedTuple):
    """The result, and for each query the largest score and the total of `exp(score - maximum)`.

    The two are kept apart, since a mask of `finfo.min` leaves no digits for the total in `maximum + log(total)`.
    """

    result: Array
    maximum: Array
    total: Array


def attended(attention: Attention, x: Operands, sinks: Array | None) -> Attended:
    """JAX's own derivative serves one block. But it divides the cotangent by the total, which float16 would lose."""
    if attention.grid.is_one_block and x.value.dtype != jnp.float16:
        return _forward(attention, x, sinks)
    return _traced_once(attention, x, sinks)


def _forward(attention: Attention, x: Operands, sinks: Array | None) -> Attended:
    def of_block(x: Operands) -> Arrays:
        scores = attention.scores(x)
        maximum = lax.stop_gradient(scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min))
        weights = jnp.exp(scores - maximum)
        return attention.weighted_sums(weights, x), maximum, weights.sum(-1, keepdims=True)

    sums, maximum, total = _over_blocks(of_block, attention.grid, x, [], Reduction(_of_no_keys, _merged), results=3)
    if not attention.grid.is_one_block:
        sums = _with_skipped_nans(sums, x, attention.grid)
    if sinks is not None:
        highest = lax.stop_gradient(jnp.maximum(widen(sinks), maximum))
        sums, maximum, total = _merged((sums, maximum, total), (0, highest, jnp.exp(widen(sinks) - highest)))
    return Attended(cast(sums / _divisor(total, attention), x.query.dtype), maximum, total)


def _of_no_keys(zeros: Arrays) -> Arrays:
    sums, maximum, total = zeros
    return sums, maximum + jnp.finfo(maximum.dtype).min, total


def _merged(a: Sequence[Any], b: Sequence[Any]) -> Arrays:
    """The sums, maximum and total of two sets of keys together."""
    (sums_a, maximum_a, total_a), (sums_b, maximum_b, total_b) = a, b
    maximum = jnp.maximum(maximum_a, maximum_b)
    share_a, share_b = jnp.exp(maximum_a - maximum), jnp.exp(maximum_b - maximum)
    return sums_a * share_a + sums_b * share_b, maximum, total_a * share_a + total_b * share_b


def _divisor(total: Array, attention: Attention) -> Array:
    return jnp.where(total == 0, int(attention.safe), total)


def _with_skipped_nans(sums: Array, x: Operands, grid: Grid) -> Array:
    """A value that is not finite gives NaN even with a weight of zero. So it does here, though its block is skipped."""

    def outermost(reduce: Callable[..., Array], otherwise: Any) -> Array:
        found = reduce(jnp.where(jnp.isfinite(x.value), otherwise, x.columns.T), -2, keepdims=True)
        return found if (size := group_size(sums, found)) == 1 else jnp.repeat(found, size, -3)

    if grid.left is not None:
        first = outermost(jnp.min, jnp.iinfo(x.columns.dtype).max)
        sums = jnp.where(first < x.rows - grid.left, jnp.nan, sums)
    if grid.right is not None:
        last = outermost(jnp.max, jnp.iinfo(x.columns.dtype).min)
        sums = jnp.where(last > x.rows + grid.right, jnp.nan, sums)
    return sums


def _over_blocks(
    function: Callable[..., Arrays], grid: Grid, x: Operands, more: Arrays, reduction: Reduction, results: int
) -> Arrays:
    """`function(x, *more)`, a block at a time. `more` and the results have a row for each query."""
    if grid.is_one_block:
        return function(x, *more)
    present = {name: array for name, array in x._asdict().items() if array is not None}
    axes = [getattr(AXES, name).unless_broadcast(array.shape) for name, array in present.items()]

    def of_block(*blocks: Array) -> Arrays:
        return function(Operands(**dict(zip(present, blocks))), *blocks[len(present) :])

    loop = Blockwise(grid, (*axes, *[BY_QUERY] * len(more)), (BY_QUERY,) * results, reduction)
    return loop.apply(of_block, [*present.values(), *more])


_recomputing = jax.custom_jvp(_forward, nondiff_argnums=(0,))
_traced_once = jax.jit(_recomputing, static_argnums=0)


@functools.partial(_recomputing.defjvp, symbolic_zeros=True)
def _derivative(attention: Attention, primals: Any, tangents: Any) -> tuple[Attended, Attended]:
    """The result is the same for any `maximum`, which therefore counts as a constant."""
    (x, sinks), (dx, dsinks) = primals, tangents
    moving = {name: d for name, d in dx._asdict().items() if d is not None and not isinstance(d, SymbolicZero)}

    def of_block(x: Operands, maximum: Array, inverse: Array) -> Arrays:
        probabilities = jnp.exp(attention.scores(x) - maximum) * inverse
        return attention.weighted_sums(probabilities, x), probabilities.sum(-1, keepdims=True)

    def of_all_blocks(moved: dict[str, Array]) -> Arrays:
        return _over_blocks(of_block, attention.grid, x._replace(**moved), [maximum, inverse], SUM, results=2)

    with standard_settings():
        result, maximum, total = output = _recomputing(attention, x, sinks)
        inverse = 1 / _divisor(total, attention)
        dsums, dshares = jax.jvp(of_all_blocks, ({name: getattr(x, name) for name in moving},), (moving,))[1]
        if sinks is not None and not isinstance(dsinks, SymbolicZero):
            dshares += jnp.exp(widen(sinks) - maximum) * inverse * widen(dsinks)
        dresult = cast(dsums - widen(result) * dshares, result.dtype)
        return output, Attended(dresult, jnp.zeros_like(maximum), total * dshares)
