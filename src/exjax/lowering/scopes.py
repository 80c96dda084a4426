"""The names that JAX's profiler shows for a node's work, such as `exjax/model/layers/3/mlp/node(silu_3)`."""

import contextlib
import functools
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence

import jax

from exjax_ir.graph import Node

Path = tuple[str, ...]

# JAX wraps the outermost scope in the names of its transformations, as in `jvp(exjax)`, so the path below stays whole.
_ROOT = "exjax"
# In a call of a block that was traced elsewhere, the root says how many nodes after those in its scopes this one comes.
_SHIFTED = re.compile(rf"{_ROOT}\+(\d+)")
_LONGEST, _DEEPEST = 64, 32


def path_of(node: Node) -> Path:
    return _parsed(node.source.module)


@functools.lru_cache(maxsize=4096)
def _parsed(module: str) -> Path:
    """A name is any text. XLA and the profiler give a meaning to most punctuation, and cut a name at `@`."""
    names = filter(None, module.split(".", _DEEPEST - 1))
    return tuple(re.sub(r"[^\w-]", "_", name[:_LONGEST]) for name in names)


def label(node: Node) -> str:
    """No module's scope looks like it."""
    return "node({})".format(re.sub(r"[^\w.-]", lambda found: f"~{ord(found[0]):x}~", node.name, flags=re.ASCII))


@contextlib.contextmanager
def module_scope(path: Path, shift: int = 0) -> Iterator[None]:
    root = jax.named_scope(f"{_ROOT}+{shift}" if shift else _ROOT)
    with root, jax.named_scope("/".join(path)) if path else contextlib.nullcontext():
        yield


def node_scope(node: Node, within: Path | None) -> contextlib.AbstractContextManager[None]:
    """`within` is the module whose scope is open already, if any is."""
    names = *_below(path_of(node), within or ()), label(node)
    return module_scope(names) if within is None else jax.named_scope("/".join(names))


def names_below(nodes: Sequence[Node], within: Path) -> Hashable:
    """Equal for like nodes whose modules have the same scopes."""
    return tuple(
        (_below(path_of(node), within), *(names_below(graph.nodes, path_of(node)) for graph in node.subgraphs))
        for node in nodes
    )


def differing_starts(twins: Sequence[Node]) -> list[Path]:
    """Each node's path, up to where they all end alike: `layers/0` and `layers/1`, for the `mlp` of each."""
    paths = [path_of(node) for node in twins]
    shared = _shared_length([path[::-1] for path in paths])
    return [path[: len(path) - shared] for path in paths]


def shift_in(scopes: Sequence[str]) -> int:
    return sum(int(found[1]) for found in map(_SHIFTED.fullmatch, scopes) if found)


def _below(path: Path, within: Path) -> Path:
    return path[_shared_length([path, within]) :]


def _shared_length(paths: Sequence[Path]) -> int:
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths))))
