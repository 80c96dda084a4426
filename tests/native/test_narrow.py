"""What is particular to narrow weights. `test_products.py` has their properties."""

import weakref
from dataclasses import replace

import jax
import numpy as np
import pytest

from exjax_ir.quantization import Quantization
from exjax_kernels.native.gemm.microkernels.rounded import narrow_microkernel
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.layers.linear import LinearLayer, LinearLayers, linear_packing
from exjax_kernels.native.runtime import cpu
from exjax_kernels.native.runtime.memory import aligned_zeros
from tests.native.examples import examples
from tests.native.formats import BFLOAT16, draw_for_matrix, draw_weight, integers, narrow_weight, packed
from tests.native.harness import assembly, assert_same_bits, intercept, normal

ZEN4 = replace(cpu.AVX512_VNNI, name="znver4", features=f"{cpu.AVX512_VNNI.features},+avx512bf16")


def run(processor, x, quantization, arrays, bits):
    microkernel = narrow_microkernel(processor, quantization, x.shape[-1], bits, input_group=32)
    packing = linear_packing(processor, [arrays[0].shape])
    layer = LinearLayer(len(arrays[0]), [packed(microkernel, packing, arrays)], Finish())
    return LinearLayers([layer], packing, microkernel)(processor, x)[0]


@pytest.mark.parametrize(
    ("processor", "quantization", "bits", "instruction"),
    [
        (ZEN4, Quantization(BFLOAT16), 16, "vdpbf16ps"),
        (ZEN4, Quantization(BFLOAT16), None, "vfmadd231ps"),
        (cpu.AVX2, Quantization(np.float16), None, "vcvtph2ps"),
        (ZEN4, integers(8), 16, "vpdpwssd"),
        (cpu.AVX512_VNNI, integers(8), 8, "vpdpbusd"),
        (cpu.AVX_VNNI, integers(4), 16, "vpdpwssd"),
        (cpu.NEON_DOT, integers(4), 16, "sdot"),
    ],
)
def test_each_processor_gets_its_instruction(processor, quantization, bits, instruction):
    arrays, _ = narrow_weight(np.random.default_rng(0), quantization, 64, 128)
    with intercept(lambda kernel, *_: [assembly(kernel)]):
        assert instruction in run(processor, normal(30, 128), quantization, arrays, bits)


@pytest.mark.parametrize("bits", [8, 16])
def test_the_largest_sums_do_not_overflow(machine, bits):
    arrays = np.int8([[127] * 256, [-128] * 256]), np.ones((2, 1), BFLOAT16)
    x = np.float32([[1] * 256, [-1] * 256, [0] * 256, [1e30] * 256])
    with machine.running():
        result = run(machine.cpu, x, integers(8), arrays, bits)
    np.testing.assert_allclose(result, x[:, :1].astype(np.float64) * 256 * [127, -128], rtol=1e-6)


def test_the_largest_sums_of_a_lone_row_fit_16_bits(machine):
    """The highest nibbles meet the lowest low digits, and then the lowest high ones."""
    arrays = np.full((1, 32), 0xFF, np.uint8), np.ones((1, 2), BFLOAT16)
    x = np.float32([[127 * 256, *[128] * 31, *[-127 * 256] * 32]])
    with machine.running():
        result = run(machine.cpu, x, integers(4, 32), arrays, 16)
    np.testing.assert_allclose(result, [[7 * x.sum()]], rtol=1e-6)


@pytest.mark.parametrize(("bits", "depth"), [(None, 192), (16, 192), (None, 8256)])
def test_a_row_has_the_same_bits_in_any_batch(machine, bits, depth):
    quantization, x = integers(4, 32, zero_points=np.int8), normal(50, depth)
    arrays, _ = narrow_weight(np.random.default_rng(0), quantization, 40, depth)
    with machine.running():
        among_many, alone = (run(machine.cpu, rows, quantization, arrays, bits) for rows in (x, x[-1:]))
    assert_same_bits(among_many[-1:], alone)


@examples(1, over=["narrow", "halves", "3 bits", "6 bits"])
def test_packing_is_undone_and_the_same_in_numpy_and_jax(draw, format):
    microkernel, depth = draw_for_matrix(draw, format)
    arrays, _ = draw_weight(draw, microkernel, (draw.size(40, 1), depth))
    for weight, packing in zip(arrays[:2], microkernel.packings(Panels(2 * draw.lanes))):
        array, rows = packing.pack(weight), np.array([[len(weight) - 1, 0]])
        assert array.shape == packing.array_shape(weight.shape)
        np.testing.assert_array_equal(jax.jit(packing.pack)(weight), array, strict=True)
        np.testing.assert_array_equal(packing.unpack(array, weight.shape), weight, strict=True)
        np.testing.assert_array_equal(packing.rows(array, rows, weight.shape), weight[rows], strict=True)


def test_packed_weights_share_a_block_only_while_they_live():
    first, second = (aligned_zeros((2**15 + 1,), BFLOAT16) for _ in range(2))
    assert first.ctypes.data % 64 == second.ctypes.data % 64 == 0
    first[:] = 1
    assert not second.any()
    large = [aligned_zeros((2**22,), np.dtype(np.int8)) for _ in range(16)]
    block = weakref.ref(large[-1].base)
    del large
    assert block() is None
