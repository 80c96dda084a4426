import jax
import numpy as np
import pytest
import torch

import exjax
from tests.jax_native import models
from tests.support import assert_same


@pytest.fixture(scope="module")
def program():
    module, ids = models.tied()
    return exjax.from_torch(module, (ids,))


def test_trained_weights_go_back_to_a_program_and_to_pytorch(program):
    module, ids = models.tied()
    _, params, state = exjax.to_jax(program)
    trained = program.with_weights(jax.tree.map(lambda array: array / 2, params) | state)
    before, state_dict = module(ids), exjax.to_state_dict(trained)
    assert state_dict.keys() == module.state_dict().keys()
    assert state_dict["head.weight"] is state_dict["embed.weight"]
    module.load_state_dict(state_dict, strict=True)
    assert_same(params["head.bias"] / 2, module.head.bias)
    assert_same(exjax.compile(trained)(ids), module(ids))
    assert_same(exjax.compile(program)(ids), before)


def test_a_program_takes_a_state_dict_and_owns_its_copies(program):
    state_dict = {name: torch.ones_like(tensor) for name, tensor in models.Tied().state_dict().items()}
    updated = program.with_weights(state_dict)
    state_dict["unused"].zero_()
    exjax.to_state_dict(updated)["unused"].zero_()
    assert (updated.weights["unused"] == 1).all() and (updated.weights["embed.weight"] == 1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_whole_state_goes_back_in_pytorchs_dtypes(dtype):
    module, x = models.cnn(dropout=0.5)
    program = exjax.from_torch(module.to(dtype), (x.to(dtype),))
    _, params, state = exjax.to_jax(program)
    state_dict = exjax.to_state_dict(program.with_weights(params | state))
    torch.testing.assert_close(state_dict, dict(module.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"head.bais": np.ones(12, np.float32)}, "no weight 'head.bais'; near names are head.bias"),
        ({"ids": np.ones((4, 5), np.int64)}, "no weight 'ids'"),
        ({"head.bias": np.ones(1, np.float32)}, r"`head.bias` is float32\[1\], but must be float32\[12\]"),
        ({"head.bias": np.ones(12, np.float16)}, "is float16"),
        ({"head.bias": None}, "must be float32"),
        ({"head.weight": torch.ones(12, 8), "embed.weight": torch.zeros(12, 8)}, "different values"),
        ([1], "takes a dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused(program, weights, message):
    with pytest.raises(exjax.InputError, match=message):
        program.with_weights(weights)


def test_results_reach_torch_without_a_copy(program):
    result = exjax.compile(program)(models.tied()[1])
    assert torch.from_dlpack(result).data_ptr() == result.unsafe_buffer_pointer()


def test_a_tensor_that_says_it_is_on_a_gpu_goes_by_dlpack(program, monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

        def numpy(self, force=False):
            raise AssertionError("the tensor went through the host")

    module, ids = models.tied()
    run = exjax.compile(program)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_same(run(ids.as_subclass(OnGpu)), module(ids))
