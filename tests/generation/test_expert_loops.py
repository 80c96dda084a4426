"""Experts that a model loops over in its own code: a token reads only those that it chose."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import exjax
from exjax.frontends.transformers.expert_loops import fix_expert_loops
from exjax.lowering.target import Target
from exjax.passes.pipeline import run_passes
from exjax_ir.traits import Trait
from tests.architectures.models import MAX_LENGTH, NEW_TOKENS, architectures, example, greedy

EXPERTS, WIDTH = 4, 32


class Mixture(torch.nn.ModuleList):
    """In transformers' idiom. `mask` has [experts, a token's choices, tokens]."""

    def __init__(self, make=lambda _: torch.nn.Linear(WIDTH, WIDTH)):
        super().__init__(map(make, range(EXPERTS)))
        self.num_experts = EXPERTS

    def forward(self, x, mask):
        total = torch.zeros_like(x)
        for [expert] in mask.sum((1, 2)).nonzero():
            choice, token = torch.where(mask[expert])
            total.index_add_(0, token, self[expert](x[token]) * (1 + choice[:, None]))
        return total


def inputs(tokens=5):
    """Some choices go to no expert, as when one is full."""
    choices = torch.arange(2 * tokens).view(2, tokens) * 3 % 7 % (EXPERTS + 1)
    return torch.randn(tokens, WIDTH), torch.arange(EXPERTS)[:, None, None] == choices


@pytest.fixture(scope="module")
def mixture():
    """The program, with its weights stored in bfloat16, its inputs and its result."""
    module, args = Mixture().bfloat16().float().requires_grad_(False), inputs()
    expected = module(*args)
    fix_expert_loops(module)
    program = exjax.from_torch(module, args)
    narrow = {name: weight.astype("bfloat16") for name, weight in program.weights.items()}
    return replace(program, weights=narrow), args, expected


def lowered_bytes(program):
    return sum(weight.nbytes for weight in run_passes(program, Target()).weights.values())


def test_the_loop_is_one_grouped_product_of_the_experts_own_weights(mixture):
    program, args, expected = mixture
    assert not any(node.has(Trait.PRODUCT) for node in program.graph.nodes)
    np.testing.assert_allclose(exjax.compile(program)(*args), expected, atol=1e-5)
    assert program.weights.keys() == Mixture().state_dict().keys()


def test_a_stack_keeps_the_type_that_its_matrices_are_stored_in(mixture):
    program, _, _ = mixture
    floats = 4 * EXPERTS * WIDTH * WIDTH
    assert lowered_bytes(program) < 0.6 * floats
    mixed = program.with_weights({"1.weight": np.full((WIDTH, WIDTH), 0.1, np.float32)})
    assert floats <= lowered_bytes(mixed) < 1.1 * floats


def test_the_experts_are_quantized_as_one_stack(mixture):
    program, args, expected = mixture
    quantized = exjax.quantize(program, scheme="int8-weights")
    assert [x.shape for x in quantized.weights.values() if x.dtype == np.int8] == [(EXPERTS, WIDTH, WIDTH)]
    np.testing.assert_allclose(exjax.compile(quantized)(*args), expected, atol=0.05)


def test_a_choice_that_goes_to_two_experts_is_an_error(mixture):
    program, (x, mask), _ = mixture
    with pytest.raises(exjax.ExjaxError, match="goes to several experts"):
        np.asarray(exjax.compile(program)(x, torch.ones_like(mask)))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda _: torch.nn.LayerNorm(WIDTH), "calls `layer_norm` on what differs among them"),
        (lambda expert: torch.nn.LeakyReLU(expert / 8), "differ in their layers"),
        (lambda expert: torch.nn.Tanh() if expert else torch.nn.Linear(WIDTH, WIDTH), "cannot find the matrices"),
    ],
)
def test_experts_that_are_no_grouped_product_are_refused(make, cause):
    fix_expert_loops(module := Mixture(make))
    with pytest.raises(exjax.UnsupportedError, match=cause):
        module(*inputs())


@pytest.mark.parametrize(
    ("add", "cause"),
    [
        (lambda total, token, rows, expert: total.index_put_([token], total[token] + rows), "does not add up"),
        (lambda total, token, rows, expert: total.index_add_(0, token, rows * (expert + 1)), "the expert's number"),
        (lambda total, token, rows, expert: expert < 2 and total.index_add_(0, token, rows), "the expert's number"),
        (lambda total, token, rows, expert: expert != 1 and total.index_add_(0, token, rows), "the expert's number"),
    ],
)
def test_a_loop_that_one_turn_cannot_stand_for_is_refused(add, cause):
    class Other(Mixture):
        def forward(self, x, mask):
            for [expert] in mask.sum((1, 2)).nonzero():
                if expert != self.num_experts:
                    _, token = torch.where(mask[expert])
                    add(torch.zeros_like(x), token, self[expert](x[token]), expert)

    fix_expert_loops(module := Other())
    with pytest.raises(exjax.UnsupportedError, match=cause):
        module(*inputs())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["DbrxForCausalLM", "SwitchTransformersForConditionalGeneration", "NllbMoeForConditionalGeneration"]
)
def test_a_checkpoint_reads_its_experts_as_narrow_stacks(name, tmp_path):
    model, prompts, _ = example(architectures()[name])
    model.bfloat16().save_pretrained(tmp_path)
    program = exjax.from_transformers(tmp_path, MAX_LENGTH)
    assert exjax.Generator(program).generate(prompts[1], NEW_TOKENS) == greedy(model.float(), prompts[1])
    for form in program, exjax.quantize(program, scheme="int4-weights"):
        nodes = [node for part in run_passes(form, Target()).graph.nodes for g in part.subgraphs for node in g.nodes]
        assert {node.op for node in nodes if node.has(Trait.GROUPED)} == {"exjax.narrow_grouped_linear"}
        assert not any(node.op == "aten.stack.default" and node.output.tensor.rank == 3 for node in nodes)
