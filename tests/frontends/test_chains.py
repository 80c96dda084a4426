"""Random chains of views, copies and writes against eager PyTorch: their values, and their gradients."""

import contextlib
import random

import jax
import pytest
import torch
import torch.nn.functional as F

import exjax
from tests.selection import slow_except
from tests.support import Fn, assert_same


def dim(x, n):
    return n % x.ndim


def order(x, n):
    return random.Random(n).sample(range(x.ndim), x.ndim)


def memory_format(x, n):
    return torch.channels_last if x.ndim == 4 and n % 3 else torch.contiguous_format


# Each takes a tensor and a random number.
DERIVED = {
    "slice": lambda x, n: x.narrow(dim(x, n), 0, 1 + n // 7 % 2),
    "step": lambda x, n: x[..., n % 2 :: 2],
    "select": lambda x, n: x.select(dim(x, n), -1),
    "permute": lambda x, n: x.permute(order(x, n)),
    "transpose": lambda x, n: x.mT,
    "unsqueeze": lambda x, n: x.unsqueeze(dim(x, n)),
    "squeeze": lambda x, n: x.squeeze(),
    "diagonal": lambda x, n: x.diagonal(0, -1, -2),
    "chunk": lambda x, n: x.chunk(2, dim(x, n))[-1],
    "unbind": lambda x, n: x.unbind(dim(x, n))[0],
    "unfold": lambda x, n: x.unfold(-1, 2, 2),
    "expand": lambda x, n: x.expand(2, *x.shape)[n % 2],
    "einsum": lambda x, n: torch.einsum(["...ij->...ji", "...ii->...i", "...i->...", "..."][n % 4], x),
    "view": lambda x, n: x.view(-1),
    "reshape": lambda x, n: x.reshape([(-1,), (2, -1), (-1, 2), (1, 1, 2, -1), x.shape][n % 5]),
    "flatten": lambda x, n: x.flatten(dim(x, n)),
    "ravel": lambda x, n: x.ravel(),
    "contiguous": lambda x, n: x.contiguous(memory_format=memory_format(x, n)),
    "to_format": lambda x, n: x.to(memory_format=memory_format(x, n)),
    "to": lambda x, n: x.to(torch.float32, copy=n % 3 == 0),
    "round_trip": lambda x, n: x.double().float(),
    "dropout": lambda x, n: F.dropout(x, 0.5, training=False),
    "atleast": lambda x, n: torch.atleast_2d(x),
    "broadcast": lambda x, n: torch.broadcast_tensors(x, x.sum())[0],
    "clone": lambda x, n: x.clone(),
    "scale": lambda x, n: x * 2,
    "detach": lambda x, n: x.detach(),
    "item": lambda x, n: x + x.flatten()[0].item(),
    "transpose_": lambda x, n: x.view_as(x).transpose_(0, -1),
    "unsqueeze_": lambda x, n: x[...].view_as(x).unsqueeze_(0),
}
# Each takes a tensor, and a number that depends on another.
WRITES = {
    "add_": lambda x, y: x.add_(y),
    "mul_": lambda x, y: x.mul_(-0.5),
    "copy_": lambda x, y: x.copy_(y),
    "clamp_": lambda x, y: x.clamp_(-0.5, 0.5),
    "assign": lambda x, y: x.__setitem__((..., 0), y),
    "masked_fill_": lambda x, y: x.masked_fill_(x > 0.3, 2.0),
    "out": lambda x, y: torch.neg(x * 3, out=x),
}
SHAPE, STEPS, CHAINS = (2, 2, 4, 4), 9, 4


def run_chain(steps, x):
    tensors = [x * 1]
    for name, first, second, has_gradients in steps:
        source, other = tensors[-1 - first % len(tensors)], tensors[second % len(tensors)]
        with contextlib.nullcontext() if has_gradients else torch.no_grad():
            if name in WRITES:
                WRITES[name](source, other.mean())
            else:
                tensors.append(DERIVED[name](source, second))
    return [tensor * 1 for tensor in tensors]


def weighted_sum(results):
    return sum((result * (index + 1)).sum() + (result * result).sum() for index, result in enumerate(results))


def draw_chain(rng, x, names, trains):
    """A step that PyTorch refuses, at once or in its backward, is drawn again."""
    steps = []
    while len(steps) < STEPS:
        name = rng.choice(list(WRITES) if rng.random() < 0.4 else names)
        step = name, int(rng.expovariate(0.8)), rng.randrange(1000), not trains or rng.random() < 0.7
        with contextlib.suppress(RuntimeError, IndexError, ZeroDivisionError):
            results = run_chain([*steps, step], x.clone().requires_grad_(trains))
            if trains:
                weighted_sum(results).backward()
            steps += [step] * all(result.numel() for result in results)
    return steps


def draw_model(seed, names, trains=False):
    rng, x = random.Random(seed), torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed))
    chains = [draw_chain(rng, x, names, trains) for _ in range(CHAINS)]
    print(*chains, sep="\n")
    return Fn(lambda x: [result for steps in chains for result in run_chain(steps, x)]), x


@pytest.mark.parametrize("seed", slow_except(range(100), 0, 1))
def test_values(seed):
    model, x = draw_model(seed, list(DERIVED))
    assert_same(exjax.compile(exjax.from_torch(model, (x,)))(x), model(x))


@pytest.mark.parametrize("seed", slow_except(range(100), 2, 3))
def test_gradients(seed):
    model, x = draw_model(seed, list(DERIVED), trains=True)
    apply, params, state = exjax.to_jax(exjax.from_torch(model, (x,)))
    gradient = jax.jit(jax.grad(lambda x: weighted_sum(apply(params, state, x)[0])))(x.numpy())
    weighted_sum(model(x.requires_grad_())).backward()
    assert_same(gradient, x.grad, atol=1e-3, rtol=1e-4)
