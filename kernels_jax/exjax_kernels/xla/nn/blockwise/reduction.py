"""A function of one block, reduced over the grid, as a primitive.

The derivative of a sum over the blocks is the sum of the function's derivative, and likewise for its transpose and its
`vmap`. So each is again one loop that keeps nothing from block to block. JAX's own gradient of a loop would keep what
every turn computes, as would a policy of `jax.checkpoint` that saw the products. A `custom_vjp` has no forward mode.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from exjax_kernels.dtypes import compute_type
from exjax_kernels.settings import standard_settings
from exjax_kernels.xla.nn.blockwise.grid import Axes, Block, Grid

Arrays = Sequence[Array]


class Reduction(NamedTuple):
    """`begin(zeros)` gives the results of no blocks, and `combine(so_far, results)` takes in one more."""

    begin: Callable[[Arrays], Arrays]
    combine: Callable[[Arrays, Arrays], Arrays]


SUM = Reduction(list, lambda so_far, results: list(map(jnp.add, so_far, results)))


@dataclass(frozen=True)
class Blockwise:
    """Its `jaxpr` takes a block of each operand, and gives a block of each result.

    At the positions that a block repeats it reads zeros, and its results are dropped.
    """

    grid: Grid
    operand_axes: tuple[Axes, ...]
    result_axes: tuple[Axes, ...]
    reduction: Reduction = SUM
    jaxpr: Any = None

    def apply(self, function: Callable[..., Arrays], operands: Arrays) -> Arrays:
        types = [self.grid.resized(jax.typeof(x), axes, whole=False) for x, axes in zip(operands, self.operand_axes)]
        with standard_settings():
            traced = replace(self, jaxpr=jax.make_jaxpr(function)(*types))
        return _primitive.bind(*operands, loop=traced)

    @property
    def types(self) -> list[Any]:
        pairs = zip(self.jaxpr.out_avals, self.result_axes)
        return [self.grid.resized(type, axes, whole=True).update(weak_type=False) for type, axes in pairs]

    def of_block(self, *blocks: Array) -> Arrays:
        return jaxpr_as_fun(self.jaxpr)(*blocks)


def _run(*operands: Array, loop: Blockwise) -> Arrays:
    """A half result is summed in float32, unless each of its elements has only one block."""

    def step(block: Block, totals: Arrays) -> Arrays:
        def read(operand: Array, axes: Axes) -> Array:
            return block.where_new(axes, block.of(operand, axes), jnp.zeros((), operand.dtype))

        def take_in(so_far: Arrays) -> list[Array]:
            combined = loop.reduction.combine(so_far, loop.of_block(*map(read, operands, loop.operand_axes)))
            return list(map(block.where_new, loop.result_axes, combined, so_far))

        old = list(map(block.of, totals, loop.result_axes))
        new = take_in(old) if block.is_seen is None else lax.cond(block.is_seen, take_in, list, old)
        return list(map(block.written, totals, loop.result_axes, new))

    # Made from the types, so that under `shard_map` they vary between devices as the results do.
    zeros = [ad.instantiate_zeros(ad.Zero(type)) for type in loop.types]
    wide = [
        zero.astype(compute_type(zero.dtype)) if None in (axes.queries, axes.keys) else zero
        for zero, axes in zip(zeros, loop.result_axes)
    ]
    with standard_settings():
        totals = loop.grid.scan(step, list(loop.reduction.begin(wide)))
    return [total.astype(zero.dtype) for total, zero in zip(totals, zeros)]


def _of_chosen(function: Callable[..., Arrays], others: dict[int, Array], chosen: list[int]) -> Callable[..., Arrays]:
    """The function of its `chosen` operands alone."""

    def of_chosen(*arrays: Array) -> Arrays:
        every = others | dict(zip(chosen, arrays))
        return function(*(every[index] for index in sorted(every)))

    return of_chosen


def _jvp(operands: Arrays, tangents: Sequence[Any], *, loop: Blockwise) -> tuple[Arrays, Arrays]:
    chosen = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def jvp(function: Callable[..., Arrays], *both: Array) -> tuple[Arrays, Arrays]:
        of_chosen = _of_chosen(function, dict(enumerate(both[: len(operands)])), chosen)
        return jax.jvp(of_chosen, tuple(both[index] for index in chosen), both[len(operands) :])

    both = [*operands, *(tangents[index] for index in chosen)]
    if loop.reduction is not SUM:  # only in a second derivative, where a scan has dropped the caller's `custom_jvp`
        return jvp(functools.partial(_run, loop=loop), *both)
    derivative = replace(loop, operand_axes=(*loop.operand_axes, *(loop.operand_axes[index] for index in chosen)))
    return _primitive.bind(*operands, loop=loop), derivative.apply(lambda *xs: jvp(loop.of_block, *xs)[1], both)


def _transpose(cotangents: Sequence[Any], *operands: Any, loop: Blockwise) -> list[Array | None]:
    linear = [index for index, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    known = [index for index in range(len(operands)) if index not in linear]

    def transposed(*blocks: Array) -> Arrays:
        of_linear = _of_chosen(loop.of_block, dict(zip(known, blocks)), linear)
        types = [loop.jaxpr.in_avals[index] for index in linear]
        return jax.linear_transpose(of_linear, *types)(list(blocks[len(known) :]))

    known_axes, linear_axes = (tuple(loop.operand_axes[index] for index in some) for some in (known, linear))
    backward = Blockwise(loop.grid, known_axes + loop.result_axes, linear_axes)
    given = [*(operands[index] for index in known), *map(ad.instantiate_zeros, cotangents)]
    found = dict(zip(linear, backward.apply(transposed, given)))
    return [found.get(index) for index in range(len(operands))]


def _batch(operands: Arrays, dims: Sequence[int | None], *, loop: Blockwise) -> tuple[Arrays, list[int]]:
    operands = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims)]
    mapped = jax.vmap(loop.of_block, tuple(None if dim is None else 0 for dim in dims))
    return loop.apply(mapped, operands), [0] * len(loop.result_axes)


_primitive = Primitive("exjax_blockwise")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, loop: loop.types)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
