"""What autograd does not see, and the backwards of custom functions."""

import warnings

import jax
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import exjax
from exjax.kernels import Registry
from tests.support import Fn, assert_gradients_match_torch, assert_same, ops_of

X = torch.linspace(-1, 2, 6).view(2, 3)


def unseen(change):
    def model(x):
        y = x * 3
        with torch.no_grad():
            z = change(y)
        return y * y, z * x

    return model


@pytest.mark.parametrize(
    "model",
    [
        unseen(lambda y: y.clamp_(-0.5, 0.5)),
        unseen(lambda y: y[0].zero_() + 1),
        unseen(lambda y: y.float().contiguous()),
        unseen(lambda y: y.double().float()),
        torch.autocast("cpu")(unseen(lambda y: y.clamp_(-0.5, 0.5) + 1)),
        lambda x: x * x + torch.inference_mode()(torch.sum)(x),
        lambda x: x / x.abs().max().item(),
        lambda x: ((y := x * 2).detach().mul_(x).clone(), y),
    ],
)
def test_autograd_sees_what_it_does_in_torch(model):
    assert_gradients_match_torch(model, X)


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


class Round(Function):
    """Straight through, where the input is small; with a second result that has no gradient."""

    @staticmethod
    def forward(x, step):
        return (x / step).round() * step, x > 0

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(inputs[0], outputs[0])

    @staticmethod
    def backward(ctx, gradient, _):
        x, y = ctx.saved_tensors
        passed = gradient.clone()
        passed[x.abs() > 1] = 0
        return passed, gradient * (y - x) / x.shape[0] if ctx.needs_input_grad[1] else None


class ClippedInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.1, 0.1)


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0]


reverse = Reverse.apply


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.step = nn.Linear(3, 3), nn.Linear(3, 3), nn.Parameter(torch.tensor(0.3))

    def forward(self, x):
        y = reverse(self.first(x), 0.5) * 1
        ClippedInPlace.apply(y)
        y, is_positive = Round.apply(y, self.step)
        return Exp.apply(checkpoint(self.second, y + 1, use_reentrant=True)).sin() * is_positive


def test_custom_backwards_are_kept_in_a_file_for_any_size(tmp_path):
    model, x = Custom(), torch.cat([X, -X, X * 2])
    with warnings.catch_warnings(action="error", category=UserWarning):
        exjax.save(exjax.from_torch(model, (X,), dynamic_shapes=({0: Dim("batch")},)), tmp_path / "m.exjax")
    program = exjax.load(tmp_path / "m.exjax")
    apply, params, state = exjax.to_jax(program)
    ours = jax.jit(jax.grad(lambda params, x: apply(params, state, x)[0].sum(), (0, 1)))(params, x.numpy())
    (expected := model(x.requires_grad_())).sum().backward()
    assert_same(ours, [*(parameter.grad for _, parameter in sorted(model.named_parameters())), x.grad])
    run = exjax.compile(program)
    assert_same(run(x), expected)
    assert "exjax.custom_backward" not in ops_of(run.program)


def test_a_second_derivative_goes_through_a_saved_result():
    apply, params, state = exjax.to_jax(exjax.from_torch(Exp.apply, (X[0, 0],)))
    second = jax.vmap(jax.grad(jax.grad(lambda x: apply(params, state, x)[0])))(X[0].numpy())
    assert_same(second, 9 * X[0].exp())


class Branching(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient if gradient.sum() > 0 else -gradient


def gradient_of_input(program, **options):
    apply, params, state = exjax.to_jax(program, **options)
    return jax.grad(lambda x: apply(params, state, x)[0].sum())(X.numpy())


def test_a_backward_that_cannot_be_traced_is_refused_by_name_and_the_others_are_kept():
    program = exjax.from_torch(lambda x: Branching.apply(reverse(x, 3.0)), (X,))
    with pytest.raises(
        exjax.UnsupportedError, match=r"backward of Branching cannot be traced.*forward_derivative=True"
    ):
        gradient_of_input(program)
    assert_same(gradient_of_input(program, forward_derivative=True), torch.full_like(X, -6))


def test_a_backward_that_needs_the_host_is_refused_only_for_a_gradient():
    class Masked(Branching):
        backward = staticmethod(lambda ctx, gradient: gradient * gradient[gradient > 0].sum())

    apply, params, state = exjax.to_jax(program := exjax.from_torch(Fn(Masked.apply), (X,)))
    assert_same(apply(params, state, X)[0], X * 2)
    with pytest.raises(exjax.UnsupportedError, match=r"backward of .*Masked"):
        gradient_of_input(program)
    assert_same(gradient_of_input(program, forward_derivative=True), torch.full_like(X, 2))


def test_a_backward_in_a_branch_is_kept():
    program = exjax.from_torch(lambda x: torch.cond(x.sum() > 0, lambda x: Exp.apply(x), torch.sin, (x,)), (X,))
    assert_same(gradient_of_input(program), 3 * X.exp())


class Calling(Function):
    forward = staticmethod(lambda ctx, x, function: function(x))
    backward = staticmethod(lambda ctx, gradient: (-gradient, None))


@pytest.mark.slow
@pytest.mark.parametrize("branch", [lambda x: Branching.apply(x), lambda x: Calling.apply(x, lambda x: x * 2)])
def test_a_backward_in_a_branch_that_cannot_be_kept_is_refused(branch):
    program = exjax.from_torch(lambda x: torch.cond(x.sum() > 0, branch, torch.sin, (x,)), (X,))
    assert_same(exjax.compile(program)(X), X * 2)
    with pytest.raises(exjax.UnsupportedError, match=r"backward of (Branching|Calling)"):
        gradient_of_input(program)


@torch.library.custom_op("gradients::rounded", mutates_args=())
def rounded(x: torch.Tensor, step: float = 0.5) -> torch.Tensor:
    return (x / step).round() * step


rounded.register_fake(lambda x, step=0.5: torch.empty_like(x))
rounded.register_autograd(
    lambda ctx, gradient: (gradient * ctx.saved_tensors[0], None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


def test_a_custom_op_has_the_backward_that_it_registers():
    registry = Registry()
    registry.register("gradients.rounded.default")(lambda x, step=0.5: (x / step).round() * step)
    program = exjax.from_torch(lambda x: rounded(x) + torch.ops.gradients.rounded(x, step=0.25), (X,))
    assert_same(gradient_of_input(program, registry=registry), 2 * X)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_leaves_the_models_own_regions_as_they_are(mode):
    with mode():
        layer = nn.Linear(3, 3)
        program = exjax.from_torch(lambda x: x * torch.no_grad()(layer)(x) + reverse(x, 2.0), (X.clone(),))
        expected = layer(X) - 2
        assert not torch.is_grad_enabled()
    assert_same(gradient_of_input(program), expected)


def test_a_model_that_runs_only_without_gradients_has_none():
    layer = nn.Linear(3, 3)
    with torch.no_grad():
        program = exjax.from_torch(lambda x: torch.add(layer(x), 1, out=torch.empty(2, 3)), (X,))
    assert_same(exjax.compile(program)(X), layer(X) + 1)
    with pytest.raises(exjax.UnsupportedError, match="only under no_grad"):
        gradient_of_input(program)


def test_a_quantized_program_refuses_the_backward_that_it_has_dropped():
    layer = nn.Linear(3, 3)
    program = exjax.from_torch(lambda x: reverse(layer(x), 1.0), (X,))
    quantized = exjax.quantize(program, scheme="int8-weights", report=None)
    with pytest.raises(exjax.UnsupportedError, match="quantize has dropped"):
        gradient_of_input(quantized)
    expected = layer.weight.sum(0).expand(2, 3)
    assert_same(gradient_of_input(quantized, forward_derivative=True), expected, atol=0.02, rtol=0)


def test_compare_checks_gradients_and_leaves_none_behind():
    model = Custom()
    report = exjax.compare(model, (X,), gradients=True)
    assert report.ok and "gradients" in str(report)
    assert {"gradient of step", "gradient of first.bias", "gradient of input x"} <= {n.name for n in report.nodes}
    assert all(parameter.grad is None for parameter in model.parameters())


def test_compare_names_the_last_parameter_whose_gradient_differs():
    class Model(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x).sin()))

    model = Model(nn.Linear(3, 3), nn.BatchNorm1d(3).eval(), nn.Linear(3, 3))
    registry = Registry()
    registry.register("aten.sin.default")(lambda self: jax.lax.stop_gradient(jax.numpy.sin(self)))
    assert exjax.compare(model, (X,), gradients=True, registry=registry).first.name == "gradient of 0.bias"
    assert exjax.compare(
        nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), (X.repeat(2, 1) + torch.eye(4, 3),), gradients=True
    ).ok
