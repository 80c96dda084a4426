import itertools

import pytest
import torch
import torch.nn.functional as F

import exjax
from tests.support import Fn, assert_gradients_match_torch, assert_matches_torch, assert_same, needs_recent_torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(10,), (10, 13), (10, 130), (3, 4, 10)])
def test_nearest_picks_the_same_pixels(shape):
    def resized(x):
        options = itertools.product(["nearest", "nearest-exact"], [0.7, 1.05, 2, 2.09])
        return [F.interpolate(x, scale_factor=factor, mode=mode) for mode, factor in options]

    assert_matches_torch(resized, torch.randn(1, 1, *shape))


def test_filters_on_a_wide_image():
    def resized(x):
        sizes = [{"size": (3, 411)}, {"size": (7, 37)}, {"scale_factor": 1.1}]
        options = itertools.product(["bilinear", "bicubic"], [False, True], sizes)
        return [F.interpolate(x, mode=mode, antialias=antialias, **size) for mode, antialias, size in options]

    assert_matches_torch(resized, torch.randn(1, 1, 7, 300))


def test_bytes_round_as_in_pytorch():
    def resized(x):
        options = itertools.product(["bilinear", "bicubic"], [False, True], [(4, 23), (17, 5)])
        return [F.interpolate(x, size, mode=mode, antialias=antialias) for mode, antialias, size in options]

    assert_matches_torch(resized, torch.randint(256, (1, 3, 11, 13), dtype=torch.uint8))


@needs_recent_torch
def test_lanczos():
    assert_matches_torch(lambda x: F.interpolate(x, (4, 15), mode="lanczos", antialias=True), torch.randn(1, 2, 9, 9))


def test_symbolic_sizes():
    def resized(x):
        return (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (5, 6), mode="bilinear"),
            F.max_pool2d(x, 3, 1, 1),
            F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
            F.group_norm(x, 1),
        )

    shapes = (({2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO},),)
    run = exjax.compile(exjax.from_torch(Fn(resized), (torch.randn(1, 2, 8, 9),), dynamic_shapes=shapes))
    x = torch.randn(1, 2, 11, 7)
    assert_same(run(x), resized(x))


def test_grid_gradients_on_and_beyond_the_border():
    image = torch.randn(1, 1, 3, 5)

    def sampled(grid):
        options = [("zeros", True), ("border", True), ("reflection", True), ("reflection", False)]
        return [F.grid_sample(image, grid, "bilinear", *option) for option in options]

    assert_gradients_match_torch(sampled, torch.tensor([[[[-1, 1], [0.5, 0], [1.3, -2.4]]]]))


def test_affine_grids_and_folding():
    def moved(theta, x):
        return (
            [F.affine_grid(theta[:, :2, :3], (2, 1, 3, 4), corners) for corners in (False, True)],
            F.affine_grid(theta, (2, 1, 1, 3, 2), False),
            F.fold(x, (4, 5), (2, 3), dilation=(2, 1), padding=1, stride=2),
        )

    assert_matches_torch(moved, torch.randn(2, 3, 4), torch.randn(12, 6))
