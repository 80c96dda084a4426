"""The arguments of a quantized layer's op, as a `Finish`."""

from typing import Any

from exjax_ir.quantization import Quantization
from exjax_kernels.native.gemm.store import Finish, Scaling


def Terms(*arguments: Any) -> Finish:
    scales, sums, bias, scale, zero_point, output, epilogue, extras = arguments
    if output:
        epilogue = epilogue.after_requantizing(Quantization(output[4], 0, output[2:4], *output[:2]))
    return Finish([bias], epilogue, extras, Scaling(scales, sums, scale, zero_point))
