"""Which of XLA's CPU libraries run a program: YNNPACK for the named kinds of op, and Eigen or loops for the rest."""

from typing import Any

from exjax.passes.constants import EXACT_OPTIONS
from exjax_ir.graph import Graph
from exjax_ir.traits import Trait

_YNNPACK_KINDS = {
    "default": None,
    "ynnpack products": ["INDIVIDUAL_DOT"],
    "ynnpack products and convolutions": ["INDIVIDUAL_DOT", "INDIVIDUAL_CONVOLUTION"],
    "eigen": [],
}


def candidates(platform: str) -> list[str]:
    return list(_YNNPACK_KINDS) if platform == "cpu" else ["default"]


def default(graph: Graph, platform: str) -> str:
    """Eigen spreads a convolution over threads better, and YNNPACK would fuse a CNN's last stage into its pooling."""
    convolves = sum(node.has(Trait.CONVOLUTION) for node in graph.walk()) > 2
    return "ynnpack products" if platform == "cpu" and convolves else "default"


def compiler_options(name: str, platform: str) -> dict[str, Any]:
    options: dict[str, Any] = dict(EXACT_OPTIONS)
    if platform == "cpu":
        # This pass drops barriers before fusion, and keeping ops from fusing is what some of ours are for.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if (kinds := _YNNPACK_KINDS[name]) is not None:
        options["xla_cpu_experimental_ynn_fusion_type"] = ",".join(f"LIBRARY_FUSION_TYPE_{kind}" for kind in kinds)
    return options
