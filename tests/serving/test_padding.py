import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import exjax
from exjax.runtime.sizes.buckets import Ladder
from tests.support import Fn, assert_same

PAD = {"ids": 0, "mask": 0}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(20, 8), nn.Linear(8, 8)

    def forward(self, ids, mask):
        x = self.table(ids)[:, None]
        x = self.layer(nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None, None].bool())[:, 0])
        return {"tokens": x, "later": x[:, 1:], "mean": (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)}


def texts(batch, length):
    return torch.randint(20, (batch, length)), torch.ones(batch, length, dtype=torch.int64)


@pytest.fixture(scope="module")
def encoder():
    model, sizes = Encoder().requires_grad_(False), {0: Dim("batch", max=32), 1: Dim("length", min=3, max=40)}
    return model, exjax.from_torch(model, texts(2, 5), dynamic_shapes=(sizes, sizes))


def along(fn, *dims, shape=(2, 6)):
    return exjax.from_torch(Fn(fn), (torch.ones(shape),), dynamic_shapes={"args": (dict(dims),)})


LENGTH = 1, Dim("length", max=64)


def test_after_warm_up_no_size_compiles(encoder, work):
    model, program = encoder
    run = exjax.compile(program, pad=PAD, buckets=[12, 40], native=False)
    run.warm_up()
    assert work.count("compile") == 4  # two batches of each
    for sizes in [(1, 3), (1, 12), (3, 13), (8, 40), (21, 7), (32, 39)]:
        assert_same(run(*(inputs := texts(*sizes))), model(*inputs))
    assert work.count("compile") == 4


def test_a_bucket_is_compiled_at_its_first_call(encoder, work):
    model, program = encoder
    run, counts = exjax.compile(program, pad=PAD), []
    for length in (16, 9, 13, 17):
        assert_same(run(*(inputs := texts(1, length))), model(*inputs))
        counts.append(work.count("compile"))
    assert counts == [1, 1, 1, 2]
    with pytest.raises(exjax.InputError, match="is 41, but must be at most 40"):
        run(*texts(1, 41))


@pytest.mark.parametrize(
    "fn", [lambda x: x.mean(1), lambda x: x.flip(1), lambda x: x.flatten(), lambda x: x.argmin(1) + x.shape[1]]
)
def test_a_model_that_padding_changes_is_refused_each_time(fn):
    run = exjax.compile(along(fn, LENGTH), pad={"args_0": 0})
    assert_same(run(full := torch.randn(2, 8)), fn(full))
    for call in (run.warm_up, lambda: run(np.zeros((2, 5), "f")), lambda: run(np.ones((2, 5), "f"))):
        with pytest.raises(
            exjax.InputError, match=r"changes this model's answer: with dim 1 of `\S+` padded, output 0"
        ):
            call()


def test_derived_sizes_guards_numbers_and_written_inputs():
    def fn(x):
        return x.mul_(2).view(2, -1, 3).amax(2), x.shape[1] + 1

    run = exjax.compile(along(fn, (1, 3 * Dim("thirds", max=20))), pad={"args_0": -np.inf}, buckets=[12, 30])
    for length in (6, 15, 33):
        ours, theirs = (x := torch.randn(2, length)), x.clone()
        assert_same(run(ours), fn(theirs))
        torch.testing.assert_close(ours, theirs)


def test_both_sides_of_an_image_are_padded(work):
    model = nn.Conv2d(1, 2, 3, padding=1).requires_grad_(False)
    sizes = {2: Dim("height", max=16), 3: Dim("width", max=16)}
    program = exjax.from_torch(model, (torch.ones(1, 1, 5, 6),), dynamic_shapes=(sizes,))
    run = exjax.compile(program, pad={"input": 0}, buckets={"input": {2: [16]}}, native=False)
    run.warm_up()
    for shape in [(3, 3), (16, 9), (7, 8)]:
        assert_same(run(x := torch.randn(1, 1, *shape)), model(x))
    assert work.count("compile") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": ["ids"]}, "takes a value for each input by name"),
        ({"pad": {"tokens": 0}}, "names 'tokens', but the inputs are `ids`, `mask`"),
        ({"pad": {"ids": 0}}, "`mask` has the same size as dim 1 of `ids`"),
        ({"pad": {"ids": 0.5, "mask": 0}}, "must be a number that int64 holds"),
        ({"pad": PAD, "buckets": []}, "sizes from 1 up"),
        ({"pad": PAD, "buckets": [8, 41]}, "has 41, but dim 1 of `ids` goes from 3 to 40"),
        ({"pad": PAD, "buckets": {"ids": {2: [8]}}}, "dim 2 of `ids`, which is not padded"),
    ],
)
def test_bad_options_are_named(encoder, options, message):
    with pytest.raises(exjax.InputError, match=message):
        exjax.compile(encoder[1], **options)


def test_what_cannot_be_padded_is_refused_at_once():
    with pytest.raises(exjax.InputError, match="joins several dynamic sizes"):
        exjax.compile(along(torch.flatten, (0, Dim("batch")), LENGTH), pad={"args_0": 0})
    with pytest.raises(exjax.InputError, match="draws random numbers"):
        exjax.compile(along(torch.rand_like, LENGTH), pad={"args_0": 0})
    with pytest.raises(exjax.InputError, match="no dim to serve"):
        exjax.compile(along(torch.neg, LENGTH), buckets=[8])


def test_many_shapes_give_one_warning():
    run = exjax.compile(along(lambda x: x.sum(1), LENGTH))
    with pytest.raises(exjax.InputError, match="cannot tell which sizes dim 1"):
        run.warm_up()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = [run(np.ones((2, length), "f")) is not None and len(caught) for length in range(2, 14)]
    assert counts == [0] * 8 + [1] * 4
    assert ("pad=" in str(caught[0].message), caught[0].filename) == (True, __file__)


def test_the_default_buckets_are_few_and_close():
    sizes = Ladder(1, 512, fine=True).to_warm_up()
    assert sizes == [8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512]
    assert next(Ladder(1, None, fine=True).from_size(1025)) == 1280
    assert Ladder(20, 100).to_warm_up() == [32, 64, 100]


def test_a_mask_with_symbols_of_its_own_follows_the_tokens(work):
    def fn(x, mask):
        rows, columns = torch.arange(x.shape[0])[:, None], torch.arange(x.shape[1])[None]
        return (x * mask[rows, columns]).sum(1)

    sizes = {"args": ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},) * 2}
    program = exjax.from_torch(Fn(fn), (torch.ones(2, 6), torch.ones(2, 6)), dynamic_shapes=sizes)
    assert len(program.constraints.ranges) == 4
    run = exjax.compile(program, pad={"args_0": 1, "args_1": 0}, buckets=[16])
    run.warm_up()
    for shapes, count in [([(3, 5), (3, 5)], 2), ([(9, 11), (9, 11)], 2), ([(2, 5), (3, 7)], 3)]:
        assert_same(run(*(inputs := [*map(torch.randn, shapes)])), fn(*inputs))
        assert work.count("compile") == count
