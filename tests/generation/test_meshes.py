"""`Generator(mesh=)`. The checks are in `on_meshes.py`, and a quick one is among those of tests/jax_native."""

import json

import numpy as np
import pytest
import torch

import exjax
from exjax_ir.program import map_methods
from tests.generation import on_meshes
from tests.generation.models import greedy, prompts_of, tiny
from tests.jax_native.test_meshes import failures, free_port
from tests.jax_native.test_rules import stored_in_half

pytestmark = pytest.mark.slow
_WIDE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32}  # so that blocks of integers divide too
_CHANGES = {
    "llama": _WIDE,
    "mixtral": _WIDE,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {"state_size": 6},
}


def write(folder, name, program, prompts, answers):
    exjax.save(program, folder / f"{name}.exjax")
    (folder / f"{name}.json").write_text(json.dumps([prompts, answers]))


def write_model(folder, kind):
    """With transformers' answers. Those of a narrower program are its own on one device."""
    model = tiny(kind, vocab_size=100, **_CHANGES.get(kind, {}))
    prompts = prompts_of(3, 11, 5) if kind != "bloom" else [[token, 5, 9] for token in (3, 4, 6)]
    if kind == "whisper":
        prompts = torch.randn(3, 8, 30).tolist()
    program = exjax.from_transformers(model, max_length=24)
    write(folder, kind, program, prompts, [greedy(model, prompt, on_meshes.NEW_TOKENS) for prompt in prompts])
    for name in (name for name in on_meshes.CASES if name.startswith(f"{kind}-")):
        form = name.removeprefix(f"{kind}-")
        if form == "half":
            narrow = map_methods(stored_in_half, program)
        else:
            narrow = exjax.quantize(program, scheme=f"{form}-weights", report=None)
        answers = exjax.Generator(narrow, native=False).generate([*map(np.array, prompts)], on_meshes.NEW_TOKENS)
        write(folder, name, narrow, prompts, answers)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generators")
    for kind in filter(str.isalnum, on_meshes.CASES):
        write_model(folder, kind)
    return folder


@pytest.fixture(scope="module")
def on_four_devices(folder):
    return failures(on_meshes, folder)


@pytest.fixture(scope="module")
def on_two_processes(folder):
    return failures(on_meshes, folder, free_port())


@pytest.mark.parametrize("name", on_meshes.CHECKS)
def test_four_devices(on_four_devices, name):
    assert on_four_devices[0][name] is None, on_four_devices[0][name]


@pytest.mark.parametrize("name", on_meshes.IN_TWO_PROCESSES)
def test_two_processes(on_two_processes, name):
    for process in on_two_processes:
        assert process[name] is None, process[name]
