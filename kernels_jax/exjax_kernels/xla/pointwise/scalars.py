"""Sizes, the Python numbers computed from them, and assertions."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_ir.shape.sizes import FUNCTIONS
from exjax_kernels.context import Context
from exjax_kernels.registry import kernel


def _compare(relation: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Symbolic sizes are compared when the program runs: JAX's own `==` is false for two that might differ."""
    return relation(jnp.asarray(a), jnp.asarray(b)) if _is_symbolic(a, b) else relation(a, b)


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and_", "or_")},
    **{name: getattr(operator, name) for name in ("xor", "rshift")},
    **{name: partial(_compare, getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "pow": FUNCTIONS["**"],
    "lshift": lambda a, b: a * FUNCTIONS["**"](2, b),
    "max": lambda a, b: jax.core.max_dim(a, b) if _is_symbolic(a, b) else max(a, b),
    "min": lambda a, b: jax.core.min_dim(a, b) if _is_symbolic(a, b) else min(a, b),
}
_UNARY: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(math, name) for name in ("trunc", "floor", "ceil", "sqrt", "log2")},
    **{"neg": operator.neg, "pos": operator.pos, "abs": abs, "not": lambda a: a == 0, "round": round, "int": int},
    "float": lambda a: a * 1.0,
}


def _is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def _by_position(fn: Callable[..., Any]) -> Callable[..., Any]:
    """These functions have no schema, so their arguments go by whatever names Python gives them."""
    return lambda **args: fn(*args.values())


_OPERATORS: dict[str, Callable[..., Any]] = {**_BINARY, **_UNARY, "ite": FUNCTIONS["where"]}
for _name, _fn in _OPERATORS.items():
    kernel(f"operator.{_name}")(_by_position(_fn))


@kernel("aten.sym_size.int")
def size(self: Array, dim: int) -> int:
    return self.shape[dim]


@kernel("aten.sym_numel.default")
def numel(self: Array) -> int:
    return math.prod(self.shape)


@kernel("aten.sym_stride.int")
def stride(self: Array, dim: int) -> int:
    """A JAX array has no strides, so it answers as a contiguous tensor. The importer refuses any other."""
    return math.prod(jax.core.max_dim(size, 1) for size in self.shape[dim % self.ndim + 1 :])


@kernel("aten.sym_storage_offset.default")
def storage_offset(self: Array, ctx: Context) -> int | None:
    """Where it is static, the export left a node without a result. Otherwise the importer refuses all but 0."""
    return 0 if ctx.node is None or ctx.node.types else None


@kernel("aten.sym_is_contiguous.default")
def is_contiguous(self: Array, ctx: Context) -> bool | None:
    """Where the export knew the answer, it left a node without a result."""
    return True if ctx.node is None or ctx.node.types else None


@kernel("aten.item.default", "aten._local_scalar_dense.default")
def item(self: np.ndarray) -> Any:
    return self.item()


@kernel("aten._assert_scalar.default")
def assert_scalar(self: Any, assert_msg: str, ctx: Context) -> None:
    ctx.check(self if isinstance(self, Array) else bool(self), assert_msg)


@kernel("aten._assert_tensor_metadata.default")
def assert_tensor_metadata(**_: Any) -> None:
    """The operand's type has already settled this."""


@kernel("aten._assert_async.msg", "aten._assert_async.default")
def assert_async(self: Array, ctx: Context, assert_msg: str = "an assertion failed") -> None:
    ctx.check(self != 0, assert_msg)


@kernel("aten.sym_constrain_range.default", "aten.sym_constrain_range_for_size.default")
def constrain_range(size: Any, min: int | None, max: int | None, ctx: Context) -> None:
    inside = (min is None or _compare(operator.ge, size, min)) & (max is None or _compare(operator.le, size, max))
    assert_scalar(inside, f"{size} is outside the range from {min} to {max}", ctx)
