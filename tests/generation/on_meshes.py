"""Generators on four devices, of one process or of two: `test_meshes.py` runs this file."""

import contextlib
import copy
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import exjax
from exjax.generation import batches
from exjax.generation.model import Model
from tests.devices.absent import lowered_for
from tests.generation import toy
from tests.jax_native.on_meshes import main

NEW_TOKENS = 6
# The sizes of "data" and "model", whether they are explicit, the pace, and the part of a batch's cache on a device.
CASES = {
    "llama": ((2, 2), True, "cpu", 1 / 4),
    "llama with fewer heads than devices": ((1, 4), False, "gpu", 1 / 2),
    "llama-half": ((1, 4), True, "cpu", 1 / 2),
    "llama-int8": ((2, 2), False, "gpu", 1 / 4),
    "mixtral": ((2, 2), True, "gpu", 1 / 4),
    "mixtral-int4": ((1, 4), False, "cpu", 1 / 2),
    "gpt2": ((1, 4), True, "gpu", 1 / 4),
    "bloom": ((1, 4), True, "cpu", 1 / 4),
    "t5": ((2, 2), False, "cpu", 1 / 4),
    "whisper": ((1, 4), True, "gpu", 1 / 4),
    "lfm2": ((2, 2), True, "gpu", 1 / 4),
    "mamba": ((1, 4), False, "cpu", 1 / 4),
}


def mesh_of(sizes, explicit=True, names=("data", "model")):
    return jax.make_mesh(sizes, names, (AxisType.Explicit if explicit else AxisType.Auto,) * len(sizes))


def load(name):
    """The program, some prompts, and their greedy answers."""
    prompts, answers = json.loads(Path(sys.argv[1], f"{name}.json").read_text())
    return exjax.load(Path(sys.argv[1], f"{name}.exjax")), [*map(np.array, prompts)], answers


def share(arrays):
    return sum(array.addressable_shards[0].data.nbytes for array in arrays) / sum(array.nbytes for array in arrays)


def exchanged(executable):
    """The kind and the shape of each array that the devices exchange."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf"= (\S+|\(.*?\)) ({kinds})(?:-start)?\(", executable.code.compiled.as_text())
    shapes = ((kind, sizes) for results, kind in found for sizes in re.findall(r"\[([\d,]*)\]", results))
    return [(kind, tuple(int(size) for size in sizes.split(",") if size)) for kind, sizes in shapes]


def decoding_step(generator):
    """Of the batch, which was compiled last."""
    model = generator._model
    return [*model._step(1).executables.values()][-1]


@cache
def after_a_batch(case):
    sizes, explicit, platform, _ = CASES[case]
    program, prompts, answers = load(case.split()[0])
    with lowered_for(platform):
        generator = exjax.Generator(program, mesh=mesh_of(sizes, explicit))
    assert generator.generate(prompts, NEW_TOKENS) == answers
    return generator


def gives_the_tokens_and_moves_nothing_large(case):
    generator = after_a_batch(case)
    (own, source, state, capacity), step = generator._batch._content[0], decoding_step(generator)
    assert share(own + source + state) == CASES[case][-1]
    weights = [*generator._model.loaded.program.weights.values()]
    assert share(weights) < 0.7

    on_a_device = sum(array.addressable_shards[0].data.nbytes for array in own + state)
    assert step.code.compiled.memory_analysis().alias_size_in_bytes == on_a_device
    weights = weights if case != "bloom" else []  # whose batch is split by rows, for which XLA may gather a weight
    large = {array.shape[-2:] for array in weights + own + source + state if array.ndim > 1 and share([array]) < 1}
    assert not [shape for _, shape in exchanged(step) if shape[-2:] in large or (own and capacity.own in shape)]
    for copying in generator._model._functions["copy_positions"].executables.values():
        assert all(shape[0] == 1 for _, shape in exchanged(copying))  # at most the row that is copied


def check_a_layer_takes_two_all_reduces():
    """One more looks the tokens up, and then the logits are gathered."""
    step = decoding_step(after_a_batch("llama with fewer heads than devices"))
    assert sorted(kind for kind, _ in exchanged(step)) == ["all-gather", *["all-reduce"] * 5]


def serves_every_call(case):
    generator, (program, prompts, answers) = copy.copy(after_a_batch(case)), load(case.split()[0])
    alone, options = exjax.Generator(program), {"temperature": 1.5, "top_k": 20, "top_p": 0.95, "seed": 3}
    assert generator.generate(prompts, 4, **options) == alone.generate(prompts, 4, **options)
    with jax.set_mesh(mesh_of((4,), names=("other",))):
        assert list(generator.stream(prompts[0], NEW_TOKENS)) == answers[0]
    with mock.patch.object(Model, "step", autospec=True, side_effect=Model.step) as step:
        turn = [*prompts[1].tolist(), *answers[1][:1]]
        generator.generate(prompts, 2)
        step.reset_mock()
        assert generator.generate(turn, 1) == answers[1][1:2]
    assert [call.args[1].shape for call in step.call_args_list] == [(1, 1)]  # from a row of the batch


@cache
def unused_toy(platform="cpu", sizes=(2, 2), names=("data", "model"), **settings):
    with lowered_for(platform):
        program = toy.program(state=True, sizes=(16,), **settings)
        return exjax.Generator(program, mesh=mesh_of(sizes, names=names), rules={"head": P(names[-1])})


def toy_answers(prompts, count):
    return [toy.greedy(prompt, count, sums=2) for prompt in prompts]


def grows_and_is_copied(platform):
    generator, prompts = copy.copy(unused_toy(platform)), [[5, 9, 2] * 84, [7], [3, 4]]
    answers = generator.generate(prompts, 9)
    arrays = generator._batch._content[0]
    assert answers == toy_answers(prompts, 9) and arrays.capacity.own == 512
    assert (share(arrays.own), share(arrays.state)) == (1 / 2, 1 / 4)
    turns = [[*prompt, *answer, 1] for prompt, answer in zip(prompts, answers)]
    for turn in turns[::-1]:
        assert [generator.generate(turn, 3)] == toy_answers([turn], 3)
        assert [copy.copy(generator).generate([*turn, 2], 3)] == toy_answers([[*turn, 2]], 3)


def follows_the_rules_of_its_config(platform):
    settings, prompts = {"repetition_penalty": 3.0, "suppressed": (0, 1, 2), "forced_last": (4,)}, [[5, 9, 2], [7]]
    alone = exjax.Generator(toy.program(state=True, sizes=(16,), **settings))
    answers = unused_toy(platform, **settings).generate(prompts, 9)
    assert answers == alone.generate(prompts, 9) != toy_answers(prompts, 9)


def check_a_batch_fills_every_part_of_the_data_axis():
    generator = exjax.Generator(toy.program(state=True, sizes=(16,)), mesh=mesh_of((4,), names=("data",)), max_batch=6)
    for count, rows in [(2, 4), (6, 8)]:
        prompts = [[token] for token in range(count)]
        assert generator.generate(prompts, 3) == toy_answers(prompts, 3)
        assert generator._batch.rows == rows and share(generator._batch._content[0].own) == 1 / 4


def check_patterns_may_name_another_axis():
    generator = copy.copy(unused_toy(sizes=(4,), names=("tp",)))
    assert [generator.generate([5, 9], 3)] == toy_answers([[5, 9]], 3)
    assert share(generator._single._content[0].state) == 1 / 4


def check_copies_in_threads():
    prompts = [[token, 5] for token in range(4)]
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda prompt: copy.copy(unused_toy()).generate(prompt, 20), prompts)
    assert list(answers) == toy_answers(prompts, 20)


def check_it_runs_without_the_cache_on_disk():
    with pytest.warns(UserWarning, match="not kept in the cache: it runs on a mesh"):
        mesh, folder = mesh_of((4,), names=("data",)), Path(sys.argv[1], "cache")
        generator = exjax.Generator(toy.program(state=True, sizes=(16,)), mesh=mesh, cache=folder)
    assert [generator.generate([5], 3)] == toy_answers([[5]], 3)


def check_bad_options_are_refused():
    for options, message in [
        ({"rules": "tensor"}, "must be a jax.sharding.Mesh"),
        ({"mesh": "model"}, "must be a jax.sharding.Mesh"),
        ({"mesh": mesh_of((2, 2)), "device": "cpu"}, "not both"),
        ({"mesh": mesh_of((2, 2)), "rules": "heads"}, "rules= must be"),
        ({"mesh": mesh_of((4,), names=("x",))}, "nothing would be split"),
    ]:
        with pytest.raises(exjax.InputError, match=message):
            exjax.Generator(toy.program(), **options)


def assert_all_have(answers):
    assert all(other.tolist() == answers for other in process_allgather(np.array(answers)))


def check_an_unseeded_sample_is_the_same_everywhere():
    generator = copy.copy(unused_toy())
    first, second = (generator.generate([[5], [7]], 12, temperature=1e4) for _ in range(2))
    assert first != second
    assert_all_have(first)
    assert_all_have(list(generator.stream([5], 12, temperature=1e4)))


def check_the_fullest_device_sets_the_batch():
    generator, prompts = copy.copy(unused_toy()), [[token] for token in range(4)]
    row = generator._model.cache_bytes(1, generator._model.capacity(4), states=4)
    with mock.patch.object(batches, "free_device_memory", lambda one: 3 * row if one == jax.devices()[-1] else 2**40):
        assert generator.generate(prompts, 3) == toy_answers(prompts, 3)
    assert generator._batch.rows == 2


def check_the_first_clock_to_run_out_ends_an_answer():
    is_last, ticks = jax.process_index() == jax.process_count() - 1, iter(range(1, 100))
    clock = mock.Mock(time, perf_counter=lambda: next(ticks) if is_last else 1)
    with mock.patch("exjax.generation.answer.time", clock):
        assert [unused_toy(max_time=3).generate([5], 9)] == toy_answers([[5]], 3)


def check_different_calls_are_refused():
    generator, refusal = copy.copy(unused_toy()), pytest.raises(exjax.InputError, match="different prompts or options")
    with refusal if jax.process_count() > 1 else contextlib.nullcontext():
        generator.generate([5], 2 + jax.process_index())
    assert [generator.generate([5], 3)] == toy_answers([[5]], 3)


CHECKS = {name.removeprefix("check_"): check for name, check in dict(globals()).items() if name.startswith("check_")}
CHECKS |= {case: partial(gives_the_tokens_and_moves_nothing_large, case) for case in CASES}
CHECKS |= {f"{case} serves every call": partial(serves_every_call, case) for case in [*CASES][:2]}
CHECKS |= {
    f"{check.__name__} on a {platform}": partial(check, platform)
    for check in (grows_and_is_copied, follows_the_rules_of_its_config)
    for platform in ("cpu", "gpu")
}
IN_TWO_PROCESSES = (
    "llama",
    "llama with fewer heads than devices",
    "grows_and_is_copied on a gpu",
    "follows_the_rules_of_its_config on a gpu",
    "an_unseeded_sample_is_the_same_everywhere",
    "the_fullest_device_sets_the_batch",
    "the_first_clock_to_run_out_ends_an_answer",
    "different_calls_are_refused",
)

if __name__ == "__main__":
    main(CHECKS, IN_TWO_PROCESSES, *sys.argv[1:])
