"""With `pad=`, a call gets PyTorch's answer for its unpadded inputs, or an error that names the op at fault."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

import exjax
from tests.support import Fn, assert_same

_RANDOM = torch.Generator().manual_seed(0)
FILTER, MATRIX, BIAS, TABLE = (torch.randn(size, generator=_RANDOM) / 2 for size in [(4, 4, 3), (4, 4), (4,), (14, 4)])
TRIANGLE, LOWEST = torch.ones(1, 20, 20).tril(), torch.finfo(torch.float32).min
PAD = {"args_0": 0, "args_1": 0}


def linear(x):
    return F.linear(x, MATRIX, BIAS)


def convolved(x, **options):
    return F.conv1d(x.mT, FILTER, BIAS, **options).mT


def scores(x):
    return linear(x) @ x.mT


def attended(x, mask=None, **options):
    return F.scaled_dot_product_attention(x, linear(x), x, mask, **options)


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def exported(fn, dtype=torch.float32, decomposed=False):
    """`fn` takes features of the shape (2, length, 4), and a mask."""
    example, sizes = (torch.ones(2, 13, 4, dtype=dtype), torch.ones(2, 13, dtype=torch.int64)), {1: Dim.AUTO}

    def tied(x, mask):
        torch._check(x.shape[1] == mask.shape[1])
        return fn(x, mask)

    program = torch.export.export(Fn(tied), example, dynamic_shapes={"args": (sizes, sizes)})
    return exjax.from_torch(program.run_decompositions() if decomposed else program)


def sample(length, visible=3):
    """The mask's second row shows that many places."""
    return torch.randn(2, length, 4), (torch.arange(length) < torch.tensor([[length], [visible]])).long()


def masked_attention(x, mask):
    closed = 1 - mask[:, None]
    weights = (scores(x) + closed * -1e9).double()
    weights = (weights - weights.amax(-1, keepdim=True)).exp()
    return (
        attended(x, mask[:, None].bool()),
        attended(x, closed * LOWEST),
        (scores(x) + closed * LOWEST).softmax(-1) @ x,
        scores(x).masked_fill(mask[:, None] * mask[..., None] == 0, LOWEST).softmax(-1),
        # The scores are far larger than the mask.
        (scores(300 * x) - closed * 1e4).argmax(-1),
        weights / weights.sum(-1, keepdim=True),
    )


def causal(x, mask):
    length, x = x.shape[1], linear(x)
    positions = torch.arange(length)
    return (
        attended(x, is_causal=True),
        attended(x, positions <= positions[:, None]),
        (scores(x) + torch.full((length, length), -math.inf).triu(1)).softmax(-1) @ x,
        scores(x).masked_fill(TRIANGLE[:, :length, :length] == 0, -math.inf).softmax(-1) @ x,
        convolved(convolved(x, padding=2)[:, :-2], padding=4, dilation=2)[:, :length],
        convolved(F.pad(x, (0, 0, 2, 0)), stride=2),
        torch.cat([BIAS.expand(2, 1, 4), x], 1).cumsum(1),
        written(x, np.s_[:, 1:], x[:, :-1]),
    )


def pooled(x, mask):
    x, wide = linear(x) + TABLE[mask.cumsum(1) * mask % 14], mask[..., None]
    labels = F.pad(torch.where(mask > 0, 2, -100), (0, 1), value=-100)[:, 1:]
    return (
        x[:, 0],
        F.adaptive_max_pool1d(x.masked_fill(wide == 0, -1e9).mT, 1),
        (F.mse_loss(x, x.relu(), reduction="none") * wide).sum(1),
        F.binary_cross_entropy_with_logits(x, x.sigmoid(), wide.float(), pos_weight=BIAS.abs(), reduction="none"),
        torch.bucketize(x, torch.arange(3.0)) * torch.isin(wide, torch.arange(1, 3)),
        x[:, -x.shape[1] :],
        (x * wide).sum(1) / wide.sum(1).clamp(min=1),
        torch.einsum("bnd,bn->bd", x, mask.float()),
        written(x, wide.expand(x.shape) == 0, -1e9).max(1),
        (x.relu() * wide).amax(1),
        (cleared := x * wide).amax(1) + cleared.amin(1) + cleared.sum(1),
        x[torch.arange(2), (torch.arange(x.shape[1]) * mask).argmax(-1)],
        x.masked_fill(wide == 0, -1e4).topk(2, 1).values,
        x[torch.arange(2), (mask.sum(1) - 1).clamp(min=0)],
        convolved(x * wide, stride=2, padding=1),
        F.cross_entropy(x.flatten(0, 1), labels.flatten()),
    )


@pytest.mark.parametrize("decomposed", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fn", [masked_attention, causal, pooled])
def test_what_hides_the_padding_is_served_by_one_bucket(fn, decomposed, work):
    run = exjax.compile(exported(fn, decomposed=decomposed), pad=PAD, buckets=[16], native=False)
    for length, visible in [(6, 6), (9, 4), (10, 0), (16, 3)]:
        assert_same(run(*(inputs := sample(length, visible))), fn(*inputs), atol=1e-4, rtol=1e-4)
    assert work.count("compile") == 1


REFUSED = {
    "convolution": lambda x, mask: convolved(convolved(x, padding=1), padding=1),
    "select": lambda x, mask: x[:, -1],
    "slice": lambda x, mask: x[:, -2:],
    "mean": lambda x, mask: x.half().mean(1).argmax(-1),
    "div": lambda x, mask: x.sum(1) / x.shape[1],
    "softmax": lambda x, mask: (scores(x) + (1 - mask[:, None]) * -5).softmax(-1),
    "scaled_dot_product_attention": lambda x, mask: attended(x, mask[:, None] == 0),
    "matmul": lambda x, mask: scores(linear(x)).tril(1) @ linear(x),
    "sum": lambda x, mask: (x.abs().log() * mask[..., None]).sum(1),
    "cat": lambda x, mask: torch.cat([x, BIAS.expand(2, 1, 4)], 1),
    "mse_loss": lambda x, mask: F.mse_loss(x, linear(x)),
    "isin": lambda x, mask: torch.isin(mask - 1, mask),
    "adaptive_max_pool1d": lambda x, mask: F.adaptive_max_pool1d((x * mask[..., None]).mT, 2),
    "sort": lambda x, mask: x.sort(1)[0],
}


@pytest.mark.parametrize("op", REFUSED)
def test_a_refusal_names_the_op_and_its_line(op):
    run = exjax.compile(exported(REFUSED[op]), pad=PAD, native=False)
    for call in (run.warm_up, lambda: run(*sample(7)), lambda: run(*sample(7))):
        with pytest.raises(exjax.InputError, match=rf"pad=.* depends on aten\.{op}\..*\.py:\d+"):
            call()


def test_a_stride_is_served_at_the_sizes_that_are_safe():
    def fn(x, mask):
        return convolved(convolved(x, padding=1), stride=2, padding=1)

    run = exjax.compile(exported(fn), pad=PAD, buckets=[16], native=False)
    for length in (10, 14):
        assert_same(run(*(inputs := sample(length))), fn(*inputs))
        for call in (run.warm_up, lambda length=length: run(*sample(length + 1))):
            with pytest.raises(exjax.InputError, match=r"pad=.* at these sizes aten\.convolution"):
                call()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, mask: (linear(x / x.norm(dim=2, keepdim=True)) * mask[..., None]).sum(1),
        lambda x, mask: (linear(x / x.norm(dim=2, keepdim=True)) * mask[..., None]).sum(1).argmax(-1),
        lambda x, mask: linear(x)[torch.arange(2), mask.sum(1) - 4],
        lambda x, mask: x + F.embedding(torch.arange(x.shape[1]), TABLE),
        lambda x, mask: (mask * -2 - mask.flip(0)).argmax(-1),
    ],
    ids=["NaN times zero", "NaN behind a label", "negative index", "end of a table", "negative ids"],
)
def test_a_run_that_padding_spoils_is_done_again_without_it(fn):
    run = exjax.compile(exported(fn), pad=PAD, buckets=[16], native=False)
    assert_same(run(*(inputs := sample(9))), fn(*inputs))


def test_the_cache_keeps_a_proof_for_each_fill(tmp_path, work):
    def fn(x, mask):
        return (scores(x) + (1 - mask[:, None]) * LOWEST).softmax(-1) @ x

    program, inputs = exported(fn), sample(9, 0)
    for _ in range(2):
        work.clear()
        run = exjax.compile(program, pad=PAD, buckets=[16], cache=tmp_path)
        run.warm_up()
        assert_same(run(*inputs), fn(*inputs))
    assert work == []
    assert_same(exjax.compile(run.program, native=False)(*inputs), fn(*inputs))
    with pytest.raises(exjax.InputError, match="no mask is known to hide"):
        exjax.compile(program, pad={"args_0": 0, "args_1": 1}, cache=tmp_path).warm_up()


def test_a_users_kernel_may_read_the_padding():
    registry = exjax.kernels.Registry()
    registry.register("aten.neg.default")(lambda self: self[:, ::-1])
    with pytest.raises(exjax.InputError, match=r"aten\.neg"):
        exjax.compile(exported(lambda x, mask: -x), pad=PAD, registry=registry).warm_up()


# Each takes the features and the mask, and gives new ones.
LAYERS = {
    "linear": lambda x, mask: (linear(x), mask),
    "relu": lambda x, mask: (x.relu(), mask),
    "norm": lambda x, mask: (F.layer_norm(x, (4,)), mask),
    "clear": lambda x, mask: (x * mask[..., None], mask),
    "convolution": lambda x, mask: (convolved(x, padding=1), mask),
    "causal convolution": lambda x, mask: (convolved(x, padding=2)[:, :-2], mask),
    "stride": lambda x, mask: (convolved(x, padding=1, stride=2), mask[:, ::2]),
    "transposed": lambda x, mask: (F.conv_transpose1d(x.mT, FILTER, padding=1).mT, mask),
    "average": lambda x, mask: (F.avg_pool1d(x.mT, 3, 1, 1).mT, mask),
    "maximum": lambda x, mask: (F.max_pool2d(x, 3, 1, 1), mask),
    "delay": lambda x, mask: (F.pad(x, (0, 0, 1, -1)), mask),
    "advance": lambda x, mask: (F.pad(x, (0, 0, -1, 1)), mask),
    "first token": lambda x, mask: (torch.cat([BIAS.expand(2, 1, 4), x], 1), F.pad(mask, (1, 0), value=1)),
    "last token": lambda x, mask: (F.pad(x, (0, 0, 0, 1)), F.pad(mask, (0, 1))),
    "drop": lambda x, mask: (x[:, :-1], mask[:, :-1]),
    "scan": lambda x, mask: (x.cumsum(1), mask),
    "merge": lambda x, mask: (linear(x.transpose(0, 1).reshape(-1, 4)).view(-1, 2, 4).transpose(0, 1), mask),
    "attention": lambda x, mask: (attended(x, mask[:, None].bool()), mask),
    "causal attention": lambda x, mask: (attended(x, is_causal=True), mask),
    "spelled attention": lambda x, mask: ((scores(x) + (1 - mask[:, None]) * LOWEST).softmax(-1) @ x, mask),
    "center": lambda x, mask: (x - x.sum(1, keepdim=True) / 8, mask),
    "maximum subtracted": lambda x, mask: (x - x.amax(1, keepdim=True), mask),
}


def check_right_or_refused(names):
    def fn(x, mask):
        for name in names:
            x, mask = LAYERS[name](x, mask)
        return x

    run = exjax.compile(exported(fn), pad=PAD, buckets=[16], native=False)
    for length in range(9, 17):
        inputs = sample(length, length * 5 % 7)
        try:
            result = run(*inputs)
        except exjax.InputError as error:
            assert "pad=" in str(error) or "the export requires" in str(error)
        else:
            assert_same(result, fn(*inputs), atol=1e-3, rtol=1e-3)


MODELS = st.lists(st.sampled_from(list(LAYERS)), min_size=2, max_size=4)


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(MODELS)
def test_random_models_are_right_or_refused_at_every_length(names):
    check_right_or_refused(names)


@pytest.mark.slow
@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(MODELS)
def test_many_random_models_are_right_or_refused_at_every_length(names):
    check_right_or_refused(names)
