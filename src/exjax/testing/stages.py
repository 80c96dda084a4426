"""The options of a stage, named as in ExecuTorch's tester."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from exjax_ir.program import Program


@dataclass
class Quantize:
    """`exjax.quantize` with `scheme`; or PyTorch's PT2E, given its `quantizer` or XNNPACK's `quantization_config`."""

    quantizer: Any = None
    quantization_config: Any = None
    calibration_samples: Iterable[Sequence[Any]] | None = None
    scheme: str = "int8"


@dataclass
class Export:
    dynamic_shapes: Any = None


@dataclass
class RunPasses:
    pass_functions: Sequence[Callable[[Program], Program]] = ()


@dataclass
class Partition:
    """Accepted so that tests port. exjax has one way to partition."""

    partitioner: Any = None


@dataclass
class ToEdgeTransformAndLower:
    """Accepted so that tests port. exjax has one way to lower."""

    partitioners: Any = None
    edge_compile_config: Any = None
