"""The driver that the passes share: it copies a program node by node, and lets a rule replace any of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from exjax.lowering.infer import infer_types
from exjax.lowering.target import Target
from exjax.passes.patterns import Pattern, Var, op
from exjax_ir.graph import Argument, Graph, Node, Value, is_tensor, map_args, map_values, values_in
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.layout import Layout
from exjax_ir.program import InputKind, InputSpec, Program
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type

# What stands for a node's results, or None to keep the node.
Replacement = Value | Sequence[Argument] | None
# Gets the rewriter and a node whose arguments are values of the new graph; in `Rules`, also the pattern's named parts.
Rule = Callable[..., Replacement]
REORDER = op("exjax.reorder", self=Var("source"))


class Rules:
    """Rules beside their patterns. The first that matches a node and gives something replaces it."""

    def __init__(self) -> None:
        self._rules: list[tuple[Pattern, Rule]] = []

    def on(self, *patterns: Pattern) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self._rules += [(pattern, rule) for pattern in patterns]
            return rule

        return register

    def touch(self, graph: Graph) -> bool:
        return any(pattern.takes(op) for op in {node.op for node in graph.walk()} for pattern, _ in self._rules)

    def __call__(self, b: Rewriter, node: Node) -> Replacement:
        for pattern, rule in self._rules:
            if (found := pattern.match(node, b)) is not None and (results := rule(b, node, **found)) is not None:
                return results
        return None


class Rewriter(GraphBuilder):
    def __init__(self, rule: Rule, target: Target, constants: Mapping[Value, Any], kept: Iterable[Value] = ()) -> None:
        super().__init__(infer_types)
        self.rule, self.target = rule, target
        self.weights = dict(constants)
        self.new_weights: dict[Value, Any] = {}
        self._constants, self._frozen = set(constants), {*constants, *kept}
        self._uses: Counter[Value] = Counter()
        self._added: dict[tuple[Any, ...], Value] = {}

    def uses(self, value: Value) -> int:
        """How often the old graph used what `value` stands for."""
        return self._uses[value]

    def is_constant(self, *arguments: Argument) -> bool:
        """Whether they depend only on weights that the program never writes, and so can be folded."""
        return self._constants.issuperset(values_in(arguments))

    def is_frozen(self, *arguments: Argument) -> bool:
        """The same, but also for weights that the target keeps as they are. What is made of those runs at each call."""
        return self._frozen.issuperset(values_in(arguments))

    def may_look_through(self, node: Node) -> bool:
        return not self.target.is_overridden(node)

    def add_weight(self, name: str, type: TensorType, array: Any) -> Value:
        """A new constant. Only the outermost graph, where `is_constant` finds weights, can take one."""
        value = self.add_input(name, type)
        self.weights[value] = self.new_weights[value] = array
        self._constants.add(value)
        self._frozen.add(value)
        return value

    def add_once(self, op: str, type: Type, /, **args: Argument) -> Value:
        """Like `add`, but all who ask for the same get the same value, so that a tied weight stays one.

        The four methods below share their results in this way.
        """
        if (key := (op, type, *args.items())) not in self._added:
            self._added[key] = self.add(op, type, **args)
        return self._added[key]

    def cast_once(self, value: Value, dtype: Any) -> Value:
        type = value.tensor.with_dtype(dtype)
        if type == value.type:
            return value
        return self.add_once("aten._to_copy.default", type, self=value, dtype=type.dtype)

    def reshape(self, value: Value, shape: tuple[Any, ...]) -> Value:
        if shape == value.tensor.shape:
            return value
        return self.add_once("aten.reshape.default", value.tensor.with_shape(shape), self=value, shape=shape)

    def transpose(self, value: Value) -> Value:
        """Swap the first two dims."""
        first, second, *rest = value.tensor.shape
        type = value.tensor.with_shape((second, first, *rest))
        return self.add_once("aten.transpose.int", type, self=value, dim0=0, dim1=1)

    def reorder(self, value: Value, layout: Layout) -> Value:
        type = value.tensor.with_layout(layout)
        if type == value.type:
            return value
        if earlier := REORDER.match(value, self):
            return self.reorder(earlier["source"], layout)
        return self.add_once("exjax.reorder", type, self=value)

    def there_and_back(self, weight: Value) -> Value:
        """A dequantized N × K matrix, or a stack of them, by way of the K × N shape that it had as floats.

        A rule for a mesh speaks of that shape, so the graph must show it. `decompose` drops the detour.
        """
        *stack, rows, columns = weight.tensor.shape
        dims = {"dim0": len(stack), "dim1": len(stack) + 1}
        there = self.add("aten.transpose.int", weight.tensor.with_shape((*stack, columns, rows)), self=weight, **dims)
        return self.add("aten.transpose.int", weight.type, self=there, **dims)

    def inline(self, graph: Graph, operands: Sequence[Argument]) -> Sequence[Argument]:
        """Add the nodes of `graph`, on `operands`. Returns its outputs."""
        new = dict(zip(graph.inputs, operands, strict=True))
        for node in graph.nodes:
            self.source = node.source
            new.update(
                zip(node.outputs, self.add_node(node.op, map_args(new.__getitem__, node.args), node.types).outputs)
            )
        return map_values(new.__getitem__, graph.outputs)

    def append(self, node: Node) -> Node:
        if self._frozen and self.is_frozen(*node.args.values()) and not node.has(Trait.RANDOM):
            self._frozen.update(node.outputs)
            if self.is_constant(*node.args.values()):
                self._constants.update(node.outputs)
        return super().append(node)

    def copy(self, graph: Graph) -> Graph:
        uses = Counter(values_in((graph.outputs, *(tuple(node.args.values()) for node in graph.nodes))))
        self.adopt(graph.inputs, reserved=(node.name for node in graph.nodes))
        new: dict[Value, Argument] = {value: value for value in graph.inputs}
        self._uses.update({value: uses[value] for value in graph.inputs})
        for old in graph.nodes:
            args = map_args(new.__getitem__, old.args)
            for name, argument in args.items():
                if isinstance(argument, Graph) and not old.has(Trait.FUSED):
                    args[name] = Rewriter(self.rule, self.target.inside(old), {}).copy(argument)
            node, self.source = replace(old, args=args), old.source
            self._uses.update({value: uses[before] for before, value in zip(old.outputs, node.outputs)})
            results = None if self.target.is_overridden(node) else self.rule(self, node)
            if results is None:
                new.update(zip(old.outputs, self.append(node).outputs))
                continue
            for before, value in zip(old.outputs, [results] if isinstance(results, Value) else results, strict=True):
                new[before] = value
                if isinstance(value, Value) and value not in node.outputs:
                    self._uses[value] += uses[before] - (value in node.inputs)

        def restored(old: Value) -> Argument:
            value = new[old]
            return self.reorder(value, old.tensor.layout) if isinstance(value, Value) and is_tensor(old) else value

        return self.get_graph(map_values(restored, graph.outputs))


def constant_weights(program: Program, excluded: Iterable[str] = ()) -> dict[Value, Any]:
    """Those that the program never writes."""
    names = {*program.written_buffers, *excluded}
    return {value: program.weights[name] for name, value in program.weight_inputs.items() if name not in names}


def foldable_weights(program: Program, target: Target) -> dict[Value, Any]:
    """The constant weights that the target lets passes compute with and rearrange."""
    return {} if target.is_trainable else constant_weights(program, excluded=target.kept)


def rewrite(program: Program, target: Target, rules: Rules) -> Program:
    if not rules.touch(program.graph):
        return program
    kept = constant_weights(program) if target.kept and not target.is_trainable else ()
    rewriter = Rewriter(rules, target, foldable_weights(program, target), kept)
    return with_graph(program, rewriter.copy(program.graph), rewriter.new_weights)


def with_graph(
    program: Program,
    graph: Graph,
    new_weights: Mapping[Value, Any] | None = None,
    kind: InputKind = InputKind.CONSTANT_TENSOR,
) -> Program:
    """The program around a new graph, whose inputs are some of the old ones, and `new_weights` of this `kind`."""
    specs = dict(zip(program.graph.inputs, program.graph_signature.input_specs))
    weights = dict(program.weights)
    for value, array in (new_weights or {}).items():
        specs[value] = InputSpec(kind, value.name)
        weights[value.name] = array
    input_specs = tuple(specs[value] for value in graph.inputs)
    return replace(
        program,
        graph=graph,
        graph_signature=replace(program.graph_signature, input_specs=input_specs),
        weights={spec.name: weights[spec.name] for spec in input_specs if spec.kind is not InputKind.USER_INPUT},
    )


def relink(
    inputs: Sequence[Value], nodes: Iterable[Node], outputs: Sequence[Argument], stand_ins: Mapping[Value, Value]
) -> Graph:
    """A graph of copies of `nodes`, in which each key of `stand_ins` has given way to its value."""
    builder = GraphBuilder()
    copies: dict[Value, Value] = {}
    builder.adopt(inputs)

    def current(value: Value) -> Value:
        value = stand_ins.get(value, value)
        return copies.get(value, value)

    for node in nodes:
        copies.update(zip(node.outputs, builder.append(replace(node, args=map_args(current, node.args))).outputs))
    return builder.get_graph(map_values(current, tuple(outputs)))


def extract(
    nodes: Sequence[Node], outputs: Sequence[Argument], first: Sequence[Value] = ()
) -> tuple[Graph, tuple[Value, ...]]:
    """`nodes` as a closed graph, which takes `first` and then the other outer values that it uses; and those others."""
    own = set(nodes)
    used = values_in((*(tuple(node.args.values()) for node in nodes), tuple(outputs)))
    inputs = {value: Value(value.name, value.type) for value in (*first, *used) if value.node not in own}
    return relink(list(inputs.values()), nodes, outputs, inputs), tuple(inputs)[len(first) :]


def gather(program: Program, op: str, runs: Iterable[tuple[str | None, Sequence[Node]]]) -> Program:
    """The program with its nodes in these runs. One that has a name becomes a node of `op`, which holds its graph."""
    graph, users = program.graph, program.graph.users()
    nodes: list[Node] = []
    stand_ins: dict[Value, Value] = {}
    for name, members in runs:
        if name is None:
            nodes += members
            continue
        own = set(members)
        outputs = [value for node in members for value in node.outputs if not own.issuperset(users[value])]
        subgraph, operands = extract(members, outputs)
        nodes.append(Node(name, op, {"graph": subgraph, "operands": operands}, [value.type for value in outputs]))
        stand_ins.update(zip(outputs, nodes[-1].outputs))
    return with_graph(program, relink(graph.inputs, nodes, graph.outputs, stand_ins))
