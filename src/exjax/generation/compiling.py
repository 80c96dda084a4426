"""From a generator's methods to machine code that writes over its cache. A cached start does not import this."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax.generation.model import is_encoder
from exjax.generation.sampling import best
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.outlining import Outliner
from exjax.lowering.target import Target
from exjax.passes.pipeline import run_passes
from exjax.runtime.execution.options import Options
from exjax.runtime.execution.tracing import lower, to_code
from exjax.runtime.execution.xla_flags import compiler_options
from exjax_ir.errors import UnsupportedError
from exjax_ir.program import InputKind, Program

Code = Callable[[Sequence[Any]], list[Array]]

_CLEARED_AT_ONCE = 32  # positions
_TWO_NUMBERS = jax.ShapeDtypeStruct((2,), np.int32)


def lower_methods(program: Program, target: Target) -> dict[str, Program]:
    target, methods = replace(target, folded={}), dict[str, Program]()
    for name in (program.name, *program.methods):
        if name == "forward" or is_encoder(name):
            attachments = program.attachments if name == "forward" else {}
            methods[name] = replace(run_passes(program.method(name), target), methods={}, attachments=attachments)
            if host := next(filter(target.needs_host, methods[name].graph.nodes), None):
                raise UnsupportedError(f"{host!r} needs values on the host, which a generator's step cannot have")
    return methods


def compile_step(method: Program, options: Options, own: Sequence[Any], source: Sequence[Any], size: int) -> Code:
    """Takes a row of numbers for each row of the cache, the cache, the source and the weights.

    The numbers are the first position, the source's length, the index of the wanted logits, and the tokens. One array
    is quicker to send than four. It gives the logits, the best tokens and the cache.
    """
    count = len(own) + len(source)

    def step(numbers: Array, *arrays: Array) -> list[Array]:
        numbers = numbers.astype(np.int64)
        inputs = [numbers[:, 3:], numbers[:, 0], numbers[0, 2:3], *arrays[:count], numbers[:, 1]]
        logits, *updated = _evaluate(method, options, inputs, arrays[count:])
        return [logits, best(logits), *updated]

    numbers = jax.ShapeDtypeStruct((own[0].shape[0], 3 + size), np.int32)
    return _compile(step, method, options, [numbers, *own, *source], range(1, 1 + len(own)))


def compile_encoder(method: Program, options: Options, source: Any, targets: Sequence[Any]) -> Code:
    """Takes a source, two numbers, the arrays that its keys and values are written to, and the weights.

    The numbers are the source's length, and the position up to which the arrays are to be cleared from there.
    """

    def encode(source: Array, numbers: Array, *arrays: Array) -> list[Array]:
        inputs = [x.astype(value.tensor.dtype) for x, value in zip([source, numbers[:1]], method.user_inputs.values())]
        results = _evaluate(method, options, inputs, arrays[len(targets) :])
        written = [lax.dynamic_update_slice(target, result, (0,) * 4) for target, result in zip(arrays, results)]
        return _cleared(written, numbers[0], numbers[1])

    return _compile(encode, method, options, [source, _TWO_NUMBERS, *targets], range(2, 2 + len(targets)))


def compile_clear(options: Options, own: Sequence[Any]) -> Code:
    """Takes the bounds of the positions to clear, and a row of the cache.

    It gives whether the position before them is finite, and the cache.
    """

    def clear(bounds: Array, *arrays: Array) -> list[Array]:
        cleared = _cleared(arrays, bounds[0], bounds[1])
        last = [lax.dynamic_index_in_dim(array, jnp.maximum(bounds[0] - 1, 0), 2).ravel() for array in cleared]
        return [jnp.isfinite(jnp.concatenate(last)).all(), *cleared]

    lowered = lower(clear, [*map(options.abstract, [_TWO_NUMBERS, *own])], options.device, range(1, 1 + len(own)))
    return to_code(lowered, {}, options.sharding)


def _cleared(arrays: Sequence[Array], start: Array, stop: Array) -> list[Array]:
    """With zeros from `start` to `stop` at least, at the cost of those positions."""
    length = arrays[0].shape[2]
    size = min(_CLEARED_AT_ONCE, length)

    def step(block: Array, arrays: list[Array]) -> list[Array]:
        at = jnp.minimum(start + block * size, length - size)
        is_kept = at + np.arange(size)[:, None] < start
        parts = [jnp.where(is_kept, lax.dynamic_slice_in_dim(array, at, size, 2), 0) for array in arrays]
        return [lax.dynamic_update_slice_in_dim(array, part, at, 2) for array, part in zip(arrays, parts)]

    count = jnp.minimum(stop, length) - start
    return lax.fori_loop(np.int32(0), -(-count // size), step, list(arrays))


def _evaluate(method: Program, options: Options, inputs: Sequence[Array], weights: Sequence[Array]) -> list[Array]:
    """No check of an index is made on the device, since the generator has made them all."""
    given, held = iter(inputs), iter(weights)
    arrays = [next(given if s.kind is InputKind.USER_INPUT else held) for s in method.graph_signature.input_specs]
    return Outliner(Evaluator(options.target, options.target.context()), method.graph).run(*arrays)


def _compile(
    function: Callable[..., list[Array]], method: Program, options: Options, arrays: list[Any], donated: range
) -> Code:
    specs = method.graph_signature.input_specs
    weights = [method.weights[spec.name] for spec in specs if spec.kind is not InputKind.USER_INPUT]
    lowered = lower(function, [*map(options.abstract, arrays + weights)], options.device, donated)
    return to_code(lowered, compiler_options(method.graph, options.target.platform), options.sharding)
