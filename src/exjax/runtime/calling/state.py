"""What a compiled program carries from one call to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax

from exjax._support.weights import owned, place
from exjax.runtime.calling import randomness
from exjax.runtime.calling.inputs import checked
from exjax.runtime.execution.options import Options
from exjax_ir.errors import InputError
from exjax_ir.program import InputKind, OutputKind, Program


class State:
    """`arrays` holds the mutated buffers, and then the random key or `None`. Nobody else has these arrays."""

    def __init__(self, program: Program, options: Options) -> None:
        self.buffers = program.mutated(OutputKind.BUFFER_MUTATION)
        self.initial_buffers = {name: owned(program.weights[name]) for name in self.buffers}
        buffers = program.inputs(InputKind.BUFFER)
        self._types = {name: buffers[name].type for name in self.buffers}
        self._initial = dict(self.initial_buffers)
        self._shardings = [*(options.weight_sharding(buffers[name]) for name in self.buffers), options.sharding]
        if randomness.draws(program.graph):
            self._types[randomness.KEY], self._initial[randomness.KEY] = randomness.KEY_TYPE, randomness.initial_key()
        self.names = list(self._types)
        self.arrays: list[Any] = [None] * (len(self.buffers) + 1)
        self.reset()

    def reset(self) -> None:
        self.update(self._initial)

    def read(self) -> dict[str, jax.Array]:
        return {name: array.copy() for name, array in zip(self.names, self.arrays)}

    def update(self, values: Mapping[str, Any]) -> None:
        """Set the named entries: all of them, or none."""
        if not isinstance(values, Mapping):
            raise InputError(f"the state is set from a dict of arrays by name, not from {type(values).__name__}")
        new = dict(enumerate(self.arrays))
        for name, value in values.items():
            if name not in self._types:
                raise InputError(f"the state has no entry {name!r}; it has {', '.join(self.names) or 'none'}")
            array = checked(name, self._types[name], randomness.key_data(value) if name == randomness.KEY else value)
            index = self.names.index(name)
            new[index] = place(array.copy() if isinstance(array, jax.Array) else array, self._shardings[index])
        self.arrays = list(new.values())


class StateSnapshot(dict[str, Any]):
    """The state as it was when read. Setting an item sets it in the program too."""

    def __init__(self, values: Mapping[str, Any], write: Callable[[Mapping[str, Any]], None]) -> None:
        super().__init__(values)
        self._write = write

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, *args: Any, **kwargs: Any) -> None:
        values = dict(*args, **kwargs)
        self._write(values)
        super().update(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


jax.tree_util.register_pytree_node(
    StateSnapshot,
    lambda state: (list(state.values()), tuple(state)),  # type: ignore[arg-type, return-value]
    lambda names, values: dict(zip(names, values)),  # type: ignore[arg-type, return-value]
)
