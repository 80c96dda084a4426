import jax
import numpy as np
import pytest

from exjax.generation.sampling import best, sample, sample_with_loops

DRAWS = 4000
CHANCES = np.array([0.02, 0.3, 0.0, 0.08, 0.4, 0.05, 0.15])
SAMPLERS = [jax.jit(sample_with_loops), jax.jit(sample)]


def draws(sampler, logits, seeds, *options):
    return np.asarray(sampler(logits, seeds, np.float32(options))[0])[:, 0]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "kept"),
    [
        (1, 0, 1, [0, 1, 3, 4, 5, 6]),
        (2, 7, 1, [0, 1, 3, 4, 5, 6]),
        (0.5, 3, 1, [1, 4, 6]),
        (1, 0, 0.86, [1, 3, 4, 6]),
        (1, 3, 0.8, [1, 4]),  # of the three that are left, two have 0.82
        (1, 0, 1e-9, [4]),
        (1e-40, 0, 1, [4]),
    ],
)
def test_draws_follow_the_distribution(temperature, top_k, top_p, kept):
    with np.errstate(divide="ignore"):
        logits = np.tile(np.log(CHANCES).astype(np.float32) + 3, (DRAWS, 1))
    seeds = np.zeros((DRAWS, 4), np.uint32)
    seeds[:, 3] = range(DRAWS)
    counts = np.bincount(draws(SAMPLERS[0], logits, seeds, temperature, top_k, top_p), minlength=7)
    expected = np.zeros(7)
    expected[kept] = (CHANCES[kept] / CHANCES.max()) ** (1 / temperature)
    assert counts.nonzero()[0].tolist() == kept
    np.testing.assert_allclose(counts / DRAWS, expected / expected.sum(), atol=0.025)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=["with loops", "without"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((1, 0, 1), [113, 168, 7, 0, 44, 42]),
        ((9, 20, 1), [91, 153, 7, 0, 44, 42]),
        ((5, 0, 0.3), [113, 153, 7, 0, 98, 42]),
        ((30, 200, 0.6), [110, 179, 7, 0, 44, 125]),
    ],
)
def test_a_seed_keeps_its_tokens_in_any_row(sampler, options, expected):
    """The logits have ties, a banned token, an infinite one, and gaps too large for a float."""
    logits = (np.arange(6 * 300).reshape(6, 300) * 7919 % 101 / 8).astype(np.float32)
    logits[1, :150], logits[2, 7], logits[3, 1:] = -np.inf, np.inf, -3e38
    logits[3, 0], seeds = 3e38, np.arange(24, dtype=np.uint32).reshape(6, 4)
    assert draws(sampler, logits, seeds, *options).tolist() == expected
    assert draws(sampler, logits[::-1], seeds[::-1], *options).tolist() == expected[::-1]


@pytest.mark.parametrize("size", [1, 255, 256, 700])
def test_the_best_token_is_the_first_of_the_largest(size):
    logits = np.random.default_rng(size).integers(-40, 0, (6, size)).astype(np.float32)
    logits[0], logits[1, -1] = -np.inf, np.inf
    np.testing.assert_array_equal(best(logits), logits.argmax(1))
