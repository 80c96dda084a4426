"""The options that XLA compiles a delegate with."""

from typing import Any

from exjax.passes.constants import EXACT_OPTIONS
from exjax_ir.graph import Graph
from exjax_ir.traits import Trait


def compiler_options(graph: Graph, platform: str) -> dict[str, Any]:
    options: dict[str, Any] = dict(EXACT_OPTIONS)
    if platform == "cpu":
        # This pass drops barriers before fusion, and keeping ops from fusing is what some of ours are for.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
        # Eigen spreads a convolution over threads better, and YNNPACK would fuse a CNN's last stage into its pooling.
        if sum(node.has(Trait.CONVOLUTION) for node in graph.walk()) > 2:
            options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return options
