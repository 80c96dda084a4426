"""Regions without gradients that `torch.export` would not record."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._export.passes import replace_set_grad_with_hop_pass
from torch.fx.experimental.proxy_tensor import get_proxy_mode


@contextmanager
def recording_grad_modes() -> Iterator[None]:
    """While a model is exported: its `inference_mode`, and its `no_grad` under autocast."""
    enter = torch.inference_mode.__enter__

    def enter_as_no_grad(region: Any) -> None:
        if not region.mode or get_proxy_mode() is None:
            return enter(region)
        region._inference_mode_context = torch.no_grad()
        return region._inference_mode_context.__enter__()

    with (
        mock.patch.object(torch.inference_mode, "__enter__", enter_as_no_grad),
        mock.patch.object(replace_set_grad_with_hop_pass, "_is_set_grad_enabled_sub_mod", _switches_gradients),
    ):
        yield


def _switches_gradients(part: Any, omit_if_same_with_ambient: bool = True) -> bool:
    """torch looks only at a part's first node, which under autocast is the one that enters autocast."""
    nodes = getattr(part.graph.owning_module, part.target).graph.nodes if part.op == "call_module" else ()
    return any(node.target is torch._C._set_grad_enabled and node.args[0] != torch.is_grad_enabled() for node in nodes)
