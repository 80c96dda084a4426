"""In chunks of which sizes a model with a state can read a prompt. Running it tells that sooner than exporting it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from exjax.frontends.torch_private import TorchDispatchMode
from exjax.frontends.transformers.attention import IMPLEMENTATION
from exjax.frontends.transformers.copies import copy_of
from exjax.frontends.transformers.methods import Manner
from exjax.frontends.transformers.reference import FAILURES, Reference, distance
from exjax.frontends.transformers.sparing import zero_cache

_SIZES = (8, 64)
_TRIED = 4  # tokens
_MOST_GROWTH = 6  # of the ops for one token. A loop over tokens is unrolled, and each op takes time to compile
_SAME_STATE = 1e-3


def chunk_sizes(reference: Reference, manner: Manner, most: int) -> dict[int, Manner]:
    """Each size that is worth exporting, with its manner. Mamba forgets its state in a chunk unless it is stepwise."""
    sizes, reference = [size for size in _SIZES if size <= most], reference.widened()
    tokens = reference.tokens(1, max(_SIZES))
    for tried in (manner, replace(manner, is_stepwise=True)) if sizes and not reference.crossed else ():
        with suppress(*FAILURES, AttributeError):
            (single, _), (_, actual) = _read(reference, tried, tokens, 1, _TRIED)
            [(_, expected)] = _read(reference, tried, tokens, 1 + _TRIED)
            if all(distance(a.reshape(1, -1), b.reshape(1, -1)) <= _SAME_STATE for a, b in zip(actual, expected)):
                manners = {size: replace(tried, chunk=size) for size in sizes}
                ops = {size: _read(reference, manners[size], tokens, size)[0][0] for size in sizes}
                return {size: manners[size] for size in sizes if ops[size] <= _MOST_GROWTH * single}
    return {}


def _read(reference: Reference, manner: Manner, tokens: Tensor, *sizes: int) -> list[tuple[int, list[Tensor]]]:
    """Reads the first tokens in calls of these sizes. Gives each call's number of ops, and its state."""
    step = reference.step(copy_of(reference.model, IMPLEMENTATION), manner)
    cache, state = zero_cache(reference.own, 1, sum(sizes)), reference.zero_state(1)
    results, start = [], 0
    for size in sizes:
        numbers = tokens.new_tensor([start]), tokens.new_zeros(1)
        with reference.computing(), _Counter() as counter:
            _, cache, state = step(tokens[:, start : start + size], *numbers, cache, state)
        results.append((counter.count, state))
        start += size
    return results


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return op(*args, **(kwargs or {}))
