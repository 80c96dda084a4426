"""A lowered program as a pure function of its weights and arguments."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from exjax._support.weights import owned
from exjax.lowering.concrete import ConcreteEvaluator, read_on_host
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.failures import show_failure, visible_outputs
from exjax.lowering.target import Target
from exjax.lowering.widths import has_x64
from exjax.lowering.x64 import is_traced
from exjax.runtime.calling import randomness
from exjax.runtime.calling.inputs import InputChecker, checked
from exjax.runtime.calling.narrowing import Narrowing
from exjax.runtime.calling.structure import Binder, leaf_names, unflatten
from exjax.runtime.sharding.fsdp import keeping_batches_split, with_tables_gathered
from exjax.runtime.sharding.traced import OnMesh
from exjax_ir.arrays import is_torch, to_dtype, to_numpy
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.graph import SCAN, Graph, Value
from exjax_ir.layout import convert
from exjax_ir.program import InputKind, OutputKind, OutputSpec, Program
from exjax_ir.types import TensorType, Type
from exjax_kernels.context import Context, Effects, no_failure
from exjax_kernels.dtypes import FLOATS, canonical, is_inexact

Arrays = dict[str, Any]


class PureFunction:
    """Reads the weights named in `params` and `state` from a call's dicts, and keeps copies of the others.

    Weights come as PyTorch holds them, except that a target which does not train has `params` in their kernels' forms.
    Those in `exact` must keep their 64 bits even with x64 off.
    """

    def __init__(
        self, lowered: Program, target: Target, params: Collection[str], state: Collection[str], exact: Collection[str]
    ) -> None:
        self._sources = dict.fromkeys(params, "params") | dict.fromkeys(state, "state")
        self._constants = {name: owned(w) for name, w in lowered.weights.items() if name not in self._sources}
        self._in_own_layout = {*self._constants, *(() if target.is_trainable else params)}
        self._program = Program(lowered.graph, lowered.graph_signature, {}, lowered.call, lowered.constraints)
        self._target, self._bind, self._check = target, Binder(self._program), InputChecker(self._program)
        self.draws = randomness.draws(lowered.graph)
        self._written = [_name_in_state(spec, state) for spec in lowered.graph_signature.output_specs]
        scanned = _only_scanned(lowered.graph)
        self._narrowing = Narrowing(self._program, exact, self._constants)
        self._scanned = {name for name, value in lowered.weight_inputs.items() if value in scanned}
        self._has_host_ops = any(map(target.needs_host, lowered.graph.nodes))
        self._read_on_host = read_on_host(lowered.graph, target) if self._has_host_ops else set()
        self.inputs_on_host = {name for name, v in lowered.inputs(*InputKind).items() if v in self._read_on_host}
        self._on_mesh = OnMesh(self._run, self._program, target.shardings, self._read_on_host)

    def __call__(
        self, params: Mapping[str, Any], state: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Arrays]:
        if self._target.dtype == np.float64 and not has_x64():
            raise UnsupportedError("dtype=float64 needs JAX's 64-bit mode; turn on jax_enable_x64")
        # Under jit, even the cast of a concrete array would make a tracer of it.
        with jax.ensure_compile_time_eval() if self._has_host_ops else contextlib.nullcontext():
            inputs = self._inputs({"params": params, "state": state}, self._bind(args, kwargs))
        inputs = self._narrowing.inputs(inputs, self._input_names())
        if not self._target.is_trainable:
            inputs = [_no_gradient(x) if isinstance(x, jax.core.Tracer) else x for x in inputs]
        outputs, key = self._on_mesh(inputs, _key(state) if self.draws else None)
        written = {name: output for name, output in zip(self._written, outputs) if name}
        for name in self._program.mutated(OutputKind.BUFFER_MUTATION) if self._target.dtype is not None else ():
            written[name] = written[name].astype(canonical(to_dtype(state[name].dtype)))
        result = unflatten(self._program.call.result, (out for name, out in zip(self._written, outputs) if not name))
        return result, {**state, **written, **({randomness.KEY: key} if self.draws else {})}

    def _inputs(self, dicts: Mapping[str, Any], leaves: Sequence[Any]) -> list[Any]:
        types = (value.type for value in self._program.user_inputs.values())
        arguments = iter(self._check(list(map(self._widened, leaves, types))))

        def weight(name: str, type: TensorType) -> Any:
            source = self._sources.get(name)
            array = entry(dicts[source], name, source) if source else self._constants[name]
            if name in self._scanned and isinstance(array, jax.Array) and self._takes_for(array, type):
                type = type.with_dtype(array.dtype)  # the scan's body casts each slice
            array = self._widened(array, type) if source else array
            if name in self._in_own_layout:
                return checked(name, type.with_shape(type.array_shape), array)
            return convert(checked(name, type, array), (), type.layout)

        return [
            _in_own_layout(next(arguments), value)
            if spec.kind is InputKind.USER_INPUT
            else weight(spec.name, value.tensor)
            for spec, value in zip(self._program.graph_signature.input_specs, self._program.graph.inputs)
        ]

    def _widened(self, array: Any, type: Type) -> Any:
        if isinstance(type, TensorType) and self._takes_for(array, type):
            return (to_numpy(array) if is_torch(array) else array).astype(type.dtype)
        return array

    def _takes_for(self, array: Any, type: TensorType) -> bool:
        """With `dtype=`, any float will do for another."""
        if self._target.dtype is None or not hasattr(array, "dtype"):
            return False
        return type.dtype.kind == "c" or (type.dtype in FLOATS and to_dtype(array.dtype) in FLOATS)

    def _run(self, inputs: Sequence[Any], key: Any) -> tuple[list[Any], Any]:
        ctx, graph = self._target.context(Effects(key, no_failure())), self._program.graph
        ctx.can_raise = not is_traced(inputs)
        if self._target.shardings and self._target.is_trainable:
            inputs = with_tables_gathered(self._target.shardings, self._program, inputs)
        evaluator = Evaluator(self._target, ctx, keeping_batches_split(self._target.shardings, self._program, inputs))
        if self._has_host_ops:
            evaluator = ConcreteEvaluator(self._target, ctx, self._read_on_host, zip(self._input_names(), inputs))
        outputs = [in_torch_order(*pair) for pair in zip(evaluator.run(graph, *inputs), graph.outputs)]
        self._raise_failure(ctx)
        outputs = [_as_jax(output) for output in self._narrowing.outputs(outputs, inputs, ctx)]
        return show_failure(self._program, outputs, ctx), ctx.effects.key

    def _raise_failure(self, ctx: Context) -> None:
        """NaN shows a failed check in floats. For other results the call raises, unless it is being traced."""
        dtypes = visible_outputs(self._program).values()
        if not ctx.checks or (dtypes and all(map(is_inexact, dtypes))):
            return
        if ctx.can_raise:
            ctx.raise_failure(ctx.effects.failure)
        elif all(dtype == np.bool_ for dtype in dtypes):  # no bool looks wrong, so the compiled code has to raise
            failure: Any = ctx.effects.failure
            jax.lax.cond(failure[0] != 0, lambda: jax.debug.callback(_raiser(ctx), failure), lambda: None)

    def _input_names(self) -> list[str]:
        arguments = leaf_names(self._program.call.arguments)
        return [
            f"the argument `{next(arguments)}`" if spec.kind is InputKind.USER_INPUT else f"the weight `{spec.name}`"
            for spec in self._program.graph_signature.input_specs
        ]


def without_values(program: Program, names: Collection[str]) -> Program:
    """A program that can outlive its file. The weights in `names` keep only their types, and take no memory."""

    def kept(name: str, weight: Any) -> np.ndarray:
        return np.broadcast_to(np.zeros((), weight.dtype), weight.shape) if name in names else owned(weight)

    return replace(program, weights={name: kept(name, weight) for name, weight in program.weights.items()}, methods={})


def _only_scanned(graph: Graph) -> set[Value]:
    """The stacks of floats that nothing reads but a scan, one slice at a time."""
    scans = [node.args for node in graph.nodes if node.op == SCAN]
    stacks = [value for args in scans for value in args["operands"][args["carried"] :][: args["stacked"]]]
    users = graph.users() if stacks else {}
    return {value for value in stacks if value.tensor.is_floating and len(users[value]) == stacks.count(value)}


def in_torch_order(array: Any, value: Any) -> Any:
    type = getattr(value, "type", None)
    return convert(array, type.layout, (), type.shape) if isinstance(type, TensorType) else array


def entry(source: Any, name: str, which: str) -> Any:
    if not isinstance(source, Mapping) or name not in source:
        raise InputError(f"{which} has no entry {name!r}; the call is apply(params, state, *args), with to_jax's dicts")
    return source[name]


@jax.custom_jvp
def _no_gradient(array: jax.Array) -> jax.Array:
    return array


@_no_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise UnsupportedError("a function from to_jax(trainable=False) has no gradient; leave trainable=True")


def _in_own_layout(array: Any, value: Value) -> Any:
    return convert(array, (), value.type.layout) if isinstance(value.type, TensorType) else array


def _name_in_state(spec: OutputSpec, state: Collection[str]) -> str | None:
    """A mutated input must not take the place of a buffer that has the same name."""
    clashes = spec.kind is OutputKind.USER_INPUT_MUTATION and spec.target in {*state, randomness.KEY}
    return f"{spec.target} (input)" if clashes else spec.target


def _raiser(ctx: Context) -> Callable[[Any], None]:
    """It outlives the trace, so it holds the checks but no tracer. The value at fault is not known."""
    return Context(checks=[(message.replace("{}", "?"), node) for message, node in ctx.checks]).raise_failure


def _key(state: Any) -> Any:
    key = randomness.key_data(entry(state, randomness.KEY, "state"))
    return checked(randomness.KEY, randomness.KEY_TYPE, key)


def _as_jax(output: Any) -> Any:
    return jax.numpy.array(output) if hasattr(output, "shape") and not isinstance(output, jax.Array) else output
