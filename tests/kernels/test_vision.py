"""torchvision's ops against their definitions in plain PyTorch. test_torchvision.py has the hard cases."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from exjax_kernels.call import call_op
from exjax_kernels.context import Context
from tests.support import assert_same

# The image's index, then left, top, right and bottom, at twice the image's scale.
REGIONS = torch.tensor([[1, 2, 4, 16, 14], [0, 6, 2, 12, 12.0]])
BINS = 3, 2
POOLING = {"spatial_scale": 0.5, "pooled_height": BINS[0], "pooled_width": BINS[1]}


def run(op, tensors, **options):
    call = jax.jit(lambda arrays: call_op(f"torchvision.{op}.default", arrays | options, Context()))
    return call({name: x.numpy() for name, x in tensors.items()})


def sampled(images, y, x):
    """Bilinear samples at pixel coordinates, with zeros outside the images."""
    height, width = images.shape[2:]
    grid = torch.stack(torch.broadcast_tensors(x / (width - 1), y / (height - 1)), -1) * 2 - 1
    return F.grid_sample(images, grid.expand(len(images), -1, -1, -1), align_corners=True)


def aligned(image, left, top, right, bottom, ratio):
    def positions(start, end, count):
        return start - 0.5 + (torch.arange(count) + 0.5) * (end - start) / count

    y, x = positions(top, bottom, BINS[0] * ratio), positions(left, right, BINS[1] * ratio)
    return F.avg_pool2d(sampled(image[None], y[:, None], x), ratio)[0]


def largest(image, left, top, right, bottom):
    return F.adaptive_max_pool2d(image[:, top : bottom + 1, left : right + 1], BINS)


def mean(image, left, top, right, bottom):
    return F.adaptive_avg_pool2d(image[:, top:bottom, left:right], BINS)


@pytest.mark.parametrize(
    ("op", "options", "pool"),
    [
        ("roi_align", {"sampling_ratio": 2, "aligned": True}, partial(aligned, ratio=2)),
        ("roi_align", {"sampling_ratio": 4, "aligned": True}, partial(aligned, ratio=4)),
        ("ps_roi_align", {"sampling_ratio": 2}, partial(aligned, ratio=2)),
        ("roi_pool", {}, largest),
        ("ps_roi_pool", {}, mean),
    ],
)
def test_pooling_over_regions(op, options, pool):
    images = torch.randn(2, 12, 9, 11)
    expected = torch.stack([pool(images[int(region[0])], *(region[1:] / 2).int().tolist()) for region in REGIONS])
    if op.startswith("ps_"):  # each bin reads a channel of its own
        expected = torch.einsum("rcijij->rcij", expected.unflatten(1, (-1, *BINS)))
    results = run(op, {"input": images, "rois": REGIONS}, **POOLING, **options)
    assert_same(jax.tree.leaves(results)[0], expected)


def test_deformable_convolution():
    images, weight, bias = torch.randn(2, 3, 5, 6), torch.randn(4, 3, 2, 2), torch.randn(4)
    offset, mask = torch.randn(2, 4 * 2, 4, 5), torch.rand(2, 4, 4, 5)
    expected = bias[:, None, None]
    for tap, (row, column) in enumerate(itertools.product(range(2), range(2))):
        y = torch.arange(4)[:, None] + row + offset[:, 2 * tap]
        x = torch.arange(5) + column + offset[:, 2 * tap + 1]
        samples = sampled(images, y, x) * mask[:, tap, None]
        expected = expected + torch.einsum("ncyx,oc->noyx", samples, weight[:, :, row, column])
    tensors = {"input": images, "weight": weight, "offset": offset, "mask": mask, "bias": bias}
    geometry = {"stride_h": 1, "stride_w": 1, "pad_h": 0, "pad_w": 0, "dilation_h": 1, "dilation_w": 1}
    assert_same(run("deform_conv2d", tensors, **geometry, groups=1, offset_groups=1, use_mask=True), expected)


def test_only_a_box_that_is_kept_suppresses_others():
    """Each of the first three overlaps the next by 0.6, and the first overlaps the third by a third."""
    boxes = np.float32([[0, 0, 4, 4], [1, 0, 5, 4], [2, 0, 6, 4], [9, 9, 10, 10]])
    args = {"dets": boxes, "scores": np.float32([0.2, 0.5, 0.7, 0.9]), "iou_threshold": 0.5}
    np.testing.assert_array_equal(call_op("torchvision.nms.default", args, Context()), [3, 2, 0])
