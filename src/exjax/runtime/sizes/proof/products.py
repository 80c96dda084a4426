"""Rules for products of matrices, and for attention."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence

import numpy as np

from exjax.runtime.sizes.proof.facts import READS_PADDING, Facts, Unproven, combined, least
from exjax.runtime.sizes.proof.intervals import ANYTHING, ZERO
from exjax.runtime.sizes.proof.masks import NOT_HIDDEN, hidden
from exjax.runtime.sizes.proof.reductions import summed
from exjax.runtime.sizes.proof.step import Rules, Step
from exjax.runtime.sizes.rows import einsum_labels
from exjax_ir.graph import Value
from exjax_ir.traits import Trait

rules = Rules()

# A name for each dim of a tensor. Those that broadcast count back from -1.
Labels = Sequence[Hashable]


def _contracted(step: Step, factors: Sequence[tuple[Value, Labels]], result: Labels) -> Facts:
    """Of the sum of the factors' products over the labels that the result lacks."""
    labels = list(dict.fromkeys([*result, *(label for _, own in factors for label in own)]))
    if any(len(set(own)) < len(own) for _, own in factors):
        raise Unproven("takes a diagonal")
    operands = [step.facts(value).moved([labels.index(label) for label in own]) for value, own in factors]
    products = combined(operands, lambda *held: functools.reduce(operator.mul, held))
    return summed(step, products, range(len(result), len(labels)))


def _batch(rank: int) -> list[Hashable]:
    return [*range(-rank, 0)]


def _matmul(step: Step, left: Value, right: Value) -> Facts:
    rows = ["row"] if left.tensor.rank > 1 else []
    columns = ["column"] if right.tensor.rank > 1 else []
    factors = [
        (left, [*_batch(left.tensor.rank - 2), *rows, "inner"]),
        (right, [*_batch(right.tensor.rank - 2), "inner", *columns]),
    ]
    return _contracted(step, factors, [*_batch(len(step.shape) - len(rows + columns)), *rows, *columns])


@rules.on("matmul mm bmm mv dot")
def _product(step: Step) -> Facts:
    return _matmul(step, *step.node.tensors)


@rules.on("addmm baddbmm")
def _product_with_bias(step: Step) -> Facts:
    bias, left, right = step.node.tensors
    factors = [step.facts(step.args[name]) for name in ("alpha", "beta")]
    operands = [_matmul(step, left, right), step.broadcast(bias, len(step.shape)), *factors]
    return combined(operands, lambda product, bias, alpha, beta: product * alpha + bias * beta)


@rules.on("linear")
def _linear(step: Step) -> Facts:
    input, weight, bias = (step.args[name] for name in ("input", "weight", "bias"))
    batch, columns = _batch(input.tensor.rank - 1), ["column"] * (weight.tensor.rank - 1)
    product = _contracted(step, [(input, [*batch, "inner"]), (weight, [*columns, "inner"])], [*batch, *columns])
    return combined([product, step.broadcast(bias, len(step.shape))], operator.add) if bias else product


@rules.on("outer")
def _outer(step: Step) -> Facts:
    left, right = step.node.tensors
    return _contracted(step, [(left, ["row"]), (right, ["column"])], ["row", "column"])


@rules.on(Trait.EINSUM)
def _einsum(step: Step) -> Facts:
    terms, arrow, result = step.args["equation"].replace(" ", "").partition("->")
    if not arrow:
        letters = terms.replace(",", "").replace(".", "")
        result = "..." + "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    factors = [(value, einsum_labels(term, value)) for term, value in zip(terms.split(","), step.args["tensors"])]
    return _contracted(step, factors, einsum_labels(result, step.node.output))


@rules.on(Trait.ATTENDS)
def _attention(step: Step) -> Facts:
    """The facts are lined up as the scores are: the batch, the queries and the keys."""
    rank = len(step.shape)
    queries, keys = rank - 2, rank - 1
    query, key, value = (step.broadcast(step.args[name], rank) for name in ("query", "key", "value"))
    for facts in (query, key, value):
        step.require_unpadded(facts, [rank - 1, *[rank - 3] * step.args.get("enable_gqa", True)])
    if step.args.get("key_segments"):
        raise Unproven("has segments, which may follow from the padding")
    by_key = [facts.moved([*range(queries), keys]) for facts in (key, value)]
    mask = step.args["attn_mask"]
    scores = combined([query, *by_key, step.broadcast(mask or 1, rank)], lambda *held: held[-1])
    result = Facts.of(scores.without([keys]).axes, ANYTHING)
    if (key_axis := scores.along(keys)) is None:
        return result
    step.risks_nan = True
    if step.args.get("is_causal") or step.args.get("right") == 0:
        if query_axis := scores.along(queries):
            real = least(query_axis.real, key_axis.real)
            return result.with_axis(query_axis.resized(query_axis.size, real, step.node))
        step.require(step.shape[queries], key_axis.real, cause=key_axis.cause)
        return result
    step.require_whole(scores, [keys])
    if mask is None:
        raise Unproven(f"{READS_PADDING}, since it has no mask")
    if mask.tensor.dtype == np.bool_:
        is_hidden = scores.padding([keys]) == ZERO
    else:
        last = [mask.tensor.rank - 1]
        is_hidden = bool(hidden(step, mask, last).places(last))
    if not is_hidden:
        raise Unproven(NOT_HIDDEN)
    return result
