"""An accelerator's pace, on any device: its steps have no loops, and are sent before the last token is read."""

import copy
import weakref
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import exjax
from exjax._support.memory import free_device_memory
from exjax.generation import cache, pace
from exjax.generation.model import Model
from tests.devices import faults
from tests.devices.absent import GPU, lowered_for
from tests.generation import toy
from tests.generation.test_caches import AS_ON_A_GPU, generator_of, tokens
from tests.selection import slow

HYBRID = "hybrid" + AS_ON_A_GPU
PROMPTS = [tokens(16), tokens(32)]


@pytest.fixture
def events(monkeypatch):
    """Each step, by where its tokens come from, and each reading of chosen tokens."""
    seen, step, tokens_in = [], Model.step, cache.tokens_in

    def noted(self, tokens, *rest):
        seen.append("host" if isinstance(tokens, np.ndarray) else "device")
        return step(self, tokens, *rest)

    monkeypatch.setattr(Model, "step", noted)
    monkeypatch.setattr(cache, "tokens_in", lambda chosen: seen.append("read") or tokens_in(chosen))
    return seen


def in_step(generator):
    """On the same code, but with every token and rule on the host."""
    other = copy.copy(generator)
    other._model = copy.copy(generator._model)
    other._model.pace = other._model.pace._replace(sends_ahead=False)
    other._single.model = other._model
    return other


@pytest.mark.parametrize("options", [{}, {"temperature": 300, "top_k": 9, "top_p": 0.9, "seed": 1}])
@pytest.mark.parametrize("way", ["alone", "streamed", "in a batch"])
def test_a_step_is_sent_before_its_token_is_read(events, way, options):
    generator, greedy = generator_of(HYBRID)
    prompts = PROMPTS if way == "in a batch" else PROMPTS[:1]
    expected = in_step(generator).generate(prompts, 5, **options)
    assert (expected == [greedy(prompt, 5) for prompt in prompts]) == (not options)
    events.clear()
    if way == "streamed":
        assert [list(generator.stream(prompts[0], 5, **options))] == expected
    else:
        assert generator.generate(prompts, 5, **options) == expected
    # The step after a first token is the last that waits for the host, and none follows the last token.
    assert events[-9:] == ["read", "host", *["device", "read"] * 3, "read"]


@pytest.mark.parametrize("kind", [HYBRID, slow("attention" + AS_ON_A_GPU)])
@pytest.mark.parametrize("ending", ["an end token", "an abandoned stream", "an interrupt"])
def test_the_next_turn_is_right_however_an_answer_ends(events, monkeypatch, kind, ending):
    (generator, greedy), prompt = generator_of(kind), PROMPTS[0]
    answer = greedy(prompt, 4)
    if ending == "an end token":
        assert generator.generate(prompt, 9, stop=answer[-1]) == answer
    elif ending == "an abandoned stream":
        assert [token for _, token in zip(answer, generator.stream(prompt, 9))] == answer
    else:
        tokens_in = cache.tokens_in

        def interrupt(chosen):
            if events.count("device") == 3:
                raise KeyboardInterrupt
            return tokens_in(chosen)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(cache, "tokens_in", interrupt)
            generator.generate(prompt, 9)
    assert events.count("device") == 3 and generator._single.held[0].tokens[: len(prompt)] == prompt
    for more in (answer[:3], [*answer[:3], 7], [*answer[:3], 7, 8], [*answer, 7]):
        assert copy.copy(generator).generate(prompt + more, 3) == greedy(prompt + more, 3)
    events.clear()
    assert generator.generate(prompt + answer, 1) == greedy(prompt + answer, 1)
    assert ("host" in events) == (ending == "an interrupt")  # or else the step ahead has given these logits


@pytest.mark.slow
def test_a_long_prompt_is_read_in_large_chunks(events):
    with lowered_for("gpu"):
        generator = exjax.Generator(toy.program())
    assert list(generator.stream(tokens(1500), 1)) == toy.greedy(tokens(1500), 1)
    assert events == ["host", "host", "read"]


def test_a_cache_does_not_grow_for_a_step_that_is_not_needed():
    generator, greedy = generator_of(HYBRID)
    answer = greedy(tokens(253), 4)
    assert generator.generate(tokens(253), 9, stop=answer[-1]) == answer
    assert generator._single.capacity.own == 256


@pytest.mark.parametrize("rare", [{}, {"sequence_bias": [[[3], 900.0]]}], ids=["on the device", "on the host"])
def test_rules_give_the_tokens_that_they_give_on_the_host(events, monkeypatch, rare):
    generator, greedy = generator_of(HYBRID)
    free = [greedy(prompt, 20) for prompt in PROMPTS]
    rules = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 6, "end_tokens": [free[0][0]]}
    rules |= {"suppressed": [toy.BAD, free[1][1], 500], "suppressed_first": [free[1][0]], **rare}
    monkeypatch.setattr(generator._model, "settings", replace(generator._model.settings, **rules))
    assert generator.generate(PROMPTS, 20) == in_step(generator).generate(PROMPTS, 20) != free
    events.clear()
    generator.generate(PROMPTS, 6)
    assert ("device" in events) == (not rare)


def test_nothing_that_it_compiles_has_a_loop_or_a_branch():
    with GPU.building(runs=True) as built:
        generator = exjax.Generator(toy.program(state=True, sizes=(2,), suppressed=[toy.BAD]))
        for prompts in ([[1], [2]], [[3], [4]]):
            generator.generate(prompts, 3, top_k=3)
    assert {name for name, table in generator._model._functions.items() if not table.executables} == {"run"}
    assert built and not any(map(faults.loops, built))


@pytest.mark.parametrize("kind", [jax.errors.JaxRuntimeError, ValueError])
def test_running_out_of_memory_frees_the_caches_and_leaves_the_generator_usable(monkeypatch, kind):
    (generator, greedy), step, arrays = generator_of(HYBRID), Model.step, []

    def failing(self, tokens, numbers, given, *rest):
        if isinstance(tokens, np.ndarray):
            return step(self, tokens, numbers, given, *rest)
        arrays.append(weakref.ref(given.own[0]))
        raise kind("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    with monkeypatch.context() as patch, pytest.raises(exjax.ExecutionError, match=r"out of memory.*max_batch") as held:
        patch.setattr(Model, "step", failing)
        generator.generate(PROMPTS, 5)
    assert held.value.__cause__ and [array() for array in arrays] == [None]
    assert generator.generate(PROMPTS, 5) == [greedy(prompt, 5) for prompt in PROMPTS]


@pytest.mark.parametrize(("stats", "free"), [(None, None), ({}, None), ({"bytes_limit": 9, "bytes_in_use": 2}, 7)])
def test_free_memory_is_what_the_device_tells(stats, free):
    assert free_device_memory(SimpleNamespace(memory_stats=lambda: stats)) == free


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator")
def test_an_accelerator_has_its_pace_and_tells_its_memory():
    generator, prompts = exjax.Generator(toy.program(state=True)), [tokens(3, seed) for seed in range(20)]
    assert generator._model.pace == pace.ACCELERATOR and free_device_memory(jax.devices()[0]) > 0
    assert generator.generate(prompts, 30) == [toy.greedy(prompt, 30, sums=2) for prompt in prompts]
    assert generator._batch.rows == 32
