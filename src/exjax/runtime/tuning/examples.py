"""Made-up inputs, for timing."""

from typing import Any

import jax
import numpy as np

from exjax_ir.program import Program
from exjax_ir.shape.sizes import substitute
from exjax_ir.types import FixedType, TensorType, Type
from exjax_kernels.dtypes import is_inexact


def made_up(example: Any) -> Any:
    """Normal floats, and ones for other dtypes: a valid token id, and a mask that hides nothing. A scalar stays."""
    if not isinstance(example, jax.ShapeDtypeStruct):
        return example
    floats = np.random.default_rng(0).standard_normal(example.shape, np.float32)
    return np.asarray(floats if is_inexact(example.dtype) else np.ones(example.shape), example.dtype)


def made_up_inputs(program: Program) -> list[Any]:
    """One for each user input, with dynamic sizes at their smallest."""
    sizes = {name: max(lower or 0, 2) for name, (lower, _) in program.constraints.ranges.items()}

    def example(type: Type) -> Any:
        if isinstance(type, TensorType):
            return made_up(jax.ShapeDtypeStruct([substitute(size, sizes) for size in type.shape], type.dtype))
        return type.value if isinstance(type, FixedType) else substitute(type.expr, sizes) or 1

    return [example(value.type) for value in program.user_inputs.values()]
