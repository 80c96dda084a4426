"""With samples, `int4-weights` makes up for its rounding."""

import numpy as np
import pytest
import torch
from torch import nn

import exjax
from exjax.cli import main
from exjax.quantization import hessians
from exjax.quantization.compensation import compensated
from exjax.quantization.rounding import to_int4
from tests.quantization.test_large import assert_same_weights, quantized
from tests.quantization.test_narrow import dequantized
from tests.quantization.test_quantize import error
from tests.selection import slow

DEPTH = 128


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def correlated(count):
    basis = np.random.default_rng(0).standard_normal((16, DEPTH))
    random = np.random.default_rng(count)
    return (random.standard_normal((count, 16)) @ basis + random.standard_normal((count, DEPTH))).astype(np.float32)


def gain(seen, unseen, magnitude=1):
    """The error on `unseen`, over that of rounding to the nearest integers."""
    weight = np.random.default_rng(1).standard_normal((256, DEPTH), np.float32) * np.float32(magnitude)
    with np.errstate(all="ignore"):
        fitted = compensated(weight, hessians.factors(np.array_split(seen, 3), DEPTH))
    errors = (np.asarray(dequantized(*rounded), np.float64) - weight for rounded in (fitted, to_int4(weight)))
    return np.divide(*(np.linalg.norm(unseen @ error.T) for error in errors))


@pytest.mark.parametrize(("count", "most"), [(32, 0.8), (300, 0.55), (5000, 0.5)])
def test_more_samples_take_back_more(count, most):
    assert gain(correlated(count), correlated(999)) < most


@pytest.mark.parametrize("magnitude", [1e-30, 1e36])
def test_weights_of_any_magnitude_gain(magnitude):
    assert gain(correlated(300), correlated(999), magnitude) < 0.55


def test_a_hessian_that_is_too_large_keeps_blocks(monkeypatch):
    monkeypatch.setattr(hessians, "MOST_ENTRIES", DEPTH * DEPTH // 2)
    assert [factor.lower.shape for factor in hessians.factors([correlated(300)], DEPTH)] == [(64, 64)] * 2
    assert gain(correlated(300), correlated(999)) < 0.7


NOISE = np.random.default_rng(2).standard_normal((1400, DEPTH), np.float32)
UNINFORMATIVE = {
    **{f"{count} independent": NOISE[:count] for count in (0, 1, 8, 40, 128, 400)},
    "zeros": 0 * NOISE[:50],
    "not finite": np.where(NOISE[:50] > 2, np.float32(np.nan), NOISE[:50]),
    "huge": 1e30 * NOISE[:50],
    "tiny": 1e-30 * NOISE[:50],
}


@pytest.mark.parametrize("name", UNINFORMATIVE)
def test_samples_that_tell_nothing_do_no_harm(name):
    assert gain(UNINFORMATIVE[name], NOISE[400:]) <= 1


@pytest.mark.parametrize("name", ["dead", "repeated"])
def test_samples_that_mislead_do_little_harm(name):
    seen = correlated(300) * (np.arange(DEPTH) % 3 > 0) if name == "dead" else correlated(1).repeat(300, 0)
    assert gain(seen, correlated(999)) < 1.05


LAYERS = {
    "linear": (lambda: nn.Linear(64, 24), (200, 64)),
    "strided": (lambda: nn.Conv2d(32, 8, (3, 2), (2, 1), (1, 2), (1, 2), groups=2), (4, 32, 9, 8)),
    "1d": (lambda: nn.Conv1d(16, 8, 4, padding=1), (4, 16, 60)),
    "3d": (lambda: nn.Conv3d(8, 8, 2), (2, 8, 5, 6, 7)),
}


@pytest.mark.parametrize("name", ["strided", slow("linear"), slow("1d"), slow("3d")])
def test_a_layer_gains_on_other_data_in_the_same_format(name):
    make, (count, channels, *pixels) = LAYERS[name]
    model, basis = make(), torch.randn(3, channels)
    seen, unseen = ((torch.randn(count, *pixels, 3) @ basis).relu().movedim(-1, 1).contiguous() for _ in range(2))
    program = exjax.from_torch(model, (seen,))
    plain, fitted = (exjax.quantize(program, calls, "int4-weights", report=None) for calls in (None, [(seen,)]))
    assert str(fitted) == str(plain)
    assert error(exjax.compile(fitted)(unseen), model(unseen)) < 0.6 * error(
        exjax.compile(plain)(unseen), model(unseen)
    )


@pytest.mark.slow
def test_a_tied_table_is_rounded_to_the_nearest():
    model, ids = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64)), torch.arange(64)
    model[0].weight.data += torch.randn(64, 2) @ torch.randn(2, 32)
    model[1].weight = model[0].weight
    program = exjax.from_torch(model, (ids,))
    assert_same_weights(*(exjax.quantize(program, calls, "int4-weights", report=None) for calls in ([(ids,)], None)))


WORDS = [f"w{number}" for number in range(97)]
IDS = np.random.default_rng(0).integers(3, 12, 70).tolist()


def generator_program(kind, **changes):
    import tokenizers
    import transformers

    from tests.generation.models import tiny

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    return exjax.from_transformers(tiny(kind, **changes), 64, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def llama():
    return generator_program("llama", num_hidden_layers=1, intermediate_size=32, initializer_range=0.1)


@pytest.mark.slow
def test_texts_ids_and_a_text_file_calibrate_alike(llama, tmp_path):
    text = " ".join(WORDS[token] for token in IDS)
    by_text, report = quantized(llama, [text], "int4-weights")
    assert [result.name for result in report.results] == ["logits"]
    assert_same_weights(quantized(llama, [IDS[:9], np.array(IDS[9:])], "int4-weights")[0], by_text)
    name, plain = "model.layers.0.self_attn.q_proj.weight_int", quantized(llama, None, "int4-weights")[0]
    assert (by_text.weights[name] != plain.weights[name]).any()
    exjax.save(llama, tmp_path / "float.exjax")
    (tmp_path / "text").write_text(text)
    options = "--quantize", "int4-weights", "--calibration", tmp_path / "text", "-o", tmp_path / "small.exjax"
    main(["convert", *map(str, (tmp_path / "float.exjax", *options))])
    assert_same_weights(exjax.load(tmp_path / "small.exjax"), by_text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ("w3 w4", r"such as \[text\]; it is a str"),
        (["", []], "texts are empty"),
        ([[3, 97]], "sample 0: the model has 97 tokens, and no 97"),
        (["w3", (IDS,)], "sample 1 must be a text or a list of token ids"),
    ],
)
def test_bad_texts(llama, calibration, message):
    with pytest.raises(exjax.InputError, match=message):
        exjax.quantize(llama, calibration, "int4-weights")


SMALL = {"initializer_range": 0.1, "intermediate_size": 64}
GENERATORS = {
    "llama": ("int8", SMALL),
    "llama4_text": ("int8", SMALL),
    "mixtral": ("int4-weights", SMALL),
    "gpt_oss": ("int4-weights", SMALL),
    "mamba": ("int4-weights", SMALL | {"num_hidden_layers": 1, "state_size": 4}),
    "bart": ("int4-weights", {"init_std": 0.1}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", GENERATORS)
def test_any_generator_takes_texts(kind):
    scheme, sizes = GENERATORS[kind]
    small, report = quantized(generator_program(kind, **sizes), [IDS], scheme)
    assert all(row.error is not None for row in report) and report.results[0].error > 0
    assert "left in float" not in str(report)
    integers = {name for method in small.methods.values() for name in method.weights if "_int" in name}
    assert not [name for name in integers if name.endswith("_int_1")]
    assert exjax.Generator(small).generate(IDS[:5], max_new_tokens=3)


@pytest.mark.slow
def test_a_plain_forward_is_fitted_once_for_calls_with_and_without_labels():
    from tests.generation.models import tiny

    model, ids = tiny("llama", num_hidden_layers=1, **SMALL), np.array([IDS])
    program = exjax.from_transformers(model, generate=False)
    small, _ = quantized(program, [{"input_ids": ids, "labels": ids}], "int4-weights")
    [with_labels] = small.methods.values()
    assert all(with_labels.weights[name] is weight for name, weight in small.weights.items() if "_proj" in name)
    expected = model(torch.tensor(ids), labels=torch.tensor(ids)).loss.item()
    assert float(exjax.compile(small)(ids, labels=ids).loss) == pytest.approx(expected, rel=0.05)
