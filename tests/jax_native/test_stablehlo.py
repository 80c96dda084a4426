import collections
import copy
import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import exjax
from exjax.lowering import evaluator
from exjax_kernels.call import call_kernel
from tests.jax_native import models
from tests.selection import slow, slow_except
from tests.support import Fn, assert_same
from tests.zoo import cases
from tests.zoo import models as zoo


def reloaded(program, *platforms):
    return jax.export.deserialize(exjax.to_stablehlo(program, *platforms).serialize())


def call(exported, *args, **kwargs):
    args, kwargs = jax.tree.map(np.asarray, (args, kwargs))
    with jax.enable_x64(True):
        return exported.call(*args, **kwargs)


def dynamic(fn, *args, dims=Dim.AUTO):
    shapes = (tuple({0: dims} for _ in args),)
    return exjax.from_torch(Fn(fn), args, dynamic_shapes=shapes)


def test_an_export_runs_with_jax_alone(tmp_path):
    module, _, _ = zoo.build("bert")
    ids = torch.randint(3, 99, (2, 9))
    program = exjax.from_torch(module, (ids,), dynamic_shapes=[{0: Dim("batch"), 1: Dim("length", max=512)}])
    exported = exjax.to_stablehlo(program)
    assert exported.platforms == ("cpu", "cuda", "tpu") and exported.in_avals[0].dtype == np.int64
    (tmp_path / "model").write_bytes(exported.serialize())
    code = """
import sys
sys.modules.update(dict.fromkeys(["exjax", "exjax_ir", "exjax_kernels", "torch"]))
import jax, numpy as np
jax.config.update("jax_enable_x64", True)
model = jax.export.deserialize(bytearray(open("model", "rb").read()))
np.savez("out", **model.call(np.arange(3, 20)[None]))
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    with np.load(tmp_path / "out.npz") as found:
        assert_same([jnp.asarray(found[key]) for key in sorted(found)], module(torch.arange(3, 20)[None]).to_tuple())
    with pytest.raises(ValueError, match="512"):
        call(exported, np.ones((1, 513), np.int64))


@pytest.mark.parametrize(
    ("name", "dims", "shape", "platform"),
    [
        slow("gpt2", (0, 1), (3, 5), "cpu"),
        ("resnet", (0, 2, 3), (1, 3, 37, 50), "cpu"),
        ("unet", (0, 2, 3), (3, 3, 6, 10), "tpu"),
    ],
)
def test_dynamic_models_run_at_other_sizes(name, dims, shape, platform, on_cpu):
    module, args, kwargs = zoo.build(name)
    example = next(iter([*args, *kwargs.values()]))
    program = exjax.from_torch(module, (example,), dynamic_shapes=[dict.fromkeys(dims, Dim.AUTO)])
    x = torch.randn(shape) if example.is_floating_point() else torch.randint(3, 99, shape)
    assert_same(call(reloaded(program, ["cpu", platform]), x), module(x), rtol=1e-4, atol=1e-4)


def test_ranges_and_guards_are_checked_at_each_call():
    def fn(x):
        torch._check(x.shape[0] != 6)
        torch._check(x.shape[0] > 3)
        return x.view(-1, 2).sum(1)

    exported = reloaded(dynamic(fn, torch.ones(8)))
    assert_same(call(exported, torch.arange(10.0)), fn(torch.arange(10.0)))
    # At an odd size JAX trips over the reshape before it reaches the constraint.
    for size, reason in [(2, "shape constraint"), (6, "shape constraint"), (7, "number of output elements")]:
        with pytest.raises(ValueError, match="refining shapes") as caught:
            call(exported, torch.ones(size))
        assert reason in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("holds", "allowed", "excluded"),
    [
        (lambda n: n / 3 > 2.5, 8, 7),
        (lambda n: math.ceil(n / 4) == 3, 9, 13),
        (lambda n: int(n * 0.3) == 3, 10, 9),
        (lambda n: int(n * 0.7) == 8, 12, 13),
    ],
    ids=["quotient", "ceiling", "ratio", "no ratio"],
)
def test_guards_on_floats_are_checked_at_each_call(holds, allowed, excluded):
    exported = reloaded(dynamic(lambda x: x + 1 if holds(x.shape[0]) else x - 1, torch.ones(12)), ["cpu"])
    assert_same(call(exported, torch.ones(allowed)), torch.full([allowed], 2.0))
    with pytest.raises(ValueError, match="shape"):
        call(exported, torch.ones(excluded))


def test_a_guard_or_a_size_that_jax_cannot_express_is_refused():
    program = dynamic(lambda x, y: x + 1 if x.shape[0] * 0.7 > y.shape[0] else x - 1, torch.ones(12), torch.ones(3))
    with pytest.raises(exjax.UnsupportedError, match=r"0\.7.*JAX cannot check"):
        exjax.to_stablehlo(program)
    program = dynamic(lambda x: F.interpolate(x[None, None], scale_factor=1.4), torch.ones(12))
    with pytest.raises(exjax.UnsupportedError, match=r"upsample.*cannot express the size"):
        exjax.to_stablehlo(program)


def test_a_factor_that_leaves_a_dynamic_size_as_it_is():
    def fn(x):
        return [F.interpolate(x[None, None], scale_factor=1.125, mode=mode) for mode in ("nearest", "bilinear")]

    exported = reloaded(dynamic(fn, torch.ones(20, 8)), ["cpu"])
    for x in (torch.randn(6, 8), torch.randn(17, 8)):
        assert_same(call(exported, x), fn(x))


def test_a_failed_check_shows_in_the_results():
    x, index = torch.ones(3), torch.tensor([1])
    exported = reloaded(exjax.from_torch(Fn(lambda x, i: x.index_fill(0, i, 5.0)), (x, index)))
    assert call(exported, x, index).tolist() == [1, 5, 1] and np.isnan(call(exported, x, index + 2)).all()


def test_sizes_start_at_two_where_an_op_needs_that():
    x = torch.randn(5)
    assert_same(call(reloaded(dynamic(lambda x: x.topk(2)[0], torch.ones(4))), x), x.topk(2)[0])


def test_sizes_are_compared_when_the_export_runs():
    def fn(x, y):
        return torch.cond(x.shape[0] == y.shape[0], torch.sin, torch.cos, (x,)), x.shape[0] + y.shape[0]

    exported = reloaded(dynamic(fn, torch.ones(3), torch.ones(4)))
    x = torch.ones(5)
    assert_same(call(exported, x, x), (x.sin(), torch.tensor(10)))
    assert_same(call(exported, x, x[1:]), (x.cos(), torch.tensor(9)))


def test_padding_of_a_dynamic_size():
    def fn(x):
        return [F.pad(x[None], pad, mode) for mode in ("reflect", "replicate", "circular") for pad in ((2, 1), (-1, 2))]

    x = torch.randn(7)
    assert_same(call(reloaded(dynamic(fn, torch.ones(5), dims=Dim("n", min=4))), x), fn(x))


def test_a_state_of_zeros_starts_from_the_saved_values():
    module, x = models.cnn(dropout=0.5)
    program = exjax.from_torch(module, (x,))
    exported, run = reloaded(program), exjax.compile(program)
    (state, _), _ = exported.in_tree.unflatten([np.zeros(a.shape, a.dtype) for a in exported.in_avals])
    for _ in range(2):
        out, state = call(exported, state, x)
        np.testing.assert_allclose(out, run(x), atol=1e-5)
    np.testing.assert_allclose(state["1.running_var"], run.state["1.running_var"], atol=1e-6)


def test_structures_become_plain_and_fixed_arguments_are_left_out():
    Pair = collections.namedtuple("Pair", "first second")

    class Model(torch.nn.Module):
        def forward(self, scale, items, *, flag, bias):
            return Pair({1: items["z"].add_(bias) * scale}, [items["a"] + 2**40, None])

    args, bias = (2, {"z": torch.ones(2), "a": torch.arange(3)}), torch.tensor(0.5)
    program = exjax.from_torch(Model(), copy.deepcopy(args), {"flag": True, "bias": bias})
    out, written = call(reloaded(program), args[1], bias=bias)
    assert jax.tree.map(lambda array: array.tolist(), (out, written)) == (
        ({"1": [3, 3]}, [[2**40, 2**40 + 1, 2**40 + 2], None]),
        {"items_z": [1.5, 1.5]},
    )


def test_what_cannot_be_exported_is_refused():
    x = torch.randn(4)
    with pytest.raises(exjax.UnsupportedError, match=r"nonzero.*on the host"):
        exjax.to_stablehlo(exjax.from_torch(Fn(torch.nonzero), (x,)))
    program = exjax.from_torch(Fn(lambda x, n: x * n), (x, 3), dynamic_shapes=((None, Dim.DYNAMIC),))
    with pytest.raises(exjax.UnsupportedError, match="takes only arrays"):
        exjax.to_stablehlo(program)
    with pytest.raises(exjax.InputError, match="some of cpu, cuda"):
        exjax.to_stablehlo(program, ["gpu"])


@pytest.fixture
def chosen(monkeypatch):
    """The platforms of the kernels that have been called."""
    found = set()

    def recording(kernel, args, ctx):
        found.update(kernel.platforms)
        return call_kernel(kernel, args, ctx)

    monkeypatch.setattr(evaluator, "call_kernel", recording)
    return found


@pytest.mark.parametrize("name", slow_except(cases.names("float32"), "convnext", "unet", "llama", "lstm"))
def test_the_zoo_lowers_for_cuda_without_cpu_kernels(name, chosen):
    exported = exjax.to_stablehlo(exjax.load(cases.recording(name).program), ["cuda"])
    assert exported.platforms == ("cuda",) and "cpu" not in chosen


def test_cpu_kernels_serve_an_export_for_the_cpu_alone(chosen):
    program = exjax.from_torch(torch.nn.Conv2d(4, 4, 3, groups=4), (torch.ones(1, 4, 5, 5),))
    assert "stablehlo.convolution" in exjax.to_stablehlo(program).mlir_module() and not chosen
    assert "stablehlo.convolution" not in exjax.to_stablehlo(program, ["cpu"]).mlir_module() and "cpu" in chosen
