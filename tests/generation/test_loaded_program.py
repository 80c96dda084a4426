"""What a generator gets from the loaded program that it shares with `compile`."""

import json
from dataclasses import replace

import numpy as np
import pytest

import exjax
from exjax.cli import main
from exjax.diagnostics import profiling
from exjax.generation.model import Model
from exjax.generation.steps import Numbers
from exjax.kernels import Registry
from tests.generation import toy

PROMPTS = [[5, 9, 2], [7]]


def test_arguments_are_found_by_name_and_the_cache_keeps_one_program_for_both(tmp_path, monkeypatch):
    expected = [toy.greedy(prompt, 5) for prompt in PROMPTS]
    exjax.compile(toy.program(), cache=tmp_path)
    monkeypatch.setattr("exjax.passes.pipeline.run_passes", None)
    assert exjax.Generator(toy.program(), cache=tmp_path).generate(PROMPTS, 5) == expected
    monkeypatch.setattr("exjax.runtime.execution.tracing.Compiler", None)
    assert exjax.Generator(toy.program(), cache=tmp_path).generate(PROMPTS, 5) == expected


def test_a_step_writes_over_its_cache(on_cpu):
    model = Model(toy.program(state=True))
    given = model.zeros(1, model.capacity(toy.MAX_LENGTH))
    address = given.own[0].unsafe_buffer_pointer()
    *_, written = model.step(np.array([[5]]), Numbers(3, 0, 0), given)
    assert given.own[0].is_deleted() and written.own[0].unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(written.own[0][0, 0, 3], toy.TABLE[5])
    (executable,) = (executable for table in model.loaded.tables for executable in table.executables.values())
    assert given.state[0].is_deleted() and executable.memory < model.cache_bytes(1, given.capacity) / 4


def test_bench_profiles_the_step_for_one_token(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(profiling, "measure_peaks", lambda device: (1e9, 1e9))
    exjax.save(toy.program(), file := tmp_path / "toy.exjax")
    assert main(["bench", str(file), "--runs", "2", "--trace", str(tmp_path / "trace.json")]) == 0
    assert "one token  at position 2048 of 4096" in capsys.readouterr().out
    ops = {event["args"].get("op") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert "exjax.update_cache" in ops and any("linear" in op for op in ops if op)


def test_a_method_that_is_no_step_is_refused():
    program, registry = toy.program(), Registry()
    registry.register("aten.add.Tensor", host=True)(lambda self, other, alpha: self + other)
    with pytest.raises(exjax.UnsupportedError, match=r"aten\.add\.Tensor.*needs values on the host"):
        exjax.Generator(program, registry=registry)
    arguments = replace(program.call.arguments, keys=("cache", "last", "position", "input_ids"))
    with pytest.raises(exjax.FormatError, match="no argument start"):
        exjax.Generator(replace(program, call=replace(program.call, arguments=arguments)))
