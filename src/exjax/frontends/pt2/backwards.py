"""`torch.export` drops the backward of a custom `autograd.Function`. Here it is traced too, between markers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch.autograd.function import Function, FunctionCtx, _SingleLevelFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from exjax.frontends.pt2.grad_modes import recording_grad_modes
from exjax.frontends.pt2.transforms import MARKERS
from exjax_ir.errors import ExjaxError, warn
from exjax_ir.program import Program


def keeping_backwards(convert: Callable[[], Program]) -> Program:
    """`convert` exports a model and imports it. If a backward makes it fail, it is run again without that one."""
    lost: dict[type, str] = {}
    while True:
        tracer = _Tracer(lost)
        try:
            with tracer.installed(), recording_grad_modes():
                program = convert()
            break
        except ExjaxError as error:
            if not tracer.traced:
                raise
            suspects = tracer.failed or [cls for cls in tracer.traced if f" {cls.__qualname__} " in str(error)]
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            lost |= dict.fromkeys(suspects or tracer.traced, cause[:200])
    for cls, cause in lost.items():
        _warn(
            f"the backward of {cls.__qualname__} cannot be traced, so gradients will be those of its forward: {cause}"
        )
    for cls in tracer.in_bodies:
        _warn(f"the backward of {cls.__qualname__} cannot be traced in a branch or a loop, and its gradient is lost")
    if tracer.has_hooks:
        _warn("the model's gradient hooks are not exported; write an autograd.Function for one that changes a gradient")
    return program


def _warn(message: str) -> None:
    warn(message)


class _Context(FunctionCtx):
    """Every input needs a gradient, since JAX may be asked for any."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors = non_differentiable = ()

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_is_differentiable, args))


class _Tracer:
    def __init__(self, lost: dict[type, str]) -> None:
        self.lost, self.has_hooks, self.was_enabled = lost, False, torch.is_grad_enabled()
        self.traced: list[type] = []
        self.failed: list[type] = []
        self.in_bodies: dict[type, None] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """`Function.apply` calls on to its base class, also where the model has bound it to a name."""
        register_hook, call_apply = torch.Tensor.register_hook, AutogradFunctionVariable.call_apply

        def note_in_body(function: Any, *args: Any) -> Any:
            """Dynamo traces the bodies of control flow, and makes no call of `apply`."""
            self.in_bodies[function.fn_cls] = None
            return call_apply(function, *args)

        def note_hook(tensor: Any, hook: Any) -> Any:
            self.has_hooks = True
            return register_hook(tensor, hook)

        apply = classmethod(lambda cls, *args, **kwargs: self._apply(cls, args, kwargs))
        with (
            mock.patch.object(_SingleLevelFunction, "apply", apply),
            mock.patch.object(torch.Tensor, "register_hook", note_hook),
            mock.patch.object(AutogradFunctionVariable, "call_apply", note_in_body),
        ):
            yield

    def _apply(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plain, is_enabled = super(_SingleLevelFunction, cls).apply, torch.is_grad_enabled()  # type: ignore[misc]
        if get_proxy_mode() is None or cls.__module__.startswith("torch._"):
            return plain(*args, **kwargs)
        if cls.__module__ == "torch.utils.checkpoint":
            return args[0](*args[2:])
        is_hook = cls.__name__ == "BackwardHookFunction"
        self.has_hooks |= is_hook
        is_wanted = (is_enabled or not self.was_enabled) and any(map(_is_differentiable, args))
        has_backward = (cls.backward, cls.vjp) != (Function.backward, Function.vjp)
        if self.failed or cls in self.lost or is_hook or not (is_wanted and has_backward):
            results = plain(*args, **kwargs)
            # The export has not seen `apply` switch gradients off and on, so it takes a `no_grad` in there to last.
            torch._C._set_grad_enabled(is_enabled)
            return results
        self.traced.append(cls)
        self.failed = [cls]  # until it has come through
        results = _trace(cls, args, kwargs, len(self.traced))
        self.failed = []
        return results


def _trace(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any], key: int) -> Any:
    ctx = _Context(args)
    with torch.no_grad():
        if cls.setup_context is _SingleLevelFunction.setup_context:
            result = cls.forward(ctx, *args, **kwargs)
        else:
            cls.setup_context(ctx, args, result := cls.forward(*args, **kwargs))
    results = list(result) if isinstance(result, tuple) else [result]
    places = [i for i, y in enumerate(results) if _is_differentiable(y) and not _is_in(y, ctx.non_differentiable)]
    if not places:
        return result
    outputs = [results[place] for place in places]
    stand_ins = _begin(outputs, key)
    saved_as = dict(zip(map(id, outputs), stand_ins))
    cotangents = dict(zip(places, stand_ins[len(places) :]))
    # Copies, since a backward may write to what it has saved.
    saved = [saved_as.get(id(x), x) for x in ctx.to_save]
    ctx.saved_tensors = ctx.saved_variables = tuple(x if x is None else x.clone() for x in saved)
    given = [cotangents.get(i, torch.zeros_like(y) if torch.is_tensor(y) else None) for i, y in enumerate(results)]
    with mock.patch.object(torch.autograd, "backward", side_effect=RuntimeError("it calls backward() itself")):
        gradients = (cls.vjp if cls.backward is Function.backward else cls.backward)(ctx, *given)
    pairs = zip(args, gradients if isinstance(gradients, tuple) else [gradients])
    found = [(x, _fitted(gradient, x)) for x, gradient in pairs if _is_differentiable(x) and gradient is not None]
    attached = _end(outputs, [x for x, _ in found], [gradient for _, gradient in found], key, cls.__qualname__)
    for place, old, new in zip(places, outputs, attached):
        results[place] = old.copy_(new) if _is_in(old, ctx.dirty_tensors) else new
    return tuple(results) if isinstance(result, tuple) else results[0]


def _fitted(gradient: Any, x: Any) -> Any:
    """As autograd makes it: summed over the dims in which `x` was broadcast."""
    gradient = gradient.real if gradient.is_complex() and not x.is_complex() else gradient
    return gradient.sum_to_size(x.shape).to(x.dtype)


def _is_differentiable(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


def _is_in(x: Any, tensors: Sequence[Any]) -> bool:
    return any(x is tensor for tensor in tensors)


def _only_traced(*args: Any) -> Any:
    raise NotImplementedError


def _marker(name: str, parameters: str, fake: Callable[..., Any]) -> Any:
    schema = f"(Tensor[] outputs, {parameters}) -> Tensor[]"
    op = torch.library.custom_op(f"{MARKERS}::{name}", _only_traced, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return op


_begin = _marker("begin_backward", "int key", lambda outputs, _: [torch.empty_like(y) for y in outputs * 2])
_end = _marker(
    "end_backward",
    "Tensor[] inputs, Tensor[] gradients, int key, str name",
    lambda outputs, *_: [y.new_empty_strided(y.shape, y.stride()) for y in outputs],
)
