"""exjax works when JAX has renamed, removed or changed any private name that it uses."""

import importlib
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import exjax
from exjax.ir import InputKind, ProgramBuilder, ops
from exjax_kernels import jax_private
from tests.generation import toy
from tests.selection import slow


class Changed:
    """An object of JAX's, with one attribute gone or replaced. JAX itself goes on using the real one."""

    def __init__(self, real, name, replacement):
        vars(self).update(real=real, name=name, replacement=replacement)

    def __getattr__(self, name):
        if name != self.name:
            return getattr(self.real, name)
        if self.replacement is None:
            raise AttributeError(name)
        return self.replacement


def other_signature():
    pass


def in_module(module, name, replacement=None):
    return lambda patch: patch.setitem(sys.modules, module, Changed(importlib.import_module(module), name, replacement))


def in_executable(name, replacement=None):
    real = jax.stages.Compiled.runtime_executable
    return lambda patch: patch.setattr(
        jax.stages.Compiled, "runtime_executable", lambda compiled: Changed(real(compiled), name, replacement)
    )


def in_client(name):
    return lambda patch: patch.setattr(type(jax.devices()[0].client), name, other_signature)


def in_lowering(patch):
    for name in ("is_export", "runs_here_on_one_cpu", "keep_alive"):
        real = getattr(jax_private, name)
        patch.setattr(jax_private, name, lambda ctx, *rest, real=real: real(SimpleNamespace(), *rest))
    real_sizes = jax_private.with_int64_sizes
    patch.setattr(jax_private, "with_int64_sizes", lambda ctx: real_sizes(Changed(ctx, "dim_var_values", None)).real)


CHANGES = {
    "the module _jax": lambda patch: patch.setitem(sys.modules, "jaxlib._jax", None),
    "ArrayImpl": in_module("jaxlib._jax", "ArrayImpl"),
    "CompileOptions": in_module("jaxlib._jax", "CompileOptions"),
    "DeviceList": in_module("jaxlib._jax", "DeviceList"),
    "HostBufferSemantics": in_module("jaxlib._jax", "HostBufferSemantics"),
    "batched_device_put": in_module("jaxlib._jax", "batched_device_put", other_signature),
    "config.values": lambda patch: patch.delattr(type(jax.config), "values"),
    "config_states": in_module("jax._src.config", "config_states"),
    "consume_with_handlers": in_executable("execute_sharded", lambda arrays: object()),
    "deserialize_executable": in_client("deserialize_executable"),
    "execute_sharded": in_executable("execute_sharded", other_signature),
    "global_aval_to_result_handler": in_module("jax._src.interpreters.pxla", "global_aval_to_result_handler"),
    "prepare_lapack_call": in_module("jaxlib.lapack", "prepare_lapack_call"),
    "runtime_executable": lambda patch: patch.delattr(jax.stages.Compiled, "runtime_executable"),
    "serialize_executable": in_client("serialize_executable"),
}
WEIGHT = np.array([[2.0, 1], [1, 3]])


@pytest.fixture
def patch(monkeypatch):
    jax_private._can_call_directly.cache_clear()
    yield monkeypatch
    jax_private._can_call_directly.cache_clear()


@pytest.fixture(scope="module")
def solving():
    """In 64 bits, and with a call to LAPACK."""
    b = ProgramBuilder()
    x, weight = b.placeholder("x", WEIGHT), b.placeholder("w", WEIGHT, InputKind.PARAMETER)
    b.output(b.call_operator(ops.aten.mm.default, (b.call_operator(ops.aten.linalg_inv.default, (x,)), weight)))
    return b.get_program()


def start_twice(program):
    for _ in range(2):
        run = exjax.compile(program, cache=True, native=False)
        for _ in range(2):  # the second call takes the shortcut
            np.testing.assert_allclose(run(WEIGHT / 3), 3 * np.eye(2), atol=1e-14)


@pytest.mark.filterwarnings("error")
def test_the_installed_jax_has_every_name(patch, solving):
    start_twice(solving)


@pytest.mark.filterwarnings("ignore:.*not kept in the cache")
@pytest.mark.parametrize("name", CHANGES)
def test_compile_and_the_cache_work_without(patch, solving, on_cpu, name):
    CHANGES[name](patch)
    with pytest.warns(UserWarning, match="has changed a private name"):
        start_twice(solving)


@pytest.mark.parametrize("name", ["batched_device_put", "global_aval_to_result_handler"])
def test_code_from_the_cache_is_not_called_without(patch, solving, on_cpu, name):
    start_twice(solving)
    jax_private._can_call_directly.cache_clear()
    CHANGES[name](patch)
    with pytest.warns(UserWarning, match="has changed a private name"):
        start_twice(solving)


def test_public_settings_are_kept_without_the_private_ones(patch):
    CHANGES["config.values"](patch), CHANGES["config_states"](patch)
    with pytest.warns(UserWarning, match="has changed a private name"):
        with jax.default_matmul_precision("bfloat16"):
            settings = jax_private.settings()
        with jax_private.using_settings(settings):
            assert jax.config.jax_default_matmul_precision == "bfloat16"


def toy_model(prompt, count):
    """A generator's program, and its answer to the prompt."""
    return toy.program(), toy.greedy(prompt, count)


def llama(prompt, count):
    from tests.generation.models import greedy, tiny

    model = tiny("llama", num_hidden_layers=1)
    return exjax.from_transformers(model, 16), greedy(model, prompt, count)


@pytest.mark.filterwarnings("ignore:.*not kept in the cache")
@pytest.mark.parametrize("make", [toy_model, slow(llama)])
def test_training_and_generation_work_without_any(patch, on_cpu, make):
    torch = pytest.importorskip("torch")
    language_model, answer = make([5, 6], 3)
    linear, x = torch.nn.Linear(64, 64), torch.ones(64, 64)
    loss = exjax.from_torch(lambda x: linear(x).double().sum().float(), (x,))
    for name in ("the module _jax", "config.values", "config_states", "runtime_executable"):
        CHANGES[name](patch)
    in_lowering(patch)
    with pytest.warns(UserWarning, match="has changed a private name"):
        assert exjax.Generator(language_model, cache=True).generate([5, 6], 3) == answer
        apply, params, state = exjax.to_jax(loss)
        gradients = jax.jit(jax.grad(lambda params: apply(params, state, x.numpy())[0]))(params)
        np.testing.assert_array_equal(gradients["weight"], 64 * x)
