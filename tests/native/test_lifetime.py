"""Native code is freed once nothing can call it, and never sooner. In another process, where a crash is a failure."""

import gc
import sys
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

from exjax_kernels.native.language import addresses
from exjax_kernels.native.language.kernel import Kernel
from exjax_kernels.native.runtime import linking
from exjax_kernels.native.runtime.launch import launch
from tests.native.harness import HOST

ONE = np.ones(1, np.float32)


@dataclass(frozen=True)
class Add(Kernel):
    """It has a constant, and calls the C library."""

    number: int
    microseconds: int = 0

    operands = results = ((1,),)
    items, cost = 1, 1

    def emit(self, item, operands, results, scratch):
        addresses.call(addresses.libc("usleep"), self.microseconds)
        results[0].store_first(0, operands[0].splat() + float(self.number))


def adding(*numbers):
    return jax.jit(lambda x: [launch(Add(number, cpu=HOST), x)[0] for number in numbers])


def loaded_after_a_sweep():
    jax.clear_caches()
    gc.collect()
    linking.load([])
    return len(linking._loader.libraries)


def memory_maps():
    return Path("/proc/self/maps").read_text().count("\n")


def kernels_and_maps(count):
    adding(-1)(ONE)
    before = loaded_after_a_sweep(), memory_maps()
    compiled = adding(*range(count)).lower(ONE).compile()
    held, maps = loaded_after_a_sweep(), memory_maps()
    assert np.concatenate(jax.device_get(compiled(ONE))).tolist() == list(range(1, count + 1))
    del compiled
    return held - before[0], loaded_after_a_sweep() - before[0], maps - before[1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_kernels_share_memory_maps_and_end_with_their_executable(call):
    held, left, maps = call(kernels_and_maps, 60)
    assert (held, left) == (60, 0)
    assert maps < 40


def compiled_later():
    lowered = adding(1001).lower(ONE)
    loaded_after_a_sweep()
    return float(lowered.compile()(ONE)[0][0])


def traced_again():
    jaxpr = adding(1001).trace(ONE)
    jaxpr.lower().compile()
    loaded_after_a_sweep()
    return float(jaxpr.lower().compile()(ONE)[0][0])


def held_by_xla_alone():
    lowered = adding(1001).lower(ONE)
    compiled = serialize_executable.deserialize_and_load(*serialize_executable.serialize(lowered.compile()))
    del lowered
    loaded_after_a_sweep()
    assert not linking._loader.holds
    return float(compiled(ONE)[0][0])


def still_running():
    """The product makes the call costly enough for XLA to run it on another thread."""
    ones = np.ones((200, 200), np.float32)
    result = jax.jit(lambda x: launch(Add(802, 900_000, cpu=HOST), (x @ x).max().reshape(1))[0])(ones)
    loaded_after_a_sweep()
    return float(result[0])


@pytest.mark.parametrize("case", [compiled_later, traced_again, held_by_xla_alone, still_running])
def test_code_that_can_be_called_is_kept(call, case):
    assert call(case) == 1002


def load_without_its_kernel():
    serialized = serialize_executable.serialize(adding(2001).lower(ONE).compile())
    loaded_after_a_sweep()
    with pytest.raises(jax.errors.JaxRuntimeError, match="native kernel of exjax that is not loaded"):
        serialize_executable.deserialize_and_load(*serialized)


def test_an_executable_whose_kernel_is_gone_is_refused(call):
    call(load_without_its_kernel)
