"""Loads, stores and dot products of other dtypes than float32."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exjax_kernels.native.language.dots import INT8, NIBBLE, UINT8, byte_pairs, dot_bytes, dot_pairs, nibbles
from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.kernel import Kernel, dtype_of, shape_of, typed
from exjax_kernels.native.language.values import Ints
from exjax_kernels.native.language.vector_loops import pieces, vectors
from exjax_kernels.native.runtime import cpu
from exjax_kernels.native.runtime.launch import launch
from tests.native.harness import HOST, TARGETS, assembly

DTYPES = [np.int8, np.uint8, np.int16, np.int32, np.float16, jnp.bfloat16]
RANGES = [(UINT8, INT8), (INT8, INT8), (INT8, (-127, 127)), (NIBBLE, INT8), ((0, 127), INT8)]
SIZE = 64


@dataclass(frozen=True)
class Once(Kernel):
    body: object
    operands: tuple = ()
    results: tuple = ()
    items = cost = 1

    def emit(self, item, operands, results, scratch):
        self.body(*operands, *results)


def run(processor, body, arrays, *results):
    return launch(Once(body, tuple(map(shape_of, arrays)), results, cpu=processor), *arrays)


def copy(processor, x, dtype):
    def body(source, result):
        for at, mask in vectors(x.size):
            result.store(at, source.load(at, mask), mask)

    return run(processor, body, [x], typed(x.shape, dtype))[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_stores_round_and_saturate_and_loads_are_exact(machine, dtype):
    ties = [0.5, 1.5, 2.5, -0.5, -1.5, 126.5, 127.5, 254.5, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11]
    x = np.float32([np.nan, np.inf, -np.inf, *ties, -128.6, 255.6, 40_000, -40_000, 3e9, -3e9, 1e30, -7.3])
    expected = x.astype(dtype)
    if np.issubdtype(dtype, np.integer):
        low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**31 - 128)
        expected = np.nan_to_num(np.rint(x.astype(np.float64)), nan=low).clip(low, high).astype(dtype)
    with machine.running():
        for count in (1, 3, x.size):  # LLVM treats a mask of one lane in a way of its own
            stored = copy(machine.cpu, x[:count], dtype)
            assert stored.dtype == dtype
            np.testing.assert_array_equal(stored.astype(np.float32), expected[:count].astype(np.float32))
            np.testing.assert_array_equal(copy(machine.cpu, stored, np.float32), expected[:count].astype(np.float32))


def test_other_dtypes_pass_through_xla():
    x = jax.device_put(np.arange(-20, 20, dtype=np.int8), jax.devices("cpu")[0])
    np.testing.assert_array_equal(copy(HOST, x, np.uint8), np.arange(-20, 20).clip(0).astype(np.uint8), strict=True)


def test_a_shape_tells_its_dtype():
    assert typed((2,), np.int8) == typed([2], "int8") != typed((2,), np.uint8) != (2,) == typed((2,), np.float32)
    assert dtype_of(typed((2, 3), np.int8)[1:]) == np.float32
    with pytest.raises(TypeError, match=r"int8\[2\]"):
        launch(Once(None, ((2,),), ((2,),), cpu=HOST), np.zeros(2, np.int8))


@pytest.mark.parametrize("machine", TARGETS[:1], indirect=True)
def test_a_byte_that_is_left_out_is_noticed(machine):
    with machine.running(), pytest.raises(AssertionError, match="depends on"):
        run(machine.cpu, lambda x, y: y.store_first(0, x.splat()), [np.float32([1])], typed((2,), np.int8))


def extremes(low, high, shape, seed):
    """Half the lanes have only one end of the range, or the other."""
    random = np.random.default_rng(seed)
    values = random.integers(low, high + 1, shape)
    values[:, : SIZE // 2] = random.choice([low, high], (1, SIZE // 2, 1))
    return values.astype(np.int8 if low < 0 else np.uint8)


def dotting(count, a_range, b_range):
    def body(a, b, result):
        for at, _ in pieces(SIZE, module().cpu.lanes):
            left, right = ([x.view(np.int32).load_ints(at + i * SIZE) for i in range(count)] for x in (a, b))
            result[at] = dot_bytes(Ints.of(7), left, right, a_range, b_range)

    return body


@pytest.mark.parametrize("ranges", RANGES)
def test_dot_products_of_bytes_are_exact(machine, ranges):
    a, b = (extremes(*range, (9, SIZE, 4), seed) for seed, range in enumerate(ranges))
    with machine.running():
        (result,) = run(machine.cpu, dotting(9, *ranges), [a, b], typed([SIZE], np.int32))
    np.testing.assert_array_equal(result, 7 + (a.astype(int) * b).sum((0, 2)))


def test_pairs_and_nibbles(machine):
    a, b = extremes(*UINT8, (1, SIZE, 4), 0), extremes(*INT8, (1, SIZE, 4), 1)

    def body(a, b, products, low, high):
        for at, _ in pieces(SIZE, module().cpu.lanes):
            x, y = (array.view(np.int32).load_ints(at) for array in (a, b))
            even, odd = map(dot_pairs, byte_pairs(x, UINT8), byte_pairs(y, INT8))
            products[at] = even + odd
            low.view(np.int32)[at], high.view(np.int32)[at] = nibbles(x)

    with machine.running():
        products, low, high = run(machine.cpu, body, [a, b], typed([SIZE], np.int32), shape_of(a), shape_of(a))
    np.testing.assert_array_equal(products, (a.astype(int) * b).sum((0, 2)))
    np.testing.assert_array_equal([low, high], [a & 15, a >> 4])


@pytest.mark.parametrize(
    ("processor", "instruction"),
    [(cpu.AVX_VNNI, "vpdpbusd"), (cpu.AVX512_VNNI, "vpdpbusd"), (cpu.NEON_DOT, "sdot"), (cpu.AVX512, "vpmaddwd")],
)
def test_each_processor_gets_its_own_instruction(processor, instruction):
    shapes = (typed((1, SIZE, 4), np.int8),) * 2, (typed([SIZE], np.int32),)
    for ranges in RANGES:
        assert instruction in assembly(Once(dotting(1, *ranges), *shapes, cpu=processor))
