"""The names that files give to Python's functions of symbolic numbers."""

from exjax_ir.traits import OPERATORS

_SPELLINGS = {f"{prefix}{name}": f"operator.{name}" for name in OPERATORS.split() for prefix in ("", "sym_", "_sym_")}


def operator_named(function: str) -> str:
    """Our op for `add`, `sym_max` or `_sym_sqrt`. One that we lack is reported with the other missing kernels."""
    return _SPELLINGS.get(function, f"operator.{function}")
