"""One JAX primitive for every layer whose fast code JAX cannot transform, such as a native kernel or cuDNN's.

It means what a plain JAX function does. The fast code serves its value and its gradient, where it can run. Everything
else is derived from the plain function: forward mode, higher derivatives, `vmap`, export and other platforms.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from exjax_kernels import jax_private
from exjax_kernels.settings import standard_settings

Chosen = tuple[int, ...]
Wanted = Sequence[bool]
Gradients = Sequence[Array | None]


@dataclass(frozen=True)
class FastLayer:
    """A frozen dataclass of options. Any of its inputs may be None.

    `plain` and `forward` take the inputs. `backward(wanted, gradient, *inputs, *saved)` gives a gradient for each
    input; or None, where that is not wanted or is left to `plain`.

    Under a gradient, a layer that `saves` so many arrays runs `saving` in place of `forward`, or `saving_plainly` in
    place of `plain`. These give the arrays, of which the first is the result.
    """

    saves: ClassVar[int] = 0

    plain: ClassVar[Callable[..., Array]]
    forward: ClassVar[Callable[..., Array]]
    backward: ClassVar[Callable[..., Gradients]]
    saving: ClassVar[Callable[..., Sequence[Array]]]
    saving_plainly: ClassVar[Callable[..., Sequence[Array]]]

    def takes(self, arrays: Sequence[Array]) -> bool:
        """Whether the fast code may serve arrays of these types."""
        raise NotImplementedError

    def runs_in(self, lowering: Any) -> bool:
        """Whether it can run on what the program is lowered for. `lowering` is the context of a lowering rule."""
        raise NotImplementedError

    def __call__(self, *inputs: Any) -> Array:
        arrays = [array for array in inputs if array is not None]
        if not self.takes(arrays):
            return self.plain(*inputs)
        present = tuple(array is not None for array in inputs)
        return _primitive.bind(*arrays, function=_Value(self, present))[0]


@dataclass(frozen=True)
class _Function:
    """Its operands are the layer's inputs that are `present`, and then its own."""

    layer: FastLayer
    present: tuple[bool, ...]

    def plain(self, *operands: Array) -> Sequence[Array]:
        raise NotImplementedError

    def fast(self, *operands: Array) -> Sequence[Array]:
        return self.plain(*operands)

    def _inputs(self, operands: Sequence[Array]) -> list[Array | None]:
        arrays = iter(operands)
        return [next(arrays) if is_present else None for is_present in self.present]

    def _of(self, chosen: Chosen, operands: Sequence[Array]) -> tuple[Callable[..., Array], list[Array]]:
        return _partial(lambda *arrays: self.layer.plain(*self._inputs(arrays)), chosen, operands)


@dataclass(frozen=True)
class _Value(_Function):
    def plain(self, *operands: Array) -> Sequence[Array]:
        return [self.layer.plain(*self._inputs(operands))]

    def fast(self, *operands: Array) -> Sequence[Array]:
        return [self.layer.forward(*self._inputs(operands))]


@dataclass(frozen=True)
class _Saved(_Function):
    def plain(self, *operands: Array) -> Sequence[Array]:
        return self.layer.saving_plainly(*self._inputs(operands))

    def fast(self, *operands: Array) -> Sequence[Array]:
        return self.layer.saving(*self._inputs(operands))


@dataclass(frozen=True)
class _Tangent(_Function):
    """Its own operands are the saved arrays and the tangents of the `chosen` inputs. Reverse mode transposes it."""

    chosen: Chosen

    def plain(self, *operands: Array) -> Sequence[Array]:
        return [jax.jvp(*self._of(self.chosen, operands), list(operands[-len(self.chosen) :]))[1]]


@dataclass(frozen=True)
class _Gradients(_Function):
    """Its own operands are the saved arrays and the gradient of the layer's result."""

    chosen: Chosen

    def plain(self, *operands: Array) -> Sequence[Array]:
        function, inputs = self._of(self.chosen, operands)
        return jax.vjp(function, *inputs)[1](operands[-1])

    def fast(self, *operands: Array) -> Sequence[Array]:
        places = [place for place, is_present in enumerate(self.present) if is_present]
        wanted = [place in [places[index] for index in self.chosen] for place in range(len(self.present))]
        *saved, gradient = operands[len(places) :]
        gradients = self.layer.backward(wanted, gradient, *self._inputs(operands), *saved)
        found = [gradient for gradient, is_wanted in zip(gradients, wanted) if is_wanted and gradient is not None]
        return found if len(found) == len(self.chosen) else self.plain(*operands)


def _partial(function: Callable[..., Any], chosen: Chosen, operands: Sequence[Any]) -> tuple[Callable[..., Any], list]:
    """A function of the chosen operands alone, and those."""

    def of_chosen(*arrays: Array) -> Any:
        given = dict(zip(chosen, arrays))
        with standard_settings():
            return function(*(given.get(index, operand) for index, operand in enumerate(operands)))

    return of_chosen, [operands[index] for index in chosen]


_primitive = Primitive("exjax_fast")
_primitive.multiple_results = True
_compiled = jax.jit(_primitive.bind, static_argnames="function")


@_primitive.def_impl
def _run(*operands: Array, function: _Function) -> Sequence[Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, function=function)


@_primitive.def_abstract_eval
def _result_types(*operands: Any, function: _Function) -> Sequence[Any]:
    if isinstance(function, _Gradients):
        return [operands[index].update(weak_type=False) for index in function.chosen]
    value = _Value(function.layer, function.present) if isinstance(function, _Tangent) else function
    return _value_types(value, operands[: sum(function.present)])


@functools.lru_cache(maxsize=1024)
def _value_types(function: _Function, operands: tuple[Any, ...]) -> Sequence[Any]:
    with standard_settings():
        return jax.make_jaxpr(function.plain)(*operands).out_avals


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, function: _Function) -> tuple[Any, Any]:
    chosen = tuple(index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    tangents = [tangents[index] for index in chosen]
    if isinstance(function, _Tangent | _Gradients):
        return jax.jvp(*_partial(function.plain, chosen, operands), tangents)
    layer, present = function.layer, function.present
    results = _primitive.bind(*operands, function=_Saved(layer, present) if layer.saves else function)
    saved = results[: layer.saves]
    [tangent] = _primitive.bind(*operands, *saved, *tangents, function=_Tangent(layer, present, chosen))
    if isinstance(function, _Value):
        return results[:1], [tangent]
    return results, [tangent, *(ad.Zero(jax.typeof(array).to_tangent_aval()) for array in results[1:])]


def _transpose(gradients: Sequence[Any], *operands: Any, function: _Function) -> list[Any]:
    linear = tuple(index for index, operand in enumerate(operands) if ad.is_undefined_primal(operand))
    count, gradients = sum(function.present) + function.layer.saves, list(map(ad.instantiate_zeros, gradients))
    if isinstance(function, _Tangent) and min(linear) >= count:
        chosen = tuple(function.chosen[index - count] for index in linear)
        backward = _Gradients(function.layer, function.present, chosen)
        results = _primitive.bind(*operands[:count], *gradients, function=backward)
    else:
        plain, unknown = _partial(lambda *arrays: list(function.plain(*arrays)), linear, operands)
        results = jax.vjp(plain, *(np.zeros(x.aval.shape, x.aval.dtype) for x in unknown))[1](gradients)
    return [dict(zip(linear, results)).get(index) for index in range(len(operands))]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, function: _Function) -> tuple[Any, list[int]]:
    with standard_settings():
        results = jax.vmap(function.plain, tuple(axes))(*operands)
    return results, [0] * len(results)


def _lower(ctx: Any, *operands: Any, function: _Function) -> Any:
    chosen = function.fast if function.layer.runs_in(ctx) else function.plain
    with standard_settings():
        return mlir.lower_fun(chosen, multiple_results=True)(ctx, *operands)


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)
jax_private.lower_with_devices(_primitive)
