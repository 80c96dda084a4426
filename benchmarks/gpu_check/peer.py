"""PyTorch, with its best settings that do the same work."""

import torch
from torch._dynamo.utils import counters

IS_CUDA = torch.cuda.is_available()
DEVICE = "cuda" if IS_CUDA else "cpu"

torch.backends.cudnn.allow_tf32 = False  # float32 is float32 throughout, as ours is
torch.backends.cudnn.benchmark = True  # XLA times cuDNN's algorithms too


def compiled(function, **options):
    """On a CPU, where only the check itself is tried out, the function is traced and no code is made for it."""
    optimized = torch.compile(function, dynamic=False, options=options)
    return optimized if IS_CUDA else torch.compile(function, dynamic=False, backend="eager")


def finished(result):
    if IS_CUDA:
        torch.cuda.synchronize()
    return result


def to_numpy(tensor):
    return tensor.detach().double().cpu().numpy()


def handicaps():
    """torch.compile falls back without an error, and a time that it then takes flatters ours."""
    breaks, skips = sum(counters["graph_break"].values()), counters["inductor"]["cudagraph_skips"]
    return (
        {"note": f"torch.compile broke its graph {breaks} times, and left out {skips} CUDA graphs"}
        if breaks or skips
        else {}
    )
