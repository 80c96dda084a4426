"""The rules "fsdp" and "tensor"."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import exjax
from exjax.runtime.sharding.tensor import split_tensors
from exjax_ir.program import map_methods
from tests.jax_native import split_models, with_rules
from tests.jax_native.test_meshes import failures, free_port


@pytest.fixture(scope="module")
def two_heads():
    model, x = split_models.hand_written(heads=2)
    return exjax.from_torch(model, (x,))


def split_dims(program, count):
    return {weight.name: dim for weight, dim in split_tensors(program, count)}


def test_tensor_splits_columns_and_then_rows(two_heads):
    by_columns = ["qkv.weight", "qkv.bias", "gate_up.weight", "b1", "head.weight", "head.bias"]
    assert split_dims(two_heads, 2) == dict.fromkeys([*by_columns, "w2"], 0) | {
        "out.weight": 1,
        "down.weight": 1,
        "w1": 1,
    }


def test_heads_that_do_not_divide_stay_whole(two_heads):
    assert split_dims(two_heads, 2).keys() - split_dims(two_heads, 4).keys() == {"qkv.weight", "qkv.bias", "out.weight"}


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.ups, self.downs = (nn.ParameterList([*torch.randn(3, *shape) / 4]) for shape in [(8, 16), (16, 8)])

    def forward(self, x):
        return torch.bmm(torch.bmm(x, torch.stack([*self.ups])).relu(), torch.stack([*self.downs]))


def some_steps(model, ids):
    optimizer, losses = torch.optim.Adam(model.parameters(), with_rules.RATE, eps=1e-4), []
    for _ in range(with_rules.STEPS):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return {"losses": losses, "trained": model.lm_head.weight.detach()}


def stored_in_half(method):
    return replace(method, weights={n: w.astype(jnp.bfloat16) if w.ndim > 1 else w for n, w in method.weights.items()})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tests.gguf_files import written

    folder, programs = tmp_path_factory.mktemp("rules"), {}
    hand, x = split_models.hand_written()
    cases = {"hand": (hand, {"x": x}), "stacked": (Stacked(), {"x": torch.randn(3, 5, 8)})}
    cases["linear"] = nn.Linear(8, 24, bias=False), {"input": torch.randn(1, 8)}
    cases |= {name: split_models.of_transformers(name) for name in with_rules.ALL_REDUCES if name != "hand"}
    for name, (model, arguments) in cases.items():
        is_decoder = name in ("llama", "mixtral")
        program = (
            exjax.from_transformers(model, generate=False) if is_decoder else exjax.from_torch(model, (), arguments)
        )
        programs[name], result = program, model(**arguments)
        steps = some_steps(model, arguments["input_ids"]) if name == "llama" else {}
        np.savez(folder / f"{name}.npz", **arguments, **steps, result=getattr(result, "logits", result).detach())
    for name in "hand-int8", "hand-int4", "llama-int8", "mixtral-int4":
        model, bits = name.split("-")
        programs[name] = exjax.quantize(programs[model], scheme=f"{bits}-weights", report=None)
    programs["llama-half"] = map_methods(stored_in_half, programs["llama"])
    programs["hand-training"] = exjax.from_torch(hand.train(), (x,))
    written.write(folder / "llama.gguf")
    programs["gguf"] = exjax.from_transformers(folder / "llama.gguf", generate=False)
    np.savez(folder / "gguf.npz", input_ids=np.arange(24).reshape(4, 6))
    for name, program in programs.items():
        exjax.save(program, folder / f"{name}.exjax")
    return folder


@pytest.fixture(scope="module")
def on_four_devices(folder):
    return failures(with_rules, folder)


@pytest.fixture(scope="module")
def on_two_processes(folder):
    return failures(with_rules, folder, free_port())


@pytest.mark.slow
@pytest.mark.parametrize("name", with_rules.CHECKS)
def test_four_devices(on_four_devices, name, on_cpu):
    assert on_four_devices[0][name] is None, on_four_devices[0][name]


@pytest.mark.slow
@pytest.mark.parametrize("name", with_rules.IN_TWO_PROCESSES)
def test_two_processes(on_two_processes, name, on_cpu):
    for process in on_two_processes:
        assert process[name] is None, process[name]
