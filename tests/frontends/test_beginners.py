"""A new user's first mistakes."""

import functools
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import exjax
from tests.support import Fn, assert_same

X = torch.linspace(-1, 1, 8).view(2, 4)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(3, 4), nn.Linear(4, 3)
        self.register_buffer("calls", torch.zeros(()))

    def decode(self, latent, scale=1.0):
        self.calls += 1
        return self.decoder(latent) * scale

    def forward(self, x):
        return self.decode(self.encoder(x))


@pytest.mark.parametrize(
    ("make", "weight"),
    [
        (lambda vae: vae.decode, "decoder.weight"),
        (lambda vae: lambda latent: vae.decode(latent).relu(), "decoder.weight"),
        (lambda vae: lambda latent: vae(latent[:, :3]), "decoder.weight"),
        (lambda vae: functools.partial(vae.decode, scale=2.0), "decoder.weight"),
        (lambda vae: (lambda a, b: lambda latent: a(b(latent)))(vae.encoder, vae.decoder), "b.weight"),
    ],
)
def test_a_method_or_a_function_is_exported_with_its_parameters(make, weight):
    vae = Autoencoder()
    program = exjax.from_torch(make(vae), (X,))
    assert vae.calls == 0 and weight in exjax.to_jax(program)[1]
    assert_same(exjax.compile(program)(X), make(vae)(X))


def test_a_method_keeps_its_arguments_names_and_its_state():
    vae = Autoencoder()
    run = exjax.compile(exjax.from_torch(vae.decode, (X,), dynamic_shapes={"latent": {0: Dim("batch")}}))
    assert_same(run(latent=X[:1]), vae.decode(X[:1]))
    assert run.state["calls"] == 1
    assert exjax.compare(vae.decode, (X,), gradients=True).ok


def test_a_function_of_torch_is_exported():
    assert_same(exjax.compile(exjax.from_torch(torch.tanh, (X,)))(X), X.tanh())


def test_a_class_is_told_from_its_instance():
    with pytest.raises(exjax.InputError, match=r"make one with Autoencoder\(...\)"):
        exjax.from_torch(Autoencoder, (X,))


@pytest.mark.parametrize("exported_first", [False, True])
def test_dims_have_the_users_names(exported_first):
    model, args = Fn(lambda x, y: x.flatten().sum() + y), (X, torch.ones(6))
    shapes = (({0: Dim("batch"), 1: Dim("length", max=9)}, {0: 2 * Dim("half")}),)
    given = [torch.export.export(model, args, dynamic_shapes=shapes)] if exported_first else [model, args, None, shapes]
    program = exjax.from_torch(*given)
    assert "float32[batch, length]" in repr(program) and "float32[2 * half]" in repr(program)
    with pytest.raises(exjax.InputError, match="is 10, but must be at most 9"):
        exjax.compile(program)(np.ones((3, 10)), np.ones(4))


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_forgotten_eval_is_warned_of_once(decomposed):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    exported = torch.export.export(model, (X,))
    program = exjax.from_torch(exported.run_decompositions() if decomposed else exported)
    with pytest.warns(UserWarning, match=r"batch norm `1`, dropout `2`.*model.eval\(\)") as caught:
        run = exjax.compile(program)
        run(X), run(X)
    assert [warning.filename for warning in caught] == [__file__]


def test_what_is_the_same_in_both_modes_is_not_warned_of():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4, track_running_stats=False), Fn(torch.rand_like))
    with warnings.catch_warnings(action="error", category=UserWarning):
        exjax.compile(exjax.from_torch(model.eval(), (X,)))


@torch.library.custom_op("beginners::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


def test_a_missing_kernel_says_when_the_host_is_the_way():
    with pytest.raises(exjax.UnsupportedError, match=r'register\("beginners.positives.default", host=True\)') as error:
        exjax.compile(exjax.from_torch(Fn(positives), (X,)))
    assert "run_decompositions" not in str(error.value)


def test_a_missing_kernel_says_when_decomposing_is_the_way():
    exported = torch.export.export(Fn(torch.ops.aten._cast_Double), (X,))
    with pytest.raises(exjax.UnsupportedError, match=r"can spell aten._cast_Double.default.*run_decompositions\(\)"):
        exjax.compile(exjax.from_torch(exported))
    assert_same(exjax.compile(exjax.from_torch(exported.run_decompositions()))(X), X.double())


def for_any_batch(model):
    return exjax.compile(exjax.from_torch(model, (X,), dynamic_shapes=({0: Dim("batch")},)))


def test_an_empty_batch_runs():
    model = nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32), nn.Flatten(), nn.Softmax(-1))
    assert_same(for_any_batch(model)(X[:0]), model(X[:0]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.view(x.shape[0], 2, -1), "could be any size, since the tensor is empty.*batch of at least one"),
        (lambda x: x.amax(0), r"on the empty shape \(0, 4\).*at least one item"),
    ],
)
def test_an_empty_batch_that_torch_refuses_has_the_constraint_named(model, message):
    with pytest.raises(exjax.ExecutionError, match=message):
        for_any_batch(model)(X[:0])
