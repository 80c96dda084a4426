"""Draws sizes, arrays and epilogues for the properties."""

import contextlib
import math
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, event, given, note, settings
from hypothesis import strategies as st

from exjax_kernels.native.gemm.epilogue import FORMULAS, IDENTITY, Epilogue, Step

# `make test` runs the same few examples every time. `make test-native` sets this for many more, and new ones.
EFFORT = int(os.environ.get("NATIVE_EFFORT", 1))

_BINARY = [f"aten.{name}.Tensor" for name in ("add", "mul", "sub", "rsub", "div")]
_CONSTANTS = {
    **{name: [{"other": -1.5}, {"other": 2.0, "alpha": 0.25}] for name in ("add", "sub", "rsub")},
    **{name: [{"other": -1.5}] for name in ("mul", "div")},
    "hardtanh": [{}, {"min_val": -0.5, "max_val": 2.0}],
    "clamp": [{"min": -0.5}, {"max": 0.5}, {"min": -math.inf, "max": 1.0}, {"min": 1.0, "max": -1.0}],
    "clamp_min": [{"min": -0.5}],
    "clamp_max": [{"max": 0.5}],
    "leaky_relu": [{}, {"negative_slope": 1.5}],
    "gelu": [{}, {"approximate": "tanh"}],
    "pow": [{"exponent": 2}, {"exponent": 3}],
}
# Every formula as a function of the first input alone.
UNARY_STEPS = [
    Step(op, (("self", 0),), tuple(constants.items()))
    for op in FORMULAS
    if op != "aten._to_copy.default"  # the least error in a sum could round it to another half
    for constants in _CONSTANTS.get(op.split(".")[1], [{}])
]
BINARY_STEPS = [Step(op, (("other", 1), ("self", 0))) for op in _BINARY]


def examples(count, over=None):
    """Makes a property of `test(draw)`. It runs on each machine, `count` times for each unit of effort.

    With cases to run `over`, it is `test(draw, case)`, and runs so many times for each.
    """
    # The machines get different examples, so together they still run more than `count` in `make test`.
    quick = min(count, max(3, count // 2))

    def decorate(test):
        def run_alone(machine, data):
            test(Draw(machine, data))

        def run_case(machine, case, data):
            test(Draw(machine, data), case)

        run = run_case if over else run_alone
        run.__name__ = run.__qualname__ = test.__name__
        checked = settings(
            max_examples=quick if EFFORT == 1 else count * EFFORT,
            derandomize=EFFORT == 1,
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )(given(data=st.data())(run))
        return pytest.mark.parametrize("case", over)(checked) if over else checked

    return decorate


class Draw:
    """The first of any options is the simplest, to which a failure shrinks."""

    def __init__(self, machine, data):
        self.machine, self.data, self.lanes = machine, data, machine.cpu.lanes
        self.rng = np.random.default_rng(self.integer(0, 255))
        self.has_specials = self.one_of(False, False, True)

    @property
    def cpu(self):
        return self.machine.cpu

    def one_of(self, *options):
        return self.data.draw(st.sampled_from(options))

    def flag(self):
        return self.one_of(False, True)

    def integer(self, low, high):
        return self.one_of(*range(low, high + 1))

    def size(self, most, least=0):
        """Tiny, or next to a multiple of the lanes, or any. Seldom zero, which leaves the other sizes untested."""
        near = [size for size in range(self.lanes - 1, most + 1) if (size + 1) % self.lanes < 3]
        sizes = self.one_of(range(1, 6), near or [most], range(1, most + 1), range(most // 2 + 1, most + 1))
        return 0 if least == 0 and self.integer(0, 24) == 13 else max(least, min(most, self.one_of(*sizes)))

    def sizes(self, count, most, least=0):
        return tuple(self.size(most, least) for _ in range(count))

    def array(self, *shape, scale=1.0, specials=(np.nan, np.inf, -np.inf)):
        """Few are special, since each spoils every result that reads it."""
        array = np.array(self.rng.standard_normal(shape) * scale, np.float32)
        if self.has_specials and specials and array.size:
            count = self.rng.integers(3)
            array.flat[self.rng.integers(array.size, size=count)] = self.rng.choice(specials, count)
        return array

    def optional(self, *shape):
        return self.array(*shape) if self.flag() else None

    def extra(self, result):
        """Of any shape that an epilogue can read. It is far from zero and finite, so that it magnifies no rounding."""
        start = self.integer(0, len(result) - 1)
        varying = range(start, self.one_of(*range(len(result) - 1, start - 1, -1)))
        shape = (*(size if axis in varying else 1 for axis, size in enumerate(result[:-1])), self.one_of(result[-1], 1))
        shape = self.one_of(result, shape, shape[start:], shape, ())
        array = self.array(*shape, specials=[np.nan])
        return np.asarray(array + np.copysign(np.float32(0.5), array))

    def epilogue(self, result, sums=1):
        """An activation, a gate if there are two sums, and an op for each extra operand. Gives those too."""
        if sums == 1 and self.one_of(True, False, False):
            return IDENTITY, []
        extras = [self.extra(result) for _ in range(self.integer(0, 2))]
        inputs, steps = sums + len(extras), [self.one_of(*UNARY_STEPS)]
        for other in range(1, inputs):
            op = self.one_of(*_BINARY) if other >= sums else "aten.mul.Tensor"
            steps.append(Step(op, (("other", other), ("self", inputs + len(steps) - 1))))
        return Epilogue(inputs, tuple(steps), inputs + len(steps) - 1), extras

    @contextlib.contextmanager
    def running(self, **changes):
        """Small caches cut small arrays into blocks."""
        l1, l2 = self.one_of((32 << 10, 512 << 10), (1 << 10, 8 << 10), (4 << 10, 32 << 10), (256, 2 << 10))
        threads, other = self.one_of(1, 2, 3, 8), self.one_of(None, None, None, 5)
        with self.machine.running(same_for_threads=other, l1=l1, l2=l2, threads=threads, **changes) as kernels:
            yield kernels
        note(f"Launched {kernels}")
        event(" and ".join(sorted({type(kernel).__name__ for kernel in kernels})) or "nothing launched")
