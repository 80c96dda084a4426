"""Following a layer's columns through the ops after it, to see into how many independent pieces they fall.

This only guides the choice of shardings. XLA computes the right result whatever is chosen.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from exjax.passes.attention.weights import SOFTMAXES
from exjax.runtime.sharding.products import Product, as_product
from exjax_ir.graph import Node, Value
from exjax_ir.traits import Trait
from exjax_kernels.xla.shape.views import permutation

# By dim, the number of pieces along it. After `view(b, t, 8, 64)` 512 columns are {2: 8, 3: 64}. Attention mixes those
# of a head, so where its result is flat again they are {2: 8}.
Pieces = dict[int, int]


def attends(node: Node) -> bool:
    return node.has(Trait.ATTENDS) or node.op == "exjax.cached_attention"


def pieces_of(result: Value, known: Mapping[Value, Pieces]) -> Pieces:
    """From those of its node's operands. Where two meet, as queries and grouped keys do, the finer count."""
    assert result.node
    found: Pieces = {}
    for operand in result.node.tensors:
        for dim, count in _passed(result.node, operand, result, known[operand]).items() if operand in known else ():
            if count > found.get(dim, 1):
                found[dim] = count
    return found


def _passed(node: Node, operand: Value, result: Value, pieces: Pieces) -> Pieces:
    old, new = operand.tensor.shape, result.tensor.shape
    if node.has(Trait.RESHAPE):
        return reshaped(pieces, old, new)
    places = _places(node, operand, len(new), pieces)
    return {places[dim]: _resized(count, old[dim], new[places[dim]]) for dim, count in pieces.items() if dim in places}


def _places(node: Node, operand: Value, rank: int, pieces: Pieces) -> dict[int, int]:
    """Where each dim of the operand is in a result of this rank, unless the op mixes along it."""
    dims = range(operand.tensor.rank)
    if node.has(Trait.PERMUTE):
        return {dim: place for place, dim in enumerate(permutation(node))}
    if (product := as_product(node)) and operand in (product.left, product.right):
        return _in_product(product, operand, pieces)
    if node.has(Trait.FINDS_POSITIONS, Trait.FILLS) or not dims:
        return {}
    if attends(node):
        return {dim: dim for dim in dims[:-2]} if len(dims) == rank else {}
    named: Any = node.args.get("dim")
    named = [named] if isinstance(named, int) else named if isinstance(named, tuple) else []
    if node.op in SOFTMAXES:
        return {dim: dim for dim in dims if dim != named[0] % rank}
    if node.has(Trait.STACKS):
        return {dim: dim + (dim >= named[0] % rank) for dim in dims}
    if named and len(dims) - len(named) == rank:
        left = [dim for dim in dims if dim not in named and dim - len(dims) not in named]
        return {dim: place for place, dim in enumerate(left)}
    if len(dims) == rank or (len(dims) < rank and node.has(Trait.POINTWISE, Trait.ELEMENTWISE, Trait.EXPAND)):
        return {dim: dim + rank - len(dims) for dim in dims}
    return {}


def _in_product(product: Product, operand: Value, pieces: Pieces) -> dict[int, int]:
    """A product for each head leaves the heads as the only pieces."""
    own, other = product.left_labels, product.right_labels
    own, other = (own, other) if operand is product.left else (other, own)
    places = {dim: product.labels.index(own[dim]) for dim in pieces if own[dim] in product.labels}
    return {dim: place for dim, place in places.items() if own[dim] in other} or places


def _resized(count: int, old: Any, new: Any) -> int:
    if not isinstance(new, int):
        return count
    return new if count == old and new < old else math.gcd(count, new)


def reshaped(pieces: Pieces, old: Sequence[Any], new: Sequence[Any]) -> Pieces:
    """Dims that both shapes start or end with stay. Those between share out their pieces, from the last dim back."""
    sources, places = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    found: Pieces = {}
    for end in (0, -1):
        while sources and places and old[sources[end]] == new[places[end]]:
            found[places.pop(end)] = pieces.get(sources.pop(end), 1)
    count = math.prod(pieces.get(dim, 1) for dim in sources)
    for place in reversed(places):
        is_static = isinstance(new[place], int)
        found[place] = math.gcd(count, new[place]) if is_static else count if place == places[0] else 1
        count //= found[place]
    return {dim: count for dim, count in found.items() if count > 1}
