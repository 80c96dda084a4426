import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import exjax
from tests.generation import toy
from tests.jax_native import models, on_meshes
from tests.support import save
from tests.zoo import models as zoo


def select_and_write(x):
    return x[x > 0].cumsum(0), x.mul_(2).argmax(1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    bert, _, text = zoo.build("bert")
    (noisy, x), (plain, _), (tied, ids) = models.cnn(dropout=0.5), models.cnn(), models.tied()
    for name, module, args, options in [
        ("bert", bert, tuple(text.values()), {}),
        ("training", noisy, (x,), {}),
        ("dynamic", plain.eval(), (x,), {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}]}),
        ("tied", tied, (ids,), {}),
        ("host", select_and_write, (torch.randn(4, 3),), {}),
    ]:
        np.savez(folder / f"{name}.npz", *args)
        save(module, args, folder / f"{name}.pt2", **options)
    optimizer, losses = torch.optim.SGD(tied.parameters(), 0.5), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := tied(ids).sin().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    np.save(folder / "losses.npy", losses)
    exjax.save(toy.program(), folder / "generator.exjax")
    return folder


def failures(module, folder, port=None):
    """For each process, the traceback or `None` of each check in the module."""
    numbers = range(2 if port else 1)
    command = [sys.executable, "-m", module.__name__, folder]
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen([*command, str(port), str(n)] if port else command, cwd=root) for n in numbers]
    try:
        assert [process.wait(600) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"failures-{port}-{n}.json").read_text()) for n in numbers]


@pytest.fixture(scope="module")
def on_four_devices(folder):
    return failures(on_meshes, folder)


def free_port():
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("JAX's CPU collectives listen on the address of the host's name, which is not loopback here")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def on_two_processes(folder):
    return failures(on_meshes, folder, free_port())


@pytest.mark.parametrize("name", on_meshes.CHECKS)
def test_four_devices(on_four_devices, name, on_cpu):
    assert on_four_devices[0][name] is None, on_four_devices[0][name]


@pytest.mark.parametrize("name", on_meshes.IN_TWO_PROCESSES)
def test_two_processes(on_two_processes, name, on_cpu):
    for process in on_two_processes:
        assert process[name] is None, process[name]
