"""Code that reads numbers from tensors: what is exported with fixed sizes, and what is refused."""

import pytest
import torch
import transformers

import exjax
from exjax.frontends.transformers.branches import export_with_branches
from exjax.frontends.transformers.copies import copy_of, eager_copy
from exjax.frontends.transformers.sources import features_shape
from exjax.frontends.transformers.spans import require_fixed_sizes
from tests.architectures.models import architectures, tiny_model

TABLE = torch.arange(40.0).view(2, 20)


class Method(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, start):
        return self.function(x, start[0])


def exported(function):
    dynamic = ({0: torch.export.Dim.AUTO}, None)
    return export_with_branches(lambda: Method(function), (torch.ones(3), torch.tensor([0])), dynamic)


def from_the_position(x, past):
    stop = x.shape[0] + past
    return x + TABLE[:1, past + 1 : stop + 1] + torch.arange(past, stop, dtype=torch.float32)


def below_a_threshold(x, past):
    return x if past + x.shape[0] > 100 else x * TABLE[1, max(0, -1 - past)]


@pytest.mark.parametrize("function", [from_the_position, below_a_threshold])
def test_a_position_stays_on_the_device(function):
    program, args = exported(function), (torch.rand(5), torch.tensor([7]))
    require_fixed_sizes("it", exjax.from_torch(program))
    assert torch.equal(program.module()(*args), Method(function)(*args))


def on_data(x, past):
    return x + 1 if x.sum() > 0 else x


def on_data_through_a_view(x, past):
    total = torch.zeros(2)
    total[:1].add_(x.sum())
    return x + 1 if total.max() > past else x


def on_some_positions(x, past):
    return x + 1 if (past + 1) % 64 < 1 else x


def for_each_item(x, past):
    return sum(x[index] for index in x.nonzero())


@pytest.mark.parametrize("function", [on_data, on_data_through_a_view, on_some_positions, for_each_item])
def test_a_branch_that_no_check_can_vouch_for_is_refused_by_its_line(function):
    with pytest.raises(exjax.UnsupportedError, match=r"tensor's values, at test_data_dependence.py:\d+ `return "):
        exported(function)


def test_a_size_from_the_data_is_refused_at_conversion():
    program = exjax.from_torch(exported(lambda x, past: x[x > 0].sum()))
    with pytest.raises(exjax.UnsupportedError, match="Model has a number or a size that depends on a tensor's values"):
        require_fixed_sizes("Model", program)


class NoSizesFromData(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("nonzero", "tolist")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "name",
    [
        "DbrxForCausalLM",
        "JetMoeForCausalLM",
        "SwitchTransformersForConditionalGeneration",
        "NllbMoeForConditionalGeneration",
    ],
)
@torch.no_grad()
def test_a_loop_over_experts_gives_the_same_with_fixed_sizes(name):
    model, tokens = tiny_model(architectures()[name]), torch.randint(8, 100, (2, 5))
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})
    with NoSizesFromData():
        actual = copy_of(model, "eager")(**inputs).logits
    torch.testing.assert_close(actual, eager_copy(model)(**inputs).logits)


def test_an_encoder_of_neither_tokens_nor_sounds_is_refused():
    with torch.device("meta"):
        model = transformers.Pix2StructForConditionalGeneration(transformers.Pix2StructConfig())
    with pytest.raises(exjax.UnsupportedError, match="takes flattened_patches"):
        features_shape(model)
