import copy
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import exjax
from exjax.cli import main
from exjax.generation import pace
from exjax.generation.model import Model
from tests.generation.interrupts import interrupt_each_line
from tests.generation.models import greedy, prompts_of, tiny

MAX_LENGTH = 48
TEMPLATE = """{% for m in messages %}
{{ bos_token }}{{ m.role[0] }}:{% generation %}{{ m.content }}{% endgeneration %}
{% endfor %}>"""
CHAT = [{"role": "user", "content": "héllo"}]


@pytest.fixture(scope="module")
def tokenizer():
    """Of bytes, so that characters span tokens."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)


@pytest.fixture(scope="module")
def model():
    return tiny("llama", vocab_size=259)


@pytest.fixture(scope="module")
def file(model, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    assert main(["convert", str(folder), "-o", str(folder / "tiny.exjax"), "--max-length", str(MAX_LENGTH)]) == 0
    return folder / "tiny.exjax"


@pytest.fixture(scope="module")
def unused(file):
    return exjax.Generator(exjax.load(file), max_batch=4)


@pytest.fixture
def generator(unused):
    return copy.copy(unused)


@pytest.fixture
def steps(monkeypatch):
    """The shape of the tokens in each call of the model."""
    shapes, step = [], Model.step
    monkeypatch.setattr(Model, "step", lambda self, x, *rest: shapes.append(x.shape) or step(self, x, *rest))
    return shapes


def with_attachments(generator, file, **texts):
    """On the same compiled code."""
    program = exjax.load(file)
    other = exjax.Generator(replace(program, attachments={**program.attachments, **texts}), max_batch=4)
    other._model._functions = generator._model._functions
    return other


def with_settings(generator, file, **settings):
    settings = {"vocabulary": 259, "positions": MAX_LENGTH, **settings}
    return with_attachments(generator, file, **{"generation.json": json.dumps(settings)})


def test_each_prompt_of_a_list_gets_its_own_answer(generator, model):
    prompts = prompts_of(20, 1, 47, 33, 2, 17, 44, 20)
    assert generator.generate(prompts, 8) == [greedy(model, p, min(8, MAX_LENGTH - len(p))) for p in prompts]
    assert generator.generate([]) == [] and generator.generate(prompts[:2], 0) == [[], []]


def test_a_new_length_compiles_nothing(generator):
    compiled = []
    generator.generate([5], 2, temperature=1.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax._src.compiler, "compile_or_get_cached", lambda *args, **kwargs: compiled.append(args))
        for prompt in prompts_of(*range(1, MAX_LENGTH, 3)):
            generator.generate(prompt, 2, temperature=len(prompt) / 10, top_k=len(prompt), top_p=0.9)
    assert not compiled


@pytest.mark.parametrize("count", [1, 3])
def test_a_second_turn_reads_only_what_is_new(generator, model, steps, count):
    first = prompts_of(30, 31, 32)[:count]
    second = [prompt + answer + [7, 8, 9] for prompt, answer in zip(first, generator.generate(first, 4))]
    steps.clear()
    assert generator.generate(second, 3) == [greedy(model, prompt, 3) for prompt in second]
    assert [shape for shape in steps if shape[1] > 1] == [(1, 16)] * count


def test_text_and_chats_are_those_of_the_tokenizer(generator, model, tokenizer):
    ids = [
        tokenizer("naïve").input_ids,
        tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False),
    ]
    expected = tokenizer.batch_decode([greedy(model, row, 30) for row in ids], skip_special_tokens=True)
    assert generator.generate(["naïve", CHAT], 30) == expected
    assert ["".join(generator.stream(prompt, 30)) for prompt in ("naïve", CHAT)] == expected


def test_an_answer_ends_at_a_stop(generator, tokenizer):
    text, ids = generator.generate(["abc", tokenizer("abc").input_ids], 40)
    at = next(at for at in range(4, len(text)) if text[at : at + 2].isascii())
    stop = text[at : at + 2]
    assert generator.generate("abc", 40, stop=[stop, "never"]) == text[: text.index(stop)]
    assert "".join(generator.stream("abc", 40, stop=stop)) == text[: text.index(stop)]
    assert "".join(generator.stream("abc", 40, stop=stop + "never")) == text
    assert generator.generate([tokenizer("abc").input_ids, [9]], 40, stop=ids[3])[0] == ids[: ids.index(ids[3]) + 1]


def test_a_seed_gives_a_prompt_the_same_draw_in_any_batch(generator):
    prompts, options = prompts_of(3, 9, 20), {"temperature": 2.0, "top_k": 40, "top_p": 0.95}
    drawn = generator.generate(prompts, 10, seed=1, **options)
    assert drawn == [list(generator.stream(prompt, 10, seed=1, **options)) for prompt in prompts]
    assert drawn != generator.generate(prompts, 10, seed=2, **options)
    assert generator.generate(prompts, 10, **options) != generator.generate(prompts, 10, **options)
    assert generator.generate(prompts, 10, temperature=5.0, top_k=1) == generator.generate(prompts, 10)


@pytest.mark.parametrize("seed", [None, 1])
def test_equal_prompts_get_different_samples(generator, seed):
    drawn = generator.generate([[5, 6]] * 6, 10, temperature=3.0, seed=seed)  # in two batches
    assert len({*map(tuple, drawn)}) == 6
    assert (generator.generate([[5, 6]] * 6, 10, temperature=3.0, seed=seed) == drawn) == (seed is not None)


@pytest.mark.parametrize("options", [{"top_k": 40}, {"top_p": 0.95}])
def test_top_k_and_top_p_sample_unless_the_temperature_is_zero(generator, options):
    best, drawn = generator.generate([5], 20), generator.generate([5], 20, seed=0, **options)
    assert drawn == generator.generate([5], 20, seed=0, temperature=1, **options) != best
    assert generator.generate([5], 20, temperature=0, **options) == best


@pytest.mark.parametrize(
    ("limits", "count"),
    [
        ({}, MAX_LENGTH - 2),
        ({"max_length": 9}, 7),
        ({"max_length": 9, "max_new_tokens": 11}, 11),
        ({"max_new_tokens": 99}, MAX_LENGTH - 2),
    ],
)
def test_an_answer_runs_to_the_models_own_limit(generator, model, file, limits, count):
    limited = with_settings(generator, file, **limits)
    assert limited.generate([5, 6]) == list(limited.stream([5, 6])) == greedy(model, [5, 6], count)
    assert limited.generate([5, 6], 14) == greedy(model, [5, 6], 14)


def test_the_models_own_stops_apply(generator, model, tokenizer, file):
    prompt = tokenizer("abc").input_ids
    stop = next(text for text in map(tokenizer.decode, greedy(model, prompt, 20)[3:]) if text.isascii())
    expected = greedy(model, prompt, 20, stop_strings=[stop], tokenizer=tokenizer)
    assert with_settings(generator, file, stop_strings=[stop]).generate(prompt) == expected
    assert with_settings(generator, file, max_time=0).generate(prompt) == greedy(model, prompt, 20, max_time=0)
    with pytest.raises(exjax.InputError, match="generation_config has max_length=3"):
        with_settings(generator, file, max_length=3).generate(prompt)


def test_a_string_is_continued_with_its_space_and_a_reply_starts_anew(generator, model, file):
    words = Tokenizer(models.WordLevel({f"▁w{number}": number for number in range(259)}, "▁w0"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    worded = with_attachments(generator, file, **{"tokenizer.json": words.to_str(), "chat_template.jinja": "w5 w6"})
    reply = words.decode(greedy(model, [5, 6], 3))
    assert worded.generate(["w5 w6", CHAT], 3) == [" " + reply, reply]


def test_the_models_own_rules_apply(generator, model, file):
    prompts = prompts_of(1, 9, 20)
    free = [greedy(model, prompt, 20) for prompt in prompts]
    same = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 4}
    ours = {"suppressed": [free[1][4]], "suppressed_first": [free[2][0]], "banned_phrases": [free[1][1:3]]}
    ours |= {"end_tokens": [free[1][0]], "forced_first": 9, "forced_last": [11]}
    names = "suppress_tokens begin_suppress_tokens bad_words_ids eos_token_id forced_bos_token_id forced_eos_token_id"
    expected = [greedy(model, prompt, 20, **same, **dict(zip(names.split(), ours.values()))) for prompt in prompts]
    assert with_settings(generator, file, **same, **ours).generate(prompts, 20) == expected != free


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([5] * MAX_LENGTH, {}, "48 tokens, and max_length is 48"),
        pytest.param("a" * 10**7, {}, "over 47 tokens, and max_length is 48", id="huge"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "not text"),
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([5, 259], {}, "259 is outside the vocabulary"),
        ([-1], {}, "-1 is outside the vocabulary"),
        ([5, 1.5], {}, "1.5 is outside the vocabulary"),
        (None, {}, "not NoneType"),
        ("\ud800", {}, "not valid Unicode"),
        ([{"role": "user"}], {}, "a message is like"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": -1}, "top_k"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"max_new_tokens": 2.0}, "max_new_tokens"),
        ("a", {"seed": "x"}, "seed"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"language": "en"}, "takes no language"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(generator, steps, prompt, options, message):
    with pytest.raises(exjax.InputError, match=message):
        generator.generate(["fine", prompt], **options)
    with pytest.raises(exjax.InputError, match=message):
        generator.stream(prompt, **options)
    assert not steps


def test_attachments_are_not_trusted(generator, file):
    escaping = with_attachments(generator, file, **{"chat_template.jinja": "{{ ''.__class__.__mro__[1] }}"})
    with pytest.raises(exjax.InputError, match="unsafe"):
        escaping.generate(CHAT)
    with pytest.raises(exjax.FormatError, match="tokenizer is damaged"):
        with_attachments(generator, file, **{"tokenizer.json": "{"}).generate("a")
    with pytest.raises(exjax.FormatError, match=r"generation\.json is damaged"):
        with_attachments(generator, file, **{"generation.json": '{"vocabulary": "x"}'})
    with pytest.raises(exjax.InputError, match="from_transformers"):
        exjax.Generator(replace(exjax.load(file), attachments={}))


@pytest.mark.parametrize("count", [1, 3])
def test_an_interrupt_at_any_line_leaves_the_answers_right(generator, count):
    prompts, others = prompts_of(18, 3, 4)[:count], prompts_of(5, 6, 7)[:count]
    expected = generator.generate(prompts, 3)

    def call():
        generator.generate(others, 3)

    def check():
        assert generator.generate(prompts, 3) == expected

    assert interrupt_each_line(call, lambda name: name.startswith("exjax.generation."), check) > 100


def test_streams_copies_and_threads_do_not_disturb_each_other(generator):
    prompts = prompts_of(4, 19, 8)
    expected = generator.generate(prompts, 6)
    assert list(zip(*(generator.stream(prompt, 6) for prompt in prompts))) == list(zip(*expected))
    with ThreadPoolExecutor(3) as pool:
        users = [generator, generator, copy.copy(generator)]
        assert list(pool.map(lambda user, prompt: user.generate(prompt, 6), users, prompts)) == expected


def test_a_quantized_program_still_generates(file, generator):
    program = exjax.quantize(exjax.load(file), None, "int8-weights")
    assert exjax.Generator(program).generate(CHAT, 2) == generator.generate(CHAT, 2)


def test_the_command_streams_an_answer(generator, file, capsys, monkeypatch):
    monkeypatch.setattr(exjax, "Generator", lambda *args, **options: generator)
    monkeypatch.setattr(sys, "stdin", io.StringIO("héllo\n"))
    for arguments, prompt in [(["héllo"], CHAT), (["-", "--raw"], "héllo")]:
        assert main(["generate", str(file), *arguments]) == 0
        text = generator.generate(prompt)
        assert capsys.readouterr().out == "".join(c if c >= " " or c in "\t\n" else ascii(c)[1:-1] for c in text) + "\n"
    assert main(["generate", str(file), ""]) == 1
    assert capsys.readouterr().err == "exjax: the prompt is empty\n"


@pytest.mark.slow
def test_generating_needs_no_torch(generator, file):
    code = "import sys; sys.modules.update(torch=None, transformers=None); import exjax, json; "
    code += f"print(json.dumps(exjax.Generator(exjax.load(sys.argv[1])).generate({CHAT!a}, 5)))"
    assert json.loads(subprocess.check_output([sys.executable, "-c", code, file])) == generator.generate(CHAT, 5)


def test_a_second_generator_starts_from_the_cache(generator, file, tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "CPU", pace.CPU._replace(chunks=(1, 16)))
    expected = generator.generate(CHAT, 5)
    assert exjax.Generator(exjax.load(file), cache=tmp_path).generate(CHAT, 5) == expected
    monkeypatch.setitem(sys.modules, "exjax.runtime.execution.tracing", None)
    assert exjax.Generator(exjax.load(file), cache=tmp_path).generate(CHAT, 5) == expected
