"""What a model keeps from one call to the next, found by looking at it after a few tokens.

Keys and values, compressed or not, are its `cache`, which has positions. Any other tensor with a row for each sequence
is its `state`. The rest, such as a count of tokens, is neither. A model that keeps nothing reads all tokens again at
each step, so those are its cache.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig

from exjax_ir.errors import UnsupportedError

Path = tuple[Any, ...]

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_COMPRESSED = "compressed_states"
_FEWER = 5  # tokens than the first sample has, so that whatever grows with them shows


def cache_argument(model: Any) -> str:
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in _CACHE_NAMES if name in accepted), "past_key_values")


def cache_in(result: Any) -> Any:
    return next((item for name, item in result.items() if name in _CACHE_NAMES or isinstance(item, Cache)), None)


def tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers if layer.keys is not None for tensor in (layer.keys, layer.values)]


@dataclass
class Kept:
    """The decoder's cache, of the model's own class, and the attributes that a call gives its modules."""

    cache: Any
    attributes: dict[str, Tensor] = field(default_factory=dict)
    tokens: Tensor | None = None  # as [rows, 1, positions, 1], if the model reads them again

    @property
    def layers(self) -> list[Any]:
        return getattr(self.cache, "layers", [])

    def tensors(self) -> dict[Path, Tensor]:
        found: dict[Path, Tensor] = {}
        _map_tensors(found.setdefault, self)
        return found

    @contextmanager
    def lent_to(self, model: Any) -> Iterator[None]:
        """The modules have the attributes for one call, and their new values are then taken back."""
        places = {
            name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in self.attributes
        }
        before = {name: getattr(*place, None) for name, place in places.items()}
        for name, place in places.items():
            setattr(*place, self.attributes[name])
        try:
            yield
        finally:
            for name, place in places.items():
                self.attributes[name] = getattr(*place)
                setattr(*place, before[name])


class Memory:
    """`cache` has one row, as [1, heads, positions, width]. `state` has three, each left by other tokens."""

    def __init__(self, name: str, kept: Kept, sample: Callable[[int, int], Kept]) -> None:
        """`kept` is of one row. `sample` gives what the model keeps of so many rows and tokens."""
        self._kept = kept
        one = self._kept.tensors()
        self._cache_paths = [path for path in one if _has_positions(path)]
        others = [path for path, tensor in one.items() if tensor.ndim and not _has_positions(path)]
        two = sample(2, _FEWER).tensors() if others else {}
        self._state_paths = [path for path in others if path not in two or two[path].shape != one[path].shape]
        for path in self._state_paths:
            if path not in two or len(one[path]) != 1 or two[path].shape != (2, *one[path].shape[1:]):
                place = ".".join(map(str, path))
                raise UnsupportedError(f"{name} keeps {place}, which is neither keys nor a state of a fixed size")
        self.cache = [_with_heads(path, one[path]) for path in self._cache_paths]
        self.state = [torch.cat([one[path], two[path]]) for path in self._state_paths]
        self.kinds = [path[3] if len(path) > 1 else "tokens" for path in self._cache_paths]
        self.rereads = kept.tokens is not None
        if not self.cache and not self.state:
            raise UnsupportedError(
                f"{name} keeps its past neither in a cache of transformers nor in a state of a fixed size"
            )
        # A window over the last tokens' ids may begin with another token than 0. One token leaves that in view.
        windows = [path for path in self._state_paths if not one[path].is_floating_point()]
        first = sample(1, 1).tensors() if windows else {}
        self._first_ids = [int(first[path].flatten()[0]) if path in windows else 0 for path in self._state_paths]
        self.is_compressed = _COMPRESSED in self.kinds
        self.windows = {layer.sliding_window for layer in self._kept.layers if getattr(layer, "is_sliding", False)}

    def begun(self, state: Sequence[Tensor], start: Tensor) -> list[Tensor]:
        """With the model's own first state in each row that is at the start, where a generator gives zeros."""
        return [
            tensor.masked_fill((start == 0).view(-1, *[1] * (tensor.ndim - 1)), first) if first else tensor
            for tensor, first in zip(state, self._first_ids)
        ]

    def holding(self, cache: Sequence[Tensor], state: Sequence[Tensor], is_stepwise: bool = False) -> Kept:
        """What the model would keep, with these tensors. It gets copies of the state, since it writes over that.

        A `is_stepwise` cache asks for the state after each token, as in speculative decoding. The model then takes
        the tokens of a call through its recurrence one by one, and through its other layers together.
        """
        given = {path: x[:, 0] if _COMPRESSED in path else x for path, x in zip(self._cache_paths, cache, strict=True)}
        states = dict(zip(self._state_paths, state, strict=True))
        kept = _map_tensors(lambda path, x: given[path] if path in given else states.get(path, x).clone(), self._kept)
        if is_stepwise:
            kept.cache.get_recurrent_states_to_keep = lambda *_, **__: 2**31
        return kept

    def after(self, length: int, cache: Sequence[Tensor], state: Sequence[Tensor], is_stepwise: bool) -> Kept:
        """Like `holding`, for one call of the model's own code after `length` tokens."""
        # Only compressed keys are written in place.
        cache = [x[:, :, :length].clone() if k == _COMPRESSED else x[:, :, :length] for k, x in zip(self.kinds, cache)]
        kept = self.holding(cache, state, is_stepwise)
        for layer in kept.layers:
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(length)
            if getattr(layer, "keys", None) is not None:
                _prepare_keys(layer, length)
        return kept

    def contents(self, kept: Kept) -> tuple[list[Tensor], list[Tensor]]:
        """The cache and the state."""
        found = kept.tensors()
        return [_with_heads(path, found[path]) for path in self._cache_paths], [
            *map(found.__getitem__, self._state_paths)
        ]


def _has_positions(path: Path) -> bool:
    return path == ("tokens",) or (path[:2] == ("cache", "layers") and path[3] in ("keys", "values", _COMPRESSED))


def _with_heads(path: Path, tensor: Tensor) -> Tensor:
    return tensor[:, None] if _COMPRESSED in path else tensor


def _prepare_keys(layer: Any, length: int) -> None:
    """Leaves a window only the keys that it would have. What a call adds is not kept, to spare memory."""
    if layer.is_sliding:
        layer.cumulative_length = length
        layer.keys, layer.values = (x[:, :, 1 - layer.sliding_window :] for x in (layer.keys, layer.values))

    def update(*args: Any, **kwargs: Any) -> Any:
        result = type(layer).update(layer, *args, **kwargs)
        layer.keys, layer.values = (x.new_zeros(()).expand_as(x) for x in (layer.keys, layer.values))
        return result

    layer.update = update


def _map_tensors(function: Callable[[Path, Tensor], Tensor], item: Any, path: Path = ()) -> Any:
    """A copy of nested lists, dicts and objects, with what the function gives for each tensor in them."""
    if isinstance(item, Tensor):
        return function(path, item)
    if isinstance(item, list | tuple):
        return type(item)(_map_tensors(function, part, (*path, index)) for index, part in enumerate(item))
    is_object = hasattr(item, "__dict__") and not callable(item) and not isinstance(item, PreTrainedConfig)
    if not is_object and not isinstance(item, dict):
        return item
    item = copy.copy(item)
    parts = item if isinstance(item, dict) else vars(item)
    parts.update({key: _map_tensors(function, part, (*path, key)) for key, part in parts.items()})
    return item
