"""What an export that the user made shows of the backwards that it has lost."""

import jax
import pytest
import torch
from flax import nnx
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import exjax
from tests.frontends.gradient_checks import (
    Layers,
    X,
    assert_gradients,
    assert_refused_before_the_head,
    cases,
    gradients,
)
from tests.support import assert_same, needs_recent_torch, save

pytestmark = needs_recent_torch


class Reverse(Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Same(Reverse):
    @staticmethod
    def forward(ctx, x):
        return x


class Step(Reverse):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).float()


class Quiet(Reverse):
    @staticmethod
    def forward(ctx, x):
        with torch.no_grad():
            y = x.sin()
        return y * 2


class InPlace(Reverse):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


class Direct(nn.Module):
    def forward(self, x):
        return Step.apply(x)


class Inherited(Direct):
    def forward(self, x):
        return super().forward(x)


def load(model, folder, **options):
    return exjax.load(save(model, (X,), folder / "model.pt2", **options))


def around(module):
    model = Layers()
    model.act = module
    return model


LOST = {"helper": (Layers(lambda self, h: Reverse.apply(h)), {}), "no_derivative": (around(Direct()), {})}
MORE_LOST = {
    "identity": (Layers(lambda self, h: Same.apply(h)), {}),
    "inherited": (around(Inherited()), {}),
    "own_no_grad": (Layers(lambda self, h: Quiet.apply(h)), {}),
    "own_no_grad_twice": (Layers(lambda self, h: Quiet.apply(self.second(Quiet.apply(h)))), {}),
    "in_place": (Layers(lambda self, h: InPlace.apply(h)), {}),
    "in_checkpoint": (Layers(lambda self, h: checkpoint(Step.apply, h, use_reentrant=True)), {}),
    "in_branch": (Layers(lambda self, h: torch.cond(h.sum() > -9, lambda h: Step.apply(h), torch.sin, (h,))), {}),
    "strict": (around(Direct()), {"strict": True}),
    "strict_identity": (Layers(lambda self, h: Same.apply(h)), {"strict": True}),
    "decomposed": (around(Direct()), {"decomposed": True}),
    "strict_decomposed": (around(Direct()), {"strict": True, "decomposed": True}),
    "decomposed_no_grad": (Layers(lambda self, h: h + torch.no_grad()(self.second)(h)), {"decomposed": True}),
}


@pytest.mark.parametrize("case", cases(LOST, MORE_LOST))
def test_a_gradient_through_a_lost_backward_is_refused(case, tmp_path):
    model, options = case
    assert_refused_before_the_head(load(model, tmp_path, **options), model, "from_torch", tmp_path)


class Scaler:
    def apply(self, x):
        return self.forward(x)

    def forward(self, x):
        return x * getattr(self, "factor", 2)


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


class Square(nn.Module):
    def forward(self, x):
        return x * x


class Wrapper(nn.Module):
    def forward(self, *args, **kwargs):
        return torch.sin(*args, **kwargs)


unregistered = Wrapper()


def forward(x):
    return x.cos()


class Others(nn.Module):
    """Calls of `apply` and of `forward` that belong to no custom function."""

    def __init__(self):
        super().__init__()
        self.layer, self.square, self.in_a_list = nn.Linear(3, 3), Square(), [Square()]

    def forward(self, x):
        x = Scaler().forward(x)
        x = Scaler().apply(x)
        x = Swish()(x)
        x = unregistered(x)
        x = self.in_a_list[0](self.square(x))
        x = self.layer.apply(lambda module: None)(x)
        x = self.layer.forward(x).view_as(x)
        x = checkpoint(forward, x, use_reentrant=False)
        return checkpoint(self.layer, x, use_reentrant=False)


def checkpoints(self, h):
    for layer in self.second, self.act:
        h = checkpoint(layer, h, use_reentrant=True)
    h = h.sin()
    with torch.no_grad():
        target = self.second(h)
    return checkpoint(self.second, h * target, use_reentrant=True)


def function_under_no_grad(self, h):
    with torch.no_grad():
        step = Step.apply(h)
    with torch.no_grad():
        target = self.second(h)
    return h * step + target


def mask_under_no_grad(self, h):
    with torch.no_grad():
        mask = (h > h.mean()).float()
    return h * mask


KEPT = {"others": (around(Others()), {}), "checkpoints": (Layers(checkpoints), {})}
MORE_KEPT = {
    "under_no_grad": (Layers(function_under_no_grad), {}),
    "strict_under_no_grad": (Layers(function_under_no_grad), {"strict": True}),
    "detached": (Layers(lambda self, h: h * Step.apply(h).detach()), {}),
    "decomposed_mask": (Layers(mask_under_no_grad), {"decomposed": True}),
}


@pytest.mark.parametrize("case", cases(KEPT, MORE_KEPT))
def test_a_gradient_that_nothing_lost_bears_on_is_torchs(case, tmp_path):
    model, options = case
    assert_gradients(load(model, tmp_path, **options), model)


@pytest.mark.slow
def test_a_no_grad_inside_a_reentrant_checkpoint_is_refused(tmp_path):
    model = Layers(lambda self, h: checkpoint(lambda h: mask_under_no_grad(self, h.sin()), h, use_reentrant=True))
    with pytest.raises(exjax.UnsupportedError, match=r"which code .* ran under no_grad"):
        gradients(load(model, tmp_path), "first")


def test_the_forwards_derivative_is_given_only_when_asked_for():
    model = Layers(lambda self, h: Reverse.apply(h))
    program = exjax.from_torch(torch.export.export(model, (X,)))
    assert_gradients(program, Layers(lambda self, h: h), ("first", "head"), forward_derivative=True)
    apply, params, state = exjax.to_jax(program)
    for derivative in jax.jacfwd, jax.jacrev, lambda function: jax.jit(jax.jacfwd(function)):
        with pytest.raises(exjax.UnsupportedError, match=r"test_lost_backwards|gradient_checks"):
            derivative(lambda x: apply(params, state, x)[0])(X.numpy())
    loss = nnx.grad(lambda layer: layer(X.numpy()).sum())
    with pytest.raises(exjax.UnsupportedError, match="forward_derivative=True"):
        loss(exjax.to_flax(program))
    assert_same(loss(exjax.to_flax(program, forward_derivative=True))["head"]["bias"][...], torch.full((2,), 2.0))


@pytest.mark.slow
def test_frozen_layers_before_a_lost_backward_need_no_gradient(tmp_path):
    model = around(Direct())
    model.first.requires_grad_(False)
    assert_gradients(load(model, tmp_path), model, remat="act")


@pytest.mark.slow
def test_a_hook_on_a_weight_of_an_exported_program_is_refused(tmp_path):
    model = Layers()
    model.first.bias.register_hook(torch.neg)
    program = exjax.from_torch(torch.export.export(model, (X,)))
    assert_refused_before_the_head(program, model, "hook on `first.bias`", tmp_path)


@pytest.mark.slow
def test_an_unregistered_activation_of_transformers_is_no_custom_function(tmp_path):
    activations = pytest.importorskip("transformers.activations").ACT2FN
    model = Layers(lambda self, h: activations["silu"](h))
    assert_gradients(load(model, tmp_path), model)
