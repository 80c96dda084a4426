"""A thread's scratch, by the names of its parts."""

from dataclasses import dataclass

import numpy as np

from exjax_kernels.native.language.kernel import LINE, Kernel, typed
from exjax_kernels.native.language.scratch import ScratchLayout, scratch_floats
from exjax_kernels.native.runtime.launch import launch


@dataclass(frozen=True)
class RoundTrip(Kernel):
    """Each item reads a vector back from parts of three dtypes, which only a thread's first item writes."""

    operands, results, items, cost = ((LINE,),), ((2, 3),), 2, 1
    scratch = ScratchLayout(bytes=typed((LINE,), np.int8), empty=0, halves=typed((LINE,), np.int16), floats=LINE)

    def emit(self, item, operands, results, scratch):
        parts = scratch.bytes, scratch.halves, scratch.floats
        with scratch.unless_held(7):
            for part in parts:
                part[0] = operands[0][0]
        for number, part in enumerate(parts):
            results[0].store_first(3 * item + number, part[0])


def test_parts_have_their_dtypes_and_outlast_an_item(machine):
    with machine.running():
        (result,) = launch(RoundTrip(cpu=machine.cpu), np.full(LINE, 300.25, np.float32))
    np.testing.assert_array_equal(result, [[127, 300, 300.25]] * 2)


def test_each_part_takes_whole_lines():
    assert scratch_floats(RoundTrip.scratch) == 4 * LINE
    assert scratch_floats(ScratchLayout(rows=(3, LINE + 1))) == 5 * LINE
    assert scratch_floats(ScratchLayout(empty=0)) == 0
