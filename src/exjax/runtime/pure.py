"""`exjax.to_jax`: a program as a pure function of its parameters and state."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from exjax._support.deferred import as_type
from exjax._support.weights import owned, place
from exjax.frontends.custom_ops import check_writes
from exjax.lowering.target import Target
from exjax.lowering.widths import is_wide
from exjax.passes.defaults import fill_inputs
from exjax.passes.pipeline import run_passes
from exjax.passes.rewrite import constant_weights
from exjax.runtime.calling import randomness
from exjax.runtime.calling.narrowing import held_weight, wide_weights
from exjax.runtime.calling.structure import left_out
from exjax.runtime.pure_function import Arrays, PureFunction, entry, in_torch_order, without_values
from exjax.runtime.pure_options import Remat, as_it_runs, pure_target
from exjax.runtime.sharding.meshes import lower_split
from exjax.runtime.sharding.rules import Rules
from exjax_ir.arrays import to_dtype
from exjax_ir.graph import Value
from exjax_ir.program import SHARED_KINDS, InputKind, InputSpec, Program, with_methods
from exjax_ir.types import TensorType
from exjax_kernels.dtypes import FLOATS, canonical, compute_type
from exjax_kernels.registry import Registry


def to_jax(
    program: Program,
    *,
    precision: str = "highest",
    registry: Registry | None = None,
    platform: str | None = None,
    trainable: bool = True,
    native: bool = True,
    dtype: Any = None,
    remat: Remat = False,
    scan: bool = False,
    forward_derivative: bool = False,
    mesh: jax.sharding.Mesh | None = None,
    rules: Rules | None = None,
) -> tuple[Callable[..., tuple[Any, Arrays]], Arrays, Arrays]:
    """Returns `apply, params, state`, for `out, state = apply(params, state, *args, **kwargs)`.

    `params` and `state` hold the parameters and the buffers as PyTorch does, by its names. A parameter without
    `requires_grad` gets no gradient. The new value of an input that the program mutates is added to the returned state.
    Kernels are chosen for `platform`, by default JAX's own, and `native` is `compile`'s.

    `dtype` is the floating type to compute in; norms, softmax and losses use float32 at least. With `remat`, a gradient
    computes modules again in place of keeping their values: the repeated blocks if it is true, or those it matches.
    A policy of `jax.checkpoint` stands for the repeated blocks, and says what to keep of them all the same.

    With `scan`, repeated blocks run as one `lax.scan`, and their weights lie in stacks such as `layers.0:12.weight`.

    A gradient through a hook or a custom backward that the program has lost is refused. With `forward_derivative`,
    it is the derivative of the forward's ops there, which is not PyTorch's gradient.

    On a `mesh`, the weights are split as `rules` say, and `apply` splits a batch, both as in `compile`.

    With `trainable=False` the program is folded, fused and packed as `compile` runs it, and has no gradient. `params`
    then holds every weight that is never written, in its kernel's own form, and `state` the others.
    """
    target = pure_target(
        program, precision, registry, platform, trainable, native, dtype, remat, forward_derivative, mesh, rules
    )
    program, target = as_it_runs(program, target, scan)
    function: PureFunction | Differentiable
    if trainable:
        function = Differentiable(program, target)
        params, state = (_master_weights(program, kind, target) for kind in SHARED_KINDS)
    else:
        check_writes(program, target)
        if target.shardings:
            lowered, shardings = lower_split(program, target, target.shardings)
            target = replace(target, shardings=shardings)
        else:
            lowered = run_passes(program, target)
        params, state = _prepared(lowered, target)
        function = PureFunction(lowered, target, params, state, wide_weights(lowered))
    if function.draws:
        state[randomness.KEY] = _placed(randomness.initial_key(), randomness.KEY, target)
    frozen, written = (_frozen_parameters(program), _written_parameters(program)) if trainable else (set(), set())
    for name in written:
        params[name], state[f"{name} (seen)"] = state[name].copy(), state[name].copy()

    def apply(params: Mapping[str, Any], state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Arrays]:
        for name in written:
            state = _with_steps(name, params, state)
        stopped = {name: without_gradient(entry(params, name, "params")) for name in frozen}
        return function({**params, **stopped} if stopped else params, state, args, kwargs)

    return apply, params, state


def _with_steps(name: str, params: Mapping[str, Any], state: Mapping[str, Any]) -> Arrays:
    """A parameter that the model writes is state too. What an optimizer has changed since the last call is added."""
    now, seen = entry(params, name, "params"), entry(state, f"{name} (seen)", "state")
    return {**state, name: entry(state, name, "state") + (now - seen), f"{name} (seen)": without_gradient(now) + 0}


class Differentiable:
    """A program that keeps its weights as PyTorch holds them. Without a `dtype`, it computes in that of a call's."""

    def __init__(self, program: Program, target: Target) -> None:
        check_writes(program, target)
        params, state = program.inputs(InputKind.PARAMETER), program.inputs(InputKind.BUFFER)
        methods = map(program.method, (program.name, *program.call.overloads))
        first, *overloads = (without_values(method, params | state) for method in methods)
        self._skeleton = skeleton = with_methods(first, overloads)
        # An optimizer narrows the parameters that it changes, and those are then the user's values.
        exact = wide_weights(program) - set(params)

        @functools.cache
        def lowered(method: str, dtype: np.dtype | None, *fills: tuple[Value, int]) -> PureFunction:
            typed, filled = replace(target, dtype=dtype), fill_inputs(skeleton.method(method), dict(fills))
            return PureFunction(run_passes(filled, typed), typed, params, state, exact)

        self._lowered, self._dtype = lowered, target.dtype
        self._floats = {name: value.tensor.dtype for name, value in params.items() if value.tensor.dtype in FLOATS}
        own = lowered(program.name, target.dtype)
        self.draws, self.inputs_on_host = own.draws, own.inputs_on_host

    def __call__(
        self, params: Mapping[str, Any], state: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Arrays]:
        method, args, kwargs = self._skeleton.overload(tuple(args), kwargs)
        dtype = self._dtype_of(params) if self._dtype is None else self._dtype
        fills = left_out(self._skeleton.method(method), args, kwargs)
        return self._lowered(method, dtype, *fills.items())(params, state, args, kwargs)

    def _dtype_of(self, params: Any) -> np.dtype | None:
        """What the parameters promote to, if any has been cast to another float."""
        own = {name: canonical(dtype) for name, dtype in self._floats.items()}
        arrays = [params[name] for name in own if name in params] if isinstance(params, Mapping) else []
        given = [canonical(to_dtype(array.dtype)) for array in arrays if hasattr(array, "dtype")]
        if len(given) < len(own) or given == list(own.values()) or not set(given) <= set(FLOATS):
            return None
        return given[0] if len(set(given)) == 1 else np.dtype(np.float64 if np.float64 in given else np.float32)


def _frozen_parameters(program: Program) -> set[str]:
    return {s.name for s in program.graph_signature.input_specs if s.kind is InputKind.PARAMETER and not s.trainable}


def _written_parameters(program: Program) -> set[str]:
    return {spec.name for spec in program.graph_signature.input_specs if spec.was_parameter and spec.trainable}


def without_gradient(array: Any) -> Any:
    return jax.lax.stop_gradient(array) if isinstance(array, jax.core.Tracer) else array


def master_weight(program: Program, spec: InputSpec, value: Value, target: Target) -> jax.Array:
    """With a `dtype`, a parameter that trains is float32 at least, or small steps would be lost."""
    array = in_torch_order(_unread(program, spec.name, value), value)
    if target.dtype is not None and array.dtype in FLOATS:
        trains = spec.trainable and spec.kind is InputKind.PARAMETER
        array = as_type(array, canonical(compute_type(array.dtype) if trains else array.dtype))
    return _placed(array, spec.name, target)


def _unread(program: Program, name: str, value: Value) -> Any:
    """The weight in its value's dtype, for each device to read its shard. One of 64 bits is read, to see if 32 do."""
    dtype = value.tensor.dtype
    return held_weight(program, name, dtype) if is_wide(value.type) else as_type(program.weights[name], dtype)


def _master_weights(program: Program, kind: InputKind, target: Target) -> Arrays:
    pairs = zip(program.graph_signature.input_specs, program.graph.inputs)
    return {spec.name: master_weight(program, spec, value, target) for spec, value in pairs if spec.kind is kind}


def _placed(array: Any, name: str, target: Target, type: TensorType | None = None) -> jax.Array:
    """With a `type`, the array is in its layout."""
    with jax.enable_x64(True):  # or a weight that needs its 64 bits would be narrowed
        return place(array, target.shardings.of(name, type)) if target.shardings else jax.device_put(owned(array))


def _prepared(lowered: Program, target: Target) -> tuple[Arrays, Arrays]:
    """The weights that are never written, as their kernels take them; and the others, as PyTorch holds them."""
    constant = constant_weights(lowered)
    params, state = {}, {}
    for name, value in lowered.weight_inputs.items():
        if value not in constant:
            state[name] = _placed(in_torch_order(_unread(lowered, name, value), value), name, target)
        elif isinstance(constant[value], jax.Array) and not is_wide(value.type) and not target.shardings:
            params[name] = constant[value]
        else:
            params[name] = _placed(_unread(lowered, name, value), name, target, value.tensor)
    return params, state
