from types import SimpleNamespace

import numpy as np
import pytest

from exjax.ir import ProgramBuilder
from exjax.passes.patterns import Var, op
from exjax_ir.traits import Trait

b = ProgramBuilder()
X = b.placeholder("x", np.ones((2, 3), "float32"))
NEG = b.call_operator("aten.neg", (X,))
VIEW = b.call_operator("aten.view", (NEG, (6,)))
SUM = b.call_operator("aten.add.Tensor", (VIEW, 2))
NEGATION = op("aten.neg.default", self=Var("x"))


def test_parts_are_found_by_op_trait_constant_and_predicate():
    view = op(Trait.RESHAPE, self=NEGATION).named("view")
    assert op("aten.add.Tensor", self=view, other=2, alpha=bool).match(SUM.node) == {"x": X, "view": VIEW.node}


@pytest.mark.parametrize(
    "pattern",
    [
        op(Trait.PRODUCT),
        op(other=3),
        op(self=NEGATION),
        op(other=op()),
        op(absent=Var("x")),
        op().where(lambda n: False),
    ],
)
def test_what_differs_does_not_match(pattern):
    assert pattern.match(SUM) is None


def test_an_optional_node_may_be_absent():
    pattern = op(Trait.RESHAPE, self=NEGATION).if_any().named("view")
    assert [pattern.match(value) for value in (VIEW, NEG, X)] == [
        {"x": X, "view": VIEW.node},
        {"x": X, "view": None},
        None,
    ]


@pytest.mark.parametrize(("uses", "open", "matches"), [(1, True, True), (2, True, False), (1, False, False)])
def test_a_shared_or_overridden_node_is_not_looked_through(uses, open, matches):
    scope = SimpleNamespace(uses=lambda value: uses, may_look_through=lambda node: open)
    assert op(self=NEGATION.used_once()).matches(VIEW.node, scope) == matches
