"""Testing a module's lowering stage by stage, with the interface of ExecuTorch's XNNPACK tester."""

from exjax.testing.stages import Export, Partition, Quantize, RunPasses, ToEdgeTransformAndLower
from exjax.testing.tester import Tester

__all__ = ["Export", "Partition", "Quantize", "RunPasses", "Tester", "ToEdgeTransformAndLower"]
