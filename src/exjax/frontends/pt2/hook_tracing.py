"""Tracing hooks, on stand-ins for the gradients at their points. A hook that only looks leaves nothing in the graph."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import BackwardHook

from exjax.frontends import torch_private
from exjax.frontends.pt2 import markers
from exjax.frontends.pt2.attempts import Attempt, hook_name
from exjax.frontends.pt2.side_effects import Place, Snapshot, can_read

Hook = Callable[..., Any]
Gradients = tuple[torch.Tensor | None, ...]
# Calls a hook on the gradients that it may replace, and on those that it only sees.
Call = Callable[[Hook, Gradients, Gradients], Sequence[torch.Tensor | None] | None]


class Point(NamedTuple):
    """A tensor as it was at one moment of the forward. `like` has its type, and `place` is for messages."""

    key: int
    like: torch.Tensor
    place: str


Points = Sequence[Point | None]


class HookTracer:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        # Where the hooks that only look have stored something, and the hooks that change a gradient.
        self._stored: set[Place] = set()
        self._changing: list[Hook] = []

    def point(self, tensor: torch.Tensor, place: str) -> Point:
        key = self._attempt.new_key()
        return Point(key, markers.point(tensor, key), place)

    def on_tensor(self, point: Point, hooks: Sequence[Hook]) -> None:
        def call(hook: Hook, gradients: Gradients, _: Gradients) -> Gradients | None:
            return None if (result := hook(*gradients)) is None else (result,)

        for hook in reversed(hooks):
            self._trace(hook, call, [point], [])

    def on_module(self, hooks: BackwardHook, inputs: Points, outputs: Points) -> None:
        if not any(outputs):
            return
        for hook in reversed(hooks.user_hooks):
            self._trace(hook, lambda hook, *gradients: hook(hooks.module, *gradients), inputs, outputs)
        for hook in reversed(hooks.user_pre_hooks):
            self._trace(hook, lambda hook, gradients, _: hook(hooks.module, gradients), outputs, [])

    def after_node(self, node: Any, result: Point, hooks: Sequence[Hook]) -> None:
        """These get the gradients of the operands of one of autograd's nodes, as a module's legacy hook does.

        An op may be several such nodes, so they can be changed only where it is pointwise, with one operand.
        """
        for hook in reversed(hooks):
            if self._is_refused(hook, [result]):
                continue
            with self._attempt.tracing(name := hook_name(hook)):
                described = [maker and torch_private.node_input_types(maker)[i] for maker, i in node.next_functions]
                likes = [x and torch.empty(x.shape, dtype=x.dtype, device=result.like.device) for x in described]
                operands = [None if x is None else Point(self._attempt.new_key(), x, result.place) for x in likes]

            def locate(name: str = name, operands: Points = operands) -> None:
                if len(operands) != 1 or not operands[0]:
                    raise RuntimeError("it changes gradients between autograd's own nodes; use a full backward hook")
                markers.operand_point(result.like, operands[0].key, result.key, name)

            self._trace(hook, lambda hook, *gradients: hook(*gradients), operands, [result], locate)

    def require_independence(self) -> None:
        """After the last hook. Each was traced alone, so none has seen what another would have stored for it."""
        for hook in self._changing:
            if self._stored and can_read(inspect.unwrap(hook), self._stored):
                with self._attempt.tracing(hook_name(hook)):
                    raise RuntimeError("it reads what another hook stores")

    def _is_refused(self, hook: Hook, points: Points) -> bool:
        """Whether it cannot be traced. The gradients at its points are then refused."""
        if (name := hook_name(hook)) not in self._attempt.lost:
            return False
        for point in filter(None, points):
            markers.lost_hook(point.like, point.key, f"{name} on {point.place} {self._attempt.why_lost(name)}")
        return True

    def _trace(
        self, hook: Hook, call: Call, points: Points, seen: Points, on_change: Callable[[], None] = lambda: None
    ) -> None:
        """A hook that may replace the gradients at `points`, and also sees those at the later points `seen`."""
        own, later = list(filter(None, points)), list(filter(None, seen))
        if not own or self._is_refused(hook, own):
            return
        attempt, name, key = self._attempt, hook_name(hook), self._attempt.new_key()
        with attempt.tracing(name):
            # Zeros that pass from here to each later point, and bring its gradient back as their own.
            zeros = [torch.zeros(p.like.shape, dtype=p.like.dtype, device=p.like.device) for p in later]
            carriers = [self.point(tensor, "") for tensor in zeros]
            cotangents = iter(markers.begin_backward([p.like for p in own + carriers], key)[len(own + carriers) :])
            given, others = (tuple(point and next(cotangents) for point in group) for group in (points, seen))
            results = self._run(hook, call, given, others)
            if results is None:
                markers.end_hook(own[0].like, [], [], [], key, name)
                return
            on_change()
            pairs = zip(points, results, strict=True)
            gradients = [_checked(gradient, point.like) for point, gradient in pairs if point]
            markers.end_hook(own[0].like, _keys(own + carriers), _keys(own), gradients, key, name)
            for point, carrier in zip(later, carriers):
                _, gradient = markers.begin_backward([point.like], key := attempt.new_key())
                markers.end_hook(point.like, [point.key], [point.key, carrier.key], [gradient] * 2, key, name)

    def _run(self, hook: Hook, call: Call, given: Gradients, others: Gradients) -> Gradients | None:
        """The new gradients, if the hook changes any."""
        versions, snapshot = _versions((*given, *others)), Snapshot(hook, call)
        try:
            with self._attempt.with_own_tensors():
                returned = call(hook, given, others)
        finally:
            changes = snapshot.restore()
        results = given if returned is None else tuple(returned)
        if _versions(others) != versions[len(given) :]:
            raise RuntimeError("it writes to the gradient of a result")
        if _versions(given) == versions[: len(given)] and all(a is b for a, b in zip(results, given, strict=True)):
            self._stored |= changes.places
            return None
        if changes.has_state:
            raise RuntimeError("it keeps state from one call to the next")
        self._changing.append(hook)
        return results


def as_tensor_hook(hook: Hook) -> Hook:
    """Of one that runs before a node of autograd with one result."""
    return functools.wraps(hook)(lambda gradient: (hook((gradient,)) or [None])[0])


def after_accumulation(leaf: torch.Tensor, hook: Hook) -> Hook:
    """A hook that works on `leaf.grad`, as a hook of the tensor."""

    @functools.wraps(hook)
    def on_gradient(gradient: torch.Tensor) -> torch.Tensor:
        leaf.grad = gradient
        try:
            hook(leaf)
            if leaf.grad is None:
                raise RuntimeError("it takes the gradient away")
            return leaf.grad
        finally:
            leaf.grad = None

    return on_gradient


def _checked(gradient: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    if gradient is None:
        return torch.zeros_like(like)
    if (gradient.dtype, gradient.shape) != (like.dtype, like.shape):
        raise RuntimeError("it changes the type or the shape of a gradient")
    return gradient


def _versions(gradients: Gradients) -> list[int | None]:
    return [None if gradient is None else torch_private.write_count(gradient) for gradient in gradients]


def _keys(points: Sequence[Point]) -> list[int]:
    return [point.key for point in points]
