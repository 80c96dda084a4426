"""All that exjax uses of JAX's private names and undocumented fields, each with a way to do without it.

They make a call or a start quicker, but no result depends on them. Each is looked up when it is used. If JAX has
renamed it or changed its signature, there is a warning, and exjax goes on with the public API.

This module is in `exjax_kernels` because that is the lowest of the packages that use JAX.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding

from exjax_ir.errors import warn

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# The shape and dtype of an array.
Sizes = tuple[tuple[int, ...], np.dtype]
Call = Callable[[Sequence[Any]], list[jax.Array]]

_kept_for_good: list[Any] = []


def _or_else(
    fallback: Callable[..., Any], loss: str
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Calls `fallback` in place of a function whose private names are gone, or take other arguments."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            try:
                return function(*args, **kwargs)
            except (ImportError, AttributeError, TypeError) as error:
                _warn(loss, error)
            return fallback(*args, **kwargs)

        return guarded

    return decorate


def _warn(loss: str, error: Exception) -> None:
    cause = str(error).partition("\n")[0]
    warn(f"JAX {jax.__version__} has changed a private name ({cause}), so {loss}; a newer exjax may know this JAX")


# Settings


def _public_settings() -> dict[str, Any]:
    return {name: getattr(jax.config, name) for name in dir(jax.config) if name.startswith("jax_")}


@_or_else(_public_settings, "the cache is not used")
def settings() -> dict[str, Any]:
    """JAX's configuration by name, as this thread has it now."""
    return dict(jax.config.values)


def _public_setting(name: str, value: Any) -> Any:
    scoped = getattr(jax, name.removeprefix("jax_"), None)
    return scoped(value) if callable(scoped) else contextlib.nullcontext()


@_or_else(_public_setting, "only the settings that have a public context manager are kept for later shapes")
def _setting(name: str, value: Any) -> Any:
    from jax._src.config import config_states

    return config_states[name](value) if name in config_states else contextlib.nullcontext()


@contextlib.contextmanager
def using_settings(wanted: Mapping[str, Any]) -> Iterator[None]:
    """For this thread and this block. The few settings that JAX has only for the whole process stay as they are."""
    current = settings()
    with contextlib.ExitStack() as stack:
        for name, value in wanted.items():
            if current.get(name, value) != value:
                stack.enter_context(_setting(name, value))
        yield


@_or_else(lambda device: None, "the cache is not used")
def compiler_state(device: jax.Device) -> tuple[Any, ...] | None:
    """What the cache's key needs beside JAX's version and settings; `None` if that cannot be known."""
    xla = importlib.import_module("jaxlib._jax")
    # Code from the cache is called without a trial, so it must have been tried with these very signatures.
    called = xla.batched_device_put, xla.LoadedExecutable.execute_sharded, xla.ExecuteResults.consume_with_handlers
    signatures = [function.__doc__ for function in called]
    xla_flags = xla.CompileOptions().SerializeAsString()
    return signatures, sorted(jax.config.values), xla_flags, device.client.platform_version


# Arrays and executables


def _device_put(array: np.ndarray, sharding: Sharding) -> jax.Array:
    with jax.enable_x64(True):
        return jax.device_put(array, sharding)


@_or_else(_device_put, "arrays take longer to reach the device")
def adopt(array: np.ndarray, sharding: Sharding) -> jax.Array:
    """`jax.device_put` for one device, many times as quick. A CPU takes over memory that is aligned."""
    from jaxlib._jax import batched_device_put  # type: ignore[import-not-found]

    type = jax.core.ShapedArray(array.shape, array.dtype)
    return batched_device_put(type, sharding, [array], list(sharding.device_set), enable_x64=True)


class DirectCall:
    """XLA's code on one device, called past JAX's dispatch. Make one with `unwrap` or `deserialize`."""

    def __init__(self, loaded: Any, sharding: Sharding, operands: Sequence[Sizes], results: Sequence[Sizes]) -> None:
        from jax._src.interpreters.pxla import global_aval_to_result_handler
        from jaxlib._jax import ArrayImpl, HostBufferSemantics, batched_device_put

        self._loaded, self._execute = loaded, loaded.execute_sharded
        self._array_class, self._put, self._zero_copy = ArrayImpl, batched_device_put, HostBufferSemantics.ZERO_COPY
        self._sharding, self._devices = sharding, list(sharding.device_set)
        self._types = [jax.core.ShapedArray(*sizes) for sizes in operands]
        self._wrappers = [
            global_aval_to_result_handler(jax.core.ShapedArray(*sizes), sharding, True) for sizes in results
        ]

    def __call__(self, arrays: Sequence[Any]) -> list[jax.Array]:
        placed = [
            array
            if array.__class__ is self._array_class
            else self._put(type, self._sharding, [array], self._devices, enable_x64=True)
            for array, type in zip(arrays, self._types)
        ]
        return self._execute(placed).consume_with_handlers(self._wrappers)

    def bound(self, fixed: list[Any], places: Sequence[tuple[int, int]], like: Sequence[Any]) -> Call:
        """For inputs `like` these. `places` pairs an operand's index with an input's, and `fixed` has the others.

        A one-op call takes some ten microseconds, so each layer of Python and each look-up around it counts.
        """
        execute, wrappers = self._execute, self._wrappers
        put, sharding, devices, zero_copy = self._put, self._sharding, self._devices, self._zero_copy
        # An input that is on the host comes with its type.
        moves = [(at, index, like[index].__class__ is np.ndarray and self._types[at]) for at, index in places]
        reads_host = any(type for _, _, type in moves)

        def call(inputs: Sequence[Any]) -> list[jax.Array]:
            operands = fixed.copy()
            for at, index, type in moves:
                x = inputs[index]
                operands[at] = put(type, sharding, [x], devices, True, False, zero_copy, True) if type else x
            results = execute(operands).consume_with_handlers(wrappers)
            if reads_host:  # whose memory the caller is free to change once this returns
                for result in results:
                    result.block_until_ready()
            return results

        return call

    @_or_else(lambda self: None, "the cache keeps no machine code")
    def serialize(self) -> bytes | None:
        return self._loaded.client.serialize_executable(self._loaded)


def unwrap(
    compiled: jax.stages.Compiled, sharding: Sharding, operands: Sequence[Sizes], results: Sequence[Sizes]
) -> DirectCall | None:
    """The code of a function from `lower`; `None` if only JAX can call it."""
    if not _can_call_directly(sharding):
        return None
    return DirectCall(compiled.runtime_executable(), sharding, operands, results)


@_or_else(lambda *_: None, "machine code from the cache is compiled again")
def deserialize(
    data: bytes, sharding: Sharding, operands: Sequence[Sizes], results: Sequence[Sizes], uses_lapack: bool
) -> DirectCall | None:
    """For what this very JAX has serialized. That passed `_can_call_directly`, so a start need not wait for it."""
    from jaxlib._jax import DeviceList

    if uses_lapack:
        from jaxlib.lapack import prepare_lapack_call

        prepare_lapack_call("getrf_ffi", np.float32)  # JAX finds all the routines while it lowers a call
    device: Any = next(iter(sharding.device_set))
    loaded = device.client.deserialize_executable(data, DeviceList((device,)))
    return DirectCall(loaded, sharding, operands, results)


def lower(jitted: Any, abstract: Sequence[Any]) -> jax.stages.Lowered:
    """With all constants inside the code. JAX may otherwise make operands of them, which only its own call passes."""
    with jax.enable_x64(True), using_settings({"jax_embedded_constants_max_bytes": 2**62}):
        return jitted.lower(*abstract)


@functools.cache
def _can_call_directly(sharding: Sharding) -> bool:
    """Tries each way of calling on a small function, since a real call may have donated its inputs when it fails."""
    x = np.arange(512, dtype=np.int64) << 40
    abstract = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    compiled = lower(jax.jit(lambda given: [given + x]), [abstract]).compile()
    try:
        sizes = [(x.shape, x.dtype)]
        code = DirectCall(compiled.runtime_executable(), sharding, sizes, sizes)
        (twice,) = code([x])
        results = jax.device_get([*code([twice]), *code.bound([None], [(0, 0)], [x])([x])])
        if not np.array_equal(results, [3 * x, 2 * x]):
            raise ValueError("a direct call gives a wrong result")
    except Exception as error:  # the inputs are known to be good, so any failure is a change in JAX
        _warn("calls take some microseconds longer, and the cache keeps no machine code", error)
        return False
    return True


# The context of a lowering rule


@_or_else(lambda ctx: False, "an export of native kernels is refused by JAX and not by exjax")
def is_export(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


@_or_else(lambda ctx: False, "training uses XLA's kernels and not the native ones")
def runs_here_on_one_cpu(ctx: Any) -> bool:
    """Whether the code is neither exported, nor split between devices, nor for another platform."""
    module = ctx.module_context
    is_alone = getattr(module.axis_context, "num_devices", 0) == 1
    return is_alone and not module.lowering_parameters.for_export and tuple(module.platforms) == ("cpu",)


@_or_else(lambda primitive: None, "attention does not use cuDNN")
def lower_with_devices(primitive: Any) -> None:
    """Has JAX tell the primitive's lowering rule the devices, which `custom_partitioning` needs."""
    from jax._src.dispatch import prim_requires_devices_during_lowering

    prim_requires_devices_during_lowering.add(primitive)


@_or_else(lambda ctx: False, "attention does not use cuDNN")
def runs_here_on_cuda(ctx: Any) -> bool:
    """Whether the code is neither exported nor for another platform, and `custom_partitioning` can be lowered in it."""
    module, axes = ctx.module_context, ctx.module_context.axis_context
    if module.lowering_parameters.for_export or tuple(module.platforms) != ("cuda",):
        return False
    if hasattr(axes, "manual_axes"):
        return set(axes.manual_axes) == set(axes.mesh.axis_names)
    devices = axes.device_assignment or ()
    return len(devices) == 1 or (len(devices) > 1 and axes.abstract_mesh is not None)


@_or_else(lambda: 0, "attention does not use cuDNN")
def cudnn_version() -> int:
    """91002 for 9.10.2, and 0 without cuDNN."""
    from jax._src.cudnn.fused_attention_stablehlo import check_cudnn_version

    try:
        return check_cudnn_version()
    except RuntimeError:
        return 0


@_or_else(lambda ctx, item: _kept_for_good.append(item), "native kernels stay loaded until the process ends")
def keep_alive(ctx: Any, item: Any) -> None:
    """Hold `item` for as long as the lowering, and what is compiled from it."""
    ctx.module_context.add_keepalive(item)


@_or_else(lambda ctx: ctx, "JAX may refuse to export 64-bit ops with symbolic sizes while x64 is off")
def with_int64_sizes(ctx: Any) -> Any:
    """In an export, every function takes the symbolic sizes and the platform's number, as the mode's integers."""
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import stablehlo

    if not ctx.dim_var_values:
        return ctx
    int64 = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
    sizes = [stablehlo.convert(int64, size) for size in ctx.dim_var_values]
    module = ctx.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
    return ctx.replace(module_context=module, dim_var_values=sizes)
