import math

import pytest
import torch
import torch.nn.functional as F

import exjax
from exjax_ir.errors import ExecutionError
from tests.support import Fn, assert_gradients_match_torch, assert_matches_torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_cross_entropy_options():
    def losses(x, target, weight):
        options = [{"weight": weight, "label_smoothing": 0.2, "reduction": r} for r in ("none", "mean", "sum")]
        return (
            [F.cross_entropy(x, t, **option) for t in (target, x.softmax(1)) for option in options],
            F.cross_entropy(x, torch.full_like(target, -100)),
            F.cross_entropy(x[0], target[0]),
            F.nll_loss(x - math.inf, torch.full_like(target, -100), reduction="sum"),
        )

    assert_matches_torch(losses, torch.randn(4, 3), torch.tensor([2, -100, 0, 1]), torch.rand(3))


@pytest.mark.parametrize(
    ("loss", "good", "bad", "message"),
    [
        (F.cross_entropy, [0, 1], [0, 2], "target 2"),
        (F.multi_margin_loss, [0, 1], [-1, 1], "target -1"),
        (F.binary_cross_entropy, [[0.0, 1]] * 2, [[0.0, 2]] * 2, "between 0 and 1"),
    ],
)
def test_bad_targets_raise(loss, good, bad, message):
    x = torch.rand(2, 2)
    run = exjax.compile(exjax.from_torch(Fn(loss), (x, torch.tensor(good))))
    with pytest.raises(ExecutionError, match=message):
        run(x, torch.tensor(bad))


def test_gradients_at_kinks():
    def losses(x):
        same, ones = x.detach(), torch.ones_like(x)
        return (
            F.l1_loss(x, same),
            F.smooth_l1_loss(x, same, beta=0.0),
            F.margin_ranking_loss(x[0], same[0], ones[0]),
            F.hinge_embedding_loss(x, -ones),
            F.binary_cross_entropy(x, ones / 2),
            F.binary_cross_entropy_with_logits(x, ones),
            F.cosine_similarity(x, ones, eps=0.1),
            [torch.cdist(x, same, p) for p in (0.5, 1, 2, math.inf)],
        )

    assert_gradients_match_torch(losses, torch.tensor([[0.0, 0.0], [1.0, 1.0]]))
