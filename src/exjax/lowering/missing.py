"""The error for ops that have no kernel, with the ways out."""

import re
from collections import defaultdict

from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import MAY_WRITE, WRITES, Node
from exjax_ir.types import ScalarType, symbols_in
from exjax_kernels.registry import KernelKey
from exjax_kernels.writes import recorded_writes

_PLACES_SHOWN = 5


def missing_kernels(nodes: list[Node]) -> UnsupportedError:
    by_op = defaultdict(list)
    for node in nodes:
        by_op[node.op].append(node)
    lines = [f"there is no kernel for {len(by_op)} of the program's ops:"]
    for op, uses in by_op.items():
        places = list(dict.fromkeys(str(node.source) or f"node {node.name}" for node in uses))
        lines.append(f"  {op} on {KernelKey.of(uses[0]) or 'no tensors'}, used {len(uses)}×")
        lines += [f"    {place}" for place in places[:_PLACES_SHOWN]]
        lines += [f"    and {len(places) - _PLACES_SHOWN} more places"] * (len(places) > _PLACES_SHOWN)
    firsts = [uses[0] for uses in by_op.values()]
    if composite := [node.op for node in firsts if (schema := node.definition.schema) and "decomposes" in schema.tags]:
        lines.append(
            f"PyTorch can spell {', '.join(composite)} in simpler ops: "
            "try torch.export.export(model, args).run_decompositions() first."
        )
    lines.append(_stub(nodes[0]))
    if sized := [node.op for node in firsts if _depends_on_data(node)]:
        lines.append(f"Give host=True for {', '.join(sized)}, since values decide the size of a result, or a number.")
    else:
        lines.append("With host=True it gets NumPy arrays, and may call any library.")
    return UnsupportedError("\n".join(lines))


def _stub(node: Node) -> str:
    names = (re.sub(r"^from$", "from_", name) for name in node.args if name not in (WRITES, MAY_WRITE))
    written = list(recorded_writes(node.args))
    options = ", host=True" * _depends_on_data(node) + f", writes={written}" * bool(written)
    note = "  # returns its results, and then the new values of what it writes" * bool(written)
    return f"""Register a JAX function for each, like this:
    registry = exjax.kernels.Registry()

    @registry.register("{node.op}"{options})
    def my_kernel({", ".join(names)}): ...{note}

    run = exjax.compile(program, registry=registry)"""


def _depends_on_data(node: Node) -> bool:
    given = set().union(*(symbols_in(value.type) for value in node.inputs))
    return any(symbols_in(type) - given or (isinstance(type, ScalarType) and type.expr is None) for type in node.types)
