"""The error of a quantized program's results, against those of the float program."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from exjax._support.weights import owned
from exjax.quantization.errors import histogram_of, relative_error
from exjax.quantization.parts import Compile, Sample, SampleError, returning, run_in_parts
from exjax_ir.graph import Node, Value, is_tensor
from exjax_ir.program import Program
from exjax_ir.traits import Trait


class Results:
    """`program` is the float one, returning its results and the values that are `judged`. Quantize it to compare."""

    def __init__(
        self,
        program: Program,
        outputs: Sequence[Any],
        changed: Collection[Node],
        samples: Sequence[Sample],
        compile: Compile,
    ):
        results = [value for value in outputs if is_tensor(value)]
        self.judged = _judged(program, changed, results)
        self._values: list[Any] = list(dict.fromkeys([*results, *self.judged]))
        self.program = returning(program, program.graph, self._values)
        self._run = partial(run_in_parts, samples=samples, compile=compile, description="Checking results")
        self._expected = dict(self._run(self.program))

    def errors(self, quantized: Program) -> dict[Value, float]:
        errors = {}
        try:
            for place, actual in self._run(quantized):
                histograms = (_histogram(*map(owned, pair)) for pair in zip(actual, self._expected[place]))
                errors[self._values[place]] = relative_error(np.sum(list(histograms), 0))
        except SampleError:  # it fails a check that the float program passes
            return dict.fromkeys(self._values, 1.0)
        return errors


def _histogram(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """An integer or a truth value is right or wrong, so the error is the share of wrong ones."""
    if actual.shape != expected.shape:
        return histogram_of(0.0, 1.0) * max(actual.size, expected.size)
    if expected.dtype.kind in "biu":
        return histogram_of(actual == expected, np.ones(expected.shape, bool))
    if expected.dtype.kind == "c":
        return histogram_of(actual.real, expected.real) + histogram_of(actual.imag, expected.imag)
    return histogram_of(actual, expected)


def _judged(program: Program, changed: Collection[Node], results: Sequence[Any]) -> list[Value]:
    """The values that must stay close: the results, but for one that follows from a choice, the scores of that choice.

    The least rounding may reorder the best boxes of a detector, say, and that is no fault.
    """
    moved: set[Value] = set()
    scores: dict[Value, list[Value]] = {}
    for node in program.graph.nodes:
        if node.has(Trait.SIZE) or (node not in changed and moved.isdisjoint(node.inputs)):
            continue
        earlier = list(dict.fromkeys(score for value in node.inputs for score in scores.get(value, ())))
        floats = [value for value in node.tensors if value in moved and value.tensor.is_floating]
        for output in node.outputs:
            is_choice = node.has(Trait.HOST) or (is_tensor(output) and output.tensor.dtype.kind in "iu")
            if is_choice or not scores.keys().isdisjoint(node.inputs):
                scores[output] = earlier or floats
        moved.update(node.outputs)
    return list(dict.fromkeys(value for result in results for value in scores.get(result, [result])))
