"""An answer's text is transformers' own, and what a stream has shown is never taken back."""

import random

import pytest
import torch
import transformers

from exjax.generation.decoding import AnswerText, StopStrings
from tests.generation.tokenizing import FAMILIES, text_of, tokenizer_of

TRIALS = 400


def answer_of(tokenizer, context, tokens, stops=()):
    """The text, and how many tokens it took. Each certain part must begin the next."""
    text, settings = text_of(tokenizer)
    answer, shown, count = AnswerText(text, context, stops, (), settings.cleans_up_spaces), "", 0
    for token in tokens:
        answer.add(token)
        count += 1
        if answer.has_stop():
            break
        assert answer.certain().startswith(shown)
        shown = answer.certain()
    assert answer.whole().startswith(shown)
    return answer.whole(), count


def draws(tokenizer, trials=TRIALS):
    """Runs of a few of the tokens each, so that rare neighbours meet."""
    generator = random.Random(0)
    for _ in range(trials):
        few = generator.choices(range(len(tokenizer)), k=generator.randint(2, 8))
        yield generator.choices(few, k=generator.randint(1, 12)), generator


@pytest.mark.parametrize("cleans_up", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_and_its_answer_are_what_decoding_them_together_gives(family, cleans_up):
    tokenizer, continued = tokenizer_of(family, clean_up_tokenization_spaces=cleans_up), 0
    for tokens, generator in draws(tokenizer):
        whole = tokenizer.decode(tokens, skip_special_tokens=True)
        assert answer_of(tokenizer, [], tokens)[0] == whole
        cut = generator.randrange(len(tokens))
        prompt = tokenizer.decode(tokens[:cut], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        answer, _ = answer_of(tokenizer, tokens[:cut], tokens[cut:])
        if whole.startswith(prompt) and "\ufffd" not in prompt:  # or else the answer has changed the prompt's end
            assert prompt + answer == whole
            continued += 1
    assert continued > TRIALS / 2


@pytest.mark.parametrize("cleans_up", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_ends_before_any_stop(family, cleans_up):
    tokenizer = tokenizer_of(family, clean_up_tokenization_spaces=cleans_up)
    for tokens, generator in draws(tokenizer):
        text = tokenizer.decode(tokens, skip_special_tokens=generator.random() < 0.5) + "ab"
        starts = generator.choices(range(len(text)), k=2)
        stops = [text[at : at + generator.randint(1, 9)] for at in starts]
        answer, _ = answer_of(tokenizer, [], tokens, stops)
        assert not any(stop in answer for stop in stops)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|turn|>", (" b\n", 3)),
        ("|tu", (" b\n", 3)),
        ("\n<|turn|>", (" b", 3)),
        ("<|turn|>a", (" b\n", 4)),
        ("\na", (" b", 4)),
        ("\n", (" b", 2)),
        (" b", ("", 1)),
        ("a b", (" b\na", 4)),  # which begins in the prompt
    ],
)
def test_a_stop_matches_with_or_without_special_tokens(stop, expected):
    tokenizer = tokenizer_of("byte_fallback")
    prompt, *tokens = tokenizer.convert_tokens_to_ids(["▁a", "▁b", "<0x0A>", "<|turn|>", "a"])
    assert answer_of(tokenizer, [prompt], tokens, [stop]) == expected


@pytest.mark.parametrize(
    ("prompt", "tokens", "expected"),
    [
        (["▁a", "▁n"], ["▁'", "▁t"], "'t"),
        (["▁a", "▁"], [".", "▁b", "▁,"], ". b,"),
        (["▁a", "<0x61>"], ["<0xE7>", "▁b"], "\ufffd b"),
    ],
)
def test_an_answer_that_changes_the_prompts_end_repeats_none_of_it(prompt, tokens, expected):
    tokenizer = tokenizer_of("byte_fallback", clean_up_tokenization_spaces=True)
    assert answer_of(tokenizer, *map(tokenizer.convert_tokens_to_ids, (prompt, tokens)))[0] == expected


@pytest.mark.parametrize("family", ["byte_level", "metaspace"])
def test_stop_strings_end_where_transformers_does(family):
    tokenizer, stops = tokenizer_of(family), ["a b", "'s", "<|turn|>", " ."]
    theirs, ended = transformers.StopStringCriteria(tokenizer, stops), 0
    for tokens, _ in draws(tokenizer, 100):
        tokens = [tokenizer.convert_tokens_to_ids("b"), *tokens]
        ours = StopStrings(text_of(tokenizer)[0], tokens[:3], stops)
        for count in range(4, len(tokens) + 1):
            expected = bool(theirs(torch.tensor([tokens[:count]]), None))
            assert ours.ends_with(tokens[count - 1]) == expected
            if expected:
                ended += 1
                break
    assert ended > 10
