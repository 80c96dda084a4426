"""Out-variants, for callers who run a single kernel. JAX arrays are immutable, so an `out` argument is a holder."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax_ir.arrays import is_torch, to_dtype, to_numpy
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.op_def import find_schema
from exjax_ir.ops import op_name
from exjax_ir.schema import Schema, functional_schema
from exjax_kernels.call import call_kernel
from exjax_kernels.context import Context, Effects, no_failure
from exjax_kernels.dtypes import can_cast, cast
from exjax_kernels.registry import KernelKey, Registry, TensorMeta, default_registry


class Dynamism(enum.Enum):
    """Which shapes an `Out` can take: its first one, any with no more elements, or any."""

    STATIC = enum.auto()
    DYNAMIC_BOUND = enum.auto()
    DYNAMIC_UNBOUND = enum.auto()


class Out:
    """Holds the result of an out-variant in `value`, which starts as zeros."""

    def __init__(self, dtype: Any, shape: Sequence[int], dynamism: Dynamism = Dynamism.STATIC) -> None:
        self.dtype = to_dtype(dtype)
        self.dynamism = dynamism
        self.capacity = math.prod(shape)
        with jax.enable_x64(True):
            self.value: Array = jnp.zeros(shape, self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def check_fits(self, result: Array) -> None:
        if not can_cast(result.dtype, self.dtype):
            raise InputError(f"a result of {result.dtype} cannot be stored in {self}; give an Out of that dtype")
        if self.dynamism is Dynamism.STATIC and result.shape != self.shape:
            raise InputError(f"a result of shape {result.shape} does not fit {self}; give that shape, or a dynamic Out")
        if self.dynamism is Dynamism.DYNAMIC_BOUND and result.size > self.capacity:
            raise InputError(
                f"a result of shape {result.shape} is past the capacity of {self}, {self.capacity} elements; "
                "give a larger Out, or a DYNAMIC_UNBOUND one"
            )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Out({self.dtype.name}, {self.shape}, {self.dynamism.name})"


def call_out_variant(
    op: object, /, *args: Any, registry: Registry = default_registry, key: Array | None = None, **kwargs: Any
) -> Any:
    """Run an out-variant such as "aten._to_copy.out" by its functional op's kernel; a random op needs a `key`.

    Returns the `Out` that it filled, or a tuple of them. After an error, none has changed.
    """
    schema, functional = _schemas(op_name(op))
    arguments = schema.bind(args, kwargs)
    written = [arguments.pop(name) for name in schema.written]
    outs = jax.tree.leaves(written)
    if not outs or not all(isinstance(out, Out) for out in outs):
        raise InputError(f"{schema.op} writes to {', '.join(schema.written)}, which must be given as Out(dtype, shape)")
    if arguments.get("non_blocking"):
        raise UnsupportedError(f"{schema.op} has filled `out` when it returns; leave non_blocking False")
    if str(layout := arguments.get("memory_format")).removeprefix("torch.") not in ("None", "contiguous_format"):
        raise UnsupportedError(f"{schema.op} cannot fill `out` in {layout}; give contiguous_format or None")
    if "dtype" in functional.parameters and arguments.get("dtype") is None:
        arguments["dtype"] = outs[0].dtype
    with jax.enable_x64(True):
        results = jax.tree.leaves(_run(functional, arguments, registry, key))
        if len(results) != len(outs):
            raise InputError(f"{schema.op} gave {len(results)} results for {len(outs)} Outs; give one for each")
        for out, result in zip(outs, results):
            out.check_fits(result)
        for out, result in zip(outs, results):
            out.value = cast(result, out.dtype)
    return written[0] if len(written) == 1 else tuple(written)


def _schemas(op: str) -> tuple[Schema, Schema]:
    schema = find_schema(op)
    if schema and schema.written and all(schema.parameters[name].keyword_only for name in schema.written):
        if functional := functional_schema(schema):
            return schema, functional
        raise UnsupportedError(f"{op} has no functional op whose kernel could run it")
    raise InputError(f"{op} is not an out-variant; name an overload such as aten.add.out")


def _run(schema: Schema, given: dict[str, Any], registry: Registry, key: Array | None) -> Any:
    arguments = {name: jax.tree.map(_imported, value) for name, value in schema.bind(kwargs=given).items()}
    tensors = [x for x in jax.tree.leaves(list(arguments.values())) if isinstance(x, Array)]
    meta = [TensorMeta(x.dtype, tuple(range(x.ndim))) for x in tensors]
    if (kernel := registry.best(schema.op, meta)) is None:
        raise UnsupportedError(f"{schema.op} has no kernel for {KernelKey(meta)}; register one, and pass `registry`")
    ctx = Context(jax.default_backend(), effects=Effects(key, no_failure()))
    results = call_kernel(kernel, jax.device_get(arguments) if kernel.host else arguments, ctx)
    ctx.raise_failure(ctx.effects.failure)
    return results


def _imported(value: Any) -> Any:
    if isinstance(value, Out):
        return value.value
    if is_torch(value, "dtype"):
        return to_dtype(value)
    return jnp.asarray(to_numpy(value)) if is_torch(value) or isinstance(value, np.ndarray | np.generic) else value
