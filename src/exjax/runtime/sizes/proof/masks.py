"""Hiding the padding from a softmax or a maximum.

Only minus infinity does that whatever the real elements are. Most models mask with a finite number, such as -10,000
or `finfo.min`, and where that hides a whole row the padding counts as much as the rest. So the graph is changed to put
minus infinity in the padded places.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from exjax.runtime.sizes.proof.facts import Facts, Unproven
from exjax.runtime.sizes.proof.intervals import Interval
from exjax.runtime.sizes.proof.step import Hiding, Step, is_one_of
from exjax_ir.graph import Value
from exjax_ir.traits import Trait

NOT_HIDDEN = "reads the padded places, which no mask is known to hide"

# The weakest mask in use is -10,000, which bfloat16 rounds to -9,984.
_WEAKEST_MASK = 9000
_CARRIES_MASK = (Trait.POINTWISE, Trait.ELEMENTWISE, Trait.RESHAPE, Trait.EXPAND, Trait.COPY, Trait.PERMUTE)


def hidden(step: Step, value: Value, dims: Collection[int], fill: float = -math.inf) -> Facts:
    """The value's facts once its padding along these dims holds `fill`.

    Later nodes see that too in place of a mask's huge number. They still see zeros, which a sum may count on.
    """
    facts = step.facts(value)
    places = set(facts.places(dims))
    if not places:
        return facts
    step.require_whole(facts, dims)
    if not facts.padding(dims).is_only(fill):
        is_cleared = _is_cleared(value, facts.padding(dims))
        if not value.tensor.is_floating or not (is_cleared or _is_masked(step, value)):
            raise Unproven(NOT_HIDDEN)
        hidings = [Hiding(value, dim, axis.real, fill, not is_cleared) for dim in dims if (axis := facts.along(dim))]
        step.ledger.hidings.setdefault(step.node.name, []).extend(hidings)
        # The infinity may go into a mask that is then added to anything, which can give NaN.
        filled, held = Interval(fill, fill, nan=True), facts.held
        facts = Facts.of(facts.axes, lambda region: filled if region & places else held[region])
        if not is_cleared:
            step.ledger.known[value] = facts
    step.risks_nan |= facts.padding(dims).nan
    return facts


def _is_cleared(value: Value, padding: Interval) -> bool:
    """As in `x.relu() * mask`, whose zeros are meant to lose to any real element."""
    node = value.node
    return bool(node and is_one_of(node, "mul multiply") and len(node.tensors) > 1 and padding.is_only(0))


def _is_masked(step: Step, value: Value) -> bool:
    """Whether the model has put a huge number in the value's padding, or in that of what it is computed from."""
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        facts, node = step.ledger.known[current], current.node
        if not isinstance(facts, Facts):
            continue
        paddings = (held.numeric for region, held in facts.held.items() if region)
        if any(held.high <= -_WEAKEST_MASK or held.low >= _WEAKEST_MASK for held in paddings):
            return True
        if node and (node.has(*_CARRIES_MASK) or is_one_of(node, "addmm baddbmm")):
            pending += [operand for operand in node.tensors if operand not in seen]
            seen.update(node.tensors)
    return False
