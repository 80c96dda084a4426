"""Kernels as XLA calls them, on its threads. All in other processes, so that a crash or a hang only fails a test."""

import functools
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.language import addresses
from exjax_kernels.native.language.functions import where
from exjax_kernels.native.language.kernel import Kernel
from exjax_kernels.native.language.scratch import ScratchLayout
from exjax_kernels.native.language.values import Vector
from exjax_kernels.native.layers.convolution import DenseConvolution, convolution_packing
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.native.runtime import cpu
from exjax_kernels.native.runtime.launch import launch
from tests.native.examples import EFFORT
from tests.native.harness import (
    Machine,
    assert_close,
    assert_same_bits,
    intercept,
    new_process,
    normal,
)
from tests.native.layers import CHANNELS, LAYERS, SAMPLE, dense, weight


def compiled(function, threads, *arguments):
    processor = replace(cpu.host(), threads=threads)
    return jax.jit(lambda *arguments: function(processor, *arguments)).lower(*arguments).compile()


def results_by_threads(name, counts):
    x = normal(3, *SAMPLE)
    x[1] *= 1e-39  # all the threads must treat denormals alike
    return x, [np.asarray(compiled(LAYERS[name], threads, x)(x)) for threads in counts]


@pytest.mark.parametrize("name", LAYERS)
def test_any_number_of_threads_gives_the_same_bits(call, name, tmp_path):
    x, (alone, *others) = call(results_by_threads, name, [1, 2, 3, 8])
    for result in others:
        assert_same_bits(result, alone)
    machine = Machine(cpu.host(), tmp_path)
    with machine.running():
        assert_close(alone, LAYERS[name](machine.cpu, x), 1e-6)
    machine.close()


def test_the_threads_do_not_choose_the_algorithm():
    """Winograd's rounds differently from a direct convolution."""
    geometry = Geometry((1, 1), ((1, 1), (1, 1)), (1, 1))

    def algorithm(host, side, channels):
        shape, x = (channels, channels, 3, 3), jax.ShapeDtypeStruct((1, side, side, channels), np.float32)
        with intercept(lambda kernel, *_: [type(kernel)]):
            packing = convolution_packing(host, shape, geometry)
            packed = jax.ShapeDtypeStruct(packing.array_shape(shape), np.float32)
            return DenseConvolution(packed, Finish(), shape, geometry, packing)(host, x)

    cases = itertools.product([cpu.AVX2, cpu.AVX512, cpu.NEON], range(6, 120, 3), [16, 32, 48, 64, 128, 256, 512])
    for host, *sizes in cases:
        assert len({algorithm(replace(host, threads=threads), *sizes) for threads in (1, 2, 3, 8, 64)}) == 1, (
            host,
            sizes,
        )


def count_wrong_results(names, callers):
    """Each caller has an input of its own, so a result or a scratch that two share shows."""
    inputs = [normal(3, *SAMPLE, seed=seed) for seed in range(callers)]
    functions = [compiled(LAYERS[name], 8, inputs[0]) for name in names]
    jobs = [(functions[i % len(functions)], x) for i, x in enumerate(inputs)]
    expected, start = [np.asarray(function(x)).tobytes() for function, x in jobs], threading.Barrier(callers)

    def repeat(job, bits):
        function, x = job
        start.wait()
        return sum(np.asarray(function(x)).tobytes() != bits for _ in range(5 * EFFORT))

    with ThreadPoolExecutor(callers) as pool:
        return list(pool.map(repeat, jobs, expected))


@pytest.mark.parametrize("names", [["winograd"], list(LAYERS)], ids=["one function", "several"])
@pytest.mark.parametrize("callers", [8, 12])
def test_callers_at_once_get_a_single_callers_bits(call, names, callers):
    assert call(count_wrong_results, names, callers) == [0] * callers


@dataclass(frozen=True)
class Census(Kernel):
    """Each item sleeps, so that every helper gets a turn, and then tells which thread ran it."""

    operands, results, items, cost = (), ((64,),), 64, 10**9

    def emit(self, item, operands, results, scratch):
        addresses.call(addresses.libc("usleep"), 2000)
        results[0].store_first(item, Vector.of(addresses.call(addresses.libc("pthread_self")) // 4096 % 2**24))


def count_threads(threads, fewest=1):
    """The most in one call. On a busy machine a helper may miss its turn, and then more calls are made."""
    census = compiled(lambda processor: launch(Census(cpu=processor))[0], threads)
    counts = []
    while len(counts) < 3 or (max(counts) < fewest and len(counts) < 100):
        counts.append(len(np.unique(census())))
    return max(counts)


@pytest.mark.parametrize(("threads", "fewest"), [(1, 1), (3, 2), (8, 4)])
def test_helpers_take_part_and_no_more_than_asked(call, threads, fewest):
    assert fewest <= call(count_threads, threads, fewest) <= threads


@dataclass(frozen=True)
class Marker(Kernel):
    """Gives whether the scratch holds the number 0, and then leaves that there."""

    operands = results = ((1,),)
    items, cost, scratch = 1, 1, ScratchLayout(unused=1)

    def emit(self, item, operands, results, scratch):
        results[0].store_first(0, where(scratch.holds(0), 1.0, 0.0))
        scratch.hold(0)


def marks():
    return np.asarray(jax.lax.map(lambda x: launch(Marker(cpu=cpu.host()), x)[0], normal(4, 1)))


def test_no_call_finds_the_mark_of_the_one_before(call):
    assert not call(marks).any()


def cpu_seconds_while_idle():
    count_threads(8)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(1)
    return time.process_time() - before


def test_no_thread_spins_while_idle(call):
    assert call(cpu_seconds_while_idle) < 0.05


def on_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    cpu.host.cache_clear()
    return cpu.host().threads, results_by_threads("linear", [1, 8])[1]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_one_core_has_one_thread_and_more_do_no_harm():
    with new_process() as call:
        threads, results = call(on_one_core)
    assert threads == 1
    assert_same_bits(*results)


def transformed():
    xs, matrices = normal(3, 200, CHANNELS), weight(3 * CHANNELS, CHANNELS).reshape(3, CHANNELS, CHANNELS)

    product = functools.partial(dense, cpu.host())

    def step(x, matrix):
        return product(x, matrix), x

    return jax.device_get(
        {
            "eager": jnp.stack([product(x, matrices[0]) for x in xs]),
            "activations": jax.jit(jax.vmap(product, (0, None)))(xs, matrices[0]),
            "weights": jax.jit(jax.vmap(product, (None, 0)))(xs[0], matrices),
            "both": jax.vmap(product)(xs, matrices),
            "none": jax.vmap(product)(xs[:0], matrices[:0]),
            "scan": jax.lax.scan(step, xs[0], matrices)[0],
        }
    ), (xs, matrices)


def test_jit_vmap_and_scan(call):
    def reference(x, matrix):
        sums = x.astype(np.float64) @ matrix.mT
        return sums / (1 + np.exp(-sums))

    results, (xs, matrices) = call(transformed)
    assert_same_bits(results["activations"], results["eager"])
    assert_close(results["activations"], reference(xs, matrices[0]))
    assert_close(results["weights"], reference(xs[0], matrices))
    assert_close(results["both"], reference(xs, matrices))
    assert_close(results["none"], xs[:0])
    assert_close(results["scan"], reference(reference(reference(xs[0], matrices[0]), matrices[1]), matrices[2]))


V1 = "3:memory:/a\n2:cpu,cpuacct:/a"


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "1000 100000"}, [1]),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "cpu.max": "400000 100000"}, [3, 4]),
        ("0::/a:b", {"a:b/cpu.max": "100000 50000", "c/cpu.max": "100000 100000"}, [2]),
        ("0::/outside/the/container", {"cpu.max": "200000 100000"}, [2]),
        (V1, {"cpu,cpuacct/a/cpu.cfs_quota_us": "150000", "cpu,cpuacct/a/cpu.cfs_period_us": "100000"}, [2]),
        (V1, {"cpu,cpuacct/a/cpu.cfs_quota_us": "-1", "cpu,cpuacct/a/cpu.cfs_period_us": "100000"}, []),
        (None, {}, []),
    ],
)
def test_quotas_of_control_groups(tmp_path, groups, files, quotas):
    for name, text in (files | ({"groups": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(cpu._quotas(tmp_path, tmp_path / "groups")) == quotas


def test_the_lowest_quota_limits_the_threads(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(1000), raising=False)
    for quotas, threads in [([5, 3], 3), ([], cpu.MAX_THREADS)]:
        monkeypatch.setattr(cpu, "_quotas", quotas.copy)
        assert cpu.available_threads() == threads
