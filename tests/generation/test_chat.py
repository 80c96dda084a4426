"""From messages and text to tokens: as in transformers, and within the limits."""

import dataclasses
import enum
import marshal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from tokenizers import AddedToken

import exjax
from exjax.generation import template
from exjax.generation.chat import MOST_CHARACTERS
from exjax.generation.template import Template
from exjax.generation.text import Text
from tests.generation.tokenizing import backend_of, text_of, tokenizer_of

TEMPLATE = """{{ bos_token }}{% for m in messages %}
{% generation %}{% set hidden = 1 %}{{ m | dictsort }}{% endgeneration %}{{ hidden }}
{{ m | tojson(true, 1, none, true) }}
{% if m.picture is defined and m.picture.save is defined %}{{ m.picture.save() }}{% endif %}
{% endfor %}{{ tools }}{{ add_generation_prompt }}"""
HELLO = {"messages": [{"role": "user", "content": "a"}]}


class Picture:
    def save(self):
        raise AssertionError("a template has called a method of the caller's")


class Role(str, enum.Enum):  # noqa: UP042
    USER = "user"


@dataclasses.dataclass
class Message:
    role: str
    content: object


class Dumped:
    def model_dump(self):
        return {"role": "assistant", "content": None, "tool_calls": [{"arguments": {"a": None}}], "audio": None}


@pytest.fixture
def tokenizer():
    return tokenizer_of("metaspace", chat_template=TEMPLATE)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": "é", "tool_calls": None},
        {"role": "assistant", "content": None},
        {"role": "assistant", "content": "a", "reasoning": "b", "thinking": None},
        {"role": "user", "content": [{"type": "text", "text": "a", "image": None}, "b"]},
        {"role": "tool", "content": 22.5},
        {"role": "function", "content": [{"temperature": 22.5}]},
        {"role": "tool", "content": {"type": "weather", "image": "sun", "values": (np.float32(1.5), True)}},
        {"role": Role.USER, "content": "a", "picture": Picture(), "nested": [{"picture": Picture()}]},
        Message("user", "a"),
        Dumped(),
    ],
)
def test_a_message_reaches_the_template_as_in_transformers(tokenizer, message):
    expected = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    assert text_of(tokenizer)[0].render([message]) == expected


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image"}]},
        {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AAAA"}}]},
        {"role": "user", "content": [{"type": "file", "file": {"file_id": "a"}}]},
        {"role": "user", "content": [{"video": "a.mp4"}]},
        {"role": "user", "content": [{"text": "a", "image": np.zeros((2, 2))}]},
        {"role": "user", "content": ["a", Picture()]},
        {"role": "user", "content": b"\x89PNG"},
        {"role": "user", "content": "a", "images": ["a.png"]},
        {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "image"}]}]},
        {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]},
        Message("user", [{"type": "image"}]),
    ],
)
def test_a_part_that_is_not_text_is_refused(tokenizer, message):
    with pytest.raises(exjax.InputError, match="not text"):
        text_of(tokenizer)[0].render([message])


def test_a_chat_past_a_limit_is_refused(tokenizer):
    circle = []
    circle.append(circle)
    for content, reason in [
        (circle, "holds itself"),
        ([[0] * 999] * 999, "values"),
        (["a" * 2**20] * 17, "characters"),
    ]:
        with pytest.raises(exjax.InputError, match=reason):
            text_of(tokenizer)[0].render([{"role": "user", "content": content}])


def test_a_control_token_is_refused_if_the_tokenizer_would_escape_it():
    text, _ = text_of(tokenizer_of("metaspace", chat_template=TEMPLATE, sanitize_control_tokens=True))
    with pytest.raises(exjax.InputError, match="sanitize_control_tokens"):
        text.render([{"role": "user", "content": "a<|turn|>"}])


def test_special_tokens_are_split_if_the_tokenizer_says_so():
    tokenizer = tokenizer_of("wordpiece", split_special_tokens=True)
    assert text_of(tokenizer)[0].encode("a<s>", True) == tokenizer("a<s>").input_ids
    assert tokenizer.bos_token_id not in tokenizer("a<s>").input_ids


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "CPU time"),
        ("{{ 9 ** (messages | length * 9 ** 9) }}", "CPU time"),  # in one call of C code
        ("{{ 'a' | center(10000000000) | length }}", "MiB of memory"),  # which Jinja tries as it compiles
        ("{{ '{:9999999999}'.format(1) }}", "MiB of memory"),
        ("{% for i in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_template_is_stopped_at_its_limits_in_any_thread(source, reason, monkeypatch):
    monkeypatch.setattr(template, "SECONDS", 0.3 if reason == "CPU time" else template.SECONDS)
    guarded = Template("{% if messages %}" + source + "{% endif %}fine")
    with ThreadPoolExecutor(1) as pool, pytest.raises(exjax.InputError, match=reason):
        pool.submit(guarded.render, HELLO).result()
    assert guarded.render({"messages": []}) == "fine"


@pytest.mark.parametrize(
    "source", ["{% if %}", "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}"], ids=["syntax", "nesting"]
)
def test_a_template_that_does_not_compile_is_damaged(source):
    with pytest.raises(exjax.FormatError, match="chat template is damaged"):
        Template(source).render(HELLO)


def test_an_interrupted_chat_does_not_answer_the_next(monkeypatch):
    def interrupt(file):
        raise KeyboardInterrupt

    echo = Template("{{ messages }}")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(marshal, "load", interrupt)
        echo.render({"messages": [0]})
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(echo.render, [{"messages": [n]} for n in range(1, 9)])) == [f"[{n}]" for n in range(1, 9)]


def test_a_chat_is_answered_after_the_process_was_killed():
    echo = Template("{{ messages }}")
    assert echo.render({"messages": [0]}) == "[0]"
    echo._idle._child.kill()
    assert echo.render({"messages": [1]}) == "[1]"


def test_the_callers_modules_do_not_reach_the_templates_process(tmp_path, monkeypatch):
    for name in ("random", "resource", "datetime"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert Template("{{ messages }}").render({"messages": [0]}) == "[0]"


def test_a_huge_text_is_known_to_be_too_long_from_its_beginning(monkeypatch):
    text, lengths, encode = text_of(tokenizer_of("metaspace"))[0], [], Text.encode
    monkeypatch.setattr(Text, "encode", lambda self, x, **rest: lengths.append(len(x)) or encode(self, x, **rest))
    assert text.is_surely_longer("a b " * 2_500_000, 2048) and sum(lengths) < 100_000
    with pytest.raises(exjax.InputError, match="limit of 16,777,216 characters"):
        text.is_surely_longer(" " * (MOST_CHARACTERS + 1), 2048)


@pytest.mark.parametrize(
    ("family", "unit"), [("wordpiece", " "), ("wordpiece", "a"), ("metaspace", "?"), ("metaspace", " ")]
)
def test_a_long_text_of_few_tokens_is_not_taken_for_too_long(family, unit):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend_of(family))
    tokenizer.add_tokens([AddedToken("<end>", rstrip=True)])
    prompt = "a<end>" + unit * 140_000 + " b"
    count = len(tokenizer(prompt).input_ids)
    assert count < 9 and not text_of(tokenizer)[0].is_surely_longer(prompt, count)
