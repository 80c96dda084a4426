"""Saved-tensor hooks. Those that give back what they were given change no gradient; any other loses it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from exjax.frontends import torch_private
from exjax.frontends.pt2 import markers
from exjax.frontends.pt2.attempts import Attempt, hook_name
from exjax.frontends.pt2.side_effects import Snapshot
from exjax_ir.op_def import op_def
from exjax_ir.traits import Trait

_ENTER, _LEAVE = saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__


@contextmanager
def checking_saved_tensor_hooks(attempt: Attempt) -> Iterator[None]:
    """torch's own, those of `save_on_cpu` and of a checkpoint, are left as they are."""
    regions: list[Any] = []

    def enter_checked(hooks: Any) -> None:
        is_torchs = (getattr(hooks.pack_hook, "__module__", None) or "").startswith("torch.")
        regions.append(None if is_torchs or attempt.open or get_proxy_mode() is None else _region(attempt, hooks))
        regions[-1].__enter__() if regions[-1] else _ENTER(hooks)

    def leave_checked(hooks: Any, *error: Any) -> None:
        region = regions.pop()
        region.__exit__(*error) if region else _LEAVE(hooks, *error)

    with mock.patch.multiple(saved_tensors_hooks, __enter__=enter_checked, __exit__=leave_checked):
        yield


@contextmanager
def _region(attempt: Attempt, hooks: Any) -> Iterator[None]:
    name = hook_name(hooks.pack_hook)
    if name in attempt.lost:
        anchor = torch.empty(0)
        markers.begin_lost(anchor, [], f"{name} on saved tensors {attempt.why_lost(name)}")
        yield
        markers.end_lost(anchor)
        return
    saved: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor

    # The hooks themselves would run inside an op, where nothing is traced.
    _ENTER(noting := saved_tensors_hooks(note, lambda tensor: tensor))
    try:
        yield
    finally:
        _LEAVE(noting)
    snapshot = Snapshot(hooks.pack_hook, hooks.unpack_hook)
    try:
        with attempt.tracing(name), attempt.with_own_tensors():
            for tensor in tuple(saved):
                given = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                if not _is_copy(hooks.unpack_hook(hooks.pack_hook(given)), given):
                    raise RuntimeError("it does not give back the tensor that it was given")
    finally:
        snapshot.restore()


def _is_copy(result: torch.Tensor, source: torch.Tensor) -> bool:
    tracer = get_proxy_mode().tracer  # type: ignore[union-attr]
    node, first = (torch_private.get_proxy_slot(tensor, tracer).proxy.node for tensor in (result, source))
    while node is not first and node.op == "call_function":
        keeps_type = (node.meta["val"].dtype, node.meta["val"].shape) == (source.dtype, source.shape)
        if not keeps_type or not op_def(str(node.target)).has(Trait.COPY, Trait.STOPS_GRADIENT):
            return False
        node = node.args[0]
    return node is first and first.target is torch.ops.aten.empty.memory_format
