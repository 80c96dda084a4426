"""In chunks of which sizes a model with a state can read a prompt. Running it tells that sooner than exporting it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from exjax.frontends.torch_private import TorchDispatchMode
from exjax.frontends.transformers.attention import IMPLEMENTATION
from exjax.frontends.transformers.checks import zero_cache
from exjax.frontends.transformers.copies import copy_of
from exjax.frontends.transformers.methods import Manner
from exjax.frontends.transformers.reference import FAILURES, Reference, distance

_SIZES = (8, 64)
_TRIED = 4  # tokens
_MOST_GROWTH = 6  # of the ops for one token. A loop over tokens is unrolled, and each op takes time to compile
_SAME_STATE = 1e-3


def chunk_sizes(reference: Reference, manner: Manner, most: int) -> Iterator[tuple[int, Manner]]:
    """Each size that is worth exporting, with its manner. Mamba forgets its state in a chunk unless it is stepwise."""
    sizes = [size for size in _SIZES if size <= most]
    for tried in (manner, replace(manner, is_stepwise=True)) if sizes and not reference.crossed else ():
        if counts := _ops_if_it_continues(reference.widened(), tried):
            single, chunk, longer = counts
            growing = (size for size in sizes if chunk + (size - _TRIED) * (longer - chunk) <= _MOST_GROWTH * single)
            yield from ((size, replace(tried, chunk=size)) for size in growing)
            return


def _ops_if_it_continues(reference: Reference, manner: Manner) -> tuple[int, int, int] | None:
    """The ops for a token, for a chunk after it, and for both at once; or `None` if the two ways leave other states."""
    step, tokens = reference.step(copy_of(reference.model, IMPLEMENTATION), manner), reference.tokens(1, 1 + _TRIED)

    def read(start: int, stop: int, cache: list[Tensor], state: list[Tensor]) -> tuple[int, list[Tensor], list[Tensor]]:
        with reference.computing(), _Counter() as counter:
            _, cache, state = step(tokens[:, start:stop], tokens.new_tensor([start]), tokens.new_zeros(1), cache, state)
        return counter.count, cache, state

    empty = zero_cache(reference.own, 1, 1 + _TRIED), reference.zero_state(1)
    try:
        single, *past = read(0, 1, *empty)
        (chunk, _, actual), (longer, _, expected) = read(1, 1 + _TRIED, *past), read(0, 1 + _TRIED, *empty)
    except (*FAILURES, AttributeError):
        return None
    is_same = all(distance(a.reshape(1, -1), b.reshape(1, -1)) <= _SAME_STATE for a, b in zip(actual, expected))
    return (single, chunk, longer) if is_same else None


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return op(*args, **(kwargs or {}))
