"""A product of a few rows as one reduction, into which XLA fuses all that makes floats of the stored weight.

A thread reads 16 bytes of a row at once, as words of 32 bits. It multiplies each integer of a word by the input for
that place, and scales the word's sum. All of this is in float32, and costs about five instructions for each weight.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.backends.gpu.matrices import Matrix, scaled
from exjax_ir.quantization import Quantization
from exjax_kernels.dtypes import widen

_WORD_BITS, _MANTISSA_BITS = 32, 23
_LONGEST_RUN = 32
# With fewer bytes, too few threads would run, and XLA would write the words' sums out. So those go weight by weight.
_FEWEST_BYTES = 2**23


def reduce_products(rows: Array, matrix: Matrix, spread: Callable[[Array], Array]) -> Array:
    """The float32 products [S, R, N] of the rows [S, R, K]: R sets, whose S rows share the work of unpacking.

    `spread` makes [N, R, ...] of each of the matrix's arrays, or [N, 1, ...] if all the rows meet the same matrix.
    """
    sharing, count, depth = rows.shape
    if _fills_the_gpu(matrix, count) and (places := _run_length(matrix, depth)):
        words = lax.bitcast_convert_type(matrix.weight.reshape(*matrix.weight.shape[:-1], -1, 4), np.uint32)
        weights, tables = _integers(spread(words), matrix.quantization, places), matrix.map(spread).tables()
    else:
        places, weights, tables = 1, [matrix.map(spread).floats(np.float32)], [None] * 3
    # Written out by place, so that neighbouring threads read neighbouring inputs.
    runs = rows.reshape(sharing, count, depth // places, places)
    inputs = widen(lax.optimization_barrier(jnp.stack([runs[..., place] for place in range(places)], 1)))
    size = min(places, _group_size(matrix.quantization, depth))

    def terms(inputs: Array, first: int) -> Array:
        group = range(first, first + size)
        entries = (None if table is None else _by_run(table, depth // places, first // size) for table in tables)
        return scaled(_sum(weights[i] * inputs[i] for i in group), _sum(inputs[i] for i in group), *entries)

    by_row = [_sum(terms(each, first) for first in range(0, places, size)) for each in inputs]
    # Flat, the order is kept in which threads that read the same row of a weight run together, and share it in a cache.
    flat = [each.reshape(-1, depth // places) for each in by_row]
    totals = lax.reduce(flat, [np.float32(0)] * sharing, lambda a, b: [*map(operator.add, a, b)], [1])
    return jnp.stack(totals).reshape(sharing, -1, count).mT


def rows_in_a_set(matrix: Matrix, count: int) -> int:
    """Of so many rows that meet one matrix. More than four would save little, and take longer to compile."""
    return next((size for size in (4, 2) if count % size == 0 and _fills_the_gpu(matrix, count // size)), 1)


def _fills_the_gpu(matrix: Matrix, readings: int) -> bool:
    rows, columns = matrix.weight.shape[-2:]
    return readings * rows * columns * matrix.weight.dtype.itemsize >= _FEWEST_BYTES


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _group_size(quantization: Quantization, depth: int) -> int:
    return (quantization.block and quantization.block[-1]) or depth


def _run_length(matrix: Matrix, depth: int) -> int | None:
    """How many integers make a run, which fills whole words: 8 of 4 bits fill one, and 16 of 6 bits fill three.

    None unless a row is whole runs, each of which lies in one group or is whole groups.
    """
    bits, group = matrix.quantization.bits, _group_size(matrix.quantization, depth)
    run = math.lcm(bits, _WORD_BITS) // bits
    if matrix.table_quantization and group % run == 0 and group <= _LONGEST_RUN:
        run = group  # XLA would write out a table of which several runs unpack each entry
    fits = depth % run == 0 and (group % run == 0 or run % group == 0)
    return run if fits and not matrix.quantization.is_fixed else None


def _by_run(table: Array, runs: int, index: int) -> Array:
    """Each run's entry, which is for its group of this `index` if it has several."""
    *rows, groups = table.shape
    return jnp.repeat(table, runs // groups, -1) if groups <= runs else table.reshape(*rows, runs, -1)[..., index]


def _integers(words: Array, quantization: Quantization, places: int) -> list[Array]:
    """For each place in a run, its integers as float32.

    A GPU converts integers slowly. So the bits stay where they are, as part of the mantissa of a power of two.
    """
    bits, lowest = quantization.bits, quantization.widest_limits[0]
    runs = words.reshape(*words.shape[:-1], -1, places * bits // _WORD_BITS)
    sign = 0 if quantization.is_packed else -lowest  # with this bit flipped, a byte too counts from the lowest

    def integer(place: int) -> Array:
        index, shift = divmod(quantization.first_bit(place), _WORD_BITS)
        word = runs[..., index]
        if shift + bits > _WORD_BITS:
            word, shift = word >> shift | runs[..., index + 1] << _WORD_BITS - shift, 0
        elif shift + bits > _MANTISSA_BITS:
            word, shift = word >> 16, shift - 16
        power = np.float32(2 ** (_MANTISSA_BITS - shift))  # its bit at `shift` counts 1
        pattern = word & np.uint32(2**bits - 1 << shift) ^ (power.view(np.uint32) | np.uint32(sign << shift))
        return lax.bitcast_convert_type(pattern, np.float32) - (power - np.float32(lowest))

    return [*map(integer, range(places))]
