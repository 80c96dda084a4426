"""The modules that are exported: a step of the decoder, and the encoder. Keys, values and states are in flat lists."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache

from exjax.frontends import torch_private
from exjax.frontends.transformers.attention import Call, SourceCache, in_place, update_cache
from exjax.frontends.transformers.memory import Memory, cache_argument, tensors_of
from exjax.frontends.transformers.sources import Encoding, encode_source, first_places


def only_logits_at(model: Any, indices: Tensor) -> AbstractContextManager[Any]:
    """The logits of all positions would take most of a call's time and memory. Each row may have its own indices."""

    def select(states: Tensor) -> Tensor:
        if indices.ndim == 1:
            return states.index_select(1, indices)
        return states.gather(1, indices[..., None].expand(-1, -1, states.shape[2]))

    head = model.get_output_embeddings()
    return head.register_forward_pre_hook(lambda _, args: (select(args[0]), *args[1:]))


class _Method(torch.nn.Module):
    """Holds the model's own children, so that weights keep their names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        torch_private.share_children(self, model)
        self.__dict__["whole"] = model  # which must not become a child too
        self.accepted = inspect.signature(model.forward).parameters

    def run(self, call: Call, cache: Any, **inputs: Any) -> Any:
        inputs[cache_argument(self.whole)] = cache
        with call.running(), _unaware_of_export(self.whole):
            return self.whole.forward(**inputs, use_cache=True, return_dict=True)


@contextmanager
def _unaware_of_export(model: Any) -> Iterator[None]:
    """Models spell out for other exporters what exjax has an op for: a triangular solve becomes 800 nodes."""
    with ExitStack() as stack:
        for source in {inspect.getmodule(type(module)) for module in model.modules()}:
            if hasattr(source, "is_torchdynamo_exporting"):
                stack.enter_context(mock.patch.object(source, "is_torchdynamo_exporting", lambda: False))
        yield


def _positions_of(tensors: list[Tensor]) -> int:
    """Comparing the sizes gives them one symbol in an export."""
    if any(tensor.shape[2] != tensors[0].shape[2] for tensor in tensors):
        raise ValueError("the layers' keys and values differ in length")
    return tensors[0].shape[2] if tensors else 0


@dataclass(frozen=True)
class Manner:
    """How a step presents the tokens and their past to the model."""

    pads_left: bool = False  # see `Call`
    is_stepwise: bool = False  # see `Memory.holding`
    one_row: bool = False  # since the rows of a batch change each other
    chunk: int | None = None  # the tokens of a call. A scan's own `chunk_size` is lowered to it, or it would pad them


class Step(_Method):
    """Reads tokens into the cache, each row from its `start`, and gives the logits of the token at index `last`."""

    def __init__(self, model: Any, memory: Memory, encoding: Encoding | None, manner: Manner) -> None:
        super().__init__(model)
        self.memory, self.encoding, self.manner = memory, encoding, manner
        for module in model.modules():
            if manner.chunk and isinstance(getattr(module, "chunk_size", None), int):
                module.chunk_size = min(module.chunk_size, manner.chunk)

    def forward(
        self,
        input_ids: Tensor,
        start: Tensor,
        last: Tensor,
        cache: list[Tensor],
        source: list[Tensor] | None = None,
        source_length: Tensor | None = None,
    ) -> tuple[Any, ...]:
        return self.read(input_ids, start, last, cache, [], source, source_length)[:2]

    def read(
        self,
        input_ids: Tensor,
        start: Tensor,
        last: Tensor,
        cache: list[Tensor],
        state: list[Tensor],
        source: list[Tensor] | None = None,
        source_length: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        (rows, length), capacity = input_ids.shape, _positions_of(cache)
        left_padding = capacity - length - start[:, None] if self.manner.pads_left else None
        call = Call(start, source_length, left_padding, capacity)
        kept = self.memory.holding(cache, self.memory.begun(state, start), self.manner.is_stepwise)
        kept.layers[:] = map(in_place, kept.layers)
        whole, prefix, inputs = kept.cache, "", dict[str, Any]()
        if self.encoding and source and source_length is not None:
            crossed = Cache([SourceCache(*pair) for pair in zip(source[::2], source[1::2])])
            whole, prefix, size = EncoderDecoderCache(whole, crossed), "decoder_", _positions_of(source)
            unused = source[0].new_zeros(rows, size, self.encoding.width)
            # A sound's mask has its frames. It only makes the model ask for `_mask`, which goes by `source_length`.
            mask = first_places(source_length, size if self.encoding.is_of_tokens else 1)
            inputs = {"encoder_outputs": self.encoding.of(unused), "attention_mask": mask}
        elif cache and not self.memory.is_compressed:  # where a mask would only be counted
            inputs["attention_mask"] = (call.key_positions(capacity) >= 0).long().expand(rows, capacity)
        if f"{prefix}position_ids" in self.accepted:
            inputs[f"{prefix}position_ids"] = call.positions(length)
        if "cache_position" in self.accepted:
            inputs["cache_position"] = start[0] + torch.arange(length, device=start.device)
        with only_logits_at(self.whole, last), kept.lent_to(self.whole):
            logits = self.run(call, whole, **inputs, **{f"{prefix}input_ids": input_ids}).logits
        new_cache, new_state = self.memory.contents(kept)
        return logits[:, 0].float(), new_cache, [new.to(old.dtype) for new, old in zip(new_state, state)]


class StepWithState(Step):
    forward = Step.read  # type: ignore[assignment]


class Rereading(_Method):
    """A `Step` for a model that keeps nothing. Its cache holds the tokens, and it reads them all at each call."""

    def forward(
        self, input_ids: Tensor, start: Tensor, last: Tensor, cache: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        held, count = update_cache(cache[0], input_ids[:, None, :, None], start), start + last + 1
        call, capacity = Call(torch.zeros_like(start), count), held.shape[2]
        inputs = {"input_ids": held[:, 0, :, 0], "attention_mask": first_places(count, capacity)}
        if "position_ids" in self.accepted:
            inputs["position_ids"] = call.positions(capacity)
        with only_logits_at(self.whole, count[:, None] - 1):
            return self.run(call, None, **inputs).logits[:, 0].float(), [held]


class Encode(_Method):
    """Gives the keys and values that the decoder makes of a source. The rest of its step is dead code."""

    def __init__(self, model: Any, masks_sounds: bool = True) -> None:
        super().__init__(model)
        self.masks_sounds = masks_sounds

    def forward(self, source: Tensor, length: Tensor) -> list[Tensor]:
        cache, zero = EncoderDecoderCache(DynamicCache(), DynamicCache()), torch.zeros_like(length)
        with (call := Call(zero, None if source.is_floating_point() else length)).running():
            inputs = encode_source(self.whole, source, length, self.masks_sounds)
        self.run(call, cache, **inputs, decoder_input_ids=zero[:, None])
        return tensors_of(cache.cross_attention_cache)
