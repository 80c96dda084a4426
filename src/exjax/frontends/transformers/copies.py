"""Copies of a model, each for one use, since a call can change it: a short source makes BigBird's attention dense."""

import copy
from typing import Any

from transformers import PreTrainedConfig

from exjax.frontends import torch_private
from exjax.frontends.transformers.rope import fix_frequencies


def copy_of(model: Any, attention: str) -> Any:
    """It has the same weights, and modules and settings of its own."""
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}).eval()
    for module in model.modules():
        fix_frequencies(module)
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            # The plain loop over experts depends on the data.
            torch_private.choose_implementations(config, attention, "eager" if attention == "eager" else "grouped_mm")
    return model
