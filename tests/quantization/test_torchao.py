"""Models that torchao has quantized, whose weights are tensor subclasses."""

import pytest
import torch

import exjax
from tests.devices.absent import lowered_for
from tests.support import Fn, assert_matches_torch, assert_same, ops_of

ao = pytest.importorskip("torchao.quantization")
opaque = pytest.importorskip("torchao.prototype.quantization.int4")

# Each with the bytes that it may take for a weight, scales included.
CONFIGS = {
    "int8": (ao.Int8WeightOnlyConfig(), 1.2),
    "int8 in groups": (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)), 1.3),
    "int8 dynamic": (ao.Int8DynamicActivationInt8WeightConfig(), 1.2),
    "int4": (ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)), 0.75),
    "8da4w": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), 0.75),
    "int4 packed for this processor": (opaque.PrototypeInt4WeightOnlyConfig(group_size=32), 0.85),
    "float8": (ao.Float8WeightOnlyConfig(), 1.2),
}


def quantized(name):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(128, 80)).eval()
    ao.quantize_(model, CONFIGS[name][0])
    return model, torch.randn(3, 128)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_quantized_module_matches_and_stays_small(name, tmp_path):
    model, x = quantized(name)
    expected = model(x)
    exjax.save(exjax.from_torch(model, (x,)), tmp_path / "m.exjax")
    program = exjax.load(tmp_path / "m.exjax")
    assert_same(exjax.compile(program)(x), expected)
    assert sum(weight.nbytes for weight in program.weights.values()) < CONFIGS[name][1] * 128 * 80
    torch.testing.assert_close(model(x), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "float8"])
def test_a_gpu_reads_its_integers(name):
    model, x = quantized(name)
    with lowered_for("gpu"):
        run = exjax.compile(exjax.from_torch(model, (x,)))
    assert_same(run(x), model(x))
    assert {"exjax.narrow_linear", "exjax.quantized_linear", "aten._int_mm.default"} & set(ops_of(run.program))


def test_a_file_with_subclasses_says_how_to_save_one_without(tmp_path):
    model, x = quantized("int8")
    exported = torch.export.export(model, (x,))
    torch.export.save(exported, tmp_path / "m.pt2")
    with pytest.raises(exjax.FormatError, match=r"exported.run_decompositions\(\{\}\)"):
        exjax.load(tmp_path / "m.pt2")
    torch.export.save(exported.run_decompositions({}), tmp_path / "m.pt2")
    assert_same(exjax.compile(exjax.load(tmp_path / "m.pt2"))(x), model(x))


@pytest.mark.parametrize("block", [[4, 16], [1, 16], [2, 4]])
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu])
def test_the_float8_ops(block, scale_dtype):
    def there_and_back(x):
        scale = torch.ops.torchao.choose_scale_float8(x, block, torch.float8_e4m3fn, scale_dtype, 0.5, 20.0)
        small = torch.ops.torchao.quantize_affine_float8_non_decomposed(x, scale)
        return scale, torch.ops.torchao.dequantize_affine_float8_non_decomposed(small, scale)

    assert_matches_torch(there_and_back, torch.randn(4, 16, generator=torch.Generator().manual_seed(0)) ** 5)


def test_a_product_with_int8_rows():
    weight = torch.arange(-64, 64, dtype=torch.int8).view(4, 32)
    product = Fn(lambda x, w, s: torch._weight_int8pack_mm(x, w, s), w=weight, s=torch.linspace(0.1, 0.2, 4))
    assert_matches_torch(product, torch.linspace(-1, 1, 64).view(2, 32))
