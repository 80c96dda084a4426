"""Our cache and attention, behind the interfaces through which transformers' models reach theirs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache as remembered
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.cache_utils import DynamicLayer

IMPLEMENTATION = "exjax"


def write_to_cache(cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
    """Tokens beyond its end go to its last places, as in the JAX kernel."""
    places = start[:, None].clamp(max=cache.shape[2] - new.shape[2]) + torch.arange(new.shape[2], device=start.device)
    return cache.scatter_(2, places[:, None, :, None].expand_as(new), new)


@torch.library.custom_op("exjax::update_cache", mutates_args=())
def update_cache(cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
    return write_to_cache(cache.clone(), new, start)


@torch.library.custom_op("exjax::cached_attention", mutates_args=())
def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    stop: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    seen = int(stop.max())
    key, value = (x[:, :, :seen].float() for x in (key, value))
    scores, at = _grouped_product(query.float() * scale, key.mT), torch.arange(key.shape[2], device=key.device)
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    if bias is not None:
        scores += bias[..., :seen]
    scores.masked_fill_((at < first[:, None, :, None]) | (at >= stop[:, None, :, None]), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return _grouped_product(scores.softmax(-1)[..., : len(at)], value).to(query.dtype)


def _grouped_product(left: Tensor, right: Tensor) -> Tensor:
    """Each head of `right` serves a group of the heads of `left`, and is not copied for them."""
    return (left.reshape(*right.shape[:2], -1, left.shape[3]) @ right).view(*left.shape[:3], -1)


update_cache.register_fake(lambda cache, *_: cache.new_empty(cache.shape))
cached_attention.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:3], value.shape[3]))


@dataclass
class Call:
    """One call of a model. `start` has each row's first position, and `source_length` the encoder's real tokens.

    With `left_padding`, the model sees each row's keys that many places on, as in a batch that is padded on the left.
    """

    start: Tensor
    source_length: Tensor | None = None
    left_padding: Tensor | None = None
    capacity: int = 0  # the positions in the cache
    spans: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)  # a mask, and the keys that it shows

    def positions(self, length: int) -> Tensor:
        return self.start[:, None] + torch.arange(length, device=self.start.device)

    def key_positions(self, capacity: int) -> Tensor:
        """Of the keys as the model sees them, by row or for all rows. Padding has negative ones."""
        places = torch.arange(capacity, device=self.start.device)[None]
        return places if self.left_padding is None else places - self.left_padding

    def arranged(self, cache: Tensor) -> Tensor:
        if self.left_padding is None:
            return cache
        rows, heads = (torch.arange(size, device=cache.device) for size in cache.shape[:2])
        positions = self.key_positions(cache.shape[2]).clamp(0, cache.shape[2] - 1)
        return cache[rows[:, None, None], heads[:, None], positions[:, None]]

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _call.set(self)
        try:
            yield
        finally:
            _call.reset(token)


_call: ContextVar[Call] = ContextVar("call")


class _InPlaceLayer:
    """Comes before the class of a layer of the model's cache, whose keys and values then have room for later ones."""

    _layer_type = None  # or transformers would register the new class in the place of the model's
    keys: Any
    values: Any
    compressed_states: dict[str, Tensor]
    compression_tails: dict[str, Tensor]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        call = _call.get()
        self.keys = update_cache(self.keys, keys, call.start)
        self.values = update_cache(self.values, values, call.start)
        return call.arranged(self.keys), call.arranged(self.values)

    def update_compressed_states(
        self,
        states: Tensor,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """Each entry stands for a group of tokens, and `tail` has those of the group that is not yet whole."""
        call = _call.get()
        if tail is not None:
            self.compression_tails[name] = tail
        entries = update_cache(self.compressed_states[name][:, None], states[:, None], call.start // group_size)[:, 0]
        self.compressed_states[name] = entries
        return entries[:, : (call.capacity + group_size - 1) // group_size]

    def get_seq_length(self) -> Tensor:
        """One number for all rows. A model that computes with it can only run rows that are at one position."""
        return _call.get().start[0]

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return _call.get().capacity, 0


def in_place(layer: Any) -> Any:
    """A layer of a cache that follows the running `Call`. One that stands for nothing stays as it is."""
    if not hasattr(layer, "get_seq_length"):
        return layer
    own: Any = type(layer)
    result: Any = object.__new__(_in_place_class(own))
    vars(result).update(vars(layer))
    return result


@remembered
def _in_place_class(own: type) -> type:
    return type(own.__name__, (_InPlaceLayer, own), {})


class SourceCache(DynamicLayer):
    """What the encoder gave, which is never updated."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True

    def get_seq_length(self) -> int:
        return self.keys.shape[2]

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.keys.shape[2], 0


def _mask(kv_length: int, mask_function: Callable[..., Tensor], dtype: torch.dtype, **options: Any) -> Tensor:
    """The mask to add to the scores. Only a model that spells out its attention reads it, if its spans are known."""
    call = _call.get()
    queries = call.positions(options["q_length"] if "q_length" in options else options["cache_position"].shape[0])
    rows, keys = (torch.arange(size, device=queries.device) for size in (queries.shape[0], kv_length))
    head, is_causal = rows.new_zeros(()), "allow_is_bidirectional_skip" not in options
    is_moved = is_causal and call.left_padding is not None
    keys = call.key_positions(kv_length)[:, None] if is_moved else keys[None, None]
    shown = mask_function(rows[:, None, None], head, queries[..., None], keys)
    shown = (shown & (keys >= 0) if is_moved else shown).expand(*queries.shape, kv_length)
    first, stop = rows.new_zeros(1, 1), queries + 1 if is_causal else rows.new_full((1, 1), kv_length)
    if not is_causal and call.source_length is not None:
        stop = call.source_length[:, None]
        shown = shown & (keys < stop[..., None])
    mask = torch.zeros_like(shown, dtype=dtype).masked_fill(~shown, torch.finfo(dtype).min)[:, None]
    if is_moved:
        return mask
    if mask_function in (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function):
        call.spans.append((mask, first, stop))
    elif is_causal and (size := options.get("local_size")) and not options.get("use_vmap"):
        # A window that slides, or else a chunk.
        slides = mask_function(rows[:, None], head, queries, stop - size)
        call.spans.append((mask, torch.where(slides, stop - size, queries // size * size).clamp(min=0), stop))
    return mask


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    own: Any = getattr(inspect.getmodule(type(module)), "eager_attention_forward", None)
    further = inspect.signature(own).parameters.keys() - {"position_bias", "s_aux"} if own else set()
    if any(isinstance(options.get(name), Tensor) for name in further):  # which only the model's own code can apply
        return own(module, query, key, value, attention_mask, **options)[0], None
    call, bias = _call.get(), options.get("position_bias")
    first, stop = call.start.new_zeros(1, 1), call.start.new_full((1, 1), key.shape[2])
    if known := [span for mask, *span in call.spans if mask is attention_mask]:
        first, stop = known[0]
    elif attention_mask is not None:
        mask = attention_mask if attention_mask.is_floating_point() else torch.where(attention_mask, 0.0, -torch.inf)
        bias = mask if bias is None else bias + mask
    scale = query.shape[3] ** -0.5 if options.get("scaling") is None else options["scaling"]
    result = cached_attention(query, key, value, first, stop, bias, scale, options.get("softcap"), options.get("s_aux"))
    return result.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
