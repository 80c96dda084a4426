"""The ranges and guards of a dynamic export."""

import re
from collections.abc import Sequence
from typing import Any

from exjax.frontends.common.trees import leaf_paths
from exjax.frontends.pt2.serde import Json
from exjax_ir.program import CallSpec, ShapeConstraints
from exjax_ir.shape.parse import parse_size
from exjax_ir.shape.sizes import Expr
from exjax_ir.types import FixedType, ScalarType, TensorType, Type

# A JAX array has no strides, so there is nothing for these guards to check.
_ABOUT_MEMORY = re.compile(r"\.(stride|storage_offset|is_contiguous)\(|\._base\b")


def read_constraints(exported: Json, call: CallSpec, input_types: Sequence[Type]) -> ShapeConstraints:
    ranges = {
        name: (_end(bounds["min_val"]), _end(bounds["max_val"]))
        for name, bounds in exported["range_constraints"].items()
        if name.isidentifier()  # the range of a derived size follows from its symbol's
    }
    if all(isinstance(type, FixedType) or (isinstance(type, TensorType) and type.is_static) for type in input_types):
        return ShapeConstraints(ranges)
    meanings: dict[str, Any] = {}
    for index, (paths, type) in enumerate(zip(leaf_paths(call.arguments, "L"), input_types)):
        # Variadic arguments are named `args_0` in the signature, but `L['args'][0]` or `L['kwargs']['key']` in guards.
        paths += [re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", path) for path in paths]
        paths += [path.replace("L", "L['kwargs']", 1) for path in paths]
        for path in [*paths, f"L['flat_args'][{index}]"]:
            if isinstance(type, TensorType):
                for dim, size in enumerate(type.shape):
                    meanings[f"{path}.size()[{dim}]"] = meanings[f"{path}.shape[{dim}]"] = size
            else:
                meanings[path] = type.expr if isinstance(type, ScalarType) else type.value
    texts = [text for text in exported.get("guards_code", ()) if not _ABOUT_MEMORY.search(text)]
    guards = (parse_size(text, meanings.get) for text in texts)
    return ShapeConstraints(ranges, tuple(dict.fromkeys(guard for guard in guards if isinstance(guard, Expr))))


def _end(bound: int | None) -> int | None:
    return None if bound is None else int(bound)
