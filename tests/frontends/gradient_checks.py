"""A model of three layers, and which of their gradients exjax gives or refuses."""

import jax
import pytest
import torch
from torch import nn

import exjax
from tests.support import assert_same

X = torch.linspace(-1, 2, 6).view(2, 3)


def cases(quick, slow):
    return [
        pytest.param(case, id=name, marks=[pytest.mark.slow] * (name in slow)) for name, case in (quick | slow).items()
    ]


class Layers(nn.Module):
    """`middle(self, h)` comes between the first layer and the head."""

    def __init__(self, middle=lambda self, h: self.second(self.act(h))):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.act, self.second, self.head = nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 2)
        self.middle = middle

    def forward(self, x):
        return self.head(self.middle(self, self.first(x)))


def gradients(program, prefixes, x=X, **options):
    apply, params, state = exjax.to_jax(program, **options)
    trained = {name: weight for name, weight in params.items() if name.startswith(prefixes)}
    return jax.jit(jax.grad(lambda trained: (apply(params | trained, state, x.numpy())[0] ** 2).sum()))(trained)


def assert_gradients(program, model, prefixes="", x=X, **options):
    model.zero_grad()
    (model(x) ** 2).sum().backward()
    ours = gradients(program, prefixes, x, **options)
    assert ours
    for name, gradient in ours.items():
        theirs = model.get_parameter(name).grad
        assert_same(gradient, torch.zeros(gradient.shape) if theirs is None else theirs)


def assert_refused_before_the_head(program, model, cause, folder):
    exjax.save(program, folder / "model.exjax")
    loaded = exjax.load(folder / "model.exjax")
    assert_same(exjax.compile(loaded)(X), model(X))
    assert_gradients(loaded, model, "head")
    with pytest.raises(exjax.UnsupportedError, match=f"(?s){cause}.*forward_derivative=True"):
        gradients(loaded, "first")
