"""A grouped linear layer whose stack is narrower than its input."""

from typing import Any

from jax import Array

from exjax_kernels.context import Context
from exjax_kernels.registry import kernel
from exjax_kernels.xla.linalg.grouped import grouped_linear, in_tiles, one_of
from exjax_kernels.xla.quantized.narrow import ARRAYS, narrow_floats, rounded_input

NARROW_GROUPED_LINEAR = "exjax.narrow_grouped_linear"


@kernel(NARROW_GROUPED_LINEAR)
def narrow_grouped_linear(
    input: Array,
    ends: Array,
    input_bits: int | None,
    input_group: int,
    steps: Array | None,
    ctx: Context,
    **matrix: Any,
) -> Array:
    """The experts' rows follow each other in one narrow `matrix`. Only those that a tile needs become floats."""
    rows = rounded_input(input, input_bits, input_group, steps)
    shape = len(ends), len(matrix["weight"]) // len(ends), input.shape[1]
    if not isinstance(input.shape[0], int):
        return grouped_linear(rows, narrow_floats(**matrix).reshape(shape), ends, ctx)
    stacks = {name: matrix[name].reshape(*shape[:2], -1) for name in ARRAYS if matrix.get(name) is not None}

    def matrix_of(expert: Array) -> Array:
        arrays: dict[str, Any] = {name: one_of(stack, expert) for name, stack in stacks.items()}
        return narrow_floats(**matrix | arrays)

    return in_tiles(rows, matrix_of, shape, ends, ctx)
