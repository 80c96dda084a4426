"""The modules that are exported: a step of the decoder, and the encoder. Keys and values are in flat lists."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from exjax.frontends import torch_private
from exjax.frontends.transformers.attention import Call, FixedLengthCache, SourceCache


def tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers if layer.keys is not None for tensor in (layer.keys, layer.values)]


def cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def only_logits_at(model: Any, indices: Tensor) -> AbstractContextManager[Any]:
    """The logits of all positions would take most of a call's time and memory."""
    head = model.get_output_embeddings()
    return head.register_forward_pre_hook(lambda _, args: (args[0].index_select(1, indices), *args[1:]))


class _Method(torch.nn.Module):
    """Holds the model's own children, so that weights keep their names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        torch_private.share_children(self, model)
        self.__dict__["whole"] = model  # which must not become a child too
        self.accepted = inspect.signature(model.forward).parameters

    def run(self, call: Call, cache: Any, **inputs: Any) -> Any:
        inputs[cache_argument(self.whole)] = cache
        with call.running():
            return self.whole.forward(**inputs, use_cache=True, return_dict=True)


def _source_mask(length: Tensor, size: int) -> Tensor:
    return (torch.arange(size, device=length.device) < length[:, None]).long()


class Step(_Method):
    """Reads tokens into the cache, each row from its `start`, and gives the logits of the token at index `last`."""

    def __init__(self, model: Any, has_keys: Sequence[bool], source_width: int, pads_left: bool) -> None:
        super().__init__(model)
        self.has_keys, self.source_width, self.pads_left = has_keys, source_width, pads_left

    def forward(
        self,
        input_ids: Tensor,
        start: Tensor,
        last: Tensor,
        cache: list[Tensor],
        source: list[Tensor] | None = None,
        source_length: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        (rows, length), capacity, rest = input_ids.shape, cache[0].shape[2], iter(cache)
        call = Call(start, source_length, capacity - length - start[:, None] if self.pads_left else None)
        pairs = [(next(rest), next(rest)) if has else (None, None) for has in self.has_keys]
        own = Cache([FixedLengthCache(*pair) for pair in pairs])
        whole, prefix = own, ""
        inputs = {"attention_mask": (call.key_positions(capacity) >= 0).long().expand(rows, capacity)}
        if source and source_length is not None:
            crossed = Cache([SourceCache(*pair) for pair in zip(source[::2], source[1::2])])
            whole, prefix, size = EncoderDecoderCache(own, crossed), "decoder_", source[0].shape[2]
            unused = source[0].new_zeros(rows, size, self.source_width)
            inputs = {"encoder_outputs": BaseModelOutput(unused), "attention_mask": _source_mask(source_length, size)}
        positions = call.positions(length)
        if f"{prefix}position_ids" in self.accepted:
            inputs[f"{prefix}position_ids"] = positions
        if "cache_position" in self.accepted:
            inputs["cache_position"] = start[0] + torch.arange(length, device=start.device)
        with only_logits_at(self.whole, last):
            logits = self.run(call, whole, **inputs, **{f"{prefix}input_ids": input_ids}).logits
        return logits[:, 0].float(), tensors_of(own)


class Encode(_Method):
    """Gives the keys and values that the decoder makes of a source. The rest of its step is dead code."""

    def forward(self, source: Tensor, length: Tensor) -> list[Tensor]:
        cache, zero = EncoderDecoderCache(DynamicCache(), DynamicCache()), torch.zeros_like(length)
        inputs = {self.whole.main_input_name: source, "decoder_input_ids": zero[:, None]}
        if not source.is_floating_point():
            inputs["attention_mask"] = _source_mask(length, source.shape[1])
        self.run(Call(zero, length), cache, **inputs)
        return tensors_of(cache.cross_attention_cache)
