"""The values of torch's export schema, decoded from its JSON."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax.frontends.common.strides import Strides
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.limits import MAX_TENSOR_BYTES
from exjax_ir.shape.parse import parse_or_name
from exjax_ir.shape.sizes import Size
from exjax_ir.types import FixedType, ScalarType, TensorType, Type

Json = dict[str, Any]

WITHOUT_VALUES = "it was exported on the meta device, or as a fake tensor. Load the real weights, and export again"

_DTYPE_NAMES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: jnp.bfloat16,
    28: "uint16",
    29: jnp.float8_e4m3fn,
    30: jnp.float8_e5m2,
    31: jnp.float8_e4m3fnuz,
    32: jnp.float8_e5m2fnuz,
    33: jnp.float8_e8m0fnu,
    34: "uint32",
    35: "uint64",
}
_MEMORY_FORMATS = (None, "contiguous_format", "channels_last", "channels_last_3d", "preserve_format")
_STRIDED = 7
_SCALAR_KINDS: dict[str, Any] = {"as_sym_int": "int", "as_sym_float": "float", "as_sym_bool": "bool"}
_ITEM_KINDS = {"as_nested_tensors": "as_tensors", "as_int_lists": "as_ints", "as_float_lists": "as_floats"}

_parse = functools.lru_cache(maxsize=1024)(parse_or_name)


class _Dtypes(dict[int, np.dtype]):
    def __missing__(self, code: int) -> np.dtype:
        raise UnsupportedError(f"the dtype {'complex32' if code == 9 else f'with code {code}'} is not supported")


DTYPES = _Dtypes({code: np.dtype(name) for code, name in _DTYPE_NAMES.items()})


def union(tagged: Json) -> tuple[str, Any]:
    """The one field that a union has set."""
    ((tag, payload),) = tagged.items()
    return tag, payload


def decode(argument: Json, named: Callable[[str, str], Any]) -> Any:
    """An argument as a Python value. `named(tag, name)` gives the tensor or symbolic number that has a name."""
    tag, payload = union(argument)
    match tag:
        case "as_none":
            return None
        case "as_int" | "as_bool" | "as_string" | "as_float":
            return {"as_int": int, "as_bool": bool, "as_string": str, "as_float": float}[tag](payload)
        case "as_complex":
            return complex(float(payload["real"]), float(payload["imag"]))
        case "as_tensor":
            return named(tag, payload["name"])
        case "as_sym_int" | "as_sym_float" | "as_sym_bool" if "as_name" in payload:
            return named(tag, payload["as_name"])
        case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
            return decode(payload, named)
        case "as_scalar_type":
            return DTYPES[payload]
        case "as_memory_format":
            return _MEMORY_FORMATS[payload]
        case "as_layout":
            return "strided" if payload == _STRIDED else "sparse"
        case "as_device":
            return str(payload["type"])
        case "as_mixed":
            return tuple(decode(item, named) for item in payload)
        case "as_operator":
            return str(payload)
    if isinstance(payload, list):
        return tuple(decode({_ITEM_KINDS.get(tag, tag.removesuffix("s")): item}, named) for item in payload)
    raise UnsupportedError(f"arguments of the kind {tag.removeprefix('as_')} are not supported")


def flatten(arguments: list[Json]) -> list[Json]:
    """Lists of tensors or numbers, spread into their items."""
    flat = []
    for argument in arguments:
        tag, payload = union(argument)
        flat += [{tag.removesuffix("s"): item} for item in payload] if isinstance(payload, list) else [argument]
    return flat


def declared(graph: Json, argument: Json) -> tuple[str, Type, Strides | None]:
    """The name, type and recorded strides of a graph's input or a node's result. A constant has no name."""
    found = decode(argument, lambda tag, name: [tag, name])
    if not isinstance(found, list):
        return "", FixedType(found), None
    tag, name = found
    if tag != "as_tensor":
        size = graph[f"{tag.removeprefix('as_')}_values"][name]
        return name, ScalarType(_SCALAR_KINDS[tag], _size(size) if tag == "as_sym_int" else None), None
    meta = graph["tensor_values"][name]
    if meta["layout"] != _STRIDED:
        raise UnsupportedError(f"{name!r} is a sparse tensor; only dense ones are supported")
    type = TensorType(DTYPES[meta["dtype"]], tuple(map(_size, meta["sizes"])))
    static = [size for size in type.shape if isinstance(size, int)]
    if min(static, default=0) < 0 or math.prod(static) * type.dtype.itemsize > MAX_TENSOR_BYTES:
        raise FormatError(f"{name!r} is {type}: a size is negative, or it is past the limit of 1 TiB")
    return name, type, _strides(meta, type)


def _strides(meta: Json, type: TensorType) -> Strides:
    sizes, strides = (tuple(map(_example, meta[key])) for key in ("sizes", "strides"))
    place = f"{meta['device']['type']}:{meta['device'].get('index') or 0}"
    formulas = (*type.shape, *map(_size, meta["strides"]))
    recorded = Strides(sizes, strides, meta["storage_offset"].get("as_int"), type.dtype, place, formulas)
    return recorded.at({}) if None in (*sizes, *strides) else recorded


def device(graph: Json, name: str) -> str:
    """The type of the device that a tensor was on; empty for any other value."""
    return graph["tensor_values"][name]["device"]["type"] if name in graph["tensor_values"] else ""


def _size(size: Json) -> Size:
    return int(size["as_int"]) if "as_int" in size else _parse(size["as_expr"]["expr_str"])


def _example(size: Json) -> int | None:
    """The size as it was during the export; `None` where it depends on data."""
    return size["as_int"] if "as_int" in size else (size["as_expr"].get("hint") or {}).get("as_int")
