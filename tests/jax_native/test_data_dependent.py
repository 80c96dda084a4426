"""Sizes that depend on data, in a function that is differentiated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import exjax
from tests.jax_native import models
from tests.selection import slow
from tests.support import Fn, assert_same


class GraphLayer(nn.Module):
    """Replaces the self-loops, as PyTorch Geometric's layers do."""

    def __init__(self):
        super().__init__()
        self.linear, self.strength = nn.Linear(3, 3), nn.Parameter(torch.rand(8))

    def forward(self, x, edge_index):
        keep = edge_index[0] != edge_index[1]
        source, target = torch.cat([edge_index[:, keep], torch.arange(len(x)).repeat(2, 1)], 1)
        weights = torch.cat([self.strength[keep], x.new_ones(len(x))])
        return x.new_zeros(x.shape).index_add(0, target, self.linear(x)[source] * weights[:, None]).tanh()


class Network(nn.Module):
    def __init__(self, own_edges=None):
        super().__init__()
        self.layers = nn.ModuleList([GraphLayer(), GraphLayer()])
        self.register_buffer("edges", own_edges)

    def forward(self, x, edge_index=None):
        for layer in self.layers:
            x = layer(x, self.edges if edge_index is None else edge_index)
        return x


EDGES = torch.tensor([[0, 1, 2, 2, 3, 4, 4, 0], [1, 1, 0, 2, 4, 3, 0, 2]])
X = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def network():
    module = Network()
    module(X, EDGES).sum().backward()
    return exjax.from_torch(module, (X, EDGES)), models.gradients(module)


@pytest.mark.parametrize(("wrap", "remat"), [slow(lambda fn: fn, False), (jax.jit, False), (jax.jit, True)])
def test_a_fixed_graph_has_pytorchs_gradients(network, wrap, remat):
    program, expected = network
    with jax.enable_x64(remat):
        apply, params, state = exjax.to_jax(program, remat=remat)
        edges = jnp.asarray(EDGES.numpy(), np.int32)
        found = wrap(jax.grad(lambda params, x: apply(params, state, x, edges)[0].sum()))(params, X.numpy())
    assert_same([found[name] for name in expected], list(expected.values()))


@pytest.mark.parametrize("remat", [False, True])
def test_under_jit_the_argument_that_must_be_concrete_is_named(network, remat):
    apply, params, state = exjax.to_jax(network[0], remat=remat)
    with pytest.raises(exjax.UnsupportedError, match=r"\): the argument `edge_index` must be concrete"):
        jax.jit(apply)(params, state, X.numpy(), EDGES.numpy())


def test_a_flax_module_may_hold_its_graph_in_a_buffer():
    module = Network(EDGES)
    layer = exjax.to_flax(exjax.from_torch(module, (X,)))
    assert_same(nnx.jit(lambda layer, x: layer(x))(layer, X.numpy()), module(X))
    torch.testing.assert_close(exjax.to_state_dict(layer), dict(module.state_dict()))


SELECTIONS = {
    "masked_select": lambda x, counts: x.masked_select(counts[:, None] > 2),
    "repeat_interleave": lambda x, counts: x.repeat_interleave(counts, 0),
    "nonzero": lambda x, counts: x[(counts > 1).nonzero()[:, 0]],
    "item": lambda x, counts: x * torch.ones(counts.max().item()).sum(),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_gradient_passes_through_what_is_selected(name):
    fn, counts = SELECTIONS[name], torch.tensor([3, 3, 2, 1, 1])
    apply, params, state = exjax.to_jax(exjax.from_torch(Fn(fn), (X, counts)))
    found = jax.jit(jax.grad(lambda x: jnp.sin(apply(params, state, x, counts)[0]).sum()))(X.numpy())
    x = X.clone().requires_grad_()
    assert_same(found, torch.autograd.grad(fn(x, counts).sin().sum(), x)[0])


def test_outside_jit_a_size_may_depend_on_what_is_differentiated():
    apply, params, state = exjax.to_jax(exjax.from_torch(Fn(lambda x: x[x > 0] * x.nonzero().shape[0]), (X,)))
    assert_same(jax.grad(lambda x: apply(params, state, x)[0].sum())(X.numpy()), 15.0 * (X > 0))
