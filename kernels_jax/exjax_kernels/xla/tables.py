"""Kernels for pointwise ops that differ only in their JAX function."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_kernels.dtypes import canonical, cast, is_inexact, promoting
from exjax_kernels.registry import kernel
from exjax_kernels.settings import standard_settings

Formula = Callable[..., Array]


def aten(names: str) -> list[str]:
    """Full names: "abs eq.Tensor,Scalar" gives aten.abs.default, aten.eq.Tensor and aten.eq.Scalar."""
    stems = (name.partition(".") for name in names.split())
    return [f"aten.{stem}.{overload or 'default'}" for stem, _, overloads in stems for overload in overloads.split(",")]


def register_unary(table: Mapping[str, Formula], floating: bool = False) -> None:
    def register(names: str, formula: Formula) -> None:
        kernel(*aten(names))(promoting(floating=floating)(lambda self: formula(self)))

    for names, formula in table.items():
        register(names, formula)


def register_binary(table: Mapping[str, Formula], floating: bool = False) -> None:
    def register(names: str, formula: Formula) -> None:
        kernel(*aten(names))(promoting("self", "other", floating=floating)(lambda self, other: formula(self, other)))

    for names, formula in table.items():
        register(names, formula)


def precisely(formula: Formula) -> Formula:
    """`formula` in float64, if x64 is on: for those that lose many digits in float32. A TPU has no such type."""

    def wide(*operands: Array) -> Array:
        return cast(formula(*(cast(x, jnp.promote_types(x.dtype, np.float64)) for x in operands)), operands[0].dtype)

    def narrow(*operands: Array) -> Array:
        with jax.enable_x64(False):  # or Python's numbers would be wide
            return formula(*operands)

    def precise(*operands: Array) -> Array:
        if jnp.finfo(operands[0].dtype).bits == jnp.finfo(canonical(np.float64)).bits:
            return formula(*operands)
        return jax.lax.platform_dependent(*operands, tpu=narrow, default=wide)

    return precise


def with_derivative(formula: Formula, derivative: Callable[[Array, Array], Any]) -> Formula:
    """`formula`, whose gradient is `derivative(x, result)`: for the points where JAX's is not PyTorch's."""
    differentiable = jax.custom_jvp(lambda x: formula(x))
    differentiable.defjvps(standard_settings()(lambda tangent, result, x: tangent * derivative(x, result)))
    return lambda x: differentiable(x) if is_inexact(x.dtype) else formula(x)


def only_tangent(x: Array) -> Array:
    """Zeros that carry the gradient of `x`, even where it is infinite."""

    def zeros(x: Array) -> Array:
        """Made from `x`: JAX cannot differentiate a `vmap` that batches the tangent but not the result."""
        return cast((x != x) & False, x.dtype)

    return with_derivative(zeros, lambda x, result: 1)(x)


@jax.custom_jvp
def with_gradient_of(value: Array, source: Array) -> Array:
    """`value`, whose gradient goes to `source` alone."""
    return value


with_gradient_of.defjvp(lambda primals, tangents: (with_gradient_of(*primals), tangents[1]))
