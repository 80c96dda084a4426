"""How a generator hands its work to a device. No answer depends on it."""

from typing import NamedTuple


class Pace(NamedTuple):
    """`chunks` are how many tokens of a prompt one call reads. One is padded if tokens fill `worth_padding` of it."""

    loops: bool  # whether the device's code may loop and branch
    sends_ahead: bool  # whether a step is sent before the host has read the last one's token
    chunks: tuple[int, ...]
    worth_padding: float
    max_batch: int  # by default, if the memory allows


# A loop costs nothing, and saves calls. The host's own work would take a core from a step that it had sent ahead.
CPU = Pace(loops=True, sends_ahead=False, chunks=(1, 16, 64, 256), worth_padding=0.6, max_batch=16)
# XLA asks the host before each turn of a loop, which ends a CUDA graph. Up to some hundred tokens, whether of one
# prompt or of a batch, a call takes little more than the time to read the weights.
ACCELERATOR = Pace(loops=False, sends_ahead=True, chunks=(1, 16, 64, 256, 1024), worth_padding=0.4, max_batch=256)


def pace_for(platform: str) -> Pace:
    return CPU if platform == "cpu" else ACCELERATOR
