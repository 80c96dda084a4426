"""Masks are taken apart where that can be proved, and the results are PyTorch's in every row."""

import math

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exjax
from exjax.ir import ProgramBuilder
from exjax.lowering.target import Target
from exjax.passes.attention import unify_attention
from exjax.passes.pipeline import CANONICAL, run_passes
from exjax_ir.graph import needed_nodes
from exjax_kernels.registry import Registry, default_registry
from tests.support import Fn, assert_matches_torch, assert_same, ops_of

pytestmark = pytest.mark.usefixtures("on_cpu")

LOWEST, INF = torch.finfo(torch.float32).min, math.inf
TRIANGLE = torch.ones(1, 1, 32, 32).tril()


def inputs(batch=3, length=7):
    """The second row is padded on the left, so its first queries see nothing; and the third is all padding."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, batch, 2, length, 4, generator=generator).unbind()
    pad = torch.ones(batch, length, dtype=torch.int64)
    pad[0, -2:] = pad[1, :3] = pad[2:] = 0
    positions = torch.arange(length).repeat(batch, 1)
    positions[0, 3:] -= 3
    return q.clone(), k.clone(), v.clone(), pad, positions


class Places:
    def __init__(self, q, k, v, pad, positions):
        self.q, self.k, self.v, self.pad, self.positions, self.n = q, k, v, pad, positions, q.shape[2]
        self.i, self.j = torch.arange(self.n)[:, None], torch.arange(self.n)

    keys = property(lambda self: self.pad.bool()[:, None, None])
    causal = property(lambda self: self.j <= self.i)
    scores = property(lambda self: self.q @ self.k.mT / 2)

    def sdpa(self, mask, **options):
        return F.scaled_dot_product_attention(self.q, self.k, self.v, mask, **options)

    def mix(self, scores):
        return scores.softmax(-1) @ self.v


def packed(x, runs_of=lambda positions: positions):
    """As transformers builds it from position ids."""
    own = runs_of(x.positions)
    runs = (torch.diff(own, prepend=own[:, :1] - 1, dim=-1) != 1).cumsum(-1)
    rows, i, j = torch.arange(x.q.shape[0])[:, None, None, None], x.i[None, None], x.j[None, None, None]
    return x.sdpa((x.positions[rows, j] <= x.positions[rows, i]) & (runs[rows, i] == runs[rows, j]))


def inverted(x):
    """As transformers 4 built it."""
    flipped = 1.0 - x.pad[:, None, None].expand(-1, 1, x.n, -1).float()
    causal = torch.full((x.n, x.n), LOWEST).masked_fill(x.j < (x.j + 1).view(-1, 1), 0)
    return x.mix(x.scores + causal[None, None].masked_fill(flipped.masked_fill(flipped.bool(), LOWEST).bool(), LOWEST))


def with_sinks(x):
    sinks = torch.tensor([0.5, -1.0]).reshape(1, -1, 1, 1).expand(x.q.shape[0], -1, x.n, -1)
    scores = torch.cat([x.scores + torch.where(x.causal & x.keys, 0.0, LOWEST), sinks], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ x.v


def by_bmm(x):
    q, k, v = (y.flatten(0, 1) for y in (x.q, x.k, x.v))
    return torch.bmm(torch.baddbmm(torch.full((x.n, x.n), -INF).triu(1), q, k.mT, alpha=0.5).softmax(-1), v)


def by_heads_and_merged(x):
    """As fairseq adds a mask."""
    q, k, v = (y.flatten(0, 1) for y in (x.q, x.k, x.v))
    scores = torch.bmm(q, k.mT).view(-1, 2, x.n, x.n) + torch.where(x.causal & x.keys, 0.0, LOWEST)
    return torch.bmm(scores.view(-1, x.n, x.n).softmax(-1), v)


def steps_of_joined_rows(x):
    rows = torch.cat([torch.arange(x.n + 1).expand(x.n, -1)])
    return x.sdpa(x.j <= x.i + torch.diff(rows))


# Each has what its attention is left with: the band, and then words for the rest.
CASES = {
    "tril": (lambda x: x.sdpa(torch.ones(x.n, x.n, dtype=torch.bool).tril()), "None 0"),
    "window": (lambda x: x.sdpa(x.causal & (x.j > x.i - 3) & x.keys), "2 0 keys"),
    "both ways": (lambda x: x.sdpa((x.i - x.j).abs() <= 2), "2 2"),
    "lowest": (lambda x: x.mix(x.scores + torch.where(x.causal & x.keys, 0.0, LOWEST)), "None 0 keys"),
    "constant": (lambda x: x.mix(x.scores.masked_fill(TRIANGLE[:, :, : x.n, : x.n] == 0, -INF)), "None 0"),
    "packed": (packed, "None 0 segments"),
    "two finite masks": (lambda x: x.sdpa(torch.where(x.causal, 0.0, -1e9) + ~x.keys * -1e9), "None None square"),
}
MORE_CASES = {
    "strictly earlier": (lambda x: x.sdpa(x.j < x.i), "None -1"),
    "hidden": (lambda x: x.sdpa(~((x.j > x.i) | (x.pad == 0)[:, None, None] | (x.i - x.j >= 4))), "3 0 keys"),
    "expanded": (lambda x: x.sdpa(x.keys.expand(-1, 2, x.n, -1)), "None None keys"),
    "chunks": (lambda x: x.sdpa(x.causal & (x.i // 3 == x.j // 3)), "None 0 segments"),
    "wide segments": (
        lambda x: x.sdpa(((s := x.pad * 2**40)[:, :, None] == s[:, None])[:, None]),
        "None None segments",
    ),
    "sum": (lambda x: x.sdpa(torch.where(x.causal, 0.0, -INF) + torch.where(x.keys, 0.0, -INF)), "None 0 keys"),
    "band and bias": (lambda x: x.sdpa(x.k[:, :1, None, :, 0].masked_fill(x.j > x.i, -INF)), "None 0 keys"),
    "lowest keys": (lambda x: x.mix(x.scores + torch.where(x.keys & (x.i >= 0), 0.0, LOWEST)), "None None keys"),
    "filled": (lambda x: x.mix(x.scores.masked_fill(~(x.causal & x.keys), -1e9)), "None 0 keys"),
    "filled keys": (lambda x: x.mix(torch.where(x.keys, x.scores, LOWEST)), "None None keys"),
    "inverted": (inverted, "None 0 keys"),
    "capped": (
        lambda x: x.mix(torch.tanh(x.scores / 1.5) * 1.5 + torch.where(x.causal & x.keys, 0.0, LOWEST)),
        "None 0 keys softcap",
    ),
    "sinks": (with_sinks, "None 0 keys sinks"),
    "bmm": (by_bmm, "None 0"),
    "merged": (by_heads_and_merged, "None 0 keys"),
    "runs of other positions": (lambda x: packed(x, lambda _: x.pad), "None None square segments"),
    "prefix": (lambda x: x.sdpa(x.causal | (x.j < 2)), "None None square"),
    "every other": (lambda x: x.sdpa(x.j <= 2 * x.i), "None None square"),
    "all but the band": (lambda x: x.sdpa((x.i - x.j).abs() > 1), "None None square"),
    "a mild mask": (lambda x: x.sdpa(torch.where(x.causal, 0.0, -3.0)), "None None square"),
    "a mask that scores survive": (lambda x: x.sdpa(torch.where(x.causal & x.keys, 0.0, -7e4)), "None None square"),
}
# Rounding beside -70,000 leaves a score two or three digits, in PyTorch too.
COARSE = {"a mask that scores survive": {"atol": 2e-2, "rtol": 0}}


def module_of(cases):
    return Fn(lambda *args: [fn(Places(*args)) for fn, _ in cases.values()])


def described(program):
    graph = run_passes(program, Target(), [*CANONICAL, unify_attention]).graph
    for output in graph.outputs:
        nodes = [node for node in needed_nodes(graph.nodes, [output]) if node.op == "exjax.attention"]
        args = next(node.args for node in nodes if node.args["query"].tensor.shape[3] == 4)
        words = [args["left"], args["right"]]
        if mask := args["attn_mask"]:
            words.append("keys" if mask.tensor.shape[1:3] == (1, 1) else "square")
        names = {"segments": "key_segments", "softcap": "softcap", "sinks": "sinks"}
        yield " ".join(map(str, words + [word for word, name in names.items() if args[name] is not None]))


def check(cases, program, args, **options):
    assert dict(zip(cases, described(program))) == {name: wanted for name, (_, wanted) in cases.items()}
    for name, found, wanted in zip(cases, exjax.compile(program, **options)(*args), module_of(cases)(*args)):
        assert_same(found, wanted, **COARSE.get(name, {}))


def test_the_usual_masks():
    check(CASES, exjax.from_torch(module_of(CASES), inputs()), inputs(), native=False)


@pytest.mark.slow
def test_any_size_on_native_kernels():
    cases, sizes = CASES | MORE_CASES, torch.export.ShapesCollection()
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length", max=31)
    for x in (args := inputs()):
        sizes[x] = {0: batch, x.dim() // 2: length}
    program = exjax.from_torch(torch.export.export(module_of(cases), args, dynamic_shapes=sizes))
    check(cases, program, inputs(4, 21))


@pytest.mark.slow
def test_decomposed():
    cases = {name: case for name, case in (CASES | MORE_CASES).items() if case[0] is not packed}
    exported = torch.export.export(module_of(cases), inputs()).run_decompositions()
    check(cases, exjax.from_torch(exported), inputs(), native=False)


@pytest.mark.slow
@pytest.mark.parametrize("native", [False, True])
def test_gradients_are_pytorchs_in_rows_that_see_nothing(native, monkeypatch):
    monkeypatch.setattr("exjax.backends.cpu.kernels.training.FEWEST_PRODUCTS", 1)
    monkeypatch.setattr("exjax.passes.attention.masks.FEW_SCORES", 0)
    names = ["window", "lowest", "packed", "filled", "capped", "sinks", "band and bias", "strictly earlier"]
    module = module_of({name: (CASES | MORE_CASES)[name] for name in names})
    *floats, pad, positions = inputs()
    apply, params, state = exjax.to_jax(exjax.from_torch(module, inputs()), native=native)

    def losses(*floats):
        return [jax.numpy.sin(y).sum() for y in apply(params, state, *floats, pad.numpy(), positions.numpy())[0]]

    gradients = jax.jit(lambda *x: [jax.grad(lambda *x: losses(*x)[n], (0, 1, 2))(*x) for n in range(len(names))])  # noqa: B023
    found = gradients(*(x.numpy() for x in floats))
    results = module(*(x.requires_grad_() for x in floats), pad, positions)
    assert_same(found, [torch.autograd.grad(y.sin().sum(), floats) for y in results], atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("need_weights", [False, True])
def test_the_masks_that_multihead_attention_merges(need_weights):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x, padding):
            future = torch.ones(7, 7, dtype=torch.bool).triu(1)
            return self.attention(x, x, x, padding, need_weights, future)[0]

    args = torch.randn(3, 7, 8), torch.arange(7) >= torch.tensor([[7], [4], [1]])
    assert_matches_torch(layer := Layer().eval(), *args)
    assert list(described(exjax.from_torch(layer, args))) == ["None 0 keys"]


def test_what_only_resembles_a_causal_mask():
    def wrapping(x):
        x.positions = (x.positions + 253).to(torch.uint8)
        return packed(x)

    cases = {"steps": (steps_of_joined_rows, "None 1"), "wrapping": (wrapping, "None None square segments")}
    check(cases, exjax.from_torch(module_of(cases), inputs()), inputs(), native=False)


def test_keys_that_the_batch_shares_stay_with_pytorchs_op():
    q, k, v = (x.numpy() for x in inputs()[:3])
    b, operands = ProgramBuilder(), {"q": q, "k": k[:1], "v": v[:1]}
    values = tuple(b.placeholder(name, x) for name, x in operands.items())
    b.output(b.call_operator("aten.scaled_dot_product_attention", values, {"is_causal": True}))
    run = exjax.compile(b.get_program())
    assert "aten.scaled_dot_product_attention.default" in ops_of(run.program)
    expected = F.scaled_dot_product_attention(*map(torch.from_numpy, operands.values()), is_causal=True)
    assert_same(jax.tree.leaves(run(*operands.values())), [expected])


def test_a_users_kernel_keeps_its_node_and_its_mask():
    registry = Registry(default_registry)
    registry.register("aten.scaled_dot_product_attention.default")(lambda query, attn_mask, **_: query)
    program = exjax.from_torch(module_of({"tril": CASES["tril"]}), inputs())
    ops = ops_of(run_passes(program, Target(registry), [*CANONICAL, unify_attention]))
    assert ops[-2:] == ["aten.tril.default", "aten.scaled_dot_product_attention.default"]


@pytest.mark.slow
def test_a_buffer_is_a_constant_unless_each_call_brings_it():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bias", TRIANGLE.clone())

        def forward(self, q, k, v):
            return (q @ k.mT).masked_fill(self.bias[:, :, :7, :7] == 0, -INF).softmax(-1) @ v

    layer, args = Layer(), inputs()[:3]
    program = exjax.from_torch(layer, args)
    assert list(described(program)) == ["None 0"]
    apply, params, state = exjax.to_jax(program)
    layer.bias.fill_(1)
    assert_same(apply(params, state | {"bias": layer.bias.numpy()}, *(x.numpy() for x in args))[0], layer(*args))
