"""A program: a graph, its weights, and how it is called."""

from __future__ import annotations

import difflib
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from exjax_ir.arrays import checked_copy
from exjax_ir.errors import InputError
from exjax_ir.graph import Argument, Graph, Value
from exjax_ir.layout import convert
from exjax_ir.printer import format_graph
from exjax_ir.shape.sizes import Expr
from exjax_ir.stacks import unstacked
from exjax_ir.view.page import render

DEFAULT_METHOD = "forward"
# The name of the random key in a program's state.
RANDOM_KEY = "_rng_key"


class InputKind(enum.Enum):
    USER_INPUT = "user_input"
    PARAMETER = "parameter"
    CONSTANT_TENSOR = "constant_tensor"
    BUFFER = "buffer"


SHARED_KINDS = (InputKind.PARAMETER, InputKind.BUFFER)


class OutputKind(enum.Enum):
    USER_OUTPUT = "user_output"
    BUFFER_MUTATION = "buffer_mutation"
    USER_INPUT_MUTATION = "user_input_mutation"


@dataclass(frozen=True)
class InputSpec:
    """`name` is PyTorch's. `aliases` are the other names of a tied weight; `persistent` ones are in a state_dict.

    `trainable` is a parameter's `requires_grad`. One that the model writes is a buffer here, and `was_parameter`.
    """

    kind: InputKind
    name: str
    aliases: tuple[str, ...] = ()
    persistent: bool = True
    trainable: bool = True
    was_parameter: bool = False


@dataclass(frozen=True)
class OutputSpec:
    """A mutation's `target` is the name of the input whose new value it is."""

    kind: OutputKind
    target: str | None = None


@dataclass(frozen=True)
class GraphSignature:
    """One spec for each input and each output of the graph, in its order."""

    input_specs: tuple[InputSpec, ...]
    output_specs: tuple[OutputSpec, ...]


@dataclass(frozen=True)
class Tree:
    """How values nest. `kind` is leaf, tuple, list, dict, namedtuple, or record for a class that is unknown here.

    `unset` has the fields of a record that were `None` in the export.
    """

    kind: str = "leaf"
    children: tuple[Tree, ...] = ()
    keys: tuple[str | int, ...] = ()
    type_name: str = ""
    unset: tuple[str, ...] = ()

    @property
    def leaf_count(self) -> int:
        return 1 if self.kind == "leaf" else sum(child.leaf_count for child in self.children)


@dataclass(frozen=True)
class CallSpec:
    """`arguments` is a dict tree of the arguments by name, of which the first `positional` can go by position.

    An argument in `defaults` may be left out, and is then full of that number, in the sizes of the other arguments.
    `overloads` are methods with further arguments, such as labels. A call goes to the first that has all of its own.
    """

    arguments: Tree
    positional: int
    result: Tree
    defaults: Mapping[str, int] = field(default_factory=dict)
    overloads: tuple[str, ...] = ()

    @classmethod
    def flat(cls, names: list[str], output_count: int) -> CallSpec:
        result = Tree() if output_count == 1 else Tree("tuple", (Tree(),) * output_count)
        return cls(Tree("dict", (Tree(),) * len(names), tuple(names)), len(names), result)


@dataclass(frozen=True)
class ShapeConstraints:
    """The inclusive range of each symbol, `None` where it is open, and conditions that every call must meet."""

    ranges: Mapping[str, tuple[int | None, int | None]] = field(default_factory=dict)
    guards: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """`weights` holds every input that is not the user's, by its spec's name, with its axes in its dim order.
    A float32 weight may be stored in a half type, and a large one may be read from its files only when it is used.

    A program is the method `name` of a model, and `methods` holds the others, which have none of their own. They all
    share each parameter and buffer of one name. `attachments` are texts that travel with the model, as a tokenizer.
    """

    graph: Graph
    graph_signature: GraphSignature
    weights: Mapping[str, Any]
    call: CallSpec
    constraints: ShapeConstraints = field(default_factory=ShapeConstraints)
    name: str = DEFAULT_METHOD
    methods: Mapping[str, Program] = field(default_factory=dict)
    attachments: Mapping[str, str] = field(default_factory=dict)

    def method(self, name: str) -> Program:
        """The same model, entered by another of its methods."""
        if name == self.name:
            return self
        if not isinstance(name, str) or name not in self.methods:
            raise InputError(f"there is no method {name!r}; the program has {', '.join([self.name, *self.methods])}")
        others = {self.name: replace(self, methods={}, attachments={}), **self.methods}
        return replace(others.pop(name), methods=others, attachments=self.attachments)

    def overload(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[str, tuple[Any, ...], Mapping[str, Any]]:
        """The name of the method that a call goes to, and its arguments there. `None` is no argument."""
        if not self.call.overloads:
            return self.name, args, kwargs
        while args and args[-1] is None:
            args = args[:-1]
        given = {name: value for name, value in kwargs.items() if value is not None}
        for method in (self, *(self.methods[name] for name in self.call.overloads if name in self.methods)):
            if len(args) <= method.call.positional and given.keys() <= {*method.call.arguments.keys}:
                return method.name, args, given
        return self.call.overloads[-1], args, given

    @property
    def written_buffers(self) -> list[str]:
        """The names of the buffers that any method writes: the model's state."""
        methods = (self, *self.methods.values())
        return list(dict.fromkeys(name for m in methods for name in m.mutated(OutputKind.BUFFER_MUTATION)))

    def inputs(self, *kinds: InputKind) -> dict[str, Value]:
        """The graph's inputs of these kinds, by name."""
        pairs = zip(self.graph_signature.input_specs, self.graph.inputs)
        return {spec.name: value for spec, value in pairs if spec.kind in kinds}

    @property
    def user_inputs(self) -> dict[str, Value]:
        return self.inputs(InputKind.USER_INPUT)

    @property
    def weight_inputs(self) -> dict[str, Value]:
        return self.inputs(InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)

    @property
    def user_outputs(self) -> list[Argument]:
        pairs = zip(self.graph_signature.output_specs, self.graph.outputs)
        return [value for spec, value in pairs if spec.kind is OutputKind.USER_OUTPUT]

    def mutated(self, kind: OutputKind) -> list[str]:
        """The names of the inputs that get a new value of this kind."""
        return [spec.target for spec in self.graph_signature.output_specs if spec.kind is kind and spec.target]

    def with_weights(self, weights: Mapping[str, Any] | Any) -> Program:
        """This program with copies of new weights: NumPy, JAX or torch arrays, by PyTorch's names and in its shapes.

        Another program, or a module from `to_flax`, gives its parameters and persistent buffers. The random key and
        mutated inputs, which a state from `to_jax` also holds, are passed over. `scan=True`'s stacks are taken apart.
        """
        if isinstance(other := held_program(weights), Program):
            weights = {spec.name: array for spec, array in persistent_weights(other)}
        if not isinstance(weights, Mapping):
            raise InputError(f"with_weights takes a dict of arrays by name, not {type(weights).__name__}")
        # A constant's name holds within its own method, and here this method's comes last.
        found = [
            (spec, value, method.weights[spec.name].dtype)
            for method in (*self.methods.values(), self)
            for spec, value in zip(method.graph_signature.input_specs, method.graph.inputs)
            if spec.kind in SHARED_KINDS or (method is self and spec.kind is InputKind.CONSTANT_TENSOR)
        ]
        held = {n: (spec.name, value, stored) for spec, value, stored in found for n in (spec.name, *spec.aliases)}
        inputs = self.mutated(OutputKind.USER_INPUT_MUTATION)
        others = {RANDOM_KEY, *inputs, *(f"{name} (input)" for name in inputs), *(f"{name} (seen)" for name in held)}
        new: dict[str, np.ndarray] = {}
        for name, weight in unstacked(weights, held.keys() | others):
            if name in held:
                first, value, stored = held[name]
                copy = checked_copy(name, weight, value.tensor, stored)
                if new.setdefault(first, copy) is not copy and new[first].tobytes() != copy.tobytes():
                    raise InputError(f"`{name}` is tied to `{first}`, but they are given different values")
            elif name not in others:
                near = difflib.get_close_matches(str(name), held)
                raise InputError(f"there is no weight {name!r}" + f"; near names are {', '.join(near)}" * bool(near))

        def updated(method: Program) -> Program:
            names = method.weights if method.name == self.name else method.inputs(*SHARED_KINDS)
            return replace(method, weights={**method.weights, **{name: new[name] for name in new if name in names}})

        return map_methods(updated, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "a Program is a graph with its weights, and cannot be called; compile it first: "
            "run = exjax.compile(program), and then run(...). For jit and grad, use exjax.to_jax(program)"
        )

    def __str__(self) -> str:
        notes = [spec.kind.value for spec in self.graph_signature.input_specs]
        return format_graph(self.graph, notes)

    def _repr_html_(self) -> str:
        return render(self)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name!r}: {value.type}" for name, value in self.user_inputs.items())
        others = f", with the methods {', '.join(map(repr, self.methods))}" * bool(self.methods)
        return f"<Program({inputs}) of {sum(1 for _ in self.graph.walk())} nodes{others}>"


def map_methods(change: Callable[[Program], Program], program: Program) -> Program:
    """`change` made to every method. Each one that it is given knows the others, as they were."""
    first, *others = (change(program.method(name)) for name in (program.name, *program.methods))
    return with_methods(first, others)


def with_methods(program: Program, others: Iterable[Program]) -> Program:
    return replace(program, methods={other.name: replace(other, methods={}, attachments={}) for other in others})


def check_is_program(program: object) -> None:
    if not isinstance(program, Program):
        raise InputError(f"expected a Program, from exjax.load or exjax.from_torch, not {type(program).__name__}")


def persistent_weights(program: Program) -> Iterator[tuple[InputSpec, np.ndarray]]:
    """What a state dict holds: the parameters and persistent buffers of all methods, once each, as PyTorch has them."""
    seen: set[str] = set()
    for method in (program, *program.methods.values()):
        for spec, value in zip(method.graph_signature.input_specs, method.graph.inputs):
            if spec.kind in SHARED_KINDS and spec.persistent and spec.name not in seen:
                seen.update((spec.name, *spec.aliases))
                type = value.tensor
                yield spec, convert(np.asarray(method.weights[spec.name], type.dtype), type.layout, (), type.shape)


def held_program(item: Any) -> Any:
    """The program of something that stands for one, as a Flax module does; anything else as it is."""
    return item.__exjax_program__() if hasattr(type(item), "__exjax_program__") else item
