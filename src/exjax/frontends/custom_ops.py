"""What torch knows of a custom op, and whether the user's kernel agrees with the export on what the op writes."""

import sys
from collections.abc import Collection

from exjax.frontends import torch_private
from exjax.lowering.target import Target
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import MAY_WRITE, Node, Value, values_in
from exjax_ir.program import InputKind, Program
from exjax_ir.schema import Schema, parse_schema
from exjax_kernels.registry import Kernel, is_ours
from exjax_kernels.writes import recorded_writes


def defined_schema(op: str) -> Schema | None:
    """A custom op's schema, if this process has imported torch and the op's library."""
    name, _, overload = op.rpartition(".")
    can_ask = "torch" in sys.modules and name.count(".") == 1
    schemas = torch_private.schemas_of(name.replace(".", "::")) if can_ask else ()
    return next((parse_schema(str(s)) for s in schemas if (s.overload_name or "default") == overload), None)


def check_writes(program: Program, target: Target) -> None:
    """Refuses a program that would lose a write. This is no pass, since it asks the torch of this process."""
    buffers = set(program.inputs(InputKind.BUFFER).values())
    for node in program.graph.walk():
        if node.definition.is_custom and (kernel := target.select(node)) and not is_ours(kernel):
            _check(node, kernel, buffers)


def _check(node: Node, kernel: Kernel, buffers: Collection[Value]) -> None:
    recorded, schema = recorded_writes(node.args), defined_schema(node.op)
    written = (schema.written if schema else ()) if kernel.writes is None else kernel.writes
    if strays := [name for name in kernel.writes or () if schema and name not in schema.parameters]:
        raise UnsupportedError(f"{node!r} has no argument `{strays[0]}`, which its kernel is said to write")
    if lost := [name for name in written if values_in(node.args.get(name)) and name not in recorded]:
        raise UnsupportedError(
            f"{node!r} writes `{lost[0]}`, and the export does not record that. Define the op in PyTorch before "
            "exjax.load, or export with run_decompositions()"
        )
    if kernel.writes is not None:
        return
    if MAY_WRITE in node.args and len(node.types) == len(values_in(tuple(node.args[name] for name in recorded))):
        raise UnsupportedError(
            f"{node!r} returns nothing, and the export does not record what it writes. Register its kernel with "
            f"writes=[...], of {', '.join(recorded)}, and return their new values"
        )
    if not schema and not recorded and any(value in buffers for value in node.inputs):
        raise UnsupportedError(
            f"{node!r} takes a buffer, and the export does not record whether it writes to it. Register its kernel "
            "with writes=[] if it does not, or else define the op in PyTorch before exjax.load"
        )
