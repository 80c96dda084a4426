"""The harness catches each kind of fault."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from exjax_kernels.native.language.kernel import LINE, Kernel
from exjax_kernels.native.language.scratch import ScratchLayout
from exjax_kernels.native.runtime.launch import launch
from tests.native.harness import TARGETS, assert_same_bits, normal


@dataclass(frozen=True)
class Pair(Kernel):
    """Of two floats, with an item for each."""

    body: Callable
    operands = results = ((2,),)
    items, cost, scratch = 2, 1, ScratchLayout(line=LINE)

    def emit(self, item, operands, results, scratch):
        self.body(item, *operands, *results, scratch.line)


def copy(i, x, y, scratch):
    y.store_first(i, x.splat(i))


def after_copying(body):
    return lambda *arguments: (copy(*arguments), body(*arguments))


FAULTS = {
    "read past the end": ("SIG.* ends", lambda i, x, y, _: y.store_first(i, x.splat(i + 1))),
    "read before the start": ("SIG.* starts", lambda i, x, y, _: y.store_first(i, x.splat(i - 1))),
    "read pages away": ("SIG", lambda i, x, y, _: y.store_first(i, x.splat(i * 100_000))),
    "write past the end": ("SIG.* ends", after_copying(lambda i, x, y, _: y.store_first(2, x.splat()))),
    "write past the scratch": ("SIG.* ends", after_copying(lambda i, x, _, s: s.store_first(LINE, x.splat()))),
    "write to an operand": ("SIG", after_copying(lambda i, x, y, _: x.store_first(0, y.splat(i)))),
    "leave a float out": ("not all written", lambda i, x, y, _: y.store_first(0, x.splat())),
    "trust the scratch": ("depends on", lambda i, x, y, s: y.store_first(i, x.splat(i) + s.splat(1) * 0.0)),
    "race": ("depends on", after_copying(lambda i, x, y, _: y.store_first(0, x.splat(i)))),
}


@pytest.mark.parametrize("machine", TARGETS[:1], indirect=True)  # they share one driver
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_fails(machine, fault):
    message, body = FAULTS[fault]
    with machine.running(), pytest.raises(AssertionError, match=message):
        launch(Pair(body, cpu=machine.cpu), np.float32([1, 2]))


def test_a_sound_kernel_passes(machine):
    with machine.running():
        assert_same_bits(launch(Pair(copy, cpu=machine.cpu), normal(2))[0], normal(2))
