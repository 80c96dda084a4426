"""What the cache keeps of one program: its lowered form with the packed weights, and code for each shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, TypeVar

import jax

from exjax._support.atomic import remove_abandoned
from exjax._support.memory import collector_paused
from exjax._support.store import CODE, PROGRAM, Store, cache_directory, digest, size_limit
from exjax.runtime.cache.codec import Decoder, Encoder, NotCacheable, OnlyInThisProcess, Stale, as_bytes
from exjax.runtime.cache.keys import content_key, kernels_key, machine_key, thread_count
from exjax.runtime.execution.options import Options
from exjax_ir.errors import InputError, warn
from exjax_ir.program import Program
from exjax_kernels.registry import Ability

Kept = TypeVar("Kept")


class _Overtaken(Exception):
    """Another process has written the same entry."""


@dataclass(frozen=True)
class Entry:
    """Its files' names start with `key`. `content` is the program's part in that, and `scope` tells apart its code."""

    store: Store
    options: Options
    content: str
    key: str
    scope: tuple[Any, ...] = ()

    @classmethod
    def of(cls, cache: bool | str | PathLike[str], program: Program, options: Options, *more: Any) -> Entry | None:
        """`more` has any other options that shape what is kept."""
        if not isinstance(cache, bool | str | PathLike | None) or cache == "":
            raise InputError(f"cache= must be True, False or the path of a folder, not {cache!r}")
        if not cache:
            return None
        size_limit()
        target = options.target
        with _or_warn():
            store = Store(cache_directory(None if cache is True else cache))
            if cache is not True and store.root.is_file():
                raise InputError(f"cache= must be a folder, and {store.root} is a file")
            if Ability.SHARD in target.needs:
                raise NotCacheable("it runs on a mesh")
            choices = target.precision, target.backend.cache_key, kernels_key(target.registry), more
            content, machine = content_key(program, store), machine_key(options.device)
            remove_abandoned(store.folder)
            return cls(store, options, content, digest(content, machine, choices))
        return None

    def within(self, *scope: Any) -> Entry:
        return replace(self, scope=(*self.scope, *scope))

    def program(self, make: Callable[[], Kept], source: Program) -> tuple[Kept, Entry | None]:
        """What `make` gives, with its arrays mapped from the cache, and the entry for the code that goes with it."""
        name = self.key + PROGRAM
        if found := self._find(name):
            return found
        made = make()

        def confirm() -> None:
            # The weights have been read several times since the key was made, and just now for the last time.
            if content_key(source, self.store) != self.content:
                raise NotCacheable("it changed while it was being compiled")
            if self._find(name):
                raise _Overtaken

        # Processes that race never wait for each other. All map the file of the first to finish, and share its pages.
        if found := self._find(name):
            return found
        with _or_warn():
            with suppress(_Overtaken):
                self._write(name, made, _label(source), confirm)
            return self._find(name, trusted=True) or (made, None)
        return made, None

    def code(self, what: Any, make: Callable[[], Kept]) -> Kept:
        """What `make` gives, which may hold `Code`. `what` tells it from the others in this scope by its `repr`."""
        if (name := self._code_name(what)) is None:
            return make()
        if found := self._find(name):
            return found[0]
        made = make()
        with _or_warn(), suppress(OnlyInThisProcess):
            self._write(name, made)
        return made

    def _code_name(self, what: Any) -> str | None:
        device = self.options.device
        with _or_warn():
            # What a trace reads may have changed since the entry's key was made.
            circumstances = machine_key(device), thread_count(device), kernels_key(self.options.target.registry)
            return f"{self.key}-{digest(self.scope, what, circumstances)}{CODE}"
        return None

    def _write(self, name: str, item: Any, label: str = "", confirm: Callable[[], None] = lambda: None) -> None:
        encode = Encoder()
        header = {"label": label, "content": encode(item)}
        self.store.write(name, header, [*map(as_bytes, encode.arrays)], confirm)

    @collector_paused()
    def _find(self, name: str, trusted: bool = False) -> tuple[Any, Entry] | None:
        """`None` for a file that is absent, damaged or another user's, or that this process cannot load."""
        if record := self.store.read(name, trusted):
            with suppress(Stale):
                decode = Decoder(record.blobs, self.options.sharding)
                # Two runs of the passes need not number their values alike, so code belongs to this very file.
                return decode(record.header["content"]), self.within(record.checksum)
        return None


def _label(program: Program) -> str:
    names = sorted(file.path.name for file in getattr(program, "files", ()))
    return ", ".join(names) or repr(program)


@contextmanager
def _or_warn() -> Iterator[None]:
    """Ends the block with a warning if something cannot be kept."""
    try:
        yield
    except (OSError, NotCacheable, jax.errors.JaxRuntimeError) as error:
        warn(f"the program runs, but is not kept in the cache: {error}")
