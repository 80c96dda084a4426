"""torchvision's ops against torchvision. It needs an environment of its own: `make test-torchvision`."""

import jax
import pytest
import torch

import exjax
from tests.support import Fn, assert_matches_torch, assert_same

torchvision = pytest.importorskip("torchvision")
ops = torchvision.ops
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def boxes(count, extent=20):
    corner = torch.rand(count, 2) * extent
    return torch.cat([corner, corner + torch.rand(count, 2) * extent], 1)


def regions(count=60):
    """Some reach outside the image, and some have whole or half coordinates, where rounding decides."""
    corners = boxes(count) - 4
    corners[::3] = corners[::3].round()
    return torch.cat([torch.randint(2, (count, 1)).float(), corners], 1)


def assert_same_gradients(function, *args):
    apply, params, state = exjax.to_jax(exjax.from_torch(Fn(function), args))
    result, pull_back = jax.vjp(lambda *x: apply(params, state, *x)[0], *(x.numpy() for x in args))
    grad, args = torch.randn(result.shape), [x.requires_grad_() for x in args]
    assert_same(pull_back(grad.numpy()), torch.autograd.grad(function(*args), args, grad), **CLOSE)


@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.5])
def test_nms(threshold):
    def detect(boxes, scores, classes):
        kept = ops.nms(boxes, scores, threshold)
        return kept, boxes[kept], ops.batched_nms(boxes, scores, classes, threshold)

    scores = torch.rand(80).round(decimals=1)  # with ties
    scores[7] = torch.nan
    assert_matches_torch(detect, boxes(80, 6).round(), scores, torch.randint(3, (80,)))


POOLS = {
    **{
        f"align {ratio} {aligned}": lambda x, r, a=(ratio, aligned): ops.roi_align(x, r, (3, 2), 0.5, *a)
        for ratio in (-1, 2, 4)
        for aligned in (False, True)
    },
    "pool": lambda x, r: ops.roi_pool(x, r, (3, 2), 0.5),
    "pool into 7": lambda x, r: ops.roi_pool(x, r, 7),
    "position-sensitive align": lambda x, r: ops.ps_roi_align(x, r, (3, 2), 0.5, 2),
    "position-sensitive pool": lambda x, r: ops.ps_roi_pool(x, r, (3, 2), 0.5),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_over_regions(name):
    x, rois = torch.randn(2, 12, 9, 11), regions()
    assert_matches_torch(POOLS[name], x, rois, **CLOSE)
    assert_matches_torch(POOLS[name], x, rois[:0])
    if name != "position-sensitive pool":  # torchvision's backward pass has other bins than its forward pass
        assert_same_gradients(lambda x: POOLS[name](x, rois), x)


def test_a_region_of_another_image_is_an_error():
    x, rois = torch.randn(2, 1, 4, 4), regions(3)
    run = exjax.compile(exjax.from_torch(Fn(POOLS["pool"]), (x, rois)))
    with pytest.raises(exjax.ExecutionError, match="image 5"):
        run(x, rois.index_fill(1, torch.tensor([0]), 5))


@pytest.mark.parametrize("modulated", [False, True])
def test_deformable_convolution(modulated):
    def convolve(x, offset, weight, *rest):
        bias, mask = rest or (None, None)
        return ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)

    shapes = [(2, 6, 5, 6), (2, 3 * 2 * 6, 3, 4), (4, 3, 3, 2), *[(4,), (2, 3 * 6, 3, 4)] * modulated]
    args = list(map(torch.randn, shapes))
    assert_matches_torch(convolve, *args, **CLOSE)
    assert_same_gradients(convolve, *args)


@pytest.mark.filterwarnings("ignore")
def test_faster_r_cnn(tmp_path):
    """It branches on how many boxes it finds, so only a draft export can trace it."""
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.rpn import AnchorGenerator

    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU())
    backbone.out_channels = 8
    parts = {
        "rpn_anchor_generator": AnchorGenerator(((16, 32),), ((1.0,),)),
        "box_roi_pool": ops.MultiScaleRoIAlign(["0"], 3, 2),
    }
    model = FasterRCNN(backbone, 3, min_size=64, max_size=64, **parts).eval()
    torch.export.save(torch.export.draft_export(model, ([torch.rand(3, 64, 64)],)), tmp_path / "m.pt2")
    images = [torch.rand(3, 64, 64)]
    assert_same(exjax.compile(exjax.load(tmp_path / "m.pt2"))(images), model(images), **CLOSE)
