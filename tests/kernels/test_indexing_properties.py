"""Random subscripts, and random chains of views with writes through them, against eager PyTorch."""

import math

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

from tests.selection import slow
from tests.support import assert_matches_torch


def on_random_choices(test):
    """Every example costs an export and a compilation, so a failure is reported as found, without shrinking."""
    seeded = settings(phases=[Phase.generate], derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

    @pytest.mark.parametrize("count", [4, slow(12)])
    def on_examples(count):
        settings(seeded, max_examples=count)(given(st.randoms(use_true_random=True))(test))()

    return on_examples


def numbered(shape, start=0):
    return torch.arange(float(start), start + math.prod(shape)).view(shape)


def some_slice(random, size):
    start, stop = (random.choice([None, random.randint(-size - 1, size + 1)]) for _ in range(2))
    return slice(start, stop, random.choice([1, 1, 2, 3]))


def some_mask(random, shape, count):
    mask = torch.zeros(math.prod(shape), dtype=torch.bool)
    mask[random.sample(range(len(mask)), count)] = True
    return mask.view(shape)


def some_subscript(random, shape):
    """Its tensors broadcast together, and name no element twice."""
    count, items, dim, has_tensor = random.randint(0, min(shape)), [], 0, False
    while dim < len(shape) and (not items or random.random() < 0.85):
        size, dims = shape[dim], 1
        match random.choice(["tensor", "mask", "column", "all", "slice", "number", "new"]):
            case "tensor":
                positions = [i - random.choice([0, size]) for i in random.sample(range(size), count)]
                items.append(torch.tensor(positions, dtype=random.choice([torch.int64, torch.int32])))
                has_tensor = True
            case "mask":
                dims = random.randint(1, len(shape) - dim)
                items.append(some_mask(random, shape[dim : dim + dims], count))
                has_tensor = True
            case "column" if has_tensor:
                items.append(torch.tensor(random.sample(range(size), 2))[:, None])
            case "slice":
                items.append(some_slice(random, size))
            case "number":
                items.append(random.randrange(-size, size))
            case "new":
                items.append(None)
                dims = 0
            case _:
                items.append(slice(None))
        dim += dims
    return tuple(items)


def with_tensors_as_inputs(subscripts):
    """The tensors in `subscripts`, and a function that puts others in their places."""

    def rebuild(tensors):
        rest = iter(tensors)
        return [tuple(next(rest) if torch.is_tensor(item) else item for item in items) for items in subscripts]

    return [item for items in subscripts for item in items if torch.is_tensor(item)], rebuild


def exportable(subscript):
    """torch cannot export a read with a mask beside another tensor; such a mask becomes its positions."""
    if sum(map(torch.is_tensor, subscript)) < 2:
        return subscript
    is_mask = [torch.is_tensor(item) and item.dtype == torch.bool for item in subscript]
    return tuple(i for item, mask in zip(subscript, is_mask) for i in (torch.where(item) if mask else [item]))


def some_subscripts(random):
    x = numbered([random.randint(2, 4) for _ in range(random.randint(1, 4))])
    subscripts = [some_subscript(random, x.shape) for _ in range(4)]
    note(f"shape {x.shape}, subscripts {subscripts}")
    return x, subscripts


@on_random_choices
def test_reading_with_any_subscript(random):
    x, subscripts = some_subscripts(random)
    tensors, rebuild = with_tensors_as_inputs([exportable(subscript) for subscript in subscripts])
    assert_matches_torch(lambda x, tensors: [x[subscript] for subscript in rebuild(tensors)], x, tensors)


@on_random_choices
def test_writing_with_any_subscript(random):
    x, subscripts = some_subscripts(random)
    tensors, rebuild = with_tensors_as_inputs(subscripts)
    shapes = [x[subscript].shape for subscript in subscripts]
    shapes = [[random.choice([size, size, 1]) for size in shape[random.choice([0, 0, 1, 9]) :]] for shape in shapes]
    note(f"values of shapes {shapes}")

    def write(x, tensors, values):
        results = [x.clone() for _ in values]
        for result, subscript, value in zip(results, rebuild(tensors), values):
            result[subscript] = value
        return results

    assert_matches_torch(write, x, tensors, [numbered(shape, 1000) for shape in shapes])


def some_view(random, x):
    """A method and its arguments. Some of these copy, depending on the strides."""
    if x.ndim == 0:
        return random.choice([("unsqueeze", 0), ("expand", 2), ("flatten",)])
    dim, other = (random.randrange(-x.ndim, x.ndim) for _ in range(2))
    size = x.shape[dim]
    start = random.randrange(size)
    views = [
        ("select", dim, random.randrange(-size, size)),
        ("__getitem__", (slice(None),) * (dim % x.ndim) + (slice(start, None, random.randint(1, 2)),)),
        ("narrow", dim, start, random.randint(1, size - start)),
        ("transpose", dim, other),
        ("permute", random.sample(range(x.ndim), x.ndim)),
        ("movedim", dim, other),
        ("reshape", x.shape[::-1]),
        ("unflatten", dim, (2, -1) if size % 2 == 0 else (-1, 1)),
        ("expand", 2, *x.shape),
        ("unfold", dim, random.randint(1, size), random.randint(1, 2)),
        ("split", random.randint(1, size), dim),
        ("chunk", 2, dim),
        ("unbind", dim),
        ("unsqueeze", dim),
        ("flip", dim),
        *((name,) for name in ("flatten", "squeeze", "contiguous", "detach", "clone", "float")),
    ]
    if (dim - other) % x.ndim:
        views.append(("diagonal", -start, dim, other))
    return random.choice(views)


def some_write(random, x):
    number = float(random.randint(100, 999))
    writes = [("add_", number), ("fill_", number), ("copy_", numbered(x.shape, number)), ("neg_",), ("zero_",)]
    writes.append(("masked_fill_", numbered(x.shape) % 2 == 0, number))
    if x.ndim:
        writes += [("__setitem__", -1, number), ("index_fill_", -1, torch.tensor([0]), number), ("cumsum_", 0)]
    return random.choice(writes)


def overlaps(x):
    addresses = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return len(addresses.unique()) < x.numel()


def perform(tensors, step):
    place, name, *args = step
    result = getattr(tensors[place], name)(*args)
    if result is not None:
        tensors += result[-2:] if isinstance(result, tuple | list) else [result]


@on_random_choices
def test_chains_of_views_with_writes(random):
    shape = [random.randint(1, 4) for _ in range(random.randint(1, 3))]
    tensors, steps = [numbered(shape)], []
    for _ in range(16):
        place = random.choice([-1, -1, random.randrange(len(tensors))])
        # PyTorch leaves a write to overlapping elements undefined.
        writes = random.random() < 0.35 and not overlaps(tensors[place])
        steps.append((place, *(some_write if writes else some_view)(random, tensors[place])))
        perform(tensors, steps[-1])
    note(f"shape {shape}, steps {steps}")

    def chain(x):
        tensors = [x.clone()]
        for step in steps:
            perform(tensors, step)
        return tensors

    assert_matches_torch(chain, numbered(shape))


def test_writes_reach_views_that_repeat_elements_or_come_in_lists():
    def writes(x):
        expanded, windowed, row, column = x.clone(), x.clone(), x.clone(), x.clone()[:, None]
        expanded.expand(3, -1)[0, 1:].neg_()
        windowed.unfold(0, 3, 1)[0].add_(10)
        rows, columns = torch.broadcast_tensors(row, column)
        row.mul_(2)
        columns[:, 0] = 7
        return expanded, windowed, rows, column

    assert_matches_torch(writes, numbered([4], 1))
