"""Which tensors share memory, where an op's name does not tell."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim

import exjax
from tests.support import Fn, assert_matches_torch, assert_same, save

X = torch.arange(16.0).view(4, 4)
DERIVED = {
    "einsum_diagonal": lambda y: torch.einsum("ii->i", y),
    "einsum_transpose": lambda y: torch.einsum("ij->ji", y)[0],
    "einsum_sum": lambda y: torch.einsum("ij->i", y),
    "one_channel_last": lambda y: y.view(1, 1, 4, 4).to(memory_format=torch.channels_last),
    "one_channel_contiguous": lambda y: y.view(1, 1, 4, 4).contiguous(memory_format=torch.channels_last),
    "transposed_to_contiguous": lambda y: y.t().to(memory_format=torch.contiguous_format)[0],
    "ravel_with_gaps": lambda y: y[:, 0].ravel(),
    "product_of_one": lambda y: torch.cartesian_prod(y[0]),
    "conjugate_of_real": lambda y: y.conj_physical(),
    "unsafe_view": lambda y: torch.ops.aten._unsafe_view(y, [16])[:3],
    "shrunk": lambda y: y.view(-1).resize_(4),
    "resized_past_its_view": lambda y: y[1].resize_(2, 3),
    "resized_transpose": lambda y: y.t().resize_(5),
    "out_that_is_resized": lambda y: torch.neg(y[3] * 1, out=y[1][:0]),
    "set": lambda y: torch.empty(0).set_(y[2]),
}


def write_to_result(name, x):
    y = x.clone()
    derived = DERIVED[name](y).add_(100)
    return y * 1, y.mul_(2), derived


@pytest.fixture(scope="module")
def written():
    """The results of every case, from one program."""
    program = exjax.from_torch(lambda x: {name: write_to_result(name, x) for name in DERIVED}, (X,))
    results = exjax.compile(program)(x := X.clone())
    assert torch.equal(x, X)
    return results


@pytest.mark.parametrize("name", DERIVED)
def test_a_write_to_a_result_reaches_its_operand_when_it_does_in_torch(written, name):
    assert_same(written[name], write_to_result(name, X))


@pytest.mark.parametrize(
    "take",
    [
        lambda kept: kept[:, :2].contiguous(),
        lambda kept: kept[:, ::2].reshape(-1),
        lambda kept: kept[:, 1:3].flatten(),
        lambda kept: kept.t().contiguous(),
        lambda kept: kept.contiguous(),
    ],
)
def test_filtered_boxes_are_scaled_as_in_torch_for_any_count(take, tmp_path):
    """With one row left, memory has no gaps, and what was a copy is a view."""

    def model(boxes, score):
        kept = boxes[score > 0]
        scaled = take(kept).mul_(100)
        return kept.add_(1), scaled

    run = exjax.compile(exjax.load(save(model, (X, X[0]), tmp_path / "m.pt2")))
    for score in ([1.0, 0, 1, 1], [0.0, 1, 0, 0], [0.0] * 4):
        assert_same(run(X, score), model(X, torch.tensor(score)))


def test_a_copy_that_is_a_view_for_a_batch_of_one_writes_to_the_input():
    def model(x):
        return x.t().contiguous().mul_(2), x + 1

    program = exjax.from_torch(Fn(model), (X,), dynamic_shapes=(({0: Dim("batch")},),))
    run, (apply, params, state) = exjax.compile(program), exjax.to_jax(program)
    for x in X[:3].clone(), X[1:2].clone():
        expected = model(after := x.clone())
        result, new_state = apply(params, state, x)
        assert_same([run(x), result], [expected] * 2)
        assert_same(new_state, [after])
        assert torch.equal(x, after)


def test_a_move_between_devices_copies():
    with FakeTensorMode(allow_non_fake_inputs=True):
        example = torch.zeros(4, 4, device="cuda")
    program = exjax.from_torch(Fn(lambda x: (x.cpu().add_(1), x.float().mul_(2), x * 1)), (example,))
    assert_same(exjax.compile(program)(X.clone()), [X + 1, X * 2, X * 2])


@pytest.mark.parametrize("change", [lambda b: b.t_(), lambda b: b.transpose_(0, 1)[0].add_(1), lambda b: b.t_().t_()])
def test_a_buffer_or_an_input_that_is_transposed_in_place_stays_so(change):
    assert_matches_torch(Fn(lambda x, b: (change(b) * 2, change(x) * 2, b * x), b=X.clone()), X.clone(), calls=3)


def grown(x):
    y = x + 1
    row = y[0]
    y.resize_(5, 5).zero_()
    return row


def conjugate(x):
    y = torch.complex(x, x)
    y.conj().resolve_conj().add_(1)
    return y


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Fn(grown), "whether the result of aten.resize_.default shares memory"),
        (Fn(conjugate), "whether the result of aten.resolve_conj.default shares memory"),
        (Fn(lambda x, b: b.unsqueeze_(0) * x, b=X.clone()), "'b' is float32.4, 4., and each call changes its shape"),
        (Fn(lambda x, b: b.t_().contiguous().add_(x), b=X.clone()), "strides of 'b' in place, and aten.contiguous"),
    ],
)
def test_what_cannot_be_told_is_refused_by_name(model, message):
    with pytest.raises(exjax.UnsupportedError, match=message):
        exjax.from_torch(model, (X,))


def test_a_doubt_that_no_write_makes_matter_is_passed_over():
    assert_matches_torch(lambda x: torch.complex(x, x).conj().resolve_conj().add_(1), X)


WINDOWS = {
    "window": lambda whole: {"a": whole[1], "b": whole},
    "whole": lambda whole: {"a": whole, "b": whole[1:, ::2]},
    "transposed_whole": lambda whole: {"a": whole[:, 1], "b": whole.t()},
    "no_whole": lambda whole: {"a": whole[1:3], "b": whole[2:]},
    "apart": lambda whole: {"a": whole[:, 0], "b": whole[:, 1]},
    "same": lambda whole: {"a": whole, "b": whole.view(4, 4)},
}


@pytest.mark.parametrize("name", WINDOWS)
def test_written_buffers_may_share_memory(name, tmp_path):
    def make():
        return Fn(lambda x, a, b: (b * 1, a.add_(x.sum()) * 1, b.mul_(0.5) * 1), **WINDOWS[name](X.clone()))

    for program in exjax.from_torch(make(), (X,)), exjax.load(save(make(), (X,), tmp_path / "m.pt2")):
        model, run = make(), exjax.compile(program)
        assert_same([run(X), run(X)], [model(X), model(X)])


def test_written_memory_of_two_dtypes_is_refused():
    whole = torch.zeros(4)
    with pytest.raises(exjax.UnsupportedError, match="'a' and 'b' share written memory, but not a dtype"):
        exjax.from_torch(Fn(lambda a, b: a.add_(1).sum() + b.sum(), a=whole, b=whole.view(torch.int32)), ())


OVERLAPPING = [
    lambda y: y.unfold(0, 3, 1).index_fill_(1, torch.tensor([1]), 0.0),
    lambda y: y.as_strided((5, 4), (2, 1), 1).t().masked_fill_(torch.eye(4, 5, dtype=torch.bool), -1.0),
    lambda y: y.unfold(0, 4, 2)[1:].index_put_((torch.tensor([0, 3]),), torch.tensor(torch.nan)),
    lambda y: y.unfold(0, 3, 1).scatter_(1, torch.tensor([[2], [2]]), y[-2:, None] * 3),
    lambda y: y.expand(3, 16).detach()[:2].index_fill_(0, torch.tensor([0]), 7.0),
    lambda y: y.unfold(0, 3, 1).clamp_(2, 5),
    lambda y: y.unfold(0, 3, 1)[::3].add_(1),
    lambda y: y.as_strided((3, 2), (2, 3)).mul_(2),
]


@pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors")
def test_a_write_to_some_of_the_windows_that_hold_an_element_reaches_it():
    def model(x):
        copies = [x + 1 for _ in OVERLAPPING]
        return [(write(y) * 1, y) for write, y in zip(OVERLAPPING, copies)]

    assert_matches_torch(model, X.flatten())


def test_a_write_whose_result_depends_on_its_order_is_refused():
    with pytest.raises(exjax.UnsupportedError, match="elements overlap in memory"):
        exjax.from_torch(lambda x: (x + 1).unfold(0, 3, 1).add_(1), (X,))
    with pytest.raises(exjax.UnsupportedError, match="writes to 'b', whose elements overlap"):
        exjax.from_torch(Fn(lambda b: b[0].add_(1), b=torch.zeros(2).expand(3, 2)), ())
    with pytest.raises(exjax.InputError, match="writes to `x`, whose elements overlap"):
        exjax.compile(exjax.from_torch(lambda x: x[0].add_(1), (X.clone(),)))(torch.zeros(4).expand(4, 4))


def test_a_write_that_reaches_a_buffer_for_a_batch_of_one_lasts():
    def make():
        return Fn(lambda x, b: b[: x.shape[0], :2].contiguous().add_(x) * 1, b=X.clone())

    program = exjax.from_torch(make(), (X[:2, :2].clone(),), dynamic_shapes=(({0: Dim("batch", max=3)},),))
    model, run = make(), exjax.compile(program)
    for rows in 3, 1, 2:
        assert_same(run(torch.ones(rows, 2)), model(torch.ones(rows, 2)))


def test_a_write_that_reaches_a_parameter_for_a_batch_of_one_refuses_that_call():
    weight = torch.nn.Parameter(X.clone())

    def model(x):
        return weight[: x.shape[0], :2].contiguous().add_(x) * 1

    program = exjax.from_torch(model, (torch.ones(2, 2),), dynamic_shapes=({0: Dim("batch", max=3)},))
    run = exjax.compile(program)
    assert list(exjax.to_jax(program)[1]) == ["weight"]
    assert_same(run(torch.ones(3, 2)), model(torch.ones(3, 2)))
    with pytest.raises(exjax.ExjaxError, match="a copy of the parameter `weight` is a view"):
        run(torch.ones(1, 2))
