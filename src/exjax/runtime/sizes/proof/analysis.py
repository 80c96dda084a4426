"""Taking the rules through a graph."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from exjax.passes.rewrite import constant_weights
from exjax.runtime.sizes.proof import indexing, layers, pointwise, products, reductions, slices, views
from exjax.runtime.sizes.proof.facts import READS_PADDING, Facts, Unproven
from exjax.runtime.sizes.proof.intervals import ANYTHING, held_as, of_array
from exjax.runtime.sizes.proof.outcome import when_padded
from exjax.runtime.sizes.proof.step import Demand, Ledger, Rule, Step, is_one_of, real_extents
from exjax_ir.graph import Node, Value, stated, values_in
from exjax_ir.program import Program
from exjax_ir.shape.sizes import Expr, symbols_of
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, symbols_in

_RULES = [module.rules for module in (views, slices, indexing, reductions, products, pointwise, layers)]
# Weights up to this size are read, since a model may keep the value of its mask in one.
_SMALL = 64
# Beside ops that give integers, these may give a number for a NaN.
_DROPS_NAN = "nan_to_num fmax fmin sign sgn heaviside threshold hardshrink softshrink copysign pow.Scalar"
_READS_TYPE_OF_OTHER = "type_as expand_as view_as reshape_as to.other"


class _Number(enum.Enum):
    """What is known of a Python number."""

    SAME = "is the same in both runs"
    VARIES = "depends on a padded size"


class Analysis:
    """`fills` has the value of each padded input. A user's kernel serves the `unknown_ops`, and may do anything."""

    def __init__(
        self, program: Program, padded: Collection[str], fills: Mapping[Value, Any], unknown_ops: Collection[str]
    ) -> None:
        constants = constant_weights(program).items()
        weights = {v: array for v, array in constants if not v.tensor.is_permuted and not v.tensor.packing}
        self.ledger = Ledger(frozenset(padded), weights)
        self._unknown_ops = unknown_ops
        self._known = self.ledger.known
        self._known.update({value: self._input(value, fills) for value in program.graph.inputs})
        self._given = set().union(*(symbols_in(value.type) for value in program.graph.inputs))
        # A tensor whose real part is right unless a NaN from the padding has got into it.
        self._at_risk: set[Value] = set()
        for node in program.graph.nodes:
            self._known.update(zip(node.outputs, self._results(node), strict=True))

    def require_right(self, output: Any) -> None:
        """Cutting the padded run's output back must give the unpadded run's."""
        if not isinstance(output, Value):
            return
        known = self._known[output]
        if isinstance(known, Unproven):
            raise known
        if known is _Number.VARIES and not self._is_stated(output):
            raise Unproven("computes a number from the padded size", output.node)
        if not isinstance(known, Facts):
            return
        for axis in known.axes:
            if axis.outer != 1:
                raise Unproven("leaves padding between its elements", output.node)
            self.ledger.require(axis.size, axis.real, Unproven(READS_PADDING, axis.cause))
        if output in self._at_risk:
            self.ledger.demand(Demand(output, real_extents(output, known)))

    def _input(self, value: Value, fills: Mapping[Value, Any]) -> Facts | _Number:
        if not isinstance(value.type, TensorType):
            return _Number.SAME
        weight = self.ledger.weights.get(value)
        real = of_array(weight) if weight is not None and weight.size <= _SMALL else held_as(ANYTHING, value.type.dtype)
        axes = self.ledger.filled(value, real).axes
        return Facts.of(axes, lambda region: of_array(fills[value]) if region else real)

    def _results(self, node: Node) -> Sequence[Any]:
        if node.has(Trait.SIZE):
            source = self._known[node.tensors[0]]
            may_vary = isinstance(source, Unproven) or bool(source.axes)
            return [self._number(value, may_vary) for value in node.outputs]
        operands = self._operands(node)
        known = [self._known[value] for value in operands]
        if failure := next((item for item in known if isinstance(item, Unproven)), None):
            return [failure] * len(node.outputs)
        if node.has(Trait.ARITHMETIC):
            return [self._number(value, _Number.VARIES in known) for value in node.outputs]
        if not node.outputs:
            return []
        return self._minding_nan(node, [value for value in operands if isinstance(value.type, TensorType)])

    def _minding_nan(self, node: Node, tensors: Sequence[Value]) -> list[Any]:
        """Most ops pass on a NaN from the padding, which then shows in an output. Others need a witness before them."""
        rule = None if node.op in self._unknown_ops else _rule_for(node)
        if rule and _keeps_nan(node):
            results = self._apply(rule, step := Step(node, self.ledger), tensors)
            if step.risks_nan or not self._at_risk.isdisjoint(tensors):
                self._at_risk.update(node.outputs)
            return results
        step = Step(node, self.ledger, free_of_nan=list(filter(self._must_have_no_nan, tensors)))
        results = self._apply(rule, step, tensors)
        for value in filter(_is_inexact, tensors) if step.risks_nan else step.free_of_nan:
            self.ledger.demand(Demand(value, (None,) * value.tensor.rank))
        return results

    def _operands(self, node: Node) -> list[Value]:
        """Without a tensor of which the op reads only the type, unless its shape depends on data."""
        name = "self" if node.has(Trait.FILLS) else "other"
        reads_type = node.has(Trait.FILLS) or is_one_of(node, _READS_TYPE_OF_OTHER)
        if reads_type and name in node.args and symbols_in(node.args[name].type) <= self._given:
            return values_in(tuple(argument for other, argument in node.args.items() if other != name))
        return node.inputs

    def _apply(self, rule: Rule | None, step: Step, tensors: Sequence[Value]) -> list[Any]:
        node = step.node
        sizes = {name: found for name, arg in node.args.items() if (found := list(self._varying_numbers(arg)))}
        try:
            for name, numbers in sizes.items():
                if rule is None or name not in rule.sizes or not all(map(self._is_stated, numbers)):
                    raise Unproven("takes the padded size as a number")
            if rule is None:
                raise Unproven("is not known to keep padding apart")
            results = rule.apply(step)
        except Unproven as failure:
            results = [failure] * len(node.outputs)
        results = [results] if isinstance(results, Facts) else results
        is_untouched = not sizes and not any(step.facts(value).axes for value in tensors)
        finished = []
        for value, result in zip(node.outputs, results, strict=True):
            if isinstance(result, Unproven) and is_untouched:
                result = Facts.of((), ANYTHING)
            finished.append(self._finished(value, result))
        return finished

    def _finished(self, value: Value, result: Facts | Unproven) -> Any:
        """A rule's result, held against the value's type."""
        if isinstance(result, Unproven):
            return Unproven(result.reason, result.node or value.node)
        if not isinstance(value.type, TensorType):
            return _Number.SAME
        if {axis.dim for axis in result.axes} != set(self.ledger.padded_dims(value)):
            return Unproven("gives a shape that does not follow the padding", value.node)
        dtype, result = value.type.dtype, result.fitted(value.type.shape)
        for axis in result.axes:
            if isinstance(axis.size, Expr) and not axis.size.name:
                shrinks = Unproven("gives fewer elements when its operand is padded", value.node)
                self.ledger.require(axis.size, when_padded(axis.size, self.ledger.padded), shrinks)
        return result.mapped(lambda held: held_as(held, dtype))

    def _number(self, value: Value, may_vary: bool) -> _Number:
        varies = self.ledger.varies(stated(value)) or (may_vary and not self._is_stated(value))
        return _Number.VARIES if varies else _Number.SAME

    def _is_stated(self, number: Value | Expr) -> bool:
        """Whether the graph says how the number follows from the inputs' sizes."""
        return stated(number) is not None and symbols_of(stated(number)) <= self._given

    def _varying_numbers(self, argument: Any) -> Iterator[Value | Expr]:
        if isinstance(argument, tuple):
            for item in argument:
                yield from self._varying_numbers(item)
        elif self.ledger.varies(argument) or (isinstance(argument, Value) and self._known[argument] is _Number.VARIES):
            yield argument

    def _must_have_no_nan(self, value: Value) -> bool:
        """Whether the proof counts on the value's having no NaN: in its real part, or in place of a constant."""
        paddings = (held for region, held in self._known[value].held.items() if region)
        return value in self._at_risk or any(held.nan and held.is_constant for held in paddings)


def _rule_for(node: Node) -> Rule | None:
    found = [rules.for_op(node) for rules in _RULES] + [rules.for_traits(node) for rules in _RULES]
    return next(filter(None, found), None)


def _keeps_nan(node: Node) -> bool:
    return all(map(_is_inexact, node.outputs)) and not node.has(Trait.QUANTIZED) and not is_one_of(node, _DROPS_NAN)


def _is_inexact(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.dtype.kind not in "biu"
