"""Random ops cannot repeat PyTorch's numbers, so their samples are compared with PyTorch's by distribution."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import exjax
from exjax_kernels.context import Context
from exjax_kernels.registry import default_registry
from tests.support import Fn

N = 20_000
# Two samples of one distribution are further apart, by Kolmogorov and Smirnov's measure, once in a million times.
LARGEST_DISTANCE = np.sqrt(np.log(2e6) / N)
WEIGHTS = [0.0, 5.0, 1.0, 0.0, 2.0, 0.0]

# Each takes N ones.
SAMPLERS = {
    "rand": lambda x: torch.rand(N),
    "rand bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "rand complex": lambda x: torch.rand(N, dtype=torch.complex64).imag,
    "randn": lambda x: torch.randn(N, dtype=torch.float64),
    "randn complex": lambda x: torch.randn_like(x, dtype=torch.complex64).real,
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "normal": lambda x: x.clone().normal_(3, 2),
    "normal of tensors": lambda x: torch.normal(x, x * 3),
    "normal of a size": lambda x: torch.normal(-1.0, 0.5, (N,)),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "exponential": lambda x: x.clone().exponential_(3),
    "log_normal": lambda x: x.clone().log_normal_(0.5, 0.7),
    "geometric": lambda x: x.long().geometric_(0.3),
    "bernoulli": lambda x: torch.bernoulli(x * 0.2),
    "bernoulli of a number": lambda x: x.bool().bernoulli_(0.7),
    "bernoulli of a tensor": lambda x: x.long().bernoulli_(x * 0.4),
    "poisson": lambda x: torch.poisson(x * 4),
    "binomial": lambda x: torch.binomial(x * 10, x * 0.3),
    "gamma": lambda x: torch._standard_gamma(x * 0.6),
    "dirichlet": lambda x: torch._sample_dirichlet(x[:, None] * torch.tensor([0.5, 2.0]))[:, 0],
    "randint": lambda x: torch.randint(-3, 4, (N,)),
    "randint beyond 32 bits": lambda x: torch.randint(2**40, (N,)),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "random": lambda x: x.to(torch.uint8).random_(),
    "random below": lambda x: x.clone().random_(6),
    "randperm": lambda x: torch.randperm(N).diff(append=x[:1].long()),
    "multinomial": lambda x: torch.multinomial(torch.tensor(WEIGHTS), N, replacement=True),
    "multinomial by row": lambda x: torch.multinomial(x[:, None] * torch.tensor(WEIGHTS), 1, replacement=True)[:, 0],
    "second without replacement": lambda x: torch.multinomial(x[:, None] * torch.tensor(WEIGHTS), 2)[:, 1],
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout in place": lambda x: F.dropout(x.clone(), 0.6, inplace=True),
    "dropout of everything": lambda x: F.dropout(x, 1.0),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "dropout of channels": lambda x: F.dropout2d(x.view(2, -1, 1, 1).expand(-1, -1, 2, 2), 0.3).mean((2, 3)).ravel(),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.2, True),
    "alpha_dropout of channels": lambda x: F.feature_alpha_dropout(x.view(2, -1, 1).expand(-1, -1, 2), 0.2, True).mean(
        2
    ),
    "rrelu": lambda x: F.rrelu(-x, training=True),
}


def compiled(fn, x):
    return exjax.compile(exjax.from_torch(Fn(fn), (x,)))


def distance(a, b):
    """The largest gap between two empirical distribution functions. Rounding keeps equal atoms together."""
    a, b = (np.sort(np.asarray(sample, np.float64).round(4), axis=None) for sample in (a, b))
    points = np.concatenate([a, b])
    return np.abs(a.searchsorted(points, "right") / a.size - b.searchsorted(points, "right") / b.size).max()


@pytest.fixture(scope="module")
def samples():
    run = compiled(lambda x: {name: sampler(x) for name, sampler in SAMPLERS.items()}, torch.ones(N))
    return {name: np.asarray(sample) for name, sample in run(torch.ones(N)).items()}


@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution(samples, name):
    torch.manual_seed(0)
    expected, sample = SAMPLERS[name](torch.ones(N)), samples[name]
    assert (f"torch.{sample.dtype}", sample.shape) == (str(expected.dtype), expected.shape)
    np.testing.assert_array_less(distance(sample, expected.double()), LARGEST_DISTANCE)


def test_samples_stay_in_their_support(samples):
    assert samples["rand bfloat16"].max() < 1
    assert samples["exponential"].min() > 0
    assert set(samples["randint"]) == set(range(-3, 4))
    for name in ("multinomial", "multinomial by row", "second without replacement"):
        assert set(samples[name]) == set(np.flatnonzero(WEIGHTS))


def test_ops_and_calls_draw_independently():
    run = compiled(lambda x: (torch.rand_like(x), torch.rand_like(x)), torch.ones(N))
    correlations = np.corrcoef([*run(torch.ones(N)), *run(torch.ones(N))])
    np.testing.assert_allclose(correlations, np.eye(4), atol=5 / np.sqrt(N))


@pytest.mark.parametrize("name", ["dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout_"])
def test_dropout_needs_no_key_outside_training(name):
    x = np.ones((2, 3))
    assert default_registry.get_op_function(f"aten.{name}.default")(x, 0.5, False, Context()) is x


def test_impossible_probabilities_raise():
    run = compiled(lambda x: torch.multinomial(x, 1), torch.ones(3))
    with pytest.raises(exjax.ExjaxError, match="negative, infinite or NaN"):
        run(torch.tensor([1, float("nan"), 1]))
    with pytest.raises(exjax.ExjaxError, match="add up to 0"):
        run(torch.zeros(3))
