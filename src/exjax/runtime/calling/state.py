"""What a compiled program carries from one call to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from exjax._support.weights import owned, place
from exjax.runtime.calling import randomness
from exjax.runtime.calling.inputs import checked
from exjax.runtime.execution.options import Options
from exjax_ir.errors import InputError
from exjax_ir.program import InputKind, OutputKind, Program


class State:
    """`arrays` holds the mutated buffers by name, and the random key if the program draws. Nobody else has them."""

    def __init__(self, program: Program, options: Options) -> None:
        self.buffers = program.mutated(OutputKind.BUFFER_MUTATION)
        self.initial_buffers = {name: owned(program.weights[name]) for name in self.buffers}
        buffers = program.inputs(InputKind.BUFFER)
        self._types = {name: buffers[name].type for name in self.buffers}
        self._initial = dict(self.initial_buffers)
        self._shardings = {name: options.weight_sharding(buffers[name]) for name in self.buffers}
        if randomness.draws(program.graph):
            self._types[randomness.KEY], self._initial[randomness.KEY] = randomness.KEY_TYPE, randomness.initial_key()
            self._shardings[randomness.KEY] = options.sharding
        self.arrays: dict[str, jax.Array] = {}
        self.reset()

    @property
    def key(self) -> jax.Array | None:
        return self.arrays.get(randomness.KEY)

    def with_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        return [*map(self.arrays.__getitem__, self.buffers), *inputs]

    def advance(self, buffers: Iterable[jax.Array], key: jax.Array | None) -> None:
        self.arrays = dict(zip(self.buffers, buffers)) | ({} if key is None else {randomness.KEY: key})

    def reset(self) -> None:
        self.update(self._initial)

    def read(self) -> dict[str, jax.Array]:
        return {name: array.copy() for name, array in self.arrays.items()}

    def update(self, values: Mapping[str, Any]) -> None:
        """Set the named entries: all of them, or none."""
        if not isinstance(values, Mapping):
            raise InputError(f"the state is set from a dict of arrays by name, not from {type(values).__name__}")
        new = dict(self.arrays)
        for name, value in values.items():
            if name not in self._types:
                raise InputError(f"the state has no entry {name!r}; it has {', '.join(self._types) or 'none'}")
            array = checked(name, self._types[name], randomness.key_data(value) if name == randomness.KEY else value)
            new[name] = place(array.copy() if isinstance(array, jax.Array) else array, self._shardings[name])
        self.arrays = new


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
