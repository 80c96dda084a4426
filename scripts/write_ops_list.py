"""Write docs/ops.md from the default registry."""

from collections import defaultdict
from pathlib import Path

from exjax.kernels import default_registry

HEAD = """# Ops

`make ops-list` writes this page from the registry, and `exjax ops` prints the same names. There are kernels for
{overloads:,} ATen overloads of {ops:,} ops. In-place ops and out-variants run as their functional op, and the importer
answers questions about strides from the file. A † marks an op that runs on the host, between delegates, in some or
all of its forms. [conformance.md](conformance.md) says how they are checked.
"""


def page():
    families = defaultdict(lambda: defaultdict(list))
    for name in sorted(default_registry.names()):
        namespace, op, *overload = name.split(".")
        on_host = any(kernel.host for kernel in default_registry.kernels(name))
        families[namespace][op].append("".join(overload) + "†" * on_host)
    del families["exjax"]
    counts = {"overloads": sum(map(len, families["aten"].values())), "ops": len(families["aten"])}
    parts = [HEAD.format(**counts)]
    for namespace, ops in families.items():
        parts.append(f"## {namespace}\n\n" + ",\n".join(entry(op, overloads) for op, overloads in ops.items()) + "\n")
    return "\n".join(parts)


def entry(op, overloads):
    plain = len(overloads) == 1 and overloads[0].rstrip("†") in ("", "default")
    return f"`{op}`" + (overloads[0].removeprefix("default") if plain else f" ({', '.join(overloads)})")


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/ops.md").write_text(page(), "utf-8")
