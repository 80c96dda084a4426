"""Copies of a model, each for one use, since a call can change it: a short source makes BigBird's attention dense.

A copy has the model's weights, and modules and settings of its own.
"""

import copy
from functools import partial
from typing import Any

from transformers import PreTrainedConfig

from exjax.frontends import torch_private
from exjax.frontends.transformers.expert_loops import fix_expert_loops
from exjax.frontends.transformers.rope import fix_frequencies


def copy_of(model: Any, attention: str | None = None) -> Any:
    """One to export, by default with the model's own attention. The plain loop over experts depends on the data."""
    model = _copy(model, attention or {}, "grouped_mm")  # a dict changes only the parts that it names
    fix_expert_loops(model)
    for module in model.modules():
        module.to = partial(_to, module)
    return model


def _to(module: Any, *args: Any, **kwargs: Any) -> Any:
    """A forward may cast a layer to the type that it has already. An export fails on that, unless nothing is done."""
    is_done = all(weight.to(*args, **kwargs).dtype == weight.dtype for weight in module.parameters())
    return module if is_done else type(module).to(module, *args, **kwargs)


def eager_copy(model: Any) -> Any:
    """One to check an export against, with the model's plainest code."""
    return _copy(model, "eager", "eager")


def _copy(model: Any, attention: Any, experts: str) -> Any:
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}).eval()
    for module in model.modules():
        fix_frequencies(module)
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            torch_private.choose_implementations(config, attention, experts)
    return model
