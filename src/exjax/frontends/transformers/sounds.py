"""Exporting an encoder of sounds of any length.

Convolutions and norms over time would see padding, so a sound has none. The method keeps its guards, by which a
generator knows the lengths that it stands for, and the sizes of its results tell how many positions a sound makes.
"""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from exjax.frontends.transformers.encoder import Encoders, is_right
from exjax.frontends.transformers.methods import Encode
from exjax.frontends.transformers.positions import encodes, largest
from exjax.frontends.transformers.reference import Reference
from exjax.frontends.transformers.traced import Traced
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import values_in
from exjax_ir.program import ShapeConstraints
from exjax_ir.shape.sizes import may_hold, substitute, symbols_of
from exjax_ir.types import TensorType

_MOST_ITEMS = 2**27  # of one tensor. An encoder may attend among many more frames than it makes positions


def export_sound_encoder(reference: Reference, most: int) -> Encoders:
    """For sounds that make up to `most` positions. Code for a mask may fix the length, so it is first left out."""
    most = min(most, reference.longest_source)
    with suppress(UnsupportedError):
        return _export(reference, most, masks_sounds=False)
    return _export(reference, most, masks_sounds=True)


def _export(reference: Reference, most: int, masks_sounds: bool) -> Encoders:
    unit = reference.short_source
    args = reference.source(unit), reference.tokens(1).fill_(1)
    traced = Traced(reference, partial(Encode, masks_sounds=masks_sounds), args, [{1: torch.export.Dim.DYNAMIC}, None])
    program, guards = traced.program("encode"), traced.guarded.constraints.guards
    [symbol] = symbols_of(program.user_inputs["source"].tensor.shape[1])
    least, limit = traced.guarded.constraints.ranges[symbol]
    size = next(iter(values_in(program.graph.outputs))).tensor.shape[2]

    types = (type for node in program.graph.nodes for type in node.types if isinstance(type, TensorType))
    counts = {count for type in types if symbols_of(count := math.prod(type.shape)) == {symbol}}

    def positions(length: int) -> int:
        return substitute(size, {symbol: length})

    def is_served(length: int) -> bool:
        fits = length <= (limit or length) and positions(length) <= most
        fits = fits and all(substitute(count, {symbol: length}) <= _MOST_ITEMS for count in counts)
        return fits and all(may_hold(guard, {symbol: length}) for guard in guards)

    if positions(unit) != reference.crossed[0].shape[2] or not is_served(2 * unit):
        raise UnsupportedError(f"the encoder of {reference.name} has code that depends on the length of a sound")
    # Some models take only whole frames, so the search goes by multiples of the example.
    whole = unit * largest(lambda count: is_served(count * unit), 2, most)
    lengths = [*range(unit, whole, unit), next(filter(is_served, reversed(range(whole, whole + unit))))]
    wide = reference.widened()
    longest = lengths[largest(lambda at: encodes(wide, lengths[at]), 0, len(lengths) - 1)]  # a table may end sooner
    for length in next(filter(is_served, range(unit + 1, 2 * unit + 1))), longest:
        if not is_right(traced, reference, [(length, length)]):
            raise UnsupportedError(
                f"the exported encoder of {reference.name} gives other results at a size of {length:,}"
            )
    constraints = ShapeConstraints({symbol: (least, longest)}, guards)
    return Encoders({"encode": replace(program, constraints=constraints)}, positions(longest))
