"""Variables, nested under PyTorch's module paths. Importing this file imports Flax."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from flax import nnx

from exjax_ir.errors import InputError
from exjax_ir.stacks import members, slice_name

Path = tuple[str, ...]

# A list leaves `None` where a layer has no weights; past this length, its numbers become attributes.
_LONGEST_LIST = 10_000
_RESERVED = {*dir(nnx.Module), "__getitem__", "deterministic", "use_running_average", "set_view"}


class Scope(nnx.Module):
    """One of the model's modules. It holds weights and other scopes; only the whole model can be called."""

    def __getitem__(self, name: int | str | slice) -> Any:
        """A slice names a stack of layers, as `[1:12]` does."""
        key = slice_name(name) if isinstance(name, slice) else str(name)
        if key in vars(self):
            return vars(self)[key]
        for stack in vars(self):
            if key in (rows := list(members(stack))):
                raise InputError(
                    f"with scan=True, the weights of [{key}] are row {rows.index(key)} of those in [{stack}]"
                )
        children = (child for child, value in vars(self).items() if isinstance(value, nnx.Module | nnx.Variable))
        raise InputError(f"this module has no weights under [{key}]; it has {', '.join(children)}")


def nest(root: Scope, variables: Mapping[str, Any], reserved: Collection[str]) -> dict[str, Path]:
    """Put the variables under `root`. Returns where each went: a name that is taken gets a trailing underscore."""
    paths = _fill(root, {tuple(name.split(".")): v for name, v in variables.items()}, {*_RESERVED, *reserved})
    return {name: paths[tuple(name.split("."))] for name in variables}


def find(root: Scope, path: Path) -> Any:
    return functools.reduce(_child, path, root)


def _child(parent: Any, name: str) -> Any:
    return parent[int(name)] if isinstance(parent, nnx.List) else getattr(parent, name)


def _fill(parent: Any, variables: Mapping[Path, Any], reserved: Collection[str] = _RESERVED) -> dict[Path, Path]:
    groups: dict[tuple[str, bool], dict[Path, Any]] = {}
    for path, variable in variables.items():
        groups.setdefault((path[0], len(path) == 1), {})[path[1:]] = variable
    names, paths = {name for name, _ in groups}, {}
    for (name, is_variable), group in groups.items():
        child = group[()] if is_variable else _container({path[0] for path in group})
        attribute = name
        if isinstance(parent, nnx.List):
            parent[int(name)] = nnx.data(child)
        else:
            while attribute in reserved or attribute in vars(parent) or (attribute != name and attribute in names):
                attribute += "_"
            setattr(parent, attribute, child)
        inner = {(): ()} if is_variable else _fill(child, group)
        paths.update({(name, *old): (attribute, *new) for old, new in inner.items()})
    return paths


def _container(names: set[str]) -> Any:
    numbers = [int(name) for name in names if name.isdecimal() and len(name) < 10 and str(int(name)) == name]
    if len(numbers) == len(names) and max(numbers) < _LONGEST_LIST:
        return nnx.List([None] * (max(numbers) + 1))
    return Scope()
