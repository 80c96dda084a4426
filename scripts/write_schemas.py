"""Write the IR's schema table from the installed torch and executorch."""

import importlib
from pathlib import Path

import torch

NAMESPACES = ("aten", "quantized_decomposed", "dim_order_ops", "torchao")
REGISTERING_MODULES = (
    "torch.ao.quantization.fx._decomposed",
    "executorch.exir.passes.dim_order_ops_registry",
    "executorch.exir.passes._quant_patterns_and_replacements",
    "executorch.kernels.quantized",
    "executorch.extension.llm.custom_ops.custom_ops",
)
# The other ops of that namespace stay custom ones, for which users bring kernels.
LLAMA = ("custom_quantized_sdpa", "custom_sdpa", "sdpa_with_kv_cache", "update_cache", "update_cache_with_indices")
TAGS = {"core": "core", "pointwise": "pointwise", "nondeterministic_seeded": "random"}
TABLE = Path(__file__).parent.parent / "ir/exjax_ir/schemas.txt"


def autocast_tags(op):
    """The devices on which autocast has a rule for the op."""
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    devices = ("CPU", "CUDA") if torch._C._dispatch_has_kernel(op) else ()
    return {f"autocast_{device.lower()}" for device in devices if has_rule(op, f"Autocast{device}")}


def lines():
    for module in REGISTERING_MODULES:
        importlib.import_module(module)
    decomposed = set(torch.export.default_decompositions())
    # `sym_size` and a few more ops that exports hold are known to TorchScript, not to the dispatcher.
    for qualified in {*torch._C._dispatch_get_all_op_names(), "aten::sym_size.int", "aten::sym_numel"}:
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        is_known = name in LLAMA if namespace == "llama" else namespace in NAMESPACES
        if is_known and not name.startswith(("_test", "_nested")):
            op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
            names = {TAGS[tag.name] for tag in op.tags if tag.name in TAGS} | autocast_tags(qualified)
            tags = " ".join(sorted(names | ({"decomposes"} if op in decomposed else set())))
            yield f"{op._schema}  # {tags}" if tags else str(op._schema)


if __name__ == "__main__":
    TABLE.write_text("".join(f"{line}\n" for line in sorted(lines())), "utf-8")
