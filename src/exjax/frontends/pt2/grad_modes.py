"""Regions without gradients that `torch.export` would not record."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from exjax.frontends import torch_private


@contextmanager
def recording_grad_modes() -> Iterator[None]:
    """While a model is exported: its `inference_mode`, and its `no_grad` under autocast."""
    enter, leave = torch.inference_mode.__enter__, torch.inference_mode.__exit__
    stand_ins: dict[Any, Any] = {}

    def enter_as_no_grad(region: Any) -> None:
        if not region.mode or get_proxy_mode() is None:
            return enter(region)
        stand_ins[region] = torch.no_grad()
        return stand_ins[region].__enter__()

    def leave_as_entered(region: Any, *error: Any) -> None:
        return stand_ins.pop(region).__exit__(*error) if region in stand_ins else leave(region, *error)

    with (
        mock.patch.multiple(torch.inference_mode, __enter__=enter_as_no_grad, __exit__=leave_as_entered),
        torch_private.patched("switches_gradients", _switches_gradients),
    ):
        yield


def _switches_gradients(part: Any, omit_if_same_with_ambient: bool = True) -> bool:
    """torch looks only at a part's first node, which under autocast is the one that enters autocast."""
    nodes = getattr(part.graph.owning_module, part.target).graph.nodes if part.op == "call_module" else ()
    switches = (node for node in nodes if node.target is torch_private.set_grad_enabled)
    return any(node.args[0] != torch.is_grad_enabled() for node in switches)
