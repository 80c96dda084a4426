"""Each pass, as IR text before and after, or by the kernels that it leads to."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exjax
from exjax.backends import make_target
from exjax.ir import InputKind, ProgramBuilder
from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.canonicalize.decompose import decompose
from exjax.passes.canonicalize.delegates import inline_delegates
from exjax.passes.constants import fold_constants
from exjax.passes.partition import partition
from exjax_kernels import features
from tests.support import Fn, assert_matches_torch, ops_of


def lines(program):
    return str(program).splitlines()


@pytest.fixture
def layer():
    b = ProgramBuilder()
    x = b.placeholder("x", np.ones((1, 2), "float32"))
    w = b.placeholder("w", np.array([[1, 2]], "float32"), InputKind.PARAMETER)
    b.call_operator("aten.sin", (x,))
    b.output([b.call_operator("aten.mm", (b.call_operator("aten.clone", (x,)), b.call_operator("aten.t", (w,))))])
    return b.get_program()


def test_decompose_and_dead_code(layer):
    assert lines(remove_dead_code(decompose(layer, Target()), Target()))[2:] == [
        "%linear: float32[1, 1] = aten.linear.default(input=%x, weight=%w)",
        "return %linear",
    ]


@pytest.mark.parametrize("batch", [(3,), (2, 3)])
def test_a_decomposed_linear_layer_on_a_permuted_input_is_whole_again(batch):
    class Head(nn.Linear):
        def forward(self, x):
            return super().forward(x.mT)

    program = assert_matches_torch(Head(4, 6), torch.randn(*batch, 4, 5), decomposed=True, native=False).program
    assert [op for op in ops_of(program) if "view" not in op] == ["aten.permute.default", "aten.linear.default"]


def test_a_sum_that_is_no_bias_stays():
    def fn(x, w, b):
        return F.linear(x, w).view(6, 2) + b[:2], F.linear(x, w) + b[:1], (y := F.linear(x, w)) + b, y

    program = assert_matches_torch(fn, torch.randn(3, 5), torch.randn(4, 5), torch.randn(4)).program
    assert ops_of(program).count("aten.add.Tensor") == 3


def test_constants_are_folded_and_their_sources_dropped(layer):
    folded = fold_constants(layer, Target())
    assert lines(folded)[:2] == ["%x: float32[1, 2] = user_input", "%t: float32[2, 1] = constant_tensor"]
    assert {name: weight.tolist() for name, weight in folded.weights.items()} == {"t": [[1], [2]]}


def test_what_is_large_random_or_written_is_not_folded():
    module = Fn(
        lambda w, n: (w.expand(1024, 1024).sum(), torch.rand_like(w), n.add_(1) * 2), w=torch.ones(1), n=torch.ones(1)
    )
    kept = ops_of(exjax.compile(exjax.from_torch(module, ())).program)
    assert kept == [
        f"aten.{op}" for op in ("expand.default", "sum.default", "rand_like.default", "add.Tensor", "mul.Tensor")
    ]


def test_a_delegate_opens_again(layer):
    lowered = partition(layer, Target())
    assert [node.op for node in lowered.graph.nodes] == ["higher_order.executorch_call_delegate"]
    assert [node.op for node in inline_delegates(lowered, Target()).graph.nodes] == ops_of(layer)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convs = nn.ModuleList([nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(8, 2, 1, 2)])
        self.norm = nn.BatchNorm2d(4, momentum=1.0)
        self.norm(torch.randn(2, 4, 3, 3) * 3 + 1)

    def forward(self, x):
        y = self.norm(self.convs[0](x)).relu()
        z = self.convs[1](F.pad(y, (0, 2, 1, 1))) + y * y.mean((2, 3), keepdim=True)
        return F.max_pool2d(self.convs[2](torch.cat([y, z], 1)), 2)


def variants(program, platform):
    target = make_target(None, platform, native=False)
    return [
        target.kernel(node).variant
        for node in program.graph.walk()
        if "convolution" in node.op or "attention" in node.op
    ]


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_cnn_stays_channels_last_on_its_fast_kernels(decomposed):
    program = assert_matches_torch(Block().eval(), torch.randn(2, 3, 8, 6), decomposed=decomposed, native=False).program
    nodes = [node for node in program.graph.walk() if not node.subgraphs]
    assert not any("batch_norm" in node.op for node in nodes)
    assert [node.op for node in nodes if not node.output.tensor.is_permuted] == ["exjax.reorder"]
    assert (variants(program, "cpu"), variants(program, "gpu")) == (["", "shifted", "matmul"], ["", "", ""])


@pytest.mark.parametrize(
    "pool", [torch.nn.AvgPool2d(3, 2, 1), torch.nn.MaxPool2d(3, 2, 1), torch.nn.AdaptiveAvgPool2d((3, 2))]
)
def test_xlas_pooling_stays_channels_last(pool):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), pool, torch.nn.Conv2d(4, 4, 1))
    program = assert_matches_torch(model, torch.randn(2, 3, 9, 8), native=False).program
    assert [node.output.tensor.is_permuted for node in program.graph.walk() if "pool" in node.op] == [True]


def test_a_batch_norm_is_not_folded_into_a_convolution_that_something_else_reads():
    class Shared(Block):
        def forward(self, x):
            return self.norm(y := self.convs[0](x)) + y

    assert "aten.batch_norm.default" in ops_of(assert_matches_torch(Shared().eval(), torch.randn(1, 3, 4, 4)).program)


@pytest.mark.parametrize("native", [False, True])
def test_a_tied_weight_is_held_once(native):
    model = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 50, bias=False))
    model[1].weight = model[0].weight
    assert len(assert_matches_torch(model, torch.tensor([3, 49]), native=native).program.weights) == 1


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(("dim", "grouped"), [(2, True), (1, False)])
def test_repeated_keys_and_values_become_grouped_attention(dim, grouped, queries):
    def attend(query, cache):
        repeated = cache.unsqueeze(dim).expand(1, 2, 2, 5, 4).reshape(1, 4, 5, 4)
        return F.scaled_dot_product_attention(query, repeated, repeated)

    program = assert_matches_torch(attend, torch.randn(1, 4, queries, 4), torch.randn(1, 2, 5, 4)).program
    assert ("aten.expand.default" not in ops_of(program)) == grouped


@pytest.mark.parametrize(("dtype", "variant"), [(torch.bfloat16, "cudnn"), (torch.float32, "")])
def test_half_attention_goes_to_cudnn_on_a_recent_gpu(monkeypatch, dtype, variant):
    monkeypatch.setattr(features, "compute_capability", lambda: 9.0)
    program = exjax.from_torch(
        Fn(lambda x: F.scaled_dot_product_attention(x, x, x)), (torch.ones(1, 2, 4, 8, dtype=dtype),)
    )
    assert (variants(program, "gpu"), variants(program, "cpu")) == ([variant], [""])


def test_bfloat16_precision_halves_the_weights_and_keeps_float32_results():
    model, x = nn.Linear(64, 64), torch.randn(4, 64)
    run, expected = exjax.compile(exjax.from_torch(model, (x,)), precision="bfloat16"), model(x).detach().numpy()
    assert {weight.dtype.name for weight in run.program.weights.values()} == {"bfloat16"}
    assert run(x).dtype == np.float32
    assert 1e-4 < abs(run(x) - expected).max() / abs(expected).max() < 2e-2


def test_a_pass_that_fails_on_a_valid_program_is_our_bug(layer, monkeypatch):
    monkeypatch.setattr("exjax.passes.layers.permutation", lambda node: {}["slip"])
    with pytest.raises(
        exjax.PassError, match=r"pass decompose failed on aten.mm.default \(node mm\) with KeyError.*a bug"
    ):
        exjax.compile(layer)


@pytest.mark.parametrize("transpose", [torch.t, lambda w: w.mT, lambda w: w.T, lambda w: w.transpose(-1, 0)])
def test_every_transpose_makes_a_linear_layer(transpose):
    exported = exjax.from_torch(Fn(lambda x, w: x.mm(transpose(w))), (torch.ones(2, 3), torch.ones(4, 3)))
    assert ops_of(decompose(exported, Target()))[-1] == "aten.linear.default"


def test_the_cast_of_an_in_place_op_is_a_node():
    fn, args = lambda x, y: x.clone().mul_(y).lt_(1), (torch.randn(4).half(), torch.randn(4))
    exjax.ir.verify(program := exjax.from_torch(Fn(fn), args))
    assert ops_of(program).count("aten._to_copy.default") == 2
    assert_matches_torch(fn, *args)


@pytest.mark.parametrize(("rows", "bias"), [((2, 4), (2, 1, 5)), ((8,), (8, 5))])
def test_a_bias_that_varies_by_row_keeps_its_rows(rows, bias):
    module = Fn(
        lambda x, w, b: F.linear(x.view(*rows, 4), w, b).view(2, 2, 2, 5), w=torch.randn(5, 4), b=torch.randn(bias)
    )
    assert_matches_torch(module, torch.randn(2, 2, 2, 4))
