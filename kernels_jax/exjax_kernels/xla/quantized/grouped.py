"""A grouped linear layer whose stack is narrower than its input."""

from typing import Any

from jax import Array

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast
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
    """Only the experts that a tile needs become floats."""
    rows = rounded_input(input, input_bits, input_group, steps)
    stacks: dict[str, Any] = {
        name: as_stack(matrix[name], len(ends)) for name in ARRAYS if matrix.get(name) is not None
    }
    if not isinstance(input.shape[0], int):
        return grouped_linear(rows, cast(narrow_floats(**matrix | stacks), rows.dtype), ends, ctx)

    def matrix_of(expert: Array) -> Array:
        arrays: dict[str, Any] = {name: one_of(stack, expert) for name, stack in stacks.items()}
        return cast(narrow_floats(**matrix | arrays), rows.dtype)

    return in_tiles(rows, matrix_of, (*stacks["weight"].shape[:2], input.shape[1]), ends, ctx)


def as_stack(array: Array, count: int) -> Array:
    """Each of the op's arrays is a stack already, or a matrix in which the experts' rows follow each other."""
    return array.reshape(count, -1, array.shape[-1])
