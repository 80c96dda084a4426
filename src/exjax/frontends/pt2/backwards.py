"""`torch.export` drops the backward of a custom `autograd.Function`. Here it is traced too, between markers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import Function, FunctionCtx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from exjax.frontends import torch_private
from exjax.frontends.pt2 import markers
from exjax.frontends.pt2.attempts import Attempt, is_differentiable
from exjax_ir.op_def import op_def
from exjax_kernels.registry import default_registry, is_ours


class _Context(FunctionCtx):
    """Every input needs a gradient, since JAX may be asked for any."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors = non_differentiable = ()

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(is_differentiable, args))


class BackwardTracer:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @contextmanager
    def installed(self) -> Iterator[None]:
        """`Function.apply` calls on to its base class, also where the model has bound it to a name."""
        call_apply = torch_private.dynamo_call_apply
        apply = classmethod(lambda cls, *args, **kwargs: self._apply(cls, args, kwargs))
        with (
            torch_private.patched("function_apply", apply),
            torch_private.patched("dynamo_call_apply", lambda *args: self._in_body(call_apply, *args)),
        ):
            yield

    def _apply(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plain, is_enabled = super(torch_private.FunctionBase, cls).apply, torch.is_grad_enabled()  # type: ignore[misc]
        if get_proxy_mode() is None or torch_private.is_torchs_own(cls) or cls.__name__ == "BackwardHookFunction":
            return plain(*args, **kwargs)
        if cls.__module__ == "torch.utils.checkpoint":
            return args[0](*args[2:])
        attempt, name, inputs = self._attempt, cls.__qualname__, [*filter(is_differentiable, (*args, *kwargs.values()))]
        has_backward = (cls.backward, cls.vjp) != (Function.backward, Function.vjp)
        is_wanted = is_enabled and has_backward and inputs and not attempt.open
        if is_wanted and name not in attempt.lost:
            with attempt.tracing(name):
                return self._trace(cls, args, kwargs)
        if is_wanted:
            markers.begin_lost(inputs[0], inputs, f"the backward of {name} {attempt.why_lost(name)}")
        result = plain(*args, **kwargs)
        # The export has not seen `apply` switch gradients off and on, so it takes a `no_grad` in there to last.
        torch.set_grad_enabled(is_enabled)
        if is_wanted:
            markers.end_lost(inputs[0])
        return result

    def _in_body(self, call_apply: Any, function: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        """Dynamo reads the bodies of branches and loops. Have it leave a call of `apply` for the export to make."""
        attempt, output = self._attempt, translator.output
        name = f"{function.fn_cls.__qualname__} in a branch or a loop"
        if name not in attempt.lost:
            with attempt.tracing(name):
                apply = torch_private.trampoline_apply(function.fn_cls)
                call = output.create_proxy("call_function", apply, *torch_private.proxy_args_kwargs(args, kwargs))
                return torch_private.wrap_fx_proxy(translator, call)
        inputs = [x.as_proxy() for x in args if issubclass(x.python_type(), torch.Tensor)]
        cause = f"the backward of {name} {attempt.why_lost(name)}"
        output.create_proxy("call_function", markers.begin_lost, (inputs[0], inputs, cause), {})
        result = call_apply(function, translator, args, kwargs)
        output.create_proxy("call_function", markers.end_lost, (inputs[0],), {})
        return result

    def _trace(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ctx = _Context(args)
        with torch.no_grad():
            if cls.setup_context is Function.setup_context:
                result = cls.forward(ctx, *args, **kwargs)
            else:
                cls.setup_context(ctx, args, result := cls.forward(*args, **kwargs))
        backward = cls.vjp if cls.backward is Function.backward else cls.backward
        return self._with_backward(result, backward, ctx, args, cls.__qualname__)

    def after_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """The result of any op, with the backward of `register_autograd` if it is a custom one.

        Where that cannot be traced, the op keeps the derivative of the kernel that the user gives it.
        """
        # A model may call a packet of overloads, and a custom op's has just the default one.
        op = op.default if isinstance(op, torch_private.OpOverloadPacket) and "default" in op.overloads() else op
        if not isinstance(op, torch_private.OpOverload) or not op_def(str(op)).is_custom:
            return result
        if any(map(is_ours, default_registry.kernels(str(op)))):  # such as transformers' grouped product
            return result
        attempt, name = self._attempt, op.name()
        definition = torch_private.custom_ops.get(name)
        backward = definition and torch_private.custom_op_backward(definition)
        if not backward or not torch.is_grad_enabled() or attempt.open or name in attempt.lost:
            return result
        parameters = torch_private.op_schema(op).arguments
        given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
        inputs = tuple(given.get(p.name, p.default_value) for p in parameters if not p.kwarg_only)
        keywords = {p.name: given.get(p.name, p.default_value) for p in parameters if p.kwarg_only}
        with attempt.tracing(name):
            if isinstance(result, list) or any(
                isinstance(x, list | tuple) and any(map(torch.is_tensor, x)) for x in inputs
            ):
                raise RuntimeError("it takes or gives a list of tensors")
            ctx = _Context(inputs)
            if setup_context := torch_private.custom_op_setup_context(definition):
                others = {"keyword_only_inputs": keywords} if keywords else {}
                setup_context(ctx=ctx, inputs=inputs, output=result, **others)
            return self._with_backward(result, backward, ctx, inputs, name)

    def _with_backward(
        self, result: Any, backward: Callable[..., Any], ctx: Any, args: tuple[Any, ...], name: str
    ) -> Any:
        results = list(result) if isinstance(result, tuple) else [result]
        places = [i for i, y in enumerate(results) if is_differentiable(y) and not _is_in(y, ctx.non_differentiable)]
        if not places:
            return result
        outputs, key = [results[place] for place in places], self._attempt.new_key()
        stand_ins = markers.begin_backward(outputs, key)
        saved_as = dict(zip(map(id, outputs), stand_ins))
        cotangents = dict(zip(places, stand_ins[len(places) :]))
        # Copies, since a backward may write to what it has saved.
        saved = [saved_as.get(id(x), x) for x in ctx.to_save]
        ctx.saved_tensors = ctx.saved_variables = tuple(x if x is None else x.clone() for x in saved)
        given = [cotangents.get(i, torch.zeros_like(y) if torch.is_tensor(y) else None) for i, y in enumerate(results)]
        calls_backward = RuntimeError("it calls backward() itself")
        with (
            mock.patch.object(torch.autograd, "backward", side_effect=calls_backward),
            self._attempt.with_own_tensors(),
        ):
            gradients = backward(ctx, *given)
        pairs = zip(args, gradients if isinstance(gradients, tuple) else [gradients])
        found = [(x, _fitted(gradient, x)) for x, gradient in pairs if is_differentiable(x) and gradient is not None]
        attached = markers.end_backward(outputs, [x for x, _ in found], [gradient for _, gradient in found], key, name)
        for place, old, new in zip(places, outputs, attached):
            results[place] = old.copy_(new) if _is_in(old, ctx.dirty_tensors) else new
        return tuple(results) if isinstance(result, tuple) else results[0]


def _fitted(gradient: Any, x: Any) -> Any:
    """As autograd makes it: summed over the dims in which `x` was broadcast."""
    gradient = gradient.real if gradient.is_complex() and not x.is_complex() else gradient
    return gradient.sum_to_size(x.shape).to(x.dtype)


def _is_in(x: Any, tensors: Sequence[Any]) -> bool:
    return any(x is tensor for tensor in tensors)
