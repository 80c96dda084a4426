"""A program to build for an accelerator, and what is asked of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from exjax import UnsupportedError
from tests.devices import faults
from tests.devices.absent import Accelerator, Built


@dataclass(frozen=True)
class Case:
    """`build` gives each function of the program. No temporary may have as many entries as any of the `sizes`."""

    name: str
    build: Callable[[Accelerator], list[Built]]
    is_half: bool = False
    may_loop: bool = True
    needs_cudnn: bool = False
    sizes: Mapping[str, int] = field(default_factory=dict)
    tokens: int | None = None  # no temporary may have two dims of this size
    has_doubles: Callable[[], bool] = lambda: False
    is_refused_on_a_tpu: bool = False

    def functions(self, accelerator):
        try:
            return self.build(accelerator)
        except UnsupportedError as error:
            if self.is_refused_on_a_tpu and accelerator.name in str(error):
                return []
            raise

    def faults(self, accelerator, built):
        found = faults.wide_products(built.text) if self.is_half else []
        if accelerator.platform == "tpu":  # which has the plain kernels, and runs a loop without asking the host
            return found + faults.beyond_a_tpu(built.text, self.has_doubles())
        if not self.may_loop:
            found += faults.loops(built)
        if self.needs_cudnn:
            found += faults.without_cudnn(built)
        if self.sizes and built.compiled:
            found += faults.as_large_as(built, **self.sizes)
        if self.tokens:
            found += faults.squares(built, self.tokens)
        return found
