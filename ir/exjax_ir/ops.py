"""Op names as attributes: `ops.aten.add.Tensor`, and `ops.edge.aten.add.Tensor` in the edge dialect."""

from __future__ import annotations


class OpName:
    def __init__(self, path: str = "") -> None:
        self._path = path

    def __getattr__(self, part: str) -> OpName:
        # `aten.__and__` is an op; elsewhere such names are Python asking for a protocol.
        if part == "_path" or (part.startswith("__") and not self._path.endswith("aten")):
            raise AttributeError(part)
        return OpName(f"{self._path}.{part}".lstrip("."))

    def __eq__(self, other: object) -> bool:
        return self._path == str(other)

    def __hash__(self) -> int:
        return hash(self._path)

    def __repr__(self) -> str:
        return self._path


ops = OpName()


def op_name(op: object) -> str:
    """The full name of an op given as a string, an `OpName` or a `torch.ops` overload."""
    name = str(op).removeprefix("torch.ops.").replace("::", ".")
    return f"{name}.default" if name.removeprefix("edge.").count(".") == 1 else name
