"""The places in a program that can be quantized."""

import difflib
import enum
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from exjax.lowering.target import Target
from exjax.passes.layers import MOVE, PLAIN_SUM, TRANSPOSED_CONVOLUTION, LayerOperands, as_layer, clamp_bounds, pad_fill
from exjax.passes.rewrite import constant_weights
from exjax.quantization.rounding import GROUP_SIZE
from exjax_ir.errors import InputError
from exjax_ir.graph import Node, Value, values_in
from exjax_ir.program import InputKind, Program
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.xla.quantized.spatial import AVERAGES

SMALLEST_HELD = 1024  # values
_WRITE_BACK = Node("write_back", "exjax.write_back", {}, [])


class Kind(enum.Enum):
    LINEAR = enum.auto()
    CONVOLUTION = enum.auto()
    EXPERTS = enum.auto()
    EMBEDDING = enum.auto()
    HOLDER = enum.auto()
    WEIGHTLESS = enum.auto()


class Rows(NamedTuple):
    """A weight as rows, which are its output channels along `axis`, or those of each matrix of a stack.

    The rows come in `parts` that read different inputs: the experts, or the groups of a convolution.
    """

    weight: Value
    axis: int = 0
    parts: int = 1
    is_stack: bool = False

    @classmethod
    def of_stack(cls, weight: Value) -> "Rows":
        return cls(weight, parts=weight.tensor.shape[0], is_stack=True)  # type: ignore[arg-type]

    @property
    def depth(self) -> int:
        """The length of a row."""
        shape: Any = self.weight.tensor.shape
        return shape[-1] if self.is_stack else math.prod(shape) // shape[self.axis]


@dataclass(frozen=True, eq=False)
class Site:
    """`activations` are what a static form quantizes: the op's inputs, and `result` if there is one.

    A weightless site has one. It comes after any `clamps`, such as a ReLU, that alone read the op. It
    `is_returned` if that reaches the program's caller through no layer.
    """

    node: Node
    kind: Kind
    weights: tuple[Value, ...] = ()
    inputs: tuple[Value, ...] = ()
    clamps: tuple[Node, ...] = ()
    is_returned: bool = False
    layer: LayerOperands | None = None

    @property
    def result(self) -> Value | None:
        return (self.node, *self.clamps)[-1].output if self.kind is Kind.WEIGHTLESS else None

    @property
    def activations(self) -> tuple[Value, ...]:
        return (*self.inputs, self.result) if self.result else self.inputs

    def rows(self, weight: Value) -> Rows:
        """Where it is not known which axis has the output channels, a stack of wide matrices is taken for one of
        experts, and past a matrix the longest axis gets the scales.
        """
        shape: Any = weight.tensor.shape
        if self.layer:
            return Rows(weight, self.layer.axis, self.node.args.get("groups", 1))
        if TRANSPOSED_CONVOLUTION.matches(self.node):
            return Rows(weight, axis=1)
        is_stack = len(shape) == 3 and shape[-1] >= GROUP_SIZE and not self.node.has(Trait.CONVOLUTION)
        if self.kind is Kind.EXPERTS or is_stack:
            return Rows.of_stack(weight)
        return Rows(weight, 0 if len(shape) == 2 else shape.index(max(shape)))


def weight_origins(program: Program, target: Target) -> dict[Value, Value]:
    """The float weights, and what is computed from them alone, each with the first weight that it comes from."""
    origins = {value: value for value in constant_weights(program)}
    for node in program.graph.nodes:
        is_pure = not node.subgraphs and not node.has(Trait.RANDOM, Trait.QUANTIZED)
        # Storing a broadcast weight would store every copy of it.
        if is_pure and not node.has(Trait.EXPAND) and node.inputs and all(value in origins for value in node.inputs):
            kernel = target.select(node)
            if kernel and not kernel.host and all(isinstance(type, TensorType) for type in node.types):
                origins.update(dict.fromkeys(node.outputs, origins[node.inputs[0]]))
    return origins


def find_sites(program: Program, origins: Mapping[Value, Value], skip: Collection[str]) -> tuple[list[Site], ...]:
    """Those to quantize, and those that are skipped."""
    users, parameters = _users(program), set(program.inputs(InputKind.PARAMETER).values())
    returned, sites, skipped = _returned(program), list[Site](), list[Site]()
    for node in program.graph.nodes:
        site = _weighted(node, origins, parameters) or _weightless(node, origins, users, returned)
        if site:
            (skipped if _is_skipped(site, origins, skip) else sites).append(site)
    return connected(program, sites), skipped


def _is_float(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.is_floating and 0 not in value.type.shape


def _weighted(node: Node, origins: Mapping[Value, Value], parameters: Collection[Value]) -> Site | None:
    if (layer := as_layer(node)) and layer.weight in origins and _is_float(layer.weight):
        kind = Kind.CONVOLUTION if node.has(Trait.CONVOLUTION) else Kind.LINEAR
        return Site(node, kind, (layer.weight,), (layer.input,), layer=layer)
    if node.has(Trait.GROUPED) and node.args["weight"] in origins and _is_float(node.args["weight"]):
        return Site(node, Kind.EXPERTS, (node.args["weight"],), (node.args["input"],))
    if node.op == "aten.embedding.default" and node.args["weight"] in origins and _is_float(node.args["weight"]):
        return Site(node, Kind.EMBEDDING, (node.args["weight"],))
    if node.subgraphs or node.has(Trait.HOLDS_MATRICES):
        held = [value for value in node.tensors if origins.get(value) in parameters and _is_float(value)]
        large = [v for v in held if v.tensor.rank > 1 and math.prod(v.tensor.shape) >= SMALLEST_HELD]  # type: ignore[operator]
        return Site(node, Kind.HOLDER, tuple(large)) if large else None
    return None


def _has_integer_form(node: Node) -> bool:
    return PLAIN_SUM.matches(node) or node.has(Trait.MAX_POOL) or node.op in AVERAGES or pad_fill(node) is not None


def _weightless(
    node: Node, origins: Mapping[Value, Value], users: Mapping[Value, list[Node | None]], returned: Collection[Value]
) -> Site | None:
    if not _has_integer_form(node) or not _is_float(node.output) or node.output in origins:
        return None
    result, clamps = node.output, []
    while len(users[result]) == 1 and (user := users[result][0]) and clamp_bounds(user):
        clamps.append(user)
        result = user.output
    return Site(node, Kind.WEIGHTLESS, (), tuple(node.tensors), tuple(clamps), result in returned)


def _returned(program: Program) -> set[Value]:
    values = set(values_in(tuple(program.user_outputs)))
    for node in reversed(program.graph.nodes):
        if not values.isdisjoint(node.outputs) and (
            _has_integer_form(node) or MOVE.matches(node) or clamp_bounds(node)
        ):
            values.update(node.inputs)
    return values


def _users(program: Program) -> dict[Value, list[Node | None]]:
    """`None` stands for the program's caller. Writing a buffer back counts as a float op, so state stays float."""
    users: dict[Value, list[Node | None]] = defaultdict(list)
    for node in program.graph.nodes:
        if not node.has(Trait.SIZE):
            for value in node.inputs:
                users[value].append(node)
    for spec, output in zip(program.graph_signature.output_specs, program.graph.outputs):
        for value in values_in(output):
            users[value].append(_WRITE_BACK if spec.target else None)
    return users


def connected(program: Program, sites: Iterable[Site]) -> list[Site]:
    """`sites`, less the weightless ones whose result a float op reads: there, rounding would only lose accuracy."""
    by_node, users = {site.node: site for site in sites}, _users(program)
    takes_integers: set[Node | None] = {None}
    for node in reversed(program.graph.nodes):
        site = by_node.get(node)
        passes_on = site.kind is Kind.WEIGHTLESS if site else MOVE.matches(node) or clamp_bounds(node)
        if takes_integers.issuperset(users[node.output]) if passes_on else site and site.inputs:
            takes_integers.add(node)
    for node in by_node:
        # An average gains nothing from integers where its input is there in floats anyway.
        if node.op in AVERAGES and not takes_integers.issuperset(users[node.args["self"]]):
            takes_integers.discard(node)
    return [site for site in by_node.values() if site.weights or site.node in takes_integers]


def _is_skipped(site: Site, origins: Mapping[Value, Value], skip: Collection[str]) -> bool:
    """A weight's name counts too: a file may keep no module paths, and a node may lie outside its module."""
    paths = [site.node.source.module, *(origins[weight].name for weight in site.weights)]
    return any(path == module or path.startswith(f"{module}.") for path in paths for module in skip)


def check_module_names(program: Program, names: Iterable[str]) -> None:
    methods = program, *program.methods.values()
    paths = {path for m in methods for path in (*(node.source.module for node in m.graph.walk()), *m.weights)}
    known = {".".join(path.split(".")[: end + 1]) for path in paths if path for end in range(path.count(".") + 1)}
    for name in names:
        if not isinstance(name, str) or name not in known:
            near = difflib.get_close_matches(str(name), known) or sorted(known, key=len)[:3]
            hint = f"; near names are {', '.join(near)}" if near else ""
            raise InputError(f"skip= names {name!r}, but the program has no such module{hint}")
