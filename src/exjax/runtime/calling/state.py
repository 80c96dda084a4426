"""What a compiled program carries from one call to the next."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np

from exjax._support.weights import place
from exjax.runtime.calling import randomness
from exjax.runtime.calling.inputs import checked
from exjax.runtime.loaded import LoadedProgram
from exjax_ir.errors import InputError
from exjax_ir.program import InputKind
from exjax_ir.types import Type


class State:
    """`arrays` holds the buffers that any method writes, by name, and the random key if one draws.

    Nobody else has them. Whoever reads or replaces them holds `lock`.
    """

    def __init__(self, loaded: LoadedProgram) -> None:
        self._entries: dict[str, tuple[Type, jax.sharding.Sharding]] = {}
        self.initial: dict[str, np.ndarray] = {}
        written = loaded.program.written_buffers
        for executor in loaded.executors.values():
            program, options, buffers = executor.method, executor.options, executor.method.inputs(InputKind.BUFFER)
            for name in written:
                if name in buffers and name not in self._entries:
                    self._entries[name] = buffers[name].type, options.sharding_of(buffers[name])
                    self.initial[name] = program.weights[name]
            if randomness.draws(program.graph):
                self._entries[randomness.KEY] = randomness.KEY_TYPE, options.sharding
                self.initial[randomness.KEY] = randomness.initial_key()
        self.lock: AbstractContextManager[Any] = threading.RLock() if self.initial else nullcontext()
        self.arrays: dict[str, jax.Array] = {}
        self.reset()

    def __copy__(self) -> State:
        other = object.__new__(State)
        vars(other).update(vars(self), arrays=self.read(), lock=threading.RLock() if self.initial else nullcontext())
        return other

    def reset(self) -> None:
        self.update(self.initial)

    def read(self) -> dict[str, jax.Array]:
        return {name: array.copy() for name, array in self.arrays.items()}

    def update(self, values: Mapping[str, Any]) -> None:
        """Set the named entries: all of them, or none."""
        if not isinstance(values, Mapping):
            raise InputError(f"the state is set from a dict of arrays by name, not from {type(values).__name__}")
        new = dict(self.arrays)
        for name, value in values.items():
            if name not in self.initial:
                raise InputError(f"the state has no entry {name!r}; it has {', '.join(self.initial) or 'none'}")
            expected, sharding = self._entries[name]
            array = checked(name, expected, randomness.key_data(value) if name == randomness.KEY else value)
            new[name] = place(array.copy() if isinstance(array, jax.Array) else array, sharding)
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
