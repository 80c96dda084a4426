"""What is fused for the native kernels, and that every fused program gives PyTorch's answer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exjax
from exjax.backends import make_target
from exjax_ir.traits import Trait
from tests.selection import slow
from tests.support import assert_matches_torch, assert_same

pytestmark = pytest.mark.usefixtures("on_cpu")


class Net(nn.Module):
    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, *args):
        return self.fn(self, *args)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def outline(run):
    """Each node of the one delegate: its op, and for a fused node the ops inside it. Moves are left out."""

    def short(node):
        return node.op.split(".")[1]

    (delegate,) = run.program.graph.nodes
    nodes = [
        n for n in delegate.args["graph"].nodes if short(n) != "reorder" and not n.has(Trait.PERMUTE, Trait.RESHAPE)
    ]
    return [" ".join(map(short, n.args["graph"].nodes)) if n.has(Trait.FUSED) else f"[{short(n)}]" for n in nodes]


def check(model, *shapes, decomposed=False):
    args = [torch.randn(shape) for shape in shapes]
    return assert_matches_torch(model.eval(), *args, decomposed=decomposed, atol=2e-5, rtol=1e-5)


def linears(*names, outputs=8):
    return {name: nn.Linear(8, outputs) for name in names}


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda m, x: F.gelu(m.a(x)) + x, ["linear gelu add"]),
        (lambda m, x: tanh_gelu(m.a(x)), ["linear mul pow mul add mul tanh add mul"]),
        (lambda m, x: 2 - m.a(x) / m.scale, ["linear div rsub"]),
        (lambda m, x: (m.a(x), m.b(x).relu(), m.c(x) * m.scale), ["linear linear relu linear mul"]),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), ["linear silu linear mul", "linear"]),
        (lambda m, x: m.a(x) * m.b(x) + m.c(x), ["linear", "linear linear mul add"]),
        # What something else reads is stored, and ends the epilogue.
        (lambda m, x: ((y := m.a(x)), y.relu()), ["linear", "relu"]),
        (lambda m, x: (y := m.a(x).relu()) + y.sum(), ["linear relu", "[sum]", "[add]"]),
        (lambda m, x: (y := m.a(x)) + m.b(y), ["linear", "linear add"]),
        (lambda m, x: (F.silu(m.a(x)) * (y := m.b(x)), y), ["linear", "linear silu mul"]),
        # A sum that broadcasts the result, or changes its dtype, is no epilogue.
        (lambda m, x: m.a(x[:, :1]) + x, ["[slice]", "linear", "[add]"]),
        (lambda m, x: m.a(x) + x.double(), ["linear", "[to]", "[add]"]),
    ],
)
def test_linear_layers(fn, expected):
    assert outline(check(Net(fn, **linears("a", "b", "c"), scale=torch.rand(8) + 1), (2, 5, 8))) == expected


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda m, x: F.silu((y := m.a(x).chunk(2, -1))[0]) * y[1], ["linear linear silu mul"]),
        slow(lambda m, x: m.a(x).split([4, 4], 2), ["linear linear"]),
        slow(lambda m, x: m.a(x).split([3, 5], 2), ["linear", "[split_with_sizes]"]),
        slow(lambda m, x: m.a(x).chunk(2), ["linear", "[chunk]"]),
        slow(lambda m, x: ((y := m.a(x)), *y.chunk(2, -1)), ["linear", "[chunk]"]),
    ],
)
def test_the_halves_of_a_layers_columns_are_two_layers(fn, expected):
    assert outline(check(Net(fn, **linears("a")), (2, 5, 8))) == expected


@pytest.mark.parametrize(
    ("shapes", "dims", "keepdim", "is_product"),
    [
        (((2, 20, 16), (2, 20, 1)), (-2,), True, True),
        slow(((2, 17, 16), (16,)), (2,), False, True),
        slow(((16, 1, 3, 4, 5), (1, 7, 3, 4, 5)), (4, 3), True, True),
        slow(((1, 16, 1, 16), (3, 1, 1, 16)), (2, 3), False, True),
        slow(((2, 8, 64), (2, 8, 1)), (1,), False, False),
        slow(((20, 20), (20, 20)), (1,), False, False),
        slow(((20, 20), (20, 1)), (1,), False, False),
        slow(((20, 20), (20,)), (), False, False),
    ],
)
def test_a_multiplication_that_is_broadcast_and_summed_is_a_product(shapes, dims, keepdim, is_product):
    run = check(Net(lambda m, x, y: (x * y).sum(dims, keepdim)), *shapes)
    assert outline(run) == (["[einsum]"] if is_product else ["[mul]", "[sum]"])


def test_a_layer_on_flattened_rows_meets_its_activation():
    def fn(m, x):
        return torch.addmm(m.bias, x.view(-1, 8), m.weight).view(2, 5, 3).relu()

    assert outline(check(Net(fn, weight=torch.randn(8, 3), bias=torch.randn(3)), (2, 5, 8))) == ["linear relu"]


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda m, x: (m.norm(m.dense(x)) + x).relu(), ["convolution add relu"]),
        (lambda m, x: F.relu6(m.depthwise(F.pad(x, (0, 1, 2, 0)))), ["constant_pad_nd convolution"]),
        (lambda m, x: m.dense(F.pad(x, (1, 1), value=2)), ["[constant_pad_nd]", "convolution"]),
        (lambda m, x: m.dense(F.pad(x, (-1, 1))), ["[constant_pad_nd]", "convolution"]),
        (lambda m, x: m.up(x) * m.scale, ["convolution mul"]),
        (lambda m, x: m.groups(m.dense(x)).tanh(), ["convolution", "group_norm tanh"]),
    ],
)
def test_convolutions(fn, expected, decomposed):
    convs = {"dense": nn.Conv2d(4, 4, 3, padding=1), "depthwise": nn.Conv2d(4, 8, 3, 2, groups=4)}
    parts = {
        "up": nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        "norm": nn.BatchNorm2d(4),
        "groups": nn.GroupNorm(2, 4),
    }
    run = check(Net(fn, **convs, **parts, scale=torch.randn(6, 1, 1)), (2, 4, 6, 7), decomposed=decomposed)
    assert [" ".join(w for w in ops.split() if w not in ("relu6", "hardtanh")) for ops in outline(run)] == expected


EXPANSIONS = [
    (lambda m, x: F.silu(m.depthwise(m.wide(x).sigmoid())), ["convolution sigmoid convolution silu"]),
    (
        lambda m, x: m.depthwise(F.pad(m.stem(F.pad(x[:, :3], (0, 1, 0, 1))) + m.scale, (0, 1, 2, 0))) * m.scale,
        ["[slice]", "constant_pad_nd convolution add constant_pad_nd convolution mul"],
    ),
    (lambda m, x: m.narrow(m.depthwise(m.wide(x)).relu()) + x, ["convolution convolution relu convolution add"]),
]
OTHERS = [
    (lambda m, x: m.depthwise(m.square(m.depthwise(m.wide(x)))), ["convolution convolution"] * 2),
    (
        lambda m, x: m.square(m.depthwise(m.square(m.dense(x)))),
        ["convolution", "convolution convolution", "convolution"],
    ),
    # The wide array is stored if anything else reads it, and so is that of any other convolution.
    (lambda m, x: m.depthwise(y := m.wide(x)) + y, ["convolution", "convolution add"]),
    (lambda m, x: (m.depthwise(y := m.wide(x)), y), ["convolution", "convolution"]),
    (lambda m, x: m.depthwise(m.dense(x)), ["convolution", "convolution"]),
    (lambda m, x: m.doubling(m.wide(x)), ["convolution", "convolution"]),
]


# At the larger size the wide array would leave the cache, so one kernel does all the convolutions of a node.
@pytest.mark.parametrize(
    ("fn", "expected", "size"),
    [
        *((*case, 6) for case in EXPANSIONS + OTHERS),
        *((*case, 150) for case in EXPANSIONS),
        *(slow(*case, 150) for case in OTHERS),
    ],
)
def test_a_depthwise_convolution_joins_the_convolutions_around_it(fn, expected, size):
    firsts = {"wide": nn.Conv2d(5, 44, 1), "stem": nn.Conv2d(3, 44, 3), "dense": nn.Conv2d(5, 44, 2)}
    seconds = {"depthwise": nn.Conv2d(44, 44, 3, 1, 1, groups=44), "doubling": nn.Conv2d(44, 88, 3, groups=44)}
    thirds = {"narrow": nn.Conv2d(44, 5, 1), "square": nn.Conv2d(44, 44, 1)}
    assert (
        outline(check(Net(fn, **firsts, **seconds, **thirds, scale=torch.randn(44, 1, 1)), (2, 5, size, size)))
        == expected
    )


def test_pointwise_ops_between_layers_are_native_and_others_are_left_to_xla():
    def fn(m, x):
        y = m.conv(x)
        return m.conv(y * m.conv(y.mean((2, 3), keepdim=True)).sigmoid()), (y + 1).cumsum(1)

    found = outline(check(Net(fn, conv=nn.Conv2d(4, 4, 1)), (2, 4, 3, 5)))
    assert found == ["convolution", "[mean]", "convolution sigmoid", "mul", "convolution", "[add]", "[cumsum]"]


def kernels(run):
    return {
        node.op.split(".")[1]: make_target(None, "cpu").kernel(node).variant
        for node in run.program.graph.nodes[0].args["graph"].nodes
    }


@pytest.mark.parametrize("masked", [False, True])
def test_attention_reads_heads_where_the_projections_put_them(masked):
    def attend(m, x):
        q, k, v = (layer(m.norm(x)).view(2, 5, 2, 4).transpose(1, 2) for layer in (m.q, m.k, m.v))
        mask = x[:, None, None, :, 0] > -1 if masked else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked).transpose(1, 2).reshape(2, 5, 8)

    chosen = kernels(check(Net(attend, **linears("q", "k", "v"), norm=nn.LayerNorm(8)), (2, 5, 8)))
    assert "reorder" not in chosen
    assert {chosen[op] for op in ("layer_norm", "linear", "transpose", "attention")} == {"native"}


@pytest.mark.parametrize(
    ("reshape", "order"),
    [
        (lambda y: y.flatten(2), (0, 2, 1)),
        (lambda y: y.reshape(2, 4, 16), (0, 2, 1)),
        (lambda y: y.transpose(1, 3).flatten(2), (0, 1, 2)),  # its dims lie side by side, but in the other order
        (lambda y: y.permute(0, 2, 1, 3).flatten(0, 1), (0, 2, 1)),
        (lambda y: y.reshape(2, 16, 4), (0, 1, 2)),
        (lambda y: y.flatten(1), (0, 1)),
    ],
)
def test_merging_dims_that_lie_side_by_side_moves_nothing(reshape, order):
    model = Net(lambda m, x: reshape(m.patches(x)).cumsum(1), patches=nn.Conv2d(3, 4, 2, 2))
    run = assert_matches_torch(model, torch.randn(2, 3, 8, 8))
    (node,) = (node for node in run.program.graph.walk() if node.has(Trait.RESHAPE))
    assert node.output.tensor.dim_order == order


def test_softmax_over_rows_is_native():
    def fn(m, x):
        hidden = x.masked_fill(x[:, :1] > 0, -torch.inf)
        return hidden.softmax(-1), torch.ops.aten._safe_softmax(hidden, 1)

    chosen = kernels(check(Net(fn), (6, 19)))
    assert chosen["softmax"] == chosen["_safe_softmax"] == "native"


def test_an_rms_norm_that_is_spelled_out_is_one_node():
    def fn(m, x, y):
        return m.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)), y * torch.rsqrt(
            x.pow(2).mean(-1, keepdim=True) + 1.0
        )

    found = outline(check(Net(fn, weight=torch.randn(8)), (3, 8), (3, 8)))
    assert found == ["[rms_norm]", "[pow]", "[mean]", "[add]", "[rsqrt]", "[mul]"]


def test_pooling_follows_a_convolution_natively():
    def fn(m, x):
        y = m.conv(x)
        return (
            F.max_pool2d(y, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(y, 2),
            F.adaptive_avg_pool2d(y, 1),
            y.mean((-1, -2)),
        )

    chosen = kernels(check(Net(fn, conv=nn.Conv2d(3, 5, 1)), (2, 3, 6, 7)))
    assert {chosen[op] for op in ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "mean")} == {"native"}


def test_dynamic_sizes_are_fused_too():
    model = Net(
        lambda m, x: F.gelu(m.conv(x)).transpose(1, 2) @ m.w + x.mT,
        conv=nn.Conv1d(8, 8, 3, padding=1),
        w=torch.randn(8, 8),
    )
    shapes = ({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},)
    run = exjax.compile(exjax.from_torch(model, (torch.randn(2, 8, 5),), dynamic_shapes=(shapes,)))
    assert outline(run) == ["convolution gelu", "linear add"]
    for x in (torch.randn(1, 8, 3), torch.randn(3, 8, 20)):
        assert_same(run(x), model(x).detach(), atol=2e-5, rtol=1e-5)


def test_a_users_kernel_is_not_fused_away():
    registry, model, x = exjax.kernels.Registry(), nn.Sequential(nn.Linear(3, 3), nn.ReLU()), torch.randn(2, 3)
    registry.register("aten.relu.default")(lambda self: self + 100)
    result = exjax.compile(exjax.from_torch(model, (x,)), registry=registry)(x)
    np.testing.assert_allclose(result, model[0](x).detach() + 100, rtol=1e-6)
