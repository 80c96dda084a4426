"""The call structure of an export, from its pytree JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from exjax.frontends.pt2.serde import Json
from exjax_ir.errors import FormatError
from exjax_ir.limits import MAX_TREE_NESTING
from exjax_ir.program import CallSpec, Tree

_KINDS = {
    "builtins.tuple": "tuple",
    "builtins.list": "list",
    "builtins.dict": "dict",
    "collections.OrderedDict": "dict",
    "collections.defaultdict": "dict",
    "collections.deque": "list",
    "torch.fx.immutable_collections.immutable_list": "list",
    "torch.fx.immutable_collections.immutable_dict": "dict",
}


def read_call(module: Json) -> CallSpec:
    signature = module["module_call_graph"][0]["signature"]
    fields = {name: entry["field_names"] for name, entry in module.get("treespec_namedtuple_fields", {}).items()}
    return call_of(signature["in_spec"], signature["out_spec"], signature.get("forward_arg_names") or (), fields)


def call_of(
    in_spec: str, out_spec: str, arg_names: Sequence[str] = (), fields: Mapping[str, list[str]] | None = None
) -> CallSpec:
    """`fields` has the field names of each namedtuple."""
    inputs, result = (_tree(json.loads(spec)[1], fields or {}) for spec in (in_spec, out_spec))
    args, kwargs = inputs.children
    names = list(arg_names[: len(args.children)])
    names += [f"arg{index}" for index in range(len(names), len(args.children))]
    return CallSpec(Tree("dict", args.children + kwargs.children, (*names, *kwargs.keys)), len(names), result)


def _tree(spec: Json, fields: Mapping[str, list[str]], depth: int = 0) -> Tree:
    if depth > MAX_TREE_NESTING:
        raise FormatError(f"its inputs or outputs nest more than {MAX_TREE_NESTING} deep")
    name, context = spec["type"], spec["context"]
    if name is None:
        return Tree()
    children = tuple(_tree(child, fields, depth + 1) for child in spec["children_spec"])
    keys: Sequence[str | int] | None
    unset: tuple[str, ...] = ()
    if name == "collections.namedtuple":
        kind, keys, name = "namedtuple", fields.get(context), context
    else:
        kind, (keys, unset) = _KINDS.get(name, "record"), _keys(context)
    if kind in ("tuple", "list"):
        return Tree(kind, children)
    if keys is None or len(keys) != len(children):
        return Tree("tuple", children)
    return Tree(kind, children, tuple(keys), "" if kind == "dict" else name.rpartition(".")[2], unset)


def _keys(context: Any) -> tuple[list[str | int] | None, tuple[str, ...]]:
    """A dict and a `ModelOutput` list their keys; a dataclass lists the fields that are set, then the others."""
    others: list[Any] = []
    match json.loads(context) if isinstance(context, str) and context.startswith("[") else context:
        case [list() as keys, list() as others]:
            pass
        case {"dict_context": keys} | (list() as keys):
            pass
        case _:
            return None, ()
    unset = tuple(name for name in others if isinstance(name, str))
    return (keys if all(isinstance(key, str | int) for key in keys) else None), unset


def leaf_paths(tree: Tree, path: str) -> Iterator[list[str]]:
    """For each leaf, the ways that a guard can spell the path to it."""

    def walk(node: Tree, paths: list[str]) -> Iterator[list[str]]:
        if node.kind == "leaf":
            yield paths
        for index, child in enumerate(node.children):
            key = node.keys[index] if node.keys else index
            steps = [f"[{key!r}]", f".{key}"] if node.kind in ("namedtuple", "record") else [f"[{key!r}]"]
            yield from walk(child, [start + step for start in paths[:4] for step in steps])

    return walk(tree, [path])
