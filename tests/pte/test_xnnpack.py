import copy
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from torch.export import Dim
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, quantize_
from torchao.quantization.granularity import PerGroup

import exjax
from tests.pte.lowering import lower, quantized, run_on_executorch
from tests.pte.models import Arithmetic, Attention, Cnn, Layers, Mlp, Windows, build
from tests.support import assert_same, delegate_count, ops_of

SLOW = pytest.mark.slow


def lowered(tmp_path, module, args, **options):
    path = lower(tmp_path / "m.pte", module, args, xnnpack=True, **options)
    assert b"XnnpackBackend" in path.read_bytes()
    return path, exjax.compile(exjax.load(path))


@pytest.mark.parametrize(("model", "shapes"), [(Windows, [(2, 4, 9, 8)]), (Arithmetic, [(2, 4, 6), (4, 1)])])
def test_every_kind_of_node_matches_eager(tmp_path, model, shapes):
    module, args = build(model, *shapes)
    _, run = lowered(tmp_path, module, args)
    assert_same(run(*args), module(*args))
    assert delegate_count(run) == 1


def test_layout_transposes_cancel(cnn):
    path, module, args = cnn
    program = exjax.load(path)
    assert not [op for op in ops_of(program) if "permute" in op]
    run = exjax.compile(program)
    assert_same(run(*args), module(*args))
    assert ops_of(run.program).count("exjax.reorder") <= 2


def test_gradients_reach_the_input_and_the_weights(cnn):
    path, module, (x,) = cnn
    apply, params, state = exjax.to_jax(exjax.load(path))
    module, x = copy.deepcopy(module).requires_grad_(), x.clone().requires_grad_()
    module(x).square().sum().backward()
    loss = jax.grad(lambda params, x: (apply(params, state, x)[0] ** 2).sum(), (0, 1))
    by_name, by_input = jax.jit(loss)(params, x.detach().numpy())
    # The first convolution has been merged with its batch norm.
    expected = [x.grad, *(parameter.grad for parameter in (*module.block.parameters(), *module.head.parameters()))]
    assert_same([by_input, *(by_name[f"param_{number}"] for number in range(2, 8))], expected)


@SLOW
def test_it_can_be_saved_and_quantized(cnn, tmp_path):
    path, module, args = cnn
    program = exjax.load(path)
    exjax.save(program, tmp_path / "m.exjax")
    assert_same(exjax.compile(exjax.load(tmp_path / "m.exjax"))(*args), module(*args))
    small = exjax.quantize(program, [args], "int8")
    assert any(weight.dtype == np.int8 for weight in small.weights.values())
    assert_same(exjax.compile(small)(*args), module(*args), rtol=0, atol=0.03)


def test_it_runs_without_torch(cnn, tmp_path):
    path, module, (x,) = cnn
    np.save(tmp_path / "x.npy", x.numpy())
    script = (
        "import sys; sys.modules['torch'] = sys.modules['executorch'] = None; import exjax, numpy as np; "
        "np.save('y.npy', exjax.compile(exjax.load(sys.argv[1]))(np.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", script, path], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), module(x))


def test_channels_last_inputs_and_outputs(tmp_path):
    module, (x,) = build(lambda: torch.nn.Conv2d(3, 4, 3), (2, 3, 8, 6))
    x = x.to(memory_format=torch.channels_last)
    assert_same(lowered(tmp_path, module, (x,))[1](x), module(x))


def test_smaller_batches_and_images(tmp_path):
    module, args = build(lambda: torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.MaxPool2d(2)), (2, 3, 8, 6))
    shapes = ({0: Dim("batch", max=4), 2: 2 * Dim("half", min=3, max=8)},)
    _, run = lowered(tmp_path, module, args, dynamic_shapes=shapes)
    for x in (torch.randn(1, 3, 6, 6), torch.randn(3, 3, 12, 6)):
        assert_same(run(x), module(x))
    with pytest.raises(exjax.InputError, match="dim 1 of `arg0` is 2, but must be 3"):
        run(torch.randn(1, 2, 6, 6))


@SLOW
def test_smaller_batches_and_sequences(tmp_path):
    module, _ = build(Attention)
    shapes = ({0: Dim("batch", max=4), 1: Dim("length", max=16)},)
    _, run = lowered(tmp_path, module, (torch.randint(10, (2, 5)),), dynamic_shapes=shapes)
    for shape in [(1, 1), (3, 7), (4, 16)]:
        tokens = torch.randint(10, shape)
        assert_same(run(tokens), module(tokens))


def test_float16_matches_the_runtime(tmp_path):
    module, args = build(Cnn, (2, 3, 8, 6), dtype=torch.float16)
    path, run = lowered(tmp_path, module, args)
    assert_same(run(*args), run_on_executorch(path, *args), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("per_channel", [pytest.param(False, marks=SLOW), True])
def test_int8_is_within_one_step_of_the_runtime(tmp_path, per_channel):
    module, args = build(Layers, (2, 4, 7, 6), (2, 4, 7, 6))
    module = quantized(module, args, is_per_channel=per_channel)
    path, run = lowered(tmp_path, module, args)
    outputs = module.graph.output_node().args[0]
    for ours, theirs, output in zip(run(*args), run_on_executorch(path, *args), outputs, strict=True):
        step = output.args[1] if "dequantize" in str(output.target) else 1e-5
        assert_same(ours, theirs, rtol=0, atol=step * 1.001)


def grouped(module, args):
    quantize_(module, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    return module


def dynamic(**config):
    return lambda module, args: quantized(module, args, is_per_channel=True, is_dynamic=True, **config)


@pytest.mark.parametrize(
    ("model", "shape", "quantize"),
    [
        pytest.param(lambda: torch.nn.Conv2d(3, 4, 3), (2, 3, 8, 6), dynamic(), id="per image", marks=SLOW),
        pytest.param(lambda: torch.nn.Linear(8, 4), (3, 8), dynamic(weight_qmin=-8, weight_qmax=7), id="4 bits"),
        pytest.param(Mlp, (3, 64), grouped, id="4 bits in groups"),
    ],
)
def test_dynamic_quantization_matches_the_runtime(tmp_path, model, shape, quantize):
    module, args = build(model, shape)
    path, run = lowered(tmp_path, quantize(module, args), args)
    assert_same(run(*args), run_on_executorch(path, *args))


def test_four_bits_in_groups_run_natively_where_the_file_knows_no_size(tmp_path):
    module, args = build(Mlp, (3, 64))
    path, run = lowered(tmp_path, grouped(module, args), args, dynamic_shapes=({0: torch.export.Dim("n", max=8)},))
    assert_same(run(*args), run_on_executorch(path, *args))
    fused = [node.args["graph"] for node in run.program.graph.walk() if node.op == "exjax.linear"]
    assert any(node.op == "exjax.narrow_linear" for graph in fused for node in graph.nodes)


@SLOW
def test_four_bit_rows_of_odd_length_match_eager(tmp_path):
    """ExecuTorch's runtime gets these wrong. With one row, XNNPACK and eager choose the same scale."""
    module, args = build(lambda: torch.nn.Linear(7, 4), (1, 7))
    module = dynamic(weight_qmin=-8, weight_qmax=7)(module, args)
    assert_same(lowered(tmp_path, module, args)[1](*args), module(*args))
