"""In-place ops, and writes through views, against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exjax
from tests.support import Fn, assert_matches_torch, assert_same

X = torch.arange(1.0, 25).view(2, 3, 4)
VIEWS = {
    "slice": lambda y: y[:, 1:, ::2],
    "permute_select": lambda y: y.permute(2, 0, 1)[1],
    "split": lambda y: y.split([1, 3], 2)[1],
    "unbind": lambda y: y.unbind(1)[2],
    "narrow_movedim": lambda y: y.movedim(0, 2).narrow(1, 1, 2),
    "diagonal": lambda y: y.diagonal(1, 1, 2),
    "unfold": lambda y: y.unfold(2, 2, 2)[..., 0],
    "as_strided": lambda y: y[1].as_strided((2, 2), (1, 4)),
    "reshape_that_views": lambda y: y[:, :2].reshape(2, 8),
    "reshape_that_copies": lambda y: y.transpose(0, 2).reshape(-1),
    "contiguous_that_views": lambda y: y[0].contiguous(),
    "contiguous_that_copies": lambda y: y.mT.contiguous(),
    "to_that_views": lambda y: y.to(torch.float32).type_as(y),
    "to_that_copies": lambda y: y.to(torch.float32, copy=True),
    "to_another_dtype": lambda y: y.double(),
    "idle_dropout": lambda y: F.dropout(y, training=False),
    "transposed_in_place": lambda y: y.view(6, 4).t_()[0],
    "bits": lambda y: y.view(torch.int32)[0],
}


def write_to_view(name, x):
    y = x.clone()
    view, other = VIEWS[name](y), y.flatten()
    view.add_(100)
    before = other * 1
    y.mul_(2)
    return y, view, before


@pytest.fixture(scope="module")
def written():
    """The results of every case, from one program."""
    program = exjax.from_torch(lambda x: {name: write_to_view(name, x) for name in VIEWS}, (X,))
    results = exjax.compile(program)(x := X.clone())
    assert torch.equal(x, X)
    return results


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_reaches_the_base_and_its_other_views_exactly_when_it_does_in_torch(written, name):
    assert_same(written[name], write_to_view(name, X))


def test_in_place_ops_and_out_variants_keep_the_targets_dtype():
    def model(small, half, wide):
        out = torch.empty(2, dtype=torch.float64)
        torch.add(small, small, out=out)
        return small.clone().add_(wide.long()), half.clone().mul_(wide), half.clone().gt_(1), out

    assert_matches_torch(
        model, torch.tensor([1, 2], dtype=torch.int8), torch.tensor([1.0, 3.0]).half(), torch.tensor([0.1, 200])
    )


@pytest.mark.parametrize("decomposed", [False, True])
def test_inputs_and_buffers_are_written_through_views(decomposed):
    def model(x, cache):
        cache[1:].copy_(cache[:-1].clone())
        cache[0] = x.sum()
        x[0].neg_()
        return cache, x

    assert_matches_torch(Fn(model, cache=torch.zeros(3)), torch.tensor([1.0, 5.0]), decomposed=decomposed, calls=3)


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True)])
def test_training_norms_update_their_statistics(norm, decomposed):
    torch.manual_seed(0)
    x = torch.randn(4, 3, 5)
    run = assert_matches_torch(norm, x, decomposed=decomposed, calls=2)
    reference = type(norm)(3, track_running_stats=True)
    reference(x), reference(x)
    assert_same([run.state["running_mean"], run.state["running_var"]], [reference.running_mean, reference.running_var])


def test_a_written_parameter_is_state():
    class Decaying(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight.mul_(0.5)
            return super().forward(x)

    assert list(assert_matches_torch(Decaying(2, 2), torch.ones(2), calls=2).state) == ["weight"]
