import copy

import jax
import numpy as np
import pytest
import torch
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import Dim, export

import exjax
from exjax.frontends.files import methods
from tests.pte.lowering import lower, quantized, run_on_executorch, write
from tests.pte.models import Cnn, Flow, Nested, Portable, Stateful, build
from tests.support import Fn, assert_same, ops_of


def run_file(path, **options):
    return exjax.compile(exjax.load(path, **options))


def test_out_variants_and_views_match_eager_and_the_runtime(tmp_path):
    module, args = build(Portable, (3, 4))
    path = lower(tmp_path / "m.pte", module, args)
    results = run_file(path)(*args)
    assert_same(results, module(*args))
    assert_same(results, run_on_executorch(path, *args))


def test_channels_last_weights_and_inputs_keep_their_values(tmp_path):
    module, (x,) = build(Cnn, (2, 3, 8, 6))
    module, x = module.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    program = exjax.load(lower(tmp_path / "m.pte", module, (x,), emit_stacktrace=True))
    assert_same(exjax.compile(program)(x), module(x))
    _, params, state = exjax.to_jax(program)
    assert (len(params), [value.shape for value in state.values()]) == (10, [(8,), (8,)])
    assert "x = self.stem(x)" in {node.source.code for node in program.graph.nodes}


def test_jumps_become_branches_and_loops(tmp_path):
    module, (x, y) = build(Flow, (3, 4), (4,))
    run = run_file(lower(tmp_path / "m.pte", module, (x, y)))
    for x in (torch.ones(3, 4), -torch.ones(3, 4), torch.arange(12.0).view(3, 4) - 1):
        assert_same(run(x, y), module(x, y))


@pytest.mark.slow
def test_a_view_whose_base_the_exporter_lost_is_refused(tmp_path):
    def fn(xs, first):
        return torch._higher_order_ops.scan(lambda c, x: ((c.view(2, 2) + 1).view(4), c + x), first, xs)

    args = torch.randn(3, 4), torch.randn(4)
    exported = export(Fn(fn), args)
    with pytest.raises(exjax.FormatError, match="remove_view_copy=False"):
        exjax.load(write(tmp_path / "lost.pte", exported))
    assert_same(run_file(write(tmp_path / "kept.pte", exported, remove_view_copy=False))(*args), fn(*args))


def assert_steps_match(run, module):
    for position in ([2, 0], [1, 2]):
        ours, theirs = (torch.arange(6.0).view(2, 3) + position[0] for _ in range(2))
        assert_same(run(ours, torch.tensor(position)), module(theirs, torch.tensor(position)))
        torch.testing.assert_close(ours, theirs)


def test_state_without_an_initial_value_starts_from_zero_with_a_warning(tmp_path):
    module = Stateful()
    path = lower(tmp_path / "m.pte", module, (torch.ones(2, 3), torch.tensor([2, 0])))
    with pytest.warns(UserWarning, match="'buffer_0', 'buffer_1', so it starts from zero") as caught:
        run = run_file(path)
    assert caught[0].filename == __file__
    module.total.zero_()
    assert_steps_match(run, module)


@pytest.mark.filterwarnings("error::UserWarning")
def test_named_and_initialized_state_written_in_place(tmp_path):
    options = {"run_reinplace_pass": True, "emit_mutable_buffer_names": True}
    passes = [InitializedMutableBufferPass(["total", "cache"])]
    path = lower(tmp_path / "m.pte", Stateful(), (torch.ones(2, 3), torch.tensor([2, 0])), passes=passes, **options)
    run, module = run_file(path), Stateful()
    assert_steps_match(run, module)
    assert_same([run.state["total"], run.state["cache"]], [module.total, module.cache])


def test_methods_and_call_structure(tmp_path):
    a, b, c = torch.randn(3, 2)
    exported = {"mix": export(Nested(), ([a, b], 2), {"offset": c}), "negate": export(Fn(torch.neg), (a,))}
    path = write(tmp_path / "m.pte", exported, constants={"length": 7, "facts": (0.5, "text", torch.arange(3))})
    assert sorted(methods(path)) == ["facts", "length", "mix", "negate"]
    mix = run_file(path, method="mix")
    assert_same(mix([a, b], 2, offset=c), Nested()([a, b], 2, offset=c))
    assert list(mix([a, b], offset=c)) == ["sum", "rest"]
    assert_same(run_file(path, method="negate")(a), -a)
    assert run_file(path, method="length")() == 7
    assert_same(run_file(path, method="facts")(), (0.5, "text", torch.arange(3)))
    with pytest.raises(exjax.InputError, match="fixed `arg1` at 2"):
        mix([a, b], 3, offset=c)
    for method in (None, "other"):
        with pytest.raises(exjax.InputError, match="choose one of: mix, negate"):
            exjax.load(path, method=method)


def test_weights_in_a_ptd_keep_their_names_and_get_gradients(split):
    path, data, module, (x,) = split
    apply, params, state = exjax.to_jax(exjax.load(path, data=data))
    module = copy.deepcopy(module).requires_grad_()
    module(x).square().sum().backward()
    gradients = jax.grad(lambda params: (apply(params, state, x.numpy())[0] ** 2).sum())(params)
    names = [name for name, _ in module.named_parameters()]
    assert sorted(params) == sorted(names)
    assert_same([gradients[name] for name in names], [parameter.grad for parameter in module.parameters()])


def test_quantized_kernels_match_the_runtime(tmp_path):
    module, args = build(lambda: torch.nn.Linear(8, 4), (3, 8))
    path = lower(tmp_path / "m.pte", quantized(module, args, is_per_channel=True), args)
    program = exjax.load(path)
    assert "quantized_decomposed.dequantize_per_channel.default" in ops_of(program)
    assert_same(exjax.compile(program)(*args), run_on_executorch(path, *args))


def test_only_dims_that_can_vary_accept_smaller_sizes(tmp_path):
    module = Fn(lambda x, count, offsets: (x + offsets).sum(1) / x.shape[0] * count, offsets=torch.randn(5, 3))
    shapes = (({0: Dim("batch", max=6)}, Dim.DYNAMIC),)
    run = run_file(lower(tmp_path / "m.pte", module, (torch.randn(2, 5, 3), 4), dynamic_shapes=shapes))
    for batch in (1, 3, 6):
        x = torch.randn(batch, 5, 3)
        assert_same(run(x, batch + 1), module(x, batch + 1))
    with pytest.raises(exjax.InputError, match="dim 0 of `arg0` is 7, but must be at most 6"):
        run(np.zeros((7, 5, 3), np.float32), 2)
    with pytest.raises(exjax.InputError, match="dim 1 of `arg0` is 1, but must be 5"):
        run(np.zeros((2, 1, 3), np.float32), 2)


library = torch.library.Library("pte_test", "DEF")
library.define("scale(Tensor x, float factor) -> Tensor")
library.define("scale.out(Tensor x, float factor, *, Tensor(a!) out) -> Tensor(a!)")
library.impl("scale", lambda x, factor: x * factor, "CompositeExplicitAutograd")


def test_a_custom_op_takes_its_arguments_in_order(tmp_path):
    x = torch.randn(3)
    program = exjax.load(lower(tmp_path / "m.pte", Fn(lambda x: torch.ops.pte_test.scale(x, 2.5)), (x,)))
    with pytest.raises(exjax.UnsupportedError, match=r"pte_test.scale.default(.|\n)*my_kernel\(arg0, arg1\)"):
        exjax.compile(program)
    registry = exjax.kernels.Registry()
    registry.register("pte_test.scale.default")(lambda arg0, arg1: arg0 * arg1)
    assert_same(exjax.compile(program, registry=registry)(x), x * 2.5)
