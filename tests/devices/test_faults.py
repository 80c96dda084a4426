"""Each check of `make gpu-compile` fails on a bad program, and passes on its good twin."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.conformance.store import CACHE, REPOSITORY
from tests.devices.absent import GPU, H100, TPU, h100s
from tests.devices.compiling import __main__ as command
from tests.devices.compiling.case import Case

PLUGIN, ROLE = CACHE / "h100", "EXJAX_TEST_H100"
HALF = jax.ShapeDtypeStruct((64, 32), jnp.bfloat16)
FLOATS = jax.ShapeDtypeStruct((32, 32), np.float32)


@pytest.fixture
def h100():
    if ROLE not in os.environ:
        pytest.skip("test_with_xlas_compiler runs it")
    return H100


@pytest.fixture(params=["gpu", "h100"])
def gpu(request):
    return GPU if request.param == "gpu" else request.getfixturevalue("h100")


@pytest.mark.slow
@pytest.mark.skipif(not (PLUGIN / "installed").exists(), reason="`make gpu-compile` installs the plugin")
def test_with_xlas_compiler():
    """In a new process, since JAX looks for plugins only once."""
    script = f"import {__name__} as tests; tests.main()"
    path = os.pathsep.join(filter(None, [str(PLUGIN), os.environ.get("PYTHONPATH")]))
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": path}, cwd=REPOSITORY, check=True)


def main():
    h100s()
    os.environ[ROLE] = "1"
    sys.exit(pytest.main(["-q", "-k", "h100", __file__]))


def faults_of(accelerator, function, *arrays, donate=(), **demands):
    case = Case("a case", lambda each: [each.build(function, *arrays, donate_argnums=donate)], **demands)
    return command.faults_of(case, accelerator, command.Row("a row"))


def convolve(x):
    return lax.conv(x[None, None], x[None, None, :3, :3], (1, 1), "SAME")


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: jnp.matmul(x, x.T, preferred_element_type=np.float32), None),
        (lambda x: jnp.float32(x[:, :1]) @ jnp.float32(x[:1]), None),
        (lambda x: lax.dot(jnp.int8(x), jnp.int8(x.T), preferred_element_type=np.int32), None),
        (convolve, None),
        (lambda x: jnp.float32(x) @ jnp.float32(x.T), "a product of f32[64, 32] and f32[32, 64]"),
        (lambda x: jnp.matmul(x, x.T, precision="highest"), "a product of bf16[64, 32] and bf16[32, 64]"),
        (lambda x: convolve(jnp.float32(x)), "a product of f32[1, 1, 64, 32] and f32[1, 1, 3, 3]"),
    ],
)
@pytest.mark.parametrize("accelerator", [GPU, TPU], ids=["gpu", "tpu"])
def test_a_wide_product(accelerator, function, fault):
    assert faults_of(accelerator, function, HALF, is_half=True) == ([fault] if fault else [])


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: jnp.where(x.sum() > 0, x @ x, x), None),
        (lambda x: lax.while_loop(lambda x: x.sum() > 0, lambda x: x @ x, x), "a loop"),
        (lambda x: lax.cond(x.sum() > 0, lambda: x @ x, lambda: x.sort()), "a conditional"),
    ],
)
def test_a_loop(gpu, function, fault):
    assert faults_of(gpu, function, FLOATS, may_loop=False) == ([fault] if fault else [])


@pytest.mark.parametrize(("implementation", "found"), [("cudnn", []), ("xla", ["attention does not use cuDNN"])])
def test_attention_without_cudnn(implementation, found):
    def attend(x):
        return jax.nn.dot_product_attention(*[x.reshape(1, 64, 2, 16)] * 3, implementation=implementation)

    assert faults_of(GPU, attend, HALF, needs_cudnn=True) == found


def test_stored_scores(gpu):
    assert not faults_of(gpu, lambda x: x @ jax.nn.softmax(x.T @ x), HALF, tokens=64)
    (fault, *_) = faults_of(gpu, lambda x: jax.nn.softmax(x @ x.T) @ x, HALF, tokens=64)
    assert "[64, 64] grows with the square of the length" in fault


def test_a_copy_of_the_cache_on_an_h100(h100):
    def step(cache, new, at):
        cache = lax.dynamic_update_slice(cache, new, (at, 0))
        return cache, (cache * new).sum(1)

    arrays = [jax.ShapeDtypeStruct(*type) for type in [((4096, 64), "f"), ((1, 64), "f"), ((), "i")]]
    sizes = {"cache": 4096 * 64, "weight": 2**30}
    assert not faults_of(h100, step, *arrays, donate=[0], sizes=sizes)
    assert faults_of(h100, step, *arrays, sizes=sizes) == ["f32[4096, 64] is as large as the cache"]


def test_a_dequantized_weight_on_an_h100(h100):
    def layer(before_product):
        return lambda weight, x: (before_product(weight.astype(x.dtype) * 0.5) * x).sum(1)

    arrays = [jax.ShapeDtypeStruct(*type) for type in [((512, 256), np.int8), ((256,), "f")]]
    sizes = {"weight": 512 * 256}
    assert not faults_of(h100, layer(lambda weight: weight), *arrays, sizes=sizes)
    found = faults_of(h100, layer(lax.optimization_barrier), *arrays, sizes=sizes)
    assert found == ["f32[512, 256] is as large as the weight"]


def test_a_call_that_an_h100_lacks(h100):
    (fault,) = faults_of(h100, jax.ffi.ffi_call("nowhere", FLOATS), FLOATS)
    assert fault.startswith("it does not compile") and "nowhere" in fault


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: jnp.where(x > 0, x, 0.5), None),
        (lambda x: x.astype(np.float64), "convert in f64"),
        (lambda x: jnp.where(x.sum() > 0, 0.5, 2.0), "select in f64"),
        (lambda x: (x * 1j).astype(np.complex128), "convert in complex<f64>"),
        (lambda x: x.astype(np.int64).view(np.uint64), "a bitcast of 64 bits"),
        (jax.ffi.ffi_call("lapack_sgetrf_ffi", FLOATS), "a call of lapack_sgetrf_ffi"),
        (jax.ffi.ffi_call("cusolver_getrf_ffi", FLOATS), "a call of cusolver_getrf_ffi"),
        (jnp.linalg.eigvals, "it does not compile"),
    ],
)
def test_what_a_tpu_lacks(function, fault):
    with jax.enable_x64(True):
        found = faults_of(TPU, function, FLOATS)
    assert [each.partition(":")[0] for each in found] == ([fault] if fault else [])


def test_the_command_fails_and_says_why(capsys, monkeypatch):
    bad = Case("bad", lambda each: [each.build(lambda x: x @ x, FLOATS)], is_half=True)
    monkeypatch.setattr(command.PARTS["models"], "cases", lambda: [bad, Case("good", bad.build)])
    assert not command.main(command.parse_arguments(["models", "--only", "tpu", "-k", "good"]))
    assert command.main(command.parse_arguments(["models", "--only", "tpu"]))
    printed = capsys.readouterr().out
    assert "TPU: models bad: a product of f32" in printed and "FAILED" in printed and "1 of 2 fail" in printed
