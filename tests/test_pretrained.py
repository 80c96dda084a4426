"""Real weights, from the Hugging Face hub."""

import numpy as np
import pytest
import torch
from torch.export import Dim

import exjax
from benchmarks import models
from tests.support import delegate_count, save


def assert_agrees(run, module, args):
    with torch.no_grad():
        expected = module(*map(torch.from_numpy, args)).numpy()
    np.testing.assert_allclose(run(*args), expected, rtol=0, atol=1e-4 * abs(expected).max())


@pytest.mark.slow
def test_one_minilm_file_serves_every_batch_and_length(tmp_path):
    def padded(batch, length):
        mask = (np.arange(length) < length - 2 * np.arange(1, batch + 1)[:, None]).astype(np.int64)
        return np.random.default_rng(0).integers(1000, 20000, (batch, length)) * mask, mask

    module, sizes = models.build("minilm"), {0: Dim("batch"), 1: Dim("length", max=512)}
    path = save(module, tuple(map(torch.from_numpy, padded(3, 16))), tmp_path / "m.pt2", dynamic_shapes=(sizes, sizes))
    run = exjax.compile(exjax.load(path))
    for shape in [(1, 5), (2, 9), (8, 128)]:
        assert_agrees(run, module, padded(*shape))
    assert delegate_count(run) == len(run.program.graph.nodes) == 1


@pytest.mark.slow
@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("name", models.MODELS)
def test_a_benchmark_model_is_one_delegate_and_agrees(tmp_path, name, decomposed):
    module, args = models.build(name), models.inputs(name)
    run = exjax.compile(
        exjax.load(save(module, tuple(map(torch.from_numpy, args)), tmp_path / "m.pt2", decomposed=decomposed))
    )
    assert_agrees(run, module, args)
    assert delegate_count(run) == len(run.program.graph.nodes) == 1
