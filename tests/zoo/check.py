"""The check stage of the zoo. Nothing here imports torch."""

import jax
import numpy as np

import exjax
from tests.conformance.compare import compare_types, compare_values, require
from tests.conformance.tolerances import Tolerance

# The error allowed, as a share of an output's largest element. In half precision PyTorch rounds after every op and
# XLA only between fusions, so the two differ by a few rounding errors (2^-11 and 2^-8) per layer.
ALLOWED = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def recorded_call(case):
    """Return `(args, kwargs, expected)`, where `expected` holds the leaves of eager PyTorch's result."""
    arrays, positional = case.arrays(), case.info["positional"]
    inputs, expected = ([a for key, a in arrays.items() if key.startswith(role)] for role in ("input", "output"))
    return inputs[:positional], dict(zip(case.info["keywords"], inputs[positional:], strict=True)), expected


def check(case):
    args, kwargs, expected = recorded_call(case)
    outputs = jax.tree.leaves(exjax.compile(exjax.load(case.program))(*args, **kwargs))
    require(len(outputs) == len(expected), f"{len(outputs)} outputs, not {len(expected)}")
    for i, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        compare_types(actual, wanted, f"output {i}")
        compare_values(np.asarray(actual), wanted, Tolerance(of_largest=ALLOWED[case.dtype]), f"output {i}")
