"""The model's own forward, inputs to try it on, and whether a result is its own but for rounding."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput

from exjax._support.memory import require_memory
from exjax.frontends.transformers.copies import eager_copy
from exjax.frontends.transformers.methods import cache_argument, only_logits_at, tensors_of
from exjax.frontends.transformers.widening import HALF_TYPES, Widened
from exjax_ir.errors import UnsupportedError

# How a model says that it cannot take so many tokens.
FAILURES = (IndexError, RuntimeError, ValueError, AssertionError)

_SAMPLE = 6  # tokens
_MOST_PRODUCTS = 2**36  # of a weight and an input, in reading one prompt
_MOST_SCORES = 2**27  # of one layer's attention
_ALWAYS_ROUNDING = 1e-5
_COARSE_STEP = 16 * torch.finfo(torch.float32).eps  # of the rounding whose effect is measured
_MARGIN = 8  # over that effect
_DISTINCT_VALUES = 16  # which repeat as tokens do, so that they neither cancel out nor hide how ties are broken
_VALUE_GAIN = 8  # so that what attention adds shows in the logits, even with untrained weights
_HUGE = 1e15  # models mask a logit with more than this, and its square fits in float32


class Reference:
    """`own` and `crossed` are the keys and values that the model keeps of a few tokens, and of their source."""

    def __init__(self, model: Any) -> None:
        self.model, self.dtype, self._is_widened = model, model.dtype, False
        self.name, self.is_half = type(model).__name__, model.dtype in HALF_TYPES
        self.takes_features = model.config.is_encoder_decoder and model.main_input_name != "input_ids"
        if self.takes_features and not hasattr(model.config, "num_mel_bins"):
            raise UnsupportedError(f"an encoder must take tokens or Whisper's features, not {model.main_input_name}")
        # The copy of each of the model's weights that the methods exported so far hold, and the later ones share.
        self.exported_weights: dict[str, Any] = {}
        self._random = torch.Generator().manual_seed(0)
        self._tokens = self._ordinary_tokens()
        self._take_sample()

    def _ordinary_tokens(self) -> Tensor:
        """A special token may be read in its own way, and one that gives NaN would hide any difference."""
        table, config = self.model.get_input_embeddings(), self.model.config.to_dict()
        special = [token for name, token in config.items() if name.endswith("_token_id") and isinstance(token, int)]
        drawn = self._choices(len(table.weight), 256).to(self.model.device)
        is_ordinary = table(drawn).isfinite().all(1) & ~torch.isin(drawn, drawn.new_tensor(special))
        return drawn[is_ordinary] if is_ordinary.any() else drawn

    def _take_sample(self) -> None:
        inputs = {"input_ids": self.tokens(1, _SAMPLE)}
        if self.model.config.is_encoder_decoder:
            inputs = {self.model.main_input_name: self.source(_SAMPLE), "decoder_input_ids": inputs["input_ids"]}
        result = self.fresh()(**inputs, use_cache=True, return_dict=True)
        cache = _cache_in(result)
        own = getattr(cache, "self_attention_cache", cache)
        if own is None or not {type(layer) for layer in own.layers} <= {DynamicLayer, DynamicSlidingWindowLayer}:
            raise UnsupportedError(
                f"{self.name} keeps a state other than attention's keys and values, or none, "
                "and exjax cannot generate with it"
            )
        self._layers, self.own = own.layers, tensors_of(own)
        self.has_keys = [layer.keys is not None for layer in own.layers]
        self.crossed, self.source_width = list[Tensor](), 0
        if self.model.config.is_encoder_decoder:
            self.crossed = tensors_of(cache.cross_attention_cache)
            self.source_width = result.encoder_last_hidden_state.shape[2]

    def widened(self) -> Reference:
        """In float32, where rounding hides no difference."""
        if not self.is_half:
            return self
        wide = copy.copy(self)
        wide.dtype, wide._is_widened = torch.float32, True
        wide.own = [tensor.float() for tensor in self.own]
        return wide

    def _computing(self) -> AbstractContextManager[Any]:
        return Widened() if self._is_widened else nullcontext()

    def fresh(self) -> Any:
        return eager_copy(self.model)

    @property
    def longest_source(self) -> int:
        """That plain attention has memory for."""
        heads = getattr(self.model.config.get_text_config(decoder=True), "num_attention_heads", self.own[0].shape[1])
        return math.isqrt(_MOST_SCORES // heads)

    @property
    def longest_prompt(self) -> int:
        """That takes a few seconds to read."""
        return max(24, min(_MOST_PRODUCTS // self.model.num_parameters(), self.longest_source // 2))

    def require_memory(self, length: int) -> None:
        """One layer's keys and values are held some eight times over in a check."""
        position = max(tensor.shape[1] * tensor.shape[3] for tensor in self.own) * 2 * torch.float32.itemsize
        require_memory(8 * position * length, f"checking {self.name} at a max_length of {length:,}")

    def tokens(self, *shape: int) -> Tensor:
        return self._tokens[self._choices(len(self._tokens), *shape)]

    def source(self, length: int) -> Tensor:
        config = self.model.config
        if self.takes_features:
            return self._normal(1, config.num_mel_bins, 2 * config.max_source_positions).to(self.dtype)
        return self.tokens(1, length)

    def random_states(self, length: int) -> Tensor | None:
        """What an encoder might make of a source, if the model has one."""
        return self._normal(1, length, self.source_width).to(self.dtype) if self.crossed else None

    def random_cache(self, rows: int, length: int) -> list[Tensor]:
        """Keys and values like the model's own. Layers of one shape have the same, to spare memory."""
        made: dict[Any, Tensor] = {}
        kinds = [(index % 2, tensor.shape[1], tensor.shape[3], tensor.dtype) for index, tensor in enumerate(self.own)]
        for kind, tensor in zip(kinds, self.own):
            if kind not in made:
                is_value, heads, width, dtype = kind
                scale = tensor.nan_to_num(0, 0, 0).float().square().mean().sqrt() * (_VALUE_GAIN if is_value else 1)
                drawn = self._normal(rows, heads, _DISTINCT_VALUES if is_value else length, width).mul_(scale).to(dtype)
                made[kind] = drawn[:, :, self._choices(_DISTINCT_VALUES, length)] if is_value else drawn
        return [made[kind] for kind in kinds]

    def _choices(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, generator=self._random)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self.model.device)

    def decode(
        self, model: Any, tokens: Tensor, wanted: Sequence[int], past: Sequence[Tensor], states: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits at the `wanted` indices of a row that follows `past`, and the keys and values of `states`."""
        cache: Any = _Past(self._layers, past) if past else None
        inputs: dict[str, Any] = {"input_ids": tokens}
        if states is not None:
            cache = EncoderDecoderCache(cache, DynamicCache()) if past else None
            mask = tokens.new_ones(states.shape[:2])
            inputs = {"decoder_input_ids": tokens, "encoder_outputs": BaseModelOutput(states), "attention_mask": mask}
        with self._computing(), only_logits_at(model, tokens.new_tensor(wanted)):
            result = model(**inputs, **{cache_argument(model): cache}, use_cache=True, return_dict=True)
        crossed = [] if states is None else tensors_of(_cache_in(result).cross_attention_cache)
        return result.logits[0], crossed

    def encode(self, model: Any, source: Tensor, length: int) -> list[Tensor]:
        """The keys and values that the decoder makes of a source, whose tokens from `length` on are masked."""
        inputs = {model.main_input_name: source, "decoder_input_ids": self._tokens[:1, None]}
        if not self.takes_features:
            inputs["attention_mask"] = (torch.arange(source.shape[1], device=source.device) < length).long()[None]
        with self._computing():
            return tensors_of(_cache_in(model(**inputs, use_cache=True, return_dict=True)).cross_attention_cache)

    def agrees(self, actual: Tensor, expected: Tensor, again: Callable[[Any], Tensor]) -> bool:
        """Row by row. How far rounding can move a result depends on the weights, so it is measured where it matters.

        For that, `again` computes `expected` with a copy of the model that rounds worse.
        """
        error = distance(actual, expected)
        if error <= _ALWAYS_ROUNDING:
            return True
        return error <= _MARGIN * distance(again(self._rounding()), expected)

    def _rounding(self) -> Any:
        def round_result(module: Any, args: Any, result: Any) -> Any:
            if not isinstance(result, Tensor) or not result.is_floating_point():
                return result
            fraction, exponent = result.float().frexp()
            return ((fraction / _COARSE_STEP).round() * _COARSE_STEP).ldexp(exponent).to(result.dtype)

        model = self.fresh()
        for module in model.modules():
            if list(module.parameters(recurse=False)):
                module.register_forward_hook(round_result)
        return model


def passes(trial: Callable[[], bool]) -> bool:
    """A trial draws its own inputs. Rounding can tip a choice of experts in one, but a real difference shows again."""
    return trial() or trial()


class _Past(Cache):
    """The model's own kind of cache, for one call. It keeps only the shapes of what that adds, to spare memory."""

    def __init__(self, like: Sequence[Any], tensors: Sequence[Tensor]) -> None:
        super().__init__(
            [DynamicSlidingWindowLayer(x.sliding_window) if x.is_sliding else DynamicLayer() for x in like]
        )
        filled = [layer for layer, sample in zip(self.layers, like) if sample.keys is not None]
        for layer, keys, values in zip(filled, tensors[::2], tensors[1::2]):
            layer.update(keys, values)
            kept = layer.keys.shape[2]
            layer.keys, layer.values = keys[:, :, -kept:], values[:, :, -kept:]

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        result, layer = super().update(keys, values, layer_idx, *args, **kwargs), self.layers[layer_idx]
        layer.keys, layer.values = (x.new_zeros(()).expand_as(x) for x in (layer.keys, layer.values))
        return result


def _cache_in(result: Any) -> Any:
    return next((value for value in result.values() if isinstance(value, Cache)), None)


def distance(actual: Tensor, expected: Tensor) -> float:
    """The largest relative error of a row, over the items that the model itself gives a number for."""
    is_number = expected.abs() < _HUGE
    actual, expected = (torch.where(is_number, x.float(), 0) for x in (actual, expected))
    sizes = expected.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    return ((actual - expected).norm(dim=1) / sizes).max().item()
