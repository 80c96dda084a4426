"""What the cache keeps of one program: its lowered form with the packed weights, and code for each shape."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from exjax._support.store import CODE, PROGRAM, Store, cache_directory, digest, size_limit
from exjax.runtime.cache.codec import Decoder, Encoder, NotCacheable
from exjax.runtime.cache.keys import content_key, machine_key
from exjax.runtime.execution.code import Code, adopt
from exjax.runtime.execution.options import Options
from exjax_ir.errors import InputError, warn
from exjax_ir.program import Program
from exjax_kernels.registry import Ability, users_kernels

Kept = TypeVar("Kept")


@dataclass(frozen=True)
class Entry:
    """Its files' names start with `key`. `scope` tells apart the code of its parts."""

    store: Store
    sharding: jax.sharding.Sharding
    key: str
    scope: tuple[Any, ...] = ()

    @classmethod
    def of(cls, cache: bool | str | PathLike[str], program: Program, options: Options, *more: Any) -> Entry | None:
        """`more` has any other options that shape what is kept."""
        if not isinstance(cache, bool | str | PathLike | None) or cache == "":
            raise InputError(f"cache= must be True, False or the path of a folder, not {cache!r}")
        if not cache:
            return None
        root = (cache_directory() if cache is True else Path(cache).expanduser()).absolute()
        if cache is not True and root.is_file():
            raise InputError(f"cache= must be a folder, and {root} is a file")
        size_limit()
        store, target = Store(root), options.target
        try:
            if Ability.SHARD not in target.needs:
                settings = target.precision, sorted(target.without), _kernels_key(options), more
                return cls(
                    store, options.sharding, digest(content_key(program, store), machine_key(options.device), settings)
                )
            raise NotCacheable("it runs on a mesh")
        except NotCacheable as error:
            _warn(store, error)
            return None

    def within(self, *scope: Any) -> Entry:
        return replace(self, scope=(*self.scope, *scope))

    def program(self, make: Callable[[], Kept], source: Program) -> tuple[Kept, Entry | None]:
        """What `make` gives, with its arrays mapped from the cache, and the entry for the code that goes with it."""
        name = self.key + PROGRAM
        if found := self._find(name):
            return found
        made = make()
        try:
            # Of processes that race, the first writes and all map its file, so that they share the weights' pages.
            with self.store.alone():
                if found := self._find(name):
                    return found
                checksum = self._write(name, made, _label(source))
                return self._find(name, trusted=True) or (made, self.within(checksum))
        except (OSError, NotCacheable) as error:
            _warn(self.store, error)
            return made, None

    def code(self, what: Any, make: Callable[[], Kept]) -> Kept:
        """What `make` gives, which may hold `Code`. `what` tells it from the others in this scope by its `repr`."""
        name = f"{self.key}-{digest(self.scope, what)}{CODE}"
        if found := self._find(name):
            return found[0]
        made = make()
        try:
            self._write(name, made)
        except NotCacheable:  # it calls back into Python
            pass
        except (OSError, jax.errors.JaxRuntimeError) as error:
            _warn(self.store, error)
        return made

    def _write(self, name: str, item: Any, label: str = "") -> str:
        blobs: list[np.ndarray] = []

        def add(array: Any) -> int:
            blobs.append(np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8))
            return len(blobs) - 1

        content = Encoder(add, lambda code: code.stored() if isinstance(code, Code) else None)(item)
        return self.store.write(name, {"label": label, "content": content}, blobs)

    def _find(self, name: str, trusted: bool = False) -> tuple[Any, Entry] | None:
        """`None` also if this process cannot load what another wrote."""
        if (record := self.store.read(name, trusted)) is None:
            return None
        decode = Decoder(
            record.blobs.__getitem__,
            lambda array: adopt(array, self.sharding),
            lambda stored: Code.restore(stored, self.sharding),
        )
        with contextlib.suppress(
            LookupError, AttributeError, TypeError, ValueError, ImportError, OSError, RuntimeError
        ):
            # Two runs of the passes need not number their values alike, so code belongs to this very file.
            return decode(record.header["content"]), self.within(record.checksum)
        return None


def _kernels_key(options: Options) -> Any:
    if not (kernels := users_kernels(options.target.registry)):
        return None
    from exjax.runtime.cache.kernels import describe_kernels

    return describe_kernels(kernels)


def _label(program: Program) -> str:
    names = sorted(file.path.name for file in getattr(program, "files", ()))
    return ", ".join(names) or repr(program)


def _warn(store: Store, reason: Exception) -> None:
    warn(f"the program runs, but is not kept in the cache {store.root}: {reason}")
