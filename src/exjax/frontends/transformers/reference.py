"""The model's own forward, inputs to try it on, and whether a result is its own but for rounding."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from exjax._support.memory import require_memory
from exjax.frontends.transformers.copies import eager_copy
from exjax.frontends.transformers.memory import Kept, Memory, cache_argument, cache_in, tensors_of
from exjax.frontends.transformers.methods import Manner, Rereading, Step, StepWithState, only_logits_at
from exjax.frontends.transformers.observing import call, first_call, kept_by
from exjax.frontends.transformers.sources import Encoding, encode_source, features_shape
from exjax.frontends.transformers.widening import HALF_TYPES, Widened

# How a model says that it cannot take so many tokens.
FAILURES = (IndexError, RuntimeError, ValueError, AssertionError)

_SAMPLE = 6  # tokens
_SAMPLE_FRAMES, _SAMPLE_SAMPLES = 48, 7680  # of a spectrogram, and of a waveform
_MOST_PRODUCTS = 2**36  # of a weight and an input, in reading one prompt
_MOST_SCORES = 2**27  # of one layer's attention
_ALWAYS_ROUNDING, _NO_ROUNDING = 1e-5, 1e-3
_COARSE_STEP = 16 * torch.finfo(torch.float32).eps  # of the rounding whose effect is measured
_MARGIN = 8  # over that effect
_DISTINCT_VALUES = 16  # which repeat as tokens do, so that they neither cancel out nor hide how ties are broken
_VALUE_GAIN = 8  # so that what attention adds shows in the logits, even with untrained weights
_HUGE = 1e15  # models mask a logit with more than this, and its square fits in float32


class Past(NamedTuple):
    """So many tokens of one row, and what a step would hold of them."""

    length: int
    cache: Sequence[Tensor]
    state: Sequence[Tensor]
    is_stepwise: bool = False


class Reference:
    """`own` and `state` are what the model keeps of a few tokens, and `crossed` the keys and values of their source."""

    def __init__(self, model: Any) -> None:
        self.model, self.dtype, self._is_widened = model, model.dtype, False
        self.name, self.is_half = type(model).__name__, model.dtype in HALF_TYPES
        self.features = features_shape(model)
        self.takes_sounds = None in self.features  # of any length
        self.has_one_source_size = bool(self.features) and not self.takes_sounds
        self.short_source = (_SAMPLE_FRAMES if self.features[1:] else _SAMPLE_SAMPLES) if self.features else _SAMPLE
        # The copy of each of the model's weights that the methods exported so far hold, and the later ones share.
        self.exported_weights: dict[str, Any] = {}
        self._random = torch.Generator().manual_seed(0)
        self._tokens = self._ordinary_tokens()
        tokens = self.tokens(1, _SAMPLE)
        self.model, result = first_call(model, inputs := self._inputs(tokens))
        self.memory = Memory(self.name, kept_by(self.model, tokens, result), self._sample)
        self.own, self.state = self.memory.cache, self.memory.state
        self.crossed = list[Tensor]()
        self.encoding: Encoding | None = None
        if model.config.is_encoder_decoder:
            self.crossed = tensors_of(cache_in(result).cross_attention_cache)
            encoded = inputs["encoder_outputs"]
            self.encoding = Encoding(type(encoded), encoded.last_hidden_state.shape[2], not self.features)

    def _ordinary_tokens(self) -> Tensor:
        """A special token may be read in its own way, and one that gives NaN would hide any difference."""
        table, config = self.model.get_input_embeddings(), self.model.config.to_dict()
        special = [token for name, token in config.items() if name.endswith("_token_id") and isinstance(token, int)]
        drawn = self._choices(len(table.weight), 256).to(self.model.device)
        is_ordinary = table(drawn).isfinite().all(1) & ~torch.isin(drawn, drawn.new_tensor(special))
        return drawn[is_ordinary] if is_ordinary.any() else drawn

    def _inputs(self, tokens: Tensor) -> dict[str, Any]:
        if not self.model.config.is_encoder_decoder:
            return {"input_ids": tokens}
        source = torch.cat([self.source(self.short_source)] * len(tokens))
        return {"decoder_input_ids": tokens, **encode_source(self.fresh(), source)}

    def _sample(self, rows: int, length: int) -> Kept:
        tokens = self.tokens(rows, length)
        return kept_by(self.model, tokens, call(self.fresh(), self._inputs(tokens)))

    def looks_ahead(self) -> bool:
        """Whether the model's own logits for a token are seen to depend on later tokens of the call."""
        inputs = self._inputs(self.tokens(1, _SAMPLE))
        name = "decoder_input_ids" if self.encoding else "input_ids"
        changed = torch.cat([inputs[name][:, :1], self.tokens(1, _SAMPLE - 1)], 1)
        with self.widened().computing():
            first, second = (call(self.fresh(), x).logits[:, 0] for x in (inputs, inputs | {name: changed}))
        return distance(first, second) > _NO_ROUNDING

    def step(self, model: Any, manner: Manner) -> torch.nn.Module:
        if self.memory.rereads:
            return Rereading(model)
        return (StepWithState if self.state else Step)(model, self.memory, self.encoding, manner)

    def widened(self) -> Reference:
        """In float32, where rounding hides no difference."""
        if not self.is_half:
            return self
        wide = copy.copy(self)
        wide.dtype, wide._is_widened = torch.float32, True
        wide.own, wide.state = (
            [x.float() if x.dtype in HALF_TYPES else x for x in xs] for xs in (self.own, self.state)
        )
        return wide

    def computing(self) -> AbstractContextManager[Any]:
        return Widened() if self._is_widened else nullcontext()

    def fresh(self) -> Any:
        return eager_copy(self.model)

    @property
    def _heads(self) -> int:
        config = self.model.config.get_text_config(decoder=True)
        # Where layers differ in it, reading the attribute itself is an error.
        heads = vars(config).get(config.attribute_map.get("num_attention_heads", "num_attention_heads"))
        return max([heads if isinstance(heads, int) else 1, *(tensor.shape[1] for tensor in self.own)])

    @property
    def position_items(self) -> int:
        """In the keys of one position, once plain attention has repeated them for each head."""
        return self._heads * max((tensor.shape[3] for tensor in self.own), default=0)

    @property
    def longest_source(self) -> int:
        """That plain attention has memory for."""
        return math.isqrt(_MOST_SCORES // self._heads)

    @property
    def longest_prompt(self) -> int:
        """That takes a few seconds to read."""
        return max(24, min(_MOST_PRODUCTS // self.model.num_parameters(), self.longest_source // 2))

    def require_memory(self, length: int) -> None:
        """One layer's keys and values are held some eight times over in a check."""
        position = max((x.shape[1] * x.shape[3] for x in self.own), default=0) * 2 * torch.float32.itemsize
        require_memory(8 * position * length, f"checking {self.name} at a max_length of {length:,}")

    def tokens(self, *shape: int) -> Tensor:
        return self._tokens[self._choices(len(self._tokens), *shape)]

    def source(self, length: int) -> Tensor:
        if self.features:
            return self._normal(1, *(size or length for size in self.features)).to(self.dtype)
        return self.tokens(1, length)

    def random_encoding(self, length: int) -> Tensor | None:
        """What an encoder might make of a source, if the model has one."""
        return self._normal(1, length, self.encoding.width).to(self.dtype) if self.encoding else None

    def random_cache(self, rows: int, length: int, apart: Collection[int] = ()) -> list[Tensor]:
        """Keys and values like the model's own. Those of one shape are one, to spare memory, unless `apart`."""
        if self.memory.rereads:
            return [self.tokens(rows, 1, length, 1)]
        made: dict[Any, Tensor] = {}
        kinds = [
            (name, tensor.shape[1], tensor.shape[3], tensor.dtype, index if index in apart else None)
            for index, (name, tensor) in enumerate(zip(self.memory.kinds, self.own))
        ]
        for kind, tensor in zip(kinds, self.own):
            if kind not in made:
                name, heads, width, dtype, _ = kind
                is_value = name == "values"
                scale = tensor.nan_to_num(0, 0, 0).float().square().mean().sqrt() * (_VALUE_GAIN if is_value else 1)
                drawn = self._normal(rows, heads, _DISTINCT_VALUES if is_value else length, width).mul_(scale).to(dtype)
                made[kind] = drawn[:, :, self._choices(_DISTINCT_VALUES, length)] if is_value else drawn
        return [made[kind] for kind in kinds]

    def some_state(self, rows: int) -> list[Tensor]:
        """Not any numbers make a state, so these are the model's own."""
        return [tensor[torch.arange(rows) % len(tensor)] for tensor in self.state]

    def zero_state(self, rows: int) -> list[Tensor]:
        return [tensor.new_zeros(rows, *tensor.shape[1:]) for tensor in self.state]

    def _choices(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, generator=self._random)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self.model.device)

    def decode(
        self, model: Any, tokens: Tensor, wanted: Sequence[int], encoded: Tensor | None, past: Past | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits at the `wanted` indices of a row that follows `past`, and the keys and values of its source."""
        if past and self.memory.rereads:
            tokens = torch.cat([past.cache[0][:, 0, : past.length, 0], tokens], 1)
            return self.decode(model, tokens, [past.length + index for index in wanted], None)
        kept = self.memory.after(*past) if past else Kept(None)
        cache, inputs = kept.cache, dict[str, Any](input_ids=tokens)
        if self.encoding and encoded is not None:
            cache = EncoderDecoderCache(cache, DynamicCache()) if past else None
            # A decoder may add its positions to the encoding in place.
            inputs = {"decoder_input_ids": tokens, "encoder_outputs": self.encoding.of(encoded.clone())}
            inputs |= {} if self.features else {"attention_mask": tokens.new_ones(encoded.shape[:2])}
        elif "position_ids" in inspect.signature(model.forward).parameters:  # as `generate` does
            first = past.length if past else 0
            inputs["position_ids"] = torch.arange(first, first + tokens.shape[1], device=tokens.device)[None]
        with self.computing(), only_logits_at(model, tokens.new_tensor(wanted)), kept.lent_to(model):
            result = model(**inputs, **{cache_argument(model): cache}, use_cache=True, return_dict=True)
        crossed = [] if encoded is None else tensors_of(cache_in(result).cross_attention_cache)
        return result.logits[0], crossed

    def encode(self, model: Any, source: Tensor, length: int) -> list[Tensor]:
        """The keys and values that the decoder makes of a source, whose tokens from `length` on are masked."""
        with self.computing():
            inputs = encode_source(model, source, self._tokens.new_tensor([length]))
            inputs["decoder_input_ids"] = self._tokens[:1, None]
            return tensors_of(cache_in(model(**inputs, use_cache=True, return_dict=True)).cross_attention_cache)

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


def distance(actual: Tensor, expected: Tensor) -> float:
    """The largest relative error of a row, over the items that the model itself gives a number for."""
    is_number = expected.abs() < _HUGE
    actual, expected = (torch.where(is_number, x.float(), 0) for x in (actual, expected))
    sizes = expected.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    return ((actual - expected).norm(dim=1) / sizes).max().item()
