"""Which nodes compute in 64 bits when the caller of a pure function has x64 off.

An int64 value is held as int32 while it is known to fit, as an input or a position does. So a model that only looks up
its ids is traced as if it had no 64-bit types.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from exjax_ir.graph import SCAN, Node, Value
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type
from exjax_kernels.dtypes import canonical

# These give the elements of their operands, in another arrangement.
REARRANGES = (
    *(Trait.RESHAPE, Trait.PERMUTE, Trait.EXPAND, Trait.TILES, Trait.STACKS, Trait.SLICES),
    *(Trait.INDEXES, Trait.LOOKS_UP, Trait.STOPS_GRADIENT),
)
_KEEPS_RANGE = (*REARRANGES, Trait.SELECTS, Trait.FINDS_POSITIONS, Trait.UNIQUE, Trait.FILLS, Trait.COUNTS)


def has_x64() -> bool:
    return canonical(np.int64) == np.int64


def is_wide(type: Type) -> bool:
    """Whether JAX's present mode would narrow it. With x64 on, nothing is wide."""
    return isinstance(type, TensorType) and canonical(type.dtype) != type.dtype


def needs_x64(node: Node, env: Mapping[Value, Any]) -> bool:
    if has_x64() or node.has(Trait.SIZE):
        return False
    # Branches and the steps of a loop must agree on their types. Our scan hands on nothing but its results.
    if node.subgraphs and node.op != SCAN:
        inner = [value for graph in node.subgraphs for nested in graph.walk() for value in nested.outputs]
        return any(is_wide(value.type) for value in (*node.inputs, *inner, *node.outputs))
    operands, results = ([value for value in values if is_wide(value.type)] for values in (node.inputs, node.outputs))
    if not operands and not results:
        return False
    if any(value.tensor.dtype != np.int64 for value in (*operands, *results)):
        return True
    if any(env[value].dtype == np.int64 for value in operands):
        return True
    if node.has(Trait.READS_BITS) or _has_large_number(node, env):
        return True
    return bool(results) and not _keeps_range(node)


def _has_large_number(node: Node, env: Mapping[Value, Any]) -> bool:
    if node.has(Trait.SLICES):  # an open end is the largest int64
        return False
    numbers = (env[argument] if isinstance(argument, Value) else argument for argument in node.args.values())
    return any(isinstance(number, int | float) and abs(number) >= 2**31 for number in numbers)


def _keeps_range(node: Node) -> bool:
    if node.has(Trait.COPY):
        source = node.args["self"].tensor.dtype
        return source == np.int64 or np.can_cast(source, np.int32)
    return node.has(*_KEEPS_RANGE)


def widened(array: Any, type: Type) -> Any:
    """For use with x64 on."""
    if not isinstance(type, TensorType) or array.dtype == type.dtype:
        return array
    return jax.lax.convert_element_type(array, type.dtype) if isinstance(array, jax.Array) else array.astype(type.dtype)


def narrowed_if_exact(array: np.ndarray) -> np.ndarray:
    """The array in the type that JAX's present mode gives it, unless that would change an element."""
    if canonical(array.dtype) == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrowed = array.astype(canonical(array.dtype))
    return narrowed if np.array_equal(narrowed, array, equal_nan=True) else array
