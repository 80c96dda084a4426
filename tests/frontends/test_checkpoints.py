"""A checkpoint gives the model that `from_pretrained` gives, with its weights left in their files."""

import json
import os
import signal
import zipfile
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import exjax
from exjax._support.deferred import Deferred
from exjax._support.mapped import files_of
from exjax.cli import main
from exjax.frontends.pt2 import streaming
from exjax.frontends.pt2.stored import StoredTensor
from exjax.frontends.transformers import converting
from exjax.frontends.transformers.checkpoint import building, samples
from exjax.frontends.transformers.checkpoint.building import in_type
from exjax.frontends.transformers.checkpoint.pretrained import load_pretrained
from tests.architectures.models import architectures, tiny_model
from tests.generation.models import greedy, tiny

BERT = {"vocab_size": 30, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERT = "model.layers.0.block_sparse_moe.experts.2.w1.weight"
INDEX = "model.safetensors.index.json"


def one_layer(kind, **changes):
    return tiny(kind, num_hidden_layers=1, **changes)


def load(folder, dtype=torch.float32, generate=None):
    return load_pretrained(str(folder), generate, dtype)


def tensors_of(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def assert_same(actual, expected):
    assert type(actual) is type(expected) and tensors_of(actual).keys() == tensors_of(expected).keys()
    for (name, tensor), other in zip(tensors_of(actual).items(), tensors_of(expected).values()):
        assert tensor.dtype == other.dtype and torch.equal(tensor, other), name


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes):
    """`None` removes a tensor."""
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")


def test_sharded_experts_stay_in_their_files_and_give_float32s_answers(tmp_path, monkeypatch):
    # As a large model is, it is checked on a sample of its weights, which the program must not keep.
    monkeypatch.setattr(samples, "_MOST_WEIGHTS", 0)
    monkeypatch.setattr(samples, "_LEAST_ROWS", 32)
    monkeypatch.setattr(streaming, "_BLOCK", 500)
    sizes, read = [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda self: sizes.append(self.numel()) or read(self))
    one_layer("mixtral").bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    program = exjax.from_transformers(tmp_path, 16)
    assert max(sizes) <= 500, "a large weight was read whole"
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    for name, _ in model.named_parameters():
        assert program.weights[name].dtype == jnp.bfloat16 and files_of(program.weights[name])
    assert isinstance(program.weights["model.layers.0.mlp.experts.gate_up_proj"], Deferred)
    assert exjax.Generator(program).generate([5, 6, 7], 8) == greedy(model, [5, 6, 7], 8)
    os.truncate(shard := next(tmp_path.glob("model-00001*")), 100)
    with pytest.raises(exjax.FormatError, match=f"{shard.name} has been overwritten"):
        exjax.save(program, tmp_path / "model.exjax")


@pytest.mark.slow
def test_a_model_that_changes_its_weights_is_not_exported_with_a_sample(folder, monkeypatch):
    monkeypatch.setattr(samples, "_MOST_WEIGHTS", 0)
    monkeypatch.setattr(samples, "_LEAST_ROWS", 32)

    def export(model):
        model.lm_head.weight.data.div_(2)
        return exjax.from_torch(lambda x: model.lm_head(x), (torch.ones(32),)), None

    program, _ = samples.export_sampled(load(folder), export)
    expected = load_file(folder / "model.safetensors")["lm_head.weight"] / 2
    np.testing.assert_array_equal(program.weights["lm_head.weight"], expected)


@pytest.mark.parametrize(
    ("kind", "saved", "dtype"),
    [
        ("gpt2", torch.float16, torch.float32),  # tied
        ("t5", torch.float32, torch.float16),  # keeps modules in float32
        ("mixtral", torch.bfloat16, torch.float16),
    ],
)
def test_the_model_is_that_of_from_pretrained(kind, saved, dtype, tmp_path):
    model = tiny(kind).to(saved)
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(tmp_path)
    actual, expected = load(tmp_path, dtype), type(model).from_pretrained(tmp_path, dtype=dtype)
    assert_same(actual, expected)
    assert actual.generation_config == expected.generation_config
    live = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    assert_same(in_type(live, dtype), expected)
    assert live.dtype == torch.float32


def rezip(path):
    with zipfile.ZipFile(path) as old:
        records = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in records.items():
            new.writestr(name, data)


@pytest.mark.parametrize("form", ["zip", "legacy", "compressed"])
def test_a_file_of_torch_save_is_mapped_if_it_can_be(form, tmp_path):
    model, path = one_layer("llama", tie_word_embeddings=True), tmp_path / "pytorch_model.bin"
    model.config.save_pretrained(tmp_path)
    tensors = {name: x.t().contiguous().t() if "proj" in name else x for name, x in model.state_dict().items()}
    torch.save(tensors, path, _use_new_zipfile_serialization=form != "legacy")
    if form == "compressed":
        rezip(path)
    assert_same(actual := load(tmp_path), model)
    assert bool(files_of(actual.lm_head.weight.array)) == (form == "zip")


def test_a_file_of_torch_save_runs_no_code(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    transformers.BertConfig(**BERT).save_pretrained(tmp_path)
    torch.save({"weight": Call()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(exjax.FormatError, match=r"pytorch_model\.bin .* more than tensors"):
        exjax.from_transformers(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.fixture
def folder(tmp_path):
    one_layer("mixtral").save_pretrained(tmp_path)
    return tmp_path


def as_index(folder, places):
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def as_adapter(folder, base):
    (folder / "config.json").unlink()
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    return (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")


def with_header(folder, header):
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))


FAULTS = {
    r"lacks `lm_head\.weight`": lambda f: edit_weights(f, {"lm_head.weight": None}),
    f"lacks `{EXPERT}`;": lambda f: edit_weights(f, {EXPERT: None}),
    rf"`{EXPERT}` is \[48, 31\], but must be \[48, 32\];": lambda f: edit_weights(f, {EXPERT: torch.ones(48, 31)}),
    r"`model.norm.weight` is \[3\], but must be \[32\]": lambda f: edit_weights(
        f, {"model.norm.weight": torch.ones(3)}
    ),
    "lacks `model.layers.1.* and 11 more": lambda f: edit_json(f / "config.json", num_hidden_layers=2),
    "safetensors: .*'model.*' reaches past its end": lambda f: os.truncate(f / "model.safetensors", 20_000),
    "model.safetensors: .* its header is cut off": lambda f: os.truncate(f / "model.safetensors", 20),
    "the limit is 100,000,000": lambda f: (f / "model.safetensors").write_bytes(b"\xff" * 20),
    "damaged header": lambda f: with_header(f, b"[]"),
    "entry for 'a'": lambda f: with_header(f, b'{"a": {"dtype": "F32", "shape": [-2, -1], "data_offsets": [0, 8]}}'),
    "'a' reaches outside": lambda f: with_header(f, b'{"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}}'),
    "git lfs pull": lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"),
    "config.json is only a Git LFS": lambda f: (f / "config.json").write_text("version https://git-lfs.github.com"),
    "has no weights.*path of its .gguf file": lambda f: (f / "model.safetensors").unlink(),
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "no weights.*It has m.fp16.safetensors": lambda f: (f / "model.safetensors").rename(f / "m.fp16.safetensors"),
    "no config.json.*It has m.gguf: give the path": lambda f: (f / "config.json").rename(f / "m.gguf"),
    "no config.json.*It has snapshots/a/config": lambda f: os.renames(f / "config.json", f / "snapshots/a/config.json"),
    "no place for its `_orig_mod.lm_head.weight`": lambda f: edit_weights(
        f, {"lm_head.weight": None, "_orig_mod.lm_head.weight": torch.ones(1)}
    ),
    "has no tensors by name": lambda f: with_header(f, b"{}"),
    "custom code, which exjax never runs": lambda f: edit_json(f / "config.json", model_type="novel", auto_map={}),
    "it needs adapter_model.safetensors": lambda f: (f / "adapter_config.json").write_text("{}"),
    "adapter_model.safetensors: .* cut off": lambda f: os.truncate(as_adapter(f, "base"), 20),
    "adapter, but for its base model there is no folder": lambda f: as_adapter(f, str(f / "gone")),
    "names no base model": lambda f: as_adapter(f, None),
    "is a link to ../blobs/1, which is missing": lambda f: (f / "adapter_config.json").symlink_to("../blobs/1"),
    "cannot read .*too long": lambda f: as_index(f, {"a": "a" * 300}),
    "lacks two.safetensors": lambda f: as_index(f, {"a": "one.safetensors", "b": "two.safetensors"}),
    "'../one.safetensors', which is not within": lambda f: as_index(f, {"a": "../one.safetensors"}),
    "one.safetensors', which is not within": lambda f: as_index(f, {"a": str(f / "one.safetensors")}),
    "needs a weight_map": lambda f: as_index(f, ["one.safetensors"]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_refused_by_name_as_it_is_opened(message, folder):
    FAULTS[message](folder)
    with pytest.raises(exjax.FormatError, match=message):
        load(folder)


def test_a_tokenizer_that_cannot_be_loaded_is_not_left_out_in_silence(folder, monkeypatch):
    monkeypatch.setattr(converting, "without_absent", lambda export: exjax.from_torch(torch.neg, (torch.ones(1),)))
    (folder / "tokenizer.json").write_text('{"version": "1.0", "added_tok')
    with pytest.raises(exjax.FormatError, match=r"tokenizer\.json is cut off"):
        exjax.from_transformers(folder)
    (folder / "tokenizer.json").write_text('{"version": "9.0"}')
    with pytest.warns(UserWarning, match="cannot load the tokenizer"):
        exjax.from_transformers(folder)


@pytest.mark.parametrize("suffix", ["", ".gguf"])
def test_a_path_that_the_system_refuses_is_a_format_error(suffix, tmp_path):
    with pytest.raises(exjax.FormatError, match=r"a{300}"):
        exjax.from_transformers(tmp_path / ("a" * 300 + suffix))


def test_an_output_that_cannot_be_written_is_found_before_the_model_is_read(tmp_path, capsys):
    (tmp_path / "folder.exjax").mkdir()
    (tmp_path / "link.exjax").symlink_to("absent/model.exjax")
    faults = {"absent/model.exjax": "there is no folder", "folder.exjax": "not a regular", "link.exjax": "cannot write"}
    for output, message in faults.items():
        assert main(["convert", "missing.gguf", "-o", str(tmp_path / output)]) != 0
        assert message in capsys.readouterr().err


def test_the_command_line_says_what_to_give_in_the_place_of_a_file(folder, capsys):
    for model, message in {folder / "model.safetensors": "give its folder", "a/b/c.gguf": "download it first"}.items():
        assert main(["convert", str(model), "-o", str(folder / "model.exjax")]) != 0
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("number", "handler"), [(signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL)]
)
def test_a_conversion_that_is_ended_leaves_no_partial_file(number, handler, tmp_path, monkeypatch, request):
    def write(program, file):
        assert callable(signal.getsignal(number))  # or else this would end the tests
        file.write(b"partial")
        signal.raise_signal(number)

    request.addfinalizer(partial(signal.signal, number, signal.signal(number, handler)))
    monkeypatch.setattr("exjax.cli.convert.read", lambda args: exjax.from_torch(torch.neg, (torch.ones(1),)))
    monkeypatch.setattr("exjax.saving.file.write_exjax", write)
    with pytest.raises(SystemExit, match=str(128 + number)):
        raise SystemExit(main(["convert", "model", "-o", str(tmp_path / "model.exjax")]))
    assert not list(tmp_path.iterdir()) and signal.getsignal(number) is handler


@pytest.mark.parametrize(
    ("name", "settings", "tensors"),
    [
        ("GPTQ", {"quant_method": "gptq", "bits": 4}, {}),
        ("AWQ", {"quant_method": "awq"}, {}),
        ("bitsandbytes", {"load_in_4bit": True}, {}),
        ("exl3", {"quant_method": "exl3"}, {}),
        ("GPTQ or AWQ", None, {"lm_head.weight": None, "lm_head.qweight": torch.ones(4, 97).int()}),
        ("`lm_head.weight` is int8", None, {"lm_head.weight": torch.ones(97, 32).char()}),
    ],
)
def test_a_quantized_checkpoint_is_refused_by_name(name, settings, tensors, folder):
    edit_json(folder / "config.json", quantization_config=settings)
    edit_weights(folder, tensors)
    with pytest.raises(exjax.UnsupportedError, match=f"quantized with .*{name}.* original float checkpoint"):
        exjax.from_transformers(folder)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_fp8_and_mxfp4_are_dequantized_as_by_from_pretrained(method, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setattr(building, "_LARGE", 1)
    if method == "fp8":
        name, settings = "model.layers.0.mlp.up_proj.weight", {"weight_block_size": [16, 16]}
        model = one_layer("llama")
        changes = {name: torch.randn(48, 32).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.rand(3, 2)}
    else:
        model, settings, changes = tiny("gpt_oss", intermediate_size=32), {}, {}
        for name, weight in model.named_parameters():
            if name.endswith("_proj"):
                blocks = torch.randint(256, (4, weight.shape[2], 1, 16), dtype=torch.uint8)
                changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": blocks[..., 0] % 4 + 122}
        name = "model.layers.0.mlp.experts.down_proj"
    model.save_pretrained(tmp_path)
    edit_weights(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": method, "dequantize": True, **settings})
    actual = load(tmp_path)
    assert_same(actual, type(model).from_pretrained(tmp_path, dtype=torch.float32))
    assert isinstance(actual.get_parameter(name), StoredTensor) and actual.get_parameter(name).dtype == torch.float32


def test_an_fp8_weight_without_its_scales_is_refused(folder):
    edit_weights(folder, {EXPERT: torch.ones(48, 32).to(torch.float8_e4m3fn)})
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(exjax.FormatError, match=f"lacks `{EXPERT}_scale_inv`"):
        load(folder)


@pytest.mark.slow
def test_a_multimodal_checkpoint_gives_its_text_part(tmp_path):
    text = {**BERT, "head_dim": 8, "num_key_value_heads": 1, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 8}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(tmp_path)
    for generate in (None, False):
        assert_same(load(tmp_path, generate=generate), transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("saved", "generate", "loaded"),
    [
        ("BertForSequenceClassification", None, "BertForSequenceClassification"),
        ("BertForMaskedLM", None, "BertForMaskedLM"),
        ("BertModel", None, "BertModel"),
        ("LlamaModel", None, "LlamaModel"),
        ("GPT2Model", None, "GPT2LMHeadModel"),
        ("GPT2Model", False, "GPT2Model"),
        ("GPT2ForSequenceClassification", None, "GPT2ForSequenceClassification"),
    ],
)
def test_the_class_is_the_one_that_was_saved_unless_a_bare_model_can_generate(saved, generate, loaded, tmp_path):
    kind = getattr(transformers, saved)
    kind(kind.config_class(**BERT)).save_pretrained(tmp_path)
    assert_same(load(tmp_path, generate=generate), getattr(transformers, loaded).from_pretrained(tmp_path))


def test_a_checkpoint_of_the_bare_model_is_not_given_a_random_head(tmp_path):
    model = transformers.BertModel(transformers.BertConfig(**BERT))
    model.save_pretrained(tmp_path)
    for given in (model, tmp_path):
        with pytest.raises(exjax.InputError, match="BertModel does not generate"):
            exjax.from_transformers(given, generate=True)
    edit_json(tmp_path / "config.json", architectures=["BertForMaskedLM"])
    with pytest.warns(UserWarning, match="loaded as BertModel"):
        assert_same(load(tmp_path), model)


def test_a_missing_weight_outside_any_layer_is_refused_when_it_is_read(tmp_path):
    transformers.ViTModel(transformers.ViTConfig(**BERT, image_size=4, patch_size=2)).save_pretrained(tmp_path)
    edit_weights(tmp_path, {"embeddings.cls_token": None})
    with pytest.raises(exjax.FormatError, match=r"lacks `embeddings\.cls_token`"):
        exjax.from_transformers(tmp_path)


def test_weights_that_the_model_computes_may_be_missing(tmp_path):
    sizes = {"d_model": 8, "encoder_layers": 0, "decoder_layers": 0, "max_position_embeddings": 8}
    model = transformers.MarianMTModel(transformers.MarianConfig(vocab_size=9, pad_token_id=0, **sizes))
    model.save_pretrained(tmp_path)
    assert not any("embed_positions" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_same(load(tmp_path), model)


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"dtype": "auto"}, {"dtype": float}, {"generate": "no"}])
def test_bad_options_are_refused(options):
    with pytest.raises(exjax.InputError, match=f"{next(iter(options))} must be"):
        exjax.from_transformers("unread", **options)


def test_the_command_line_passes_its_options_on(folder, monkeypatch):
    calls = []
    monkeypatch.setattr(exjax, "from_transformers", lambda *args, **options: calls.append((args, options)) or program)
    program, output = exjax.from_torch(torch.neg, (torch.ones(2),)), str(folder / "model.exjax")
    assert main(["convert", str(folder), "-o", output, "--dtype", "bfloat16", "--no-generate"]) == 0
    assert main(["convert", "model.gguf", "-o", output, "--max-length", "9"]) == 0
    assert main(["convert", output, "-o", output, "--dtype", "bfloat16"]) != 0
    assert calls == [
        ((folder.as_posix(),), {"dtype": "bfloat16", "generate": False}),
        (("model.gguf",), {"max_length": 9}),
    ]


@pytest.mark.slow
def test_every_architecture_is_loaded_as_by_from_pretrained(tmp_path):
    autos = {"causal": "CausalLM", "seq2seq": "Seq2SeqLM", "speech": "SpeechSeq2Seq"}
    compared = 0
    for name, architecture in architectures().items():
        auto = getattr(transformers, f"AutoModelFor{autos[architecture.group]}")
        try:
            tiny_model(architecture).bfloat16().save_pretrained(tmp_path / name)
            expected = auto.from_pretrained(tmp_path / name, dtype=torch.float32)
        except (ImportError, ValueError):  # transformers itself cannot build or load a few
            continue
        assert_same(load(tmp_path / name), expected)
        compared += 1
    assert compared > 0.95 * len(architectures())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", jnp.bfloat16, np.float16, torch.float16])
def test_dtype_chooses_the_type_to_compute_in(dtype, folder):
    program = exjax.from_transformers(folder, 16, dtype=dtype)
    name = "bfloat16" if "bfloat16" in str(dtype) else "float16"
    assert program.weight_inputs["lm_head.weight"].tensor.dtype.name == name
    assert len(exjax.Generator(program).generate([5, 6, 7], 1)) == 1


@pytest.mark.slow
def test_a_missing_weight_that_only_training_reads_is_left_out(tmp_path):
    sizes = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [4], "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**BERT, **sizes)).eval()
    model.save_pretrained(tmp_path)
    edit_weights(tmp_path, {"wav2vec2.masked_spec_embed": None})
    assert main(["convert", str(tmp_path), "-o", str(tmp_path / "model.exjax")]) == 0
    program, sound = exjax.load(tmp_path / "model.exjax"), torch.randn(1, 100)
    np.testing.assert_allclose(exjax.compile(program)(sound)["logits"], model(sound).logits.detach(), atol=1e-5)
    assert "wav2vec2.masked_spec_embed" not in program.weights
    with pytest.raises(exjax.InputError, match="not made for generating"):
        exjax.Generator(program)


@pytest.mark.slow
def test_an_adapter_is_put_on_its_base_model(tmp_path):
    peft = pytest.importorskip("peft")
    one_layer("llama").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(base, settings).eval()
    model.save_pretrained(tmp_path / "adapter")
    assert {weight.dtype for weight in in_type(model, torch.bfloat16).parameters()} == {torch.bfloat16}
    program = exjax.from_transformers(tmp_path / "adapter", 16)
    assert exjax.Generator(program).generate([5, 6, 7], 8) == greedy(model.base_model.model, [5, 6, 7], 8)
