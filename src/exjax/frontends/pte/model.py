"""All the methods of a `.pte` file as one `Program`, with a name for each weight and buffer that they share."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from exjax.frontends.pte.container import Container
from exjax.frontends.pte.method import import_method
from exjax.frontends.pte.slots import TensorSlot
from exjax_ir.errors import ExjaxError, FormatError, warn
from exjax_ir.program import GraphSignature, InputKind, InputSpec, OutputKind, Program, with_methods

# Where the exporter plans the buffers that `share_mutable_buffers` shares. Any other buffer is its method's own.
_SHARED_ARENA = 2
_NAMES_SHOWN = 5


def read_pte(container: Container, method: str | None) -> Program:
    """The chosen method keeps the names that it would have alone. Another that cannot be read is left out."""
    chosen = container.choose(method)
    # Methods may point to the same tables, and so be far larger than their file.
    if sum(plan.array(2, "I").size + _instruction_count(plan) for plan in container.methods.values()) > container.size:
        raise FormatError("its methods hold more values and instructions than it has bytes")
    shared, methods, zeroed = _Shared(), [], dict[Any, Any]()
    for name in dict.fromkeys([chosen, *container.methods]):
        try:
            program, memory = import_method(container, name)
        except ExjaxError as error:
            if name == chosen:
                raise
            warn(f"the method {name!a} is left out: {error}")
            continue
        names, weights = shared.join(program, memory.weight_slots)
        methods.append((program, names, weights))
        zeroed |= dict.fromkeys(names[buffer] for buffer in memory.zeroed)
    if zeroed:
        listed = ", ".join(map(ascii, list(zeroed)[:_NAMES_SHOWN])) + ", …" * (len(zeroed) > _NAMES_SHOWN)
        warn(
            f"the .pte file holds no initial value for the state {listed}, so it starts from zero. Set run.state, "
            "or export with InitializedMutableBufferPass"
        )
    state = {names[buffer] for program, names, _ in methods for buffer in program.written_buffers}
    first, *others = (_renamed(*method, state) for method in methods)
    return with_methods(first, others)


def _instruction_count(plan: Any) -> int:
    return sum(chain.array(2, "I").size for chain in plan.tables(5)[:1])


class _Shared:
    """The weights of the methods so far."""

    def __init__(self) -> None:
        self._names: dict[Any, str] = {}
        self._taken: set[str] = set()
        self._arrays: dict[Any, np.ndarray] = {}

    def join(self, program: Program, slots: dict[str, TensorSlot]) -> tuple[dict[str, str], dict[str, np.ndarray]]:
        """The name in the whole model, and the array, for each of a method's weights."""
        places = {name: (w.ctypes.data, w.strides, w.shape, w.dtype) for name, w in program.weights.items()}
        counts, written = Counter(places.values()), set(program.written_buffers)
        names, weights = {}, {}
        for spec, value in zip(program.graph_signature.input_specs, program.graph.inputs):
            if spec.kind is InputKind.USER_INPUT:
                continue
            name, slot = spec.name, slots.get(spec.name)
            if slot and slot.address and slot.address[0] == _SHARED_ARENA:
                identity: Any = slot.name, slot.address, value.type
            elif name in written or counts[places[name]] > 1:  # the file stores equal vectors once, tied or not
                identity = program.name, name
            else:
                identity = spec.kind, places[name]
            if identity not in self._names:
                while name in self._taken:
                    name = f"{program.name}.{name}"
                self._taken.add(name)
                self._names[identity] = name
            names[spec.name] = self._names[identity]
            weights[names[spec.name]] = self._arrays.setdefault(places[spec.name], program.weights[spec.name])
        return names, weights


def _renamed(program: Program, names: dict[str, str], weights: dict[str, np.ndarray], state: set[str]) -> Program:
    """What any method writes is in `state`. One that only reads such a buffer cannot tell it from a parameter."""

    def renamed(spec: InputSpec) -> InputSpec:
        return replace(spec, name=names[spec.name], kind=InputKind.BUFFER if names[spec.name] in state else spec.kind)

    inputs = (s if s.kind is InputKind.USER_INPUT else renamed(s) for s in program.graph_signature.input_specs)
    outputs = (
        replace(spec, target=names[spec.target]) if spec.kind is OutputKind.BUFFER_MUTATION and spec.target else spec
        for spec in program.graph_signature.output_specs
    )
    return replace(program, graph_signature=GraphSignature(tuple(inputs), tuple(outputs)), weights=weights)
