import numpy as np
import pytest

from exjax.generation.sampling import best, sample

DRAWS = 4000
CHANCES = np.array([0.02, 0.3, 0.0, 0.08, 0.4, 0.05, 0.15])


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
    counts = np.bincount(np.asarray(sample(logits, seeds, *np.float32([temperature, top_k, top_p]))), minlength=7)
    expected = np.zeros(7)
    expected[kept] = (CHANCES[kept] / CHANCES.max()) ** (1 / temperature)
    assert counts.nonzero()[0].tolist() == kept
    np.testing.assert_allclose(counts / DRAWS, expected / expected.sum(), atol=0.025)


@pytest.mark.parametrize("size", [1, 255, 256, 700])
def test_the_best_token_is_the_first_of_the_largest(size):
    logits = np.random.default_rng(size).integers(-40, 0, (6, size)).astype(np.float32)
    logits[0], logits[1, -1] = -np.inf, np.inf
    np.testing.assert_array_equal(best(logits), logits.argmax(1))
