"""`torch.export` drops gradient hooks. Here their tensors are marked, and they are traced after the forward."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.hooks import BackwardHook

from exjax.frontends import torch_private
from exjax.frontends.pt2 import markers
from exjax.frontends.pt2.attempts import Attempt, hook_name, is_differentiable
from exjax.frontends.pt2.examples import copy_hooks, has_hooks
from exjax.frontends.pt2.hook_tracing import Hook, HookTracer, Point, after_accumulation, as_tensor_hook
from exjax.frontends.pt2.tracing import IS_WRAPPER

_GET_GRAD_FN = torch.Tensor.grad_fn.__get__  # type: ignore[union-attr]


class _ModuleCall(NamedTuple):
    """A point for each argument and each result that can have a gradient, and `None` for each other one."""

    hooks: BackwardHook
    inputs: list[Point | None]
    outputs: list[Point | None]


class HookFinder:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._tracer = attempt, HookTracer(attempt)
        self._graph: Any = None
        self._is_paused = False
        self._leaves: dict[int, tuple[torch.Tensor, Point]] = {}
        # Each by the id of the dict in which torch holds its hooks, so that a hook that is removed is gone here too.
        self._tensor_hooks: dict[int, tuple[dict[int, Hook], Point]] = {}
        self._node_hooks: dict[int, dict[int, Hook]] = {}
        self._nodes: dict[int, tuple[Any, Point]] = {}
        self._module_calls: list[_ModuleCall] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        register_on_node = torch_private.register_node_hook

        def note_node_hook(*args: Any) -> Any:
            hooks, handle = register_on_node(*args)
            if self._is_watching:
                self._node_hooks[id(hooks)] = hooks
            return hooks, handle

        with (
            torch_private.patched("register_node_hook", staticmethod(note_node_hook)),
            torch_private.patched("module_hook_class", self._module_hook_class()),
            torch_private.patched("module_hooks", _not_for_wrappers(torch_private.module_hooks, ([], []))),
            torch_private.patched("module_pre_hooks", _not_for_wrappers(torch_private.module_pre_hooks, [])),
        ):
            yield

    @property
    def _is_watching(self) -> bool:
        """Only the model's own forward counts: no backward, no body of a branch, and nothing under `vmap`."""
        mode = get_proxy_mode()
        is_busy = self._is_paused or self._attempt.open or torch_private.is_under_transform()
        return mode is not None and mode.tracer is self._graph and not is_busy

    @contextmanager
    def _paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def after_op(self, op: Any, args: Sequence[Any], result: Any) -> None:
        """Is told of every call of a torch function. To put a hook on one of autograd's nodes, one reads `grad_fn`."""
        if op is torch.Tensor.register_hook and self._is_watching:
            hooks, leaf = result.hooks_dict_ref(), self._leaves.get(id(args[0]))
            if id(hooks) not in self._tensor_hooks:
                self._tensor_hooks[id(hooks)] = hooks, leaf[1] if leaf else self._tracer.point(args[0], "a tensor")
        elif op is torch.Tensor.register_post_accumulate_grad_hook and self._is_watching:
            self._leaf(args[0], "a tensor")
        elif op == _GET_GRAD_FN and result is not None and id(result) not in self._nodes and self._is_watching:
            self._nodes[id(result)] = result, self._tracer.point(args[0], result.name())

    def _leaf(self, tensor: torch.Tensor, place: str) -> None:
        if id(tensor) not in self._leaves:
            self._leaves[id(tensor)] = tensor, self._tracer.point(tensor, place)

    def begin(self) -> None:
        """Before the forward."""
        self._graph = get_proxy_mode().tracer  # type: ignore[union-attr]

    def adopt(self, real: Any, fake: Any, place: str, before: Sequence[Hook], after: Sequence[Hook]) -> None:
        """Give the export's tensor the hooks of a weight or an example, and those `before` and `after` its node."""
        if (has_hooks(real) or before or after) and real.requires_grad and id(fake) not in self._leaves:
            self._leaf(fake, place)
            copy_hooks(real, fake)
            for hook in before:
                fake.register_hook(as_tensor_hook(hook))
            for hook in after:
                fake.register_post_accumulate_grad_hook(functools.wraps(hook)(lambda x, h=hook: h((), (x.grad,))))

    def finish(self, results: Sequence[Any]) -> None:
        """After the forward. Of the hooks at one point, those that run last are traced first."""
        with self._paused():
            for tensor, point in self._leaves.values():
                hooks = (torch_private.accumulation_hooks(tensor) or {}).values()
                self._tracer.on_tensor(point, [after_accumulation(tensor, hook) for hook in hooks])
            for node, point in self._nodes.values():
                if self._node_hooks and len(torch_private.node_input_types(node)) == 1:
                    before, after = hooks_of(node)
                    self._tracer.after_node(node, point, list(after.values()))
                    self._tracer.on_tensor(point, list(map(as_tensor_hook, before.values())))
                    self._node_hooks.pop(id(before), None)
                    self._node_hooks.pop(id(after), None)
            for call in self._module_calls:
                self._tracer.on_module(call.hooks, call.inputs, call.outputs)
            for hooks, point in self._tensor_hooks.values():
                self._tracer.on_tensor(point, list(hooks.values()))
            self._tracer.require_independence()
            if stray := next((hook for hooks in self._node_hooks.values() for hook in hooks.values()), None):
                cause = f"{hook_name(stray)} is on a node of autograd that is not the grad_fn of one tensor alone"
                self.refuse(results, cause)

    def refuse(self, results: Sequence[Any], cause: str) -> None:
        """Every gradient of the model."""
        for result in filter(is_differentiable, results):
            markers.lost_hook(result, self._tracer.point(result, "").key, cause)

    def _module_hook_class(self) -> type:
        finder = self

        class Watched(BackwardHook):
            """torch's own part goes on, for a model that takes a gradient in its forward."""

            inputs: list[Point | None] | None = None

            def setup_input_hook(self, args: Any) -> Any:
                with finder._paused():
                    args = super().setup_input_hook(args)
                if finder._is_watching and torch.is_grad_enabled():
                    args, self.inputs = finder._with_points(args, self.module)
                return args

            def setup_output_hook(self, args: Any) -> Any:
                with finder._paused():
                    args = super().setup_output_hook(args)
                if self.inputs is None:
                    return args
                results, outputs = finder._with_points(args if isinstance(args, tuple) else (args,), self.module)
                finder._module_calls.append(_ModuleCall(self, self.inputs, outputs))
                return results if isinstance(args, tuple) else results[0]

        return Watched

    def _with_points(self, items: tuple[Any, ...], module: Any) -> tuple[tuple[Any, ...], list[Point | None]]:
        """New views, since a module's hooks see only the gradient that passes through this call of it."""
        views = [x.view_as(x) if is_differentiable(x) else x for x in items]
        points = [self._tracer.point(x, type(module).__name__) if is_differentiable(x) else None for x in views]
        return tuple(views) if type(items) is tuple else type(items)(*views), points


def hooks_of(node: Any) -> tuple[dict[int, Hook], dict[int, Hook]]:
    """The hooks that run before and after one of autograd's nodes. Only the handle of another one leads to them."""
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        return before.hooks_dict_ref(), after.hooks_dict_ref()


def accumulator_hooks(tensors: Sequence[Any]) -> dict[int, tuple[list[Hook], list[Hook]]]:
    """The hooks on the node that gives each leaf its `.grad`, by the id of the leaf."""
    plain = [x for x in tensors if type(x) is torch.nn.Parameter and x.layout is torch.strided]
    with torch.inference_mode(False):
        found = {id(x): hooks_of(get_gradient_edge(x).node) for x in plain if x.requires_grad and not x.is_inference()}
    return {key: (list(before.values()), list(after.values())) for key, (before, after) in found.items()}


def _not_for_wrappers(get_hooks: Callable[[Any], Any], none: Any) -> Callable[[Any], Any]:
    """Global hooks are not meant for the modules that we and the export put around a model."""

    def get_unless_wrapper(module: Any) -> Any:
        return none if hasattr(module, IS_WRAPPER) or torch_private.is_export_wrapper(module) else get_hooks(module)

    return get_unless_wrapper
