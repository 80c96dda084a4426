"""Which dtype autocast gives an op's operands, as told by the recorded dtype of its result."""

import numpy as np

from exjax_ir.schema import find_schema
from exjax_ir.types import TensorType, Type

_LOWER_PRECISION = {
    *("conv1d", "conv2d", "conv3d", "convolution", "_convolution", "conv_tbc"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("linear", "matmul", "mm", "bmm", "mv", "addmm", "addmv", "addr", "addbmm", "baddbmm", "einsum", "tensordot"),
    *("linalg_vecdot", "linalg_multi_dot", "prelu", "scaled_dot_product_attention", "_native_multi_head_attention"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}


def autocast_dtype(op: str, result: Type, lower: np.dtype) -> np.dtype | None:
    """`None` where the operands stay as they are."""
    schema = find_schema(op)
    if schema is None or not isinstance(result, TensorType) or schema.written or schema.is_view:
        return None
    if result.dtype == lower:
        return lower if op.split(".")[1] in _LOWER_PRECISION else None
    # Widening is exact, so it is safe for every op whose result is float32, whether autocast lists it or not.
    return result.dtype if result.dtype == np.float32 else None
