"""What the core knows of a backend: that it may bring passes, kernels and a machine. `exjax.backends` has ours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from exjax_ir.graph import Node
from exjax_ir.program import Program
from exjax_ir.quantization import Quantization
from exjax_kernels.registry import Ability, Registry

if TYPE_CHECKING:
    from exjax.lowering.target import Target

Pass = Callable[[Program, "Target"], Program]


@dataclass(frozen=True)
class Passes:
    """A backend's passes, by the place at which the pipeline runs them."""

    fusion: Sequence[Pass] = ()  # once the core has simplified the graph, and before values have layouts
    layout: Sequence[Pass] = ()  # once they have, and before the weights are packed


@dataclass(frozen=True)
class Backend:
    """This one adds nothing to the core's passes and to the kernels in JAX. A subclass overrides what it brings.

    `machine` describes the processor, in the backend's own terms. Its passes find it here, and its kernels in their
    `Context`.

    A start from the cache calls neither `passes` nor `kernels`, so they should import what they give.
    """

    machine: Any = None
    # Whether its kernels for narrow weights take a half input as it is. If not, they get float32.
    multiplies_halves: ClassVar[bool] = False

    def offers(self, feature: str) -> bool:
        """Whether a kernel that needs this one of `exjax_kernels.features` may serve, if the machine has it."""
        return feature == "vnni"

    def passes(self, needs: Ability) -> Passes:
        """For a caller with these needs."""
        return Passes()

    def kernels(self, needs: Ability) -> Registry:
        """They come after a user's kernels, and before those that serve every backend."""
        return Registry()

    def reads_narrow(self, needs: Ability, layer: Node, weight: Quantization, depth: int) -> bool:
        """Whether it has a kernel for this layer on floats that reads such a matrix, with rows of `depth`, as it is."""
        return False

    def input_groups(self, weight: Quantization, depth: int) -> Sequence[int]:
        """The sizes of group in which that kernel can round its input, to multiply integers. The best comes first."""
        return ()

    @property
    def cache_key(self) -> str:
        """Differs between backends that would lower a program differently."""
        return repr(self)
