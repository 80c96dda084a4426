"""A transformers model's plain forward gives its own results, at any size, with or without masks and labels."""

from functools import partial

import chex
import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import exjax
from tests.generation.models import greedy, tiny

TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 97}
IMAGE = {**TEXT, "image_size": 16, "patch_size": 8}
SOUND = {**TEXT, "conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embedding_groups": 2}
SWITCH = {
    "vocab_size": 97,
    "d_model": 16,
    "d_kv": 4,
    "d_ff": 16,
    "num_heads": 2,
    "num_experts": 2,
    "decoder_start_token_id": 0,
}
SWITCH |= {"num_layers": 1, "num_decoder_layers": 1, "num_sparse_encoder_layers": 0, "num_sparse_decoder_layers": 0}
RANDOM = np.random.default_rng(0)


def ids(*shape):
    return RANDOM.integers(3, 97, shape)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def mask(rows, length):
    return (np.arange(length) < length - np.arange(rows)[:, None]).astype(np.int64)


def built(name, **options):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**options, initializer_range=0.2)).eval()


def assert_same(result, model, **arguments):
    tensors = {name: torch.as_tensor(value) for name, value in arguments.items()}
    expected = {name: x.detach().numpy() for name, x in model(**tensors).items() if torch.is_tensor(x)}
    assert ("loss" in result) == ("loss" in expected)
    chex.assert_trees_all_close({name: result[name] for name in expected}, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    model, path = built("BertForSequenceClassification", **TEXT), tmp_path_factory.mktemp("plain") / "model.exjax"
    exjax.save(exjax.from_transformers(model), path)
    return model, exjax.load(path)


def test_masks_and_labels_are_optional(classifier):
    model, program = classifier
    run, tokens = exjax.compile(program), ids(2, 9)
    for call in ({}, {"attention_mask": mask(2, 9), "token_type_ids": mask(2, 9), "labels": np.array([1, 0])}):
        assert_same(run(tokens, **call), model, input_ids=tokens, **call)
    assert_same(run(tokens, mask(2, 9) > 0), model, input_ids=tokens, attention_mask=mask(2, 9) > 0)
    assert_same(run(tokens.tolist(), None, labels=None), model, input_ids=tokens)
    with pytest.raises(exjax.InputError, match=r"no argument `label`.*`labels`"):
        run(tokens, label=np.array([1, 0]))
    with pytest.raises(exjax.InputError, match="`input_ids` has the shape"):
        run(tokens[0])


def test_the_loss_has_pytorchs_gradient(classifier):
    model, program = classifier
    (apply, params, state), tokens, labels = exjax.to_jax(program), ids(1, 5), np.array([1])
    gradients = jax.jit(jax.grad(lambda params: apply(params, state, tokens, labels=labels)[0].loss))(params)
    model(torch.tensor(tokens), labels=torch.tensor(labels)).loss.backward()
    expected = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
    chex.assert_trees_all_close(gradients, expected, atol=1e-5)


@pytest.mark.slow
def test_padding_needs_no_value_for_labels_that_are_not_given():
    model, tokens = built("BertForTokenClassification", **TEXT), ids(2, 9)
    pad = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0}
    run = exjax.compile(exjax.from_transformers(model), pad=pad)
    assert_same(run(tokens), model, input_ids=tokens)
    with pytest.raises(exjax.ExjaxError, match=r"`labels`.*give it a value in pad="):
        run(tokens, labels=tokens % 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mixtral", "t5"])
def test_trained_weights_go_back_into_a_generator(kind, tmp_path):
    model, tokens = tiny(kind, tie_word_embeddings=True), ids(2, 6)
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    before, layer = greedy(model, [5, 6, 7], 8), exjax.to_flax(exjax.from_transformers(tmp_path, generate=False))
    gradients = nnx.jit(nnx.grad(lambda layer: layer(tokens, labels=tokens).loss))(layer)
    nnx.update(layer, jax.tree.map(lambda weight, step: weight - 5 * step, nnx.state(layer, nnx.Param), gradients))
    model.load_state_dict(exjax.to_state_dict(layer))
    generator = exjax.Generator(exjax.from_transformers(tmp_path, 32).with_weights(layer))
    assert generator.generate([5, 6, 7], 8) == greedy(model, [5, 6, 7], 8) != before


CASES = {
    "a window": (
        lambda: tiny("mistral"),
        [{"input_ids": ids(1, 1)}, {"input_ids": ids(2, 20), "attention_mask": mask(2, 20), "labels": ids(2, 20)}],
    ),
    "learned positions": (lambda: tiny("gpt2"), [{"input_ids": ids(1, 2), "labels": ids(1, 2)}]),
    "an encoder-decoder": (
        lambda: tiny("t5"),
        [
            {"input_ids": ids(1, 9), "decoder_input_ids": ids(1, 1)},
            {"input_ids": ids(1, 1), "labels": ids(1, 1)},
            {"input_ids": ids(2, 4), "attention_mask": mask(2, 4), "labels": ids(2, 2)},
            {"input_ids": ids(2, 4), "decoder_input_ids": ids(2, 6), "labels": ids(2, 6)},
        ],
    ),
    "a decoder that reads the source": (
        lambda: tiny("bart"),
        [{"input_ids": ids(1, 2)}, {"input_ids": ids(2, 4), "labels": ids(2, 2)}],
    ),
    "a cache that was not asked for": (
        lambda: transformers.SwitchTransformersForConditionalGeneration(
            transformers.SwitchTransformersConfig(**SWITCH)
        ).eval(),
        [{"input_ids": ids(2, 4), "decoder_input_ids": ids(2, 3)}],
    ),
    "features": (lambda: tiny("whisper"), [{"input_features": floats(1, 8, 30), "labels": ids(1, 4)}]),
    "answers": (
        lambda: built("BertForQuestionAnswering", **TEXT),
        [{"input_ids": ids(1, 9), "start_positions": np.array([2]), "end_positions": np.array([4])}],
    ),
    "choices": (
        lambda: built("BertForMultipleChoice", **TEXT),
        [{"input_ids": ids(2, 4, 5), "labels": np.array([3, 0])}],
    ),
    "regression": (
        lambda: built("RobertaForSequenceClassification", **TEXT, num_labels=1),
        [{"input_ids": ids(1, 5), "labels": floats(1)}, {"input_ids": ids(4, 5), "labels": floats(4)}],
    ),
    "types that are not read, and a loss that may pick its rows": (
        lambda: built("DebertaV2ForSequenceClassification", **TEXT, pooler_hidden_size=32),
        [{"input_ids": ids(2, 5), "token_type_ids": mask(2, 5), "labels": np.array([1, -100])}],
    ),
    "a mask made from padding": (
        lambda: built("XLMModel", emb_dim=32, n_layers=1, n_heads=4, vocab_size=97, pad_index=2),
        [{"input_ids": np.array([[5, 6, 2, 2]])}, {"input_ids": ids(2, 4), "attention_mask": mask(2, 4)}],
    ),
    "images of any size": (
        lambda: built("ResNetForImageClassification", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        [{"pixel_values": floats(1, 3, 40, 56), "labels": np.array([1])}],
    ),
    "images of one size": (lambda: built("ViTModel", **IMAGE), [{"pixel_values": floats(5, 3, 16, 16)}]),
    "sounds": (lambda: built("Wav2Vec2ForCTC", **SOUND), [{"input_values": floats(1, 700)}]),
    "texts and images": (
        lambda: built("CLIPModel", text_config=TEXT, vision_config=IMAGE),
        [{"input_ids": ids(4, 5), "pixel_values": floats(1, 3, 16, 16)}],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_kind_of_model_gives_its_own_results(case):
    make, calls = CASES[case]
    model = make()
    run = exjax.compile(exjax.from_transformers(model, generate=False))
    for call in calls:
        assert_same(run(**call), model, **call)


@pytest.mark.slow
def test_positional_arguments_choose_the_method_too():
    model, source, target = tiny("t5", num_layers=1), ids(2, 4), ids(2, 3)
    program = exjax.from_transformers(model, generate=False)
    run, (apply, params, state), labels = exjax.compile(program), exjax.to_jax(program), target[::-1].copy()
    for result in (
        run(source, None, target, labels=labels),
        apply(params, state, source, None, target, labels=labels)[0],
    ):
        assert_same(result, model, input_ids=source, decoder_input_ids=target, labels=labels)
    assert_same(run(source, None, None, labels=labels), model, input_ids=source, labels=labels)


def assert_same_gradients(program, model, **arguments):
    apply, params, state = exjax.to_jax(program)
    gradients = jax.jit(jax.grad(lambda params: apply(params, state, **arguments)[0].loss))(params)
    model.zero_grad()
    model(**{name: torch.as_tensor(value) for name, value in arguments.items()}).loss.backward()
    expected = {name: weight.grad.numpy() for name, weight in model.named_parameters() if weight.grad is not None}
    chex.assert_trees_all_close({name: gradients[name] for name in expected}, expected, rtol=1e-3, atol=1e-4)


RECURRENT = {"vocab_size": 97, "hidden_size": 16, "num_hidden_layers": 1}
HYBRID = RECURRENT | {
    "num_hidden_layers": 2,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
DELTA = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
LOOPS = {
    "MambaForCausalLM": RECURRENT | {"state_size": 4},
    "Mamba2ForCausalLM": RECURRENT | {"state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 32},
    "RwkvForCausalLM": RECURRENT | {"num_hidden_layers": 2, "rescale_every": 0, "use_cache": False},
    "JambaForCausalLM": HYBRID | {"num_experts": 3, "attn_layer_period": 2, "attn_layer_offset": 1},
    "RecurrentGemmaForCausalLM": HYBRID | {"block_types": ["recurrent", "attention"], "use_cache": False},
    "Qwen3_5ForCausalLM": HYBRID | DELTA | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_a_recurrent_model_takes_any_length(name, tmp_path):
    model = built(name, **LOOPS[name])
    exjax.save(exjax.from_transformers(model, generate=False), tmp_path / "model.exjax")
    run = exjax.compile(program := exjax.load(tmp_path / "model.exjax"))
    assert_same(run(tokens := ids(1, 1)), model, input_ids=tokens)
    assert_same(run(tokens := ids(1, 64), labels=tokens), model, input_ids=tokens, labels=tokens)
    tokens, left_padded = ids(2, 150), mask(2, 150)[:, ::-1].copy()
    assert_same_gradients(program, model, input_ids=tokens, attention_mask=left_padded, labels=tokens)


class Looping(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig

    def __init__(self, loop):
        super().__init__(transformers.PreTrainedConfig(vocab_size=97))
        self.embedding, self.loop = torch.nn.Embedding(97, 4), loop

    def forward(self, input_ids, return_dict):
        return {"states": self.loop(self.embedding(input_ids))}


def running_sums(x):
    total, written, appended = torch.zeros_like(x[:, 0]), torch.zeros_like(x), []
    for i in range(x.shape[1]):
        total = total / 2 + x[..., i, :]
        written[:, i] = doubled = 2 * total
        appended.append(total.sin())
    return written + torch.stack(appended, 1) + (total * doubled)[:, None]


def counting(x):
    total = x[:, 0]
    for count, i in enumerate(range(x.shape[1])):
        total = total + count * x[:, i]
    return total


def changing_late(x):
    total = x[:, 0]
    for count, i in enumerate(range(x.shape[1])):
        total = total + x[:, i] * (count < 4)
    return total


def skipping_the_first(x):
    total = x[:, 0]
    for i in range(x.shape[1]):
        total = total if i == 0 else total + x[:, i]
    return total


def adding_in_place(x):
    total = torch.zeros_like(x[:, 0])
    for i in range(x.shape[1]):
        total += x[:, i]
    return total


def resetting_rarely(x):
    total = x[:, 0]
    for seen, i in enumerate(range(x.shape[1]), 1):
        total = total * (seen % 256 > 0) + x[:, i]
    return total


class Rounding(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


def hooked(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / 2)
    return x


def summing(x, gate=torch.sin):
    total = torch.zeros_like(x[:, 0])
    for i in range(x.shape[1]):
        total = total + gate(total + x[:, i])
    return total


def first_read_without_gradients(x):
    total = summing(x)
    with torch.no_grad():
        scale = total.cos()
    return total * scale


def test_a_loop_over_tokens_becomes_a_scan():
    model, tokens = Looping(running_sums), ids(2, 20)
    program = exjax.from_transformers(model)
    assert_same(exjax.compile(program)(tokens), partial(model, return_dict=True), input_ids=tokens)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [counting, changing_late, skipping_the_first, adding_in_place, resetting_rarely])
def test_another_loop_is_unrolled_with_a_warning(loop):
    model, tokens = Looping(loop), ids(2, 7)
    with pytest.warns(UserWarning, match=r"does not take 8 tokens.*from_torch"):
        program = exjax.from_transformers(model)
    assert_same(exjax.compile(program)(tokens), partial(model, return_dict=True), input_ids=tokens)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the code of Looping depends on the length")
@pytest.mark.parametrize(
    ("loop", "length"),
    [
        (partial(summing, gate=torch.no_grad()(torch.sin)), 7),
        (partial(summing, gate=Rounding.apply), 7),
        (partial(summing, gate=hooked), 7),
        (first_read_without_gradients, 9),
    ],
    ids=["no_grad", "a custom backward", "a hook", "no_grad after it"],
)
def test_a_loop_keeps_its_gradients(loop, length):
    model, tokens = Looping(lambda x: loop(x) * x[:, 0]), ids(2, length)
    apply, params, state = exjax.to_jax(exjax.from_transformers(model))
    gradients = jax.jit(jax.grad(lambda params: apply(params, state, tokens)[0]["states"].sum()))(params)
    model(torch.as_tensor(tokens), return_dict=True)["states"].sum().backward()
    np.testing.assert_allclose(gradients["embedding.weight"], model.embedding.weight.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_special_case_that_recurs_must_be_right_twice():
    model = Looping(lambda x: x.cumsum(1) if x.shape[1] % 4 else x.unflatten(1, (-1, 4)).cumsum(2).flatten(1, 2))
    with pytest.warns(UserWarning, match="does not take 8 tokens"):
        run = exjax.compile(exjax.from_transformers(model))
    with pytest.raises(exjax.InputError):
        run(ids(2, 8))


@pytest.mark.slow
def test_a_special_case_is_taken_only_if_the_graph_is_right_there():
    model = Looping(lambda x: (x if x.shape[1] != 3 else -x) if x.shape[1] != 4 else x.clone())
    run = exjax.compile(exjax.from_transformers(model))
    assert_same(run(tokens := ids(2, 4)), partial(model, return_dict=True), input_ids=tokens)
    with pytest.raises(exjax.InputError, match="!= 3"):
        run(ids(2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_transcripts_give_a_ctc_loss(reduction):
    model = built("Wav2Vec2ForCTC", **SOUND, ctc_loss_reduction=reduction, ctc_zero_infinity=True)
    program = exjax.from_transformers(model)
    # With a repeat and a gap, with no labels, and with more than the last sound has frames for.
    labels = np.array([[5, 5, -100, 7, 8], [-100] * 5, [3, 3, 3, 3, 3]])
    heard = np.arange(300) < np.array([[300], [200], [70]])
    call, run = {"input_values": floats(3, 300), "attention_mask": heard, "labels": labels}, exjax.compile(program)
    assert_same(run(**call), model, **call)
    assert_same_gradients(program, model, **call)
    with pytest.raises(exjax.ExjaxError, match="past the vocabulary"):
        run(**call | {"labels": labels + 97})


@pytest.mark.slow
def test_experts_may_have_any_width():
    model, tokens = tiny("mixtral", intermediate_size=10, num_hidden_layers=1), ids(2, 5)
    run = exjax.compile(exjax.from_transformers(model, generate=False))
    model.set_experts_implementation("eager")
    assert_same(run(tokens, labels=tokens), model, input_ids=tokens, labels=tokens)


def test_a_flax_module_trains_without_dropout_and_says_so(classifier):
    layer, tokens, labels = exjax.to_flax(classifier[1]), ids(1, 5), np.array([1])
    layer.train()
    with pytest.raises(exjax.UnsupportedError, match=r"train\(\) cannot switch on"):
        layer(tokens, labels=labels)


@pytest.mark.slow
def test_a_length_past_fixed_frequencies_is_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model, tokens = tiny("llama", rope_parameters=rope, max_position_embeddings=16), ids(1, 17)
    run = exjax.compile(exjax.from_transformers(model, generate=False))
    assert_same(run(tokens[:, :16]), model, input_ids=tokens[:, :16])
    with pytest.raises(exjax.InputError, match="at most 16"):
        run(tokens)


@pytest.mark.slow
def test_a_model_that_scales_its_weights_when_first_called_does_so_once_and_in_a_copy():
    sizes = {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 2}
    model = transformers.RwkvModel(transformers.RwkvConfig(**sizes, rescale_every=1)).eval()
    name = "blocks.1.attention.output.weight"
    before = torch.nn.init.normal_(model.get_parameter(name)).detach().clone()
    program = exjax.from_transformers(model)
    assert torch.equal(model.get_parameter(name), before)
    np.testing.assert_array_equal(program.weights[name], before / 2)
