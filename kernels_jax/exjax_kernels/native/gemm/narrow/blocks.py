"""How a narrow product is cut up, for the registers, the caches and the threads. No choice here changes any sum."""

from dataclasses import dataclass

from exjax_kernels.native.gemm.narrow.inputs import Inputs
from exjax_kernels.native.language.kernel import ceil_div, even_part, round_up
from exjax_kernels.native.runtime.cpu import Cpu

_ITEMS = 32  # for each thread
_TILE_COST = 0.15  # in rows
_UNROLLED = 48  # products
_FEWEST_ROWS = 64  # that are worth unpacking all the weights again for


@dataclass(frozen=True)
class Blocks:
    """An item has `tiles` tiles of `height` rows, and `panels` panels. It goes through a panel in slices of `spans`.

    The innermost loop takes `unroll` words at a time.
    """

    height: int
    tiles: int
    panels: int
    spans: int
    unroll: int
    unpacks_first: bool  # a slice into scratch, for all the tiles; or else each tile unpacks in its registers

    @property
    def rows(self) -> int:
        return self.tiles * self.height


def choose_blocks(cpu: Cpu, inputs: Inputs, rows: int, panels: int, width: int) -> Blocks:
    arithmetic, vectors = inputs.arithmetic, width // cpu.lanes
    # The rows of an item take half of L2, and each thread has rows of its own if there are enough.
    parts = ceil_div(rows, max(2 * _FEWEST_ROWS, cpu.l2 // 8 // inputs.row_floats))
    parts = max(parts, min(round_up(parts, cpu.threads), rows // _FEWEST_ROWS))
    part = ceil_div(rows, parts)

    # Beside the sums, the registers hold the weights of a step, an input and a product.
    most = min(8, max(1, (cpu.registers - vectors - 2) // (vectors * arithmetic.digits)))
    height = min(range(min(part, most), 0, -1), key=lambda height: ceil_div(part, height) * (height + _TILE_COST))
    tiles = ceil_div(part, height)

    # An unpacked slice takes half of L1.
    span_floats = inputs.span // arithmetic.per_step * width
    spans = even_part(inputs.spans, max(1, cpu.l1 // 8 // span_floats)) if tiles > 1 else inputs.spans
    words, sums = inputs.span // arithmetic.format.per_word, height * vectors * arithmetic.digits
    unroll = max(n for n in (1, 2, 4, 8) if n == 1 or (words % n == 0 and n * arithmetic.steps * sums <= _UNROLLED))
    item_panels = even_part(panels, max(1, panels * parts // (cpu.threads * _ITEMS)))
    # Unpacking to integers takes about half the instructions of dequantizing.
    return Blocks(height, tiles, item_panels, spans, unroll, unpacks_first=tiles > (4 if inputs.bits else 2))
