"""Exporting a live module with all that decides its gradients: its regions without them, backwards and hooks."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from exjax.frontends import torch_private
from exjax.frontends.pt2.attempts import Attempt
from exjax.frontends.pt2.backwards import BackwardTracer
from exjax.frontends.pt2.grad_modes import recording_grad_modes
from exjax.frontends.pt2.hooks import HookFinder, accumulator_hooks
from exjax.frontends.pt2.saved_tensors import checking_saved_tensor_hooks
from exjax.frontends.pt2.tracing import as_call
from exjax_ir.errors import ExjaxError
from exjax_ir.program import Program


def keeping_gradients(module: Any, examples: Any, convert: Callable[[], Program]) -> Program:
    """`convert` exports the module on the examples, and imports it. Gradients are on, whatever the caller's mode."""
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch_private.disable_inference_mode_for_fake_prop():
            return _attempt_until_sound(module, examples, convert)
    except ExjaxError:
        if torch.is_grad_enabled():
            raise
    # Such as a model that writes to a parameter, or passes `out=`.
    with _tracing(Attempt({}), module, examples, refusal="the model can be exported only under no_grad"):
        return convert()


def _attempt_until_sound(module: Any, examples: Any, convert: Callable[[], Program]) -> Program:
    """If a backward or a hook makes `convert` fail, it is run again, with the gradient through that one refused."""
    lost: dict[str, str] = {}
    while True:
        attempt = Attempt(lost)
        try:
            with _tracing(attempt, module, examples):
                program = convert()
        except ExjaxError as error:
            if not attempt.traced:
                raise
            lost |= attempt.blame(error)
        else:
            if not attempt.open:
                return program
            lost |= dict.fromkeys(attempt.open, "it raises an error, which the model catches")


@contextmanager
def _tracing(attempt: Attempt, module: Any, examples: Any, refusal: str = "") -> Iterator[None]:
    """While the module is exported. With a `refusal`, the program has no gradient at all."""
    weights = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    backwards, hooks = BackwardTracer(attempt), HookFinder(attempt)
    make_fx, call_function = torch_private.export_make_fx, torch_private.trace_function

    def make_fx_with_hooks(forward: Callable[..., Any], **options: Any) -> Any:
        """The export traces a flat function of the weights and the examples, in this order."""
        leaves = torch_private.tree_leaves_with_path(as_call(*examples))
        inputs = [(f"the input {torch_private.keystr(path[1:])}", leaf) for path, leaf in leaves]
        named = [*((f"`{name}`", weight) for name, weight in weights), *inputs]

        @functools.wraps(forward)
        def with_hooks(*fakes: Any) -> Any:
            hooks.begin()
            attempt.fakes.update((id(weight), fake) for (_, weight), fake in zip(weights, fakes))
            for (place, real), fake in zip(named, fakes, strict=True):
                if torch.is_tensor(real):
                    hooks.adopt(real, fake, place, *on_accumulators.get(id(real), ((), ())))
            hooks.finish(results := forward(*fakes))
            if refusal:
                hooks.refuse(results, refusal)
            return results

        return make_fx(with_hooks, **options)

    def call_and_tell(
        mode: Any, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = call_function(mode, op, types, args, kwargs)
        hooks.after_op(op, args, result)
        return backwards.after_op(op, args, dict(kwargs or {}), result)

    on_accumulators = accumulator_hooks([weight for _, weight in weights])
    with (
        torch_private.patched("export_make_fx", make_fx_with_hooks),
        torch_private.patched("trace_function", call_and_tell),
        backwards.installed(),
        hooks.installed(),
        checking_saved_tensor_hooks(attempt),
        recording_grad_modes(),
    ):
        yield
