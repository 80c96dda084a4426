"""How many positions a model has."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from exjax.frontends.transformers.reference import FAILURES, Reference
from exjax.frontends.transformers.rope import changes_frequencies, rope_types


class PromptLimit(NamedTuple):
    """Longer prompts fit in the cache, but exjax cannot give the model's own answers to them."""

    tokens: int
    cause: str


def fit_positions(reference: Reference, max_length: int) -> tuple[int, int]:
    """The lengths of a source and of the decoder's cache, within the positions that the model has."""
    model = reference.model
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or max_length
    rotary = [module for module in model.modules() if rope_types(module)]
    limits = [] if rotary else [limit]
    for module in rotary:
        for layer_type, kind in rope_types(module).items():
            if kind == "longrope":
                parameters = module.config.rope_parameters[layer_type] if layer_type else module.config.rope_parameters
                limits.append(parameters.get("original_max_position_embeddings", limit))
            elif changes_frequencies(kind):
                limits.append(limit)
    source_length = min([max_length, *limits])
    length = min(source_length, getattr(config, "max_target_positions", None) or source_length)
    reference.require_memory(length)
    # A table of positions can be shorter than the configuration says, or go by another name there.
    if reference.crossed and not reference.takes_features:
        tried = min(source_length, reference.longest_source)
        if (reached := largest(partial(_encodes, reference.widened()), 2, tried)) < tried:
            source_length = reached
    return source_length, largest(partial(_decodes, reference.widened()), 2, length)


def largest(holds: Callable[[int], bool], least: int, most: int) -> int:
    """The last number for which a condition holds, which it does for `least`. It is likely to be `most`."""
    if most <= least or holds(most):
        return most
    while most - least > 1:
        middle = (least + most) // 2
        least, most = (middle, most) if holds(middle) else (least, middle)
    return least


def _encodes(reference: Reference, length: int) -> bool:
    try:
        reference.encode(reference.fresh(), reference.source(length), length)
    except FAILURES:
        return False
    return True


def _decodes(reference: Reference, length: int) -> bool:
    past = [tensor[:, :, : length - 1] for tensor in reference.random_cache(1, length)]
    try:
        reference.decode(reference.fresh(), reference.tokens(1, 1), [0], past, reference.random_states(1))
    except FAILURES:
        return False
    return True
