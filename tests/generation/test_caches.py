"""Any state, and a cache that follows its tokens, on programs whose answers are exact."""

import contextlib
import copy
import functools
import gc
import random
import weakref
from dataclasses import replace

import jax
import numpy as np
import pytest

import exjax
from exjax.cli import main
from exjax.generation import batches
from exjax.generation.model import Model
from tests.devices.absent import lowered_for
from tests.generation import toy
from tests.generation.interrupts import interrupt_each_line
from tests.selection import slow, slow_except

KINDS = {
    "hybrid": {"state": True, "sizes": (16,)},
    "recurrent": {"cache": None, "state": True},
    "attention": {"sizes": (16,)},
    "fixed": {"cache": "fixed"},
    "aligned": {"state": True, "aligned": True},
    "one row": {"state": True, "rows": 1},
}
AS_ON_A_GPU = " as on a GPU"
KINDS |= {kind + AS_ON_A_GPU: options for kind, options in KINDS.items()}


@functools.cache
def unused(kind):
    with lowered_for("gpu") if kind.endswith(AS_ON_A_GPU) else contextlib.nullcontext():
        return exjax.Generator(toy.program(**KINDS[kind]), max_batch=2, max_length=530)


def generator_of(kind):
    """A new generator, on code that the tests share, and its right answers."""
    has_both = KINDS[kind].get("state") and KINDS[kind].get("cache", True)
    return copy.copy(unused(kind)), functools.partial(toy.greedy, sums=2 if has_both else 1)


def tokens(count, seed=0):
    return np.random.default_rng([count, seed]).integers(toy.BAD, size=count).tolist()


def cache_bytes():
    return sum(array.nbytes for array in jax.live_arrays() if array.ndim == 4 and array.shape[3] == toy.WIDTH)


@pytest.fixture
def steps(monkeypatch):
    """The shape of the tokens in each call of the model."""
    shapes, step = [], Model.step
    monkeypatch.setattr(Model, "step", lambda self, x, *rest: shapes.append(x.shape) or step(self, x, *rest))
    return shapes


@pytest.mark.parametrize("kind", slow_except(KINDS, "hybrid"))
def test_any_order_of_calls_gives_the_right_tokens(kind):
    """Prompts go on from earlier ones, repeat them or branch off, and end on either side of each capacity."""
    (generator, greedy), choices, history = generator_of(kind), random.Random(0), [tokens(5)]

    def prompt():
        earlier = choices.choice(history[-4:])
        kept = earlier[: choices.choice([0, len(earlier), len(earlier), len(earlier) - 1, choices.randrange(530)])]
        length = choices.choice([len(kept), len(kept), len(kept) + 3, 2, 40, 250, 255, 256, 257, 510, 527])
        return (kept + tokens(530, choices.randrange(99)))[: min(max(length, 1), 529)]

    for _ in range(60):
        prompts, count, way = [prompt() for _ in range(choices.randint(1, 3))], choices.randint(1, 9), choices.random()
        expected = [greedy(prompt, min(count, 530 - len(prompt))) for prompt in prompts]
        if way < 0.15:
            generator.generate([[*prompt[:-1], toy.BAD] for prompt in prompts], 2)
        if way < 0.7:
            stop = choices.choice(expected[0])  # so that rows finish early
            expected = [row[: row.index(stop) + 1] if stop in row else row for row in expected]
            assert generator.generate(prompts, count, stop=stop) == expected
        elif way < 0.85:
            assert list(zip(*(generator.stream(prompt, count) for prompt in prompts))) == list(zip(*expected))
        else:
            generator, original = copy.copy(generator), generator
            assert original.generate(prompts[0], count) == expected[0]
            assert generator.generate(prompts, count) == expected
        history += [prompt + answer[: choices.choice([0, 9])] for prompt, answer in zip(prompts, expected)]


@pytest.mark.parametrize("kind", ["hybrid", "hybrid" + AS_ON_A_GPU])
@pytest.mark.parametrize("count", [1, 2])
def test_a_state_is_not_computed_again_where_it_was_kept(steps, count, kind):
    generator, greedy = generator_of(kind)
    read_ahead = generator._model.pace.sends_ahead / count  # the token that stops the first answer
    prompts = [tokens(50, seed) for seed in range(count)]

    def tokens_read(prompts):
        steps.clear()
        assert generator.generate(prompts, 1) == [greedy(prompt, 1) for prompt in prompts]
        return sum(size for _, size in steps) / count

    def after_an_answer(change):
        stop = greedy(prompts[0], 3)[-1]  # so that one row rests
        return tokens_read([change(p, answer) for p, answer in zip(prompts, generator.generate(prompts, 9, stop=stop))])

    assert tokens_read(prompts) == 50
    assert after_an_answer(lambda prompt, answer: prompt) == 0
    assert after_an_answer(lambda prompt, answer: [*prompt, *answer, 7, 8]) == 3 - read_ahead
    assert after_an_answer(lambda prompt, answer: [*prompt, 7, 8, 9]) == 3
    assert after_an_answer(lambda prompt, answer: [*prompt[:-4], 7]) <= 16


def test_prompts_that_begin_alike_share_a_state_from_the_third_on(steps):
    generator, greedy = generator_of("hybrid")
    for seed in range(4):
        prompt = tokens(100) + tokens(60, seed)
        steps.clear()
        assert generator.generate(prompt, 1) == greedy(prompt, 1)
        assert sum(size for _, size in steps) == (160 if seed < 2 else 64)


def test_memory_follows_the_tokens():
    generator, _ = generator_of("hybrid")
    before = cache_bytes()

    def positions(prompts, count):
        generator.generate(prompts, count)
        return (cache_bytes() - before) // (4 * toy.WIDTH)

    assert positions(tokens(3), 5) == 256
    assert positions(tokens(250), 20) == 512
    assert positions(tokens(520), 5) == 530
    assert positions(tokens(3), 5) == 256
    assert positions([tokens(300), tokens(4)], 5) == 256 + 2 * 512
    assert positions([tokens(5), tokens(4)], 5) == 256 + 2 * 256
    assert positions([tokens(300), tokens(4)], 5) > positions(tokens(3), 5) == 256


def test_a_generator_lets_go_of_the_weights_that_it_was_given():
    program = toy.program().with_weights({"table": toy.TABLE})
    weight, generator = weakref.ref(program.weights["table"]), exjax.Generator(program)
    del program
    gc.collect()
    assert weight() is None and generator.max_length == toy.MAX_LENGTH


@pytest.mark.parametrize("has_own_memory", [False, True])
def test_a_batch_is_as_large_as_its_answers_leave_room_for(steps, monkeypatch, has_own_memory):
    (generator, greedy), prompts, room = generator_of("hybrid"), [tokens(3), tokens(4)], 3 * 300 * 4 * toy.WIDTH
    others = cache_bytes()
    monkeypatch.setattr(batches, "host_memory", lambda: 2**40 if has_own_memory else 4 * room)
    monkeypatch.setattr(
        batches, "free_device_memory", lambda _: room * 4 / 3 + others - cache_bytes() if has_own_memory else None
    )
    for count, rows in [(9, 2), (9, 2), (260, 1)]:
        steps.clear()
        assert generator.generate(prompts, count) == [greedy(prompt, count) for prompt in prompts]
        assert max(steps)[0] == rows


@pytest.mark.parametrize("kind", ["hybrid", slow("recurrent")])
def test_no_other_length_of_a_capacity_compiles_anything(kind, monkeypatch):
    generator, greedy = generator_of(kind)
    generator.generate([5], 2)
    monkeypatch.setattr(jax._src.compiler, "compile_or_get_cached", None)
    for prompt in map(tokens, range(1, 256, 23)):
        assert generator.generate(prompt, 2) == greedy(prompt, 2)


@pytest.mark.parametrize(
    ("settings", "options", "calls"),
    [
        ({}, {}, 3),
        ({}, {"stop": "nine tokens that do not come"}, 39),
        ({"suppressed_first": [toy.BAD], "min_new_tokens": 9, "end_tokens": [toy.BAD]}, {}, 8 + 2),
        ({}, {"temperature": 1e-9}, 39),
    ],
)
def test_greedy_tokens_come_in_runs_unless_the_host_must_see_each(steps, monkeypatch, settings, options, calls):
    generator, greedy = generator_of("hybrid")
    monkeypatch.setattr(generator._model, "settings", replace(generator._model.settings, **settings))
    expected = greedy(tokens(16), 40)
    if "stop" in options:
        options = {"stop": sorted({*range(toy.VOCABULARY)} - {*expected})[:9]}
    assert generator.generate(tokens(16), 40, **options) == expected
    assert steps.count((1, 1)) == (calls if generator._model.pace.loops else 39)


def test_a_stream_compiles_only_its_own_steps():
    generator = exjax.Generator(toy.program())
    assert list(generator.stream([5], 3)) == toy.greedy([5], 3)
    assert sum(len(generator._model._functions[name].executables) for name in ("forward", "run")) == 1


@pytest.mark.parametrize("kind", ["hybrid", slow("hybrid" + AS_ON_A_GPU)])
@pytest.mark.parametrize("count", [slow(1), 2])
def test_an_interrupt_at_any_line_leaves_the_state_right(count, kind):
    generator, greedy = generator_of(kind)
    prompts = [tokens(18), tokens(3)][:count]
    others = [prompts[0] + tokens(237), tokens(5)][:count]  # the cache grows during the answer
    expected = [greedy(prompt, 3) for prompt in prompts]
    generator.generate(others, 3)

    def call():
        assert generator.generate(others, 3) == [greedy(prompt, 3) for prompt in others]

    def check():
        assert generator.generate(prompts, 3) == expected

    check()
    modules = {"exjax.generation.cache", "exjax.generation.model"}
    assert interrupt_each_line(call, modules.__contains__, check) > 80


@pytest.mark.parametrize(("cache", "positions"), [("dynamic", toy.POSITIONS), ("fixed", toy.MAX_LENGTH)])
def test_the_length_is_set_at_load_within_the_positions(cache, positions):
    program = toy.program(cache)
    assert exjax.Generator(program).max_length == toy.MAX_LENGTH
    assert exjax.Generator(program, max_length=positions).max_length == positions
    with pytest.raises(exjax.InputError, match=f"max_length is {positions + 1:,}, and .* {positions:,} positions"):
        exjax.Generator(program, max_length=positions + 1)
    short = exjax.Generator(program, max_length=np.int64(5))
    assert list(short.stream([3])) == toy.greedy([3], 4)
    with pytest.raises(exjax.InputError, match=f"5 tokens, and max_length is 5.* up to {positions:,}"):
        short.generate(tokens(5))


def test_the_command_sets_the_length(tmp_path, capsys):
    exjax.save(toy.program(), file := tmp_path / "toy.exjax")
    assert main(["generate", str(file), "3", "--max-length", "4", "--no-cache"]) == 0
    assert capsys.readouterr().out.split() == [*map(str, toy.greedy([3], 3))]


@pytest.mark.parametrize("length", [0, 1, -4, 8.0, True, "8"])
def test_a_bad_length_is_refused(length):
    with pytest.raises(exjax.InputError, match="max_length must be a whole number from 2 up"):
        exjax.Generator(toy.program(), max_length=length)


def test_a_program_that_does_not_say_how_to_generate_is_refused():
    with pytest.raises(exjax.InputError, match=r"not made for generating.*generate=False"):
        exjax.Generator(replace(toy.program(), attachments={"tokenizer.json": "{}"}))
    with pytest.raises(exjax.FormatError, match="how many positions"):
        exjax.Generator(toy.program(positions=None))
    with pytest.raises(exjax.FormatError, match=r"generation\.json is damaged"):
        exjax.Generator(toy.program(positions=-1))
