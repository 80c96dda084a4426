"""How many positions a model has."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from exjax.frontends.transformers.reference import FAILURES, Past, Reference
from exjax.frontends.transformers.rope import longest_with_fixed_frequencies, rope_types

_UNBOUNDED = 2**24  # beyond which float32 cannot tell positions apart
LONG_SOURCE = 1024  # tokens, which an encoder is quick to check for whatever `max_length` is


class PromptLimit(NamedTuple):
    """Longer prompts fit in the cache, but exjax cannot give the model's own answers to them."""

    tokens: int
    cause: str


class Positions(NamedTuple):
    default: int  # the decoder's, which are `max_length` if it has so many
    most: int  # the decoder's, as far as the model says
    source: int  # likewise, or 0 without an encoder
    most_source: int  # that one export of the encoder may serve


def fit_positions(reference: Reference, max_length: int) -> Positions:
    """A model with RoPE may be converted for more positions than its configuration states."""
    model = reference.model
    config = model.config.get_text_config(decoder=True)
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or _UNBOUNDED
    stated = min(stated, _UNBOUNDED) if stated > 0 else _UNBOUNDED
    if any(map(rope_types, model.modules())):
        stated = min(max(stated, max_length), longest_with_fixed_frequencies(model) or _UNBOUNDED)
    most = min(stated, getattr(config, "max_target_positions", None) or stated)
    length, source_length = min(max_length, most), min(max_length, stated) if reference.crossed else 0
    most_source = source_length
    reference.require_memory(length)
    # A table of positions can be shorter than the configuration says, or go by another name there.
    if reference.crossed and not reference.features:
        most_source = max(source_length, min(stated, LONG_SOURCE))
        tried = min(most_source, reference.longest_source)
        if (reached := largest(partial(encodes, reference.widened()), 2, tried)) < tried:
            source_length, most_source = min(source_length, reached), reached
        elif not _has_table(model, tried):
            most_source = max(most_source, stated)
    reached = largest(partial(_decodes, reference.widened()), 2, length)
    return Positions(reached, most if reached == length else reached, source_length, most_source)


def largest(holds: Callable[[int], bool], least: int, most: int) -> int:
    """The last number for which a condition holds, which it does for `least`. It is likely to be `most`."""
    if most <= least or holds(most):
        return most
    while most - least > 1:
        middle = (least + most) // 2
        least, most = (middle, most) if holds(middle) else (least, middle)
    return least


def _has_table(model: Any, rows: int) -> bool:
    """Whether the encoder may look its positions up in a table of so many rows or more, which could end anywhere."""
    encoder, words = model.get_encoder(), model.get_input_embeddings().weight
    tables = [module.weight for module in encoder.modules() if isinstance(module, torch.nn.Embedding)]
    loose = [*encoder.parameters(recurse=False), *encoder.buffers()]
    return any(max(table.shape, default=0) >= rows and table.shape != words.shape for table in tables + loose)


def encodes(reference: Reference, length: int) -> bool:
    try:
        reference.encode(reference.fresh(), reference.source(length), length)
    except FAILURES:
        return False
    return True


def _decodes(reference: Reference, length: int) -> bool:
    past = Past(length - 1, reference.random_cache(1, length), reference.some_state(1))
    try:
        reference.decode(reference.fresh(), reference.tokens(1, 1), [0], reference.random_encoding(1), past)
    except FAILURES:
        return False
    return True
