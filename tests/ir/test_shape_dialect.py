import contextlib
import dataclasses
import random

import pytest

from exjax import FormatError
from exjax.ir import (
    IrContext,
    ScalarType,
    SpecViolationError,
    SymbolicDim,
    SymbolicDimManager,
    SymbolicDimProduct,
    SymbolTable,
    shape,
    symbol,
)
from exjax_ir.shape.parse import parse_or_name, parse_size
from exjax_ir.shape.sizes import substitute

FACTS = ["known_non_negative", "known_negative_one", "known_not_one", "known_not_zero"]


def test_a_dialect_is_registered_once():
    context = IrContext()
    assert list(context.dialects) == ["aten", "edge", "quantized_decomposed", "shape"]
    assert context.register_dialect("shape") is context.dialects["shape"]
    assert context.dialects["shape"].ops == ["shape.dim", "shape.tie_product_equal"]


def test_a_dim_is_updated_unchecked():
    dim = SymbolicDim("S0", 10)
    assert not dim.is_dynamic
    dim.name, dim.value = "S1", None
    for fact in FACTS:
        assert not getattr(dim, fact)
        setattr(dim, fact, True)
    assert dim.is_dynamic
    assert not dim.merge(SymbolicDim("other"))  # non-negative, and also -1


@pytest.mark.parametrize(
    ("first", "second", "merged"),
    [
        ({"value": 10}, {"value": 10}, {"value": 10}),
        ({}, {"value": 10}, {"value": 10}),
        ({"known_not_one": True}, {"known_not_zero": True}, {"known_not_one": True, "known_not_zero": True}),
        ({"value": 20}, {"value": 10}, None),
        ({"known_non_negative": True}, {"known_negative_one": True}, None),
        ({"known_not_one": True}, {"value": 1}, None),
        ({"value": 0}, {"known_not_zero": True}, None),
        ({"upper": 8}, {"value": 9}, None),
    ],
)
def test_merging(first, second, merged):
    a, b = SymbolicDim("a", **first), SymbolicDim("b", **second)
    assert a.merge(b) == (merged is not None)
    assert dataclasses.astuple(a) == dataclasses.astuple(SymbolicDim("a", **(merged or first)))
    assert dataclasses.astuple(b) == dataclasses.astuple(SymbolicDim("b", **second))


def test_products():
    s0, s1, empty = SymbolicDim("S0"), SymbolicDim("S1"), SymbolicDimProduct()
    assert (empty.is_empty, empty.factor) == (True, 1)
    assert not SymbolicDimProduct([s0], 10).is_empty
    assert SymbolicDimProduct([s0], 10) != empty
    assert SymbolicDimProduct([s0, s1]) == SymbolicDimProduct([s1, s0]) != SymbolicDimProduct([s0, s0])


def test_the_table():
    owner, dim, tie = object(), SymbolicDim("S0"), shape.tie_product_equal(0, 0, [])
    table = SymbolTable(owner)
    assert table.owner is owner
    assert (table.insert(dim), table.insert(tie)) == ("S0", "tie_product_equal")
    assert (table.lookup("S0"), table.lookup("S1"), table.lookup("tie_product_equal")) == (dim, None, [tie])


def test_the_manager():
    manager = SymbolicDimManager()
    s0, s1, c10 = dims = manager.new_dim(), manager.new_dim(), manager.constant(10)
    assert [(dim.name, dim.is_dynamic) for dim in dims] == [("S0", True), ("S1", True), ("C10", False)]
    assert all(manager.table.lookup(dim.name) is dim for dim in dims)
    assert not manager.is_equal(s0, s1)
    assert manager.map_equal(s0, s1)
    assert manager.root(s1) is s0
    assert [manager.is_equal(s0, s1), manager.is_equal(s0, c10), manager.is_equal(s1, c10)] == [True, False, False]
    assert [dim.name for dim in manager.dims_for((None, 2))] == ["S2", "C2"]


def test_the_dim_op():
    node = shape.dim("S0")
    assert (shape.rename(node, "S1").name, node.name) == ("S1", "S0")
    assert [(value.type, value.node) for value in node.outputs] == [(ScalarType("index"), node)]


def test_the_tie_op():
    manager = SymbolicDimManager()
    dims = [manager.new_dim() for _ in range(5)]
    values = tuple(shape.dim(dim.name).output for dim in dims)
    tie = shape.tie_product_equal(2, 3, values)
    assert (tie.args["lhs"], tie.args["rhs"]) == (values[:2], values[2:])
    sides = manager.product(dims[:2]), manager.product(dims[2:])
    assert not manager.is_product_equal(*sides)
    manager.table.insert(tie)
    assert manager.is_product_equal(*sides)


def test_a_reshape_is_resolved_or_refused():
    n, m = symbol("n"), symbol("m")
    assert SymbolicDimManager().resolve_reshape((n, m, 6), (m, -1, 2)) == (m, 3 * n, 2)
    with pytest.raises(SpecViolationError, match="cannot be reshaped"):
        SymbolicDimManager().resolve_reshape((n, 4), (m, 4))


def test_a_reshape_is_resolved_through_sums():
    n = symbol("n")
    assert SymbolicDimManager().resolve_reshape((2 * n + 2, 3), (n + 1, -1)) == (n + 1, 6)
    assert SymbolicDimManager().resolve_reshape((n, 3), (2, -1)) is None


@pytest.mark.parametrize(
    ("text", "simplest"),
    [
        ("1 + n + 1 + n", "(2 * n) + 2"),
        ("2 * (n + 1) - n - 3", "n - 1"),
        ("n * m * 3 * n", "3 * m * (n ** 2)"),
        ("(6 * n + 6) * m // (2 * m)", "(3 * n) + 3"),
        ("(n + 1) // 2 - (1 + n) // 2", "0"),
        ("n + 1 > n", "True"),
        ("0.1 * n * 3", "(0.1 * n) * 3"),
    ],
)
def test_sizes_have_one_form(text, simplest):
    assert str(parse_size(text)) == simplest


def test_simplifying_keeps_the_value():
    rng = random.Random(0)

    def text(depth):
        if not depth or rng.random() < 0.2:
            return rng.choice(["n", "k", "n", "0", "1", "2", "6", "(-2)"])
        form = rng.choice(
            ["({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "max({}, {})", "({} ** 2)"]
        )
        return form.format(text(depth - 1), text(depth - 1))

    for source in (text(4) for _ in range(500)):
        with contextlib.suppress(FormatError):  # a division by zero
            expected = parse_size(source.replace("n", "7").replace("k", "5"))
            assert substitute(parse_size(source), {"n": 7, "k": 5}) == expected, source


def test_ranges_and_guards_become_conditions():
    n, m, manager = symbol("n"), symbol("m"), SymbolicDimManager()
    manager.bound(manager.named("n"), 2, 8)
    manager.bound(manager.named("m"), 3, None)
    for text in ["n <= 9", "n % 2 == 0", "m == 2 * n", "other > n"]:
        manager.require(parse_size(text))
    assert list(map(str, manager.bounds())) == ["n <= 8", "m >= 3"]
    assert list(map(str, manager.constraints().guards)) == ["m == (2 * n)", "(n % 2) == 0"]
    assert manager.resolve_reshape((m,), (n, 2)) == (n, 2)


def test_a_size_with_no_meaning_equals_only_itself():
    first, again, second = (parse_or_name(f"Mystery(Symbol('{name}'))") for name in "aab")
    assert first == again != second
    assert first == symbol("opaque_ad80b43ed2c5873c")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Add(FloorDiv(Symbol('n', positive=True, integer=True), Integer(2)), Integer(-1))", 2),
        ("Max(Integer(1), Mod(Symbol('n'), Integer(4)))", 3),
        ("TruncToInt(Mul(Float('1.5', precision=53), ToFloat(Symbol('n'))))", 10),
        ("2 <= n <= 6 or not n % 7", True),
        ("math.ceil(n / 2) if n > 1 else -1", 4),
    ],
)
def test_expressions_are_parsed_and_print_as_they_parse(text, value):
    size = parse_size(text)
    assert substitute(size, {"n": 7}) == substitute(parse_size(str(size)), {"n": 7}) == value


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').getcwd()",
        "Add(" * 150 + "n" + ")" * 150,
        "-" * 50_000 + "n",
        "9 ** 9 ** 9",
        "n" * 200_000,
        "Add(",
    ],
    ids=lambda text: text[:12],
)
def test_other_text_is_refused(text):
    with pytest.raises(FormatError):
        parse_size(text)
