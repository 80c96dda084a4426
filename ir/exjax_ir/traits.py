"""What ops mean, beyond their schemas. Passes, frontends and kernels ask this, and never look at a name's spelling.

A list names ops as `[namespace::]name[.overload]`. The namespace is `aten` by default, and a name with no overload
stands for all of them.
"""

import enum
from typing import NamedTuple


class Trait(enum.Enum):
    POINTWISE = "computes each element from the elements at its own place"
    VIEW = "returns memory of its first operand, or may, by its schema"
    PRODUCT = "multiplies matrices"
    GROUPED = "multiplies each group of rows by its own matrix of a stack, as the experts of a mixture do"
    CONVOLUTION = "slides a filter over its input"
    RANDOM = "draws random numbers, unless an argument switches that off"
    HOST = "needs its operands' values on the host, mostly since they decide its result's size"
    MUTATING = "writes to an operand"

    FUSED = "gives what its `graph` does on its `operands`"
    TRANSFORMS = "runs its graph under one of JAX's transformations"
    ALONG_DIM = "knows an axis only through its argument `dim`"
    RESHAPE = "gives the elements of `self` another shape, in their order"
    PERMUTE = "puts the dims of `self` in another order"
    EXPAND = "broadcasts `self` to the sizes that it is given"
    COPY = "does nothing if its result has the type of `self`"
    CAST = "converts `self` to its argument `dtype`"
    DROPOUT = "does nothing outside training"
    ROW_NORM = "normalizes over its last dims"
    POOL = "reduces windows of its input"
    MAX_POOL = "gives the largest element of each window, and no index"
    TRANSPOSED = "is a transposed convolution, with no argument to say so"
    CACHE = "reads or writes a cache from `start_pos`, which may be a number or a tensor"
    HOLDS_MATRICES = "has no integer form, but its weights can be stored as integers"

    ELEMENTWISE = "is pointwise, though PyTorch does not tag it so and passes leave it alone"
    FILLS = "gives one value everywhere, and reads only the type of any tensor"
    TILES = "repeats `self` along some dims"
    COUNTS = "gives the numbers from `start` to `end`"
    SLICES = "takes a range along its argument `dim`"
    INDEXES = "picks elements of `self` by its `indices`"
    LOOKS_UP = "picks a row of a table for each of its `indices`"
    STACKS = "sets its operands side by side along a new dim"
    ONLY_ALONG_DIM = "mixes elements only along the dims that an argument names"
    ON_LAST_DIMS = "mixes elements only along its last two dims, or those that it normalizes or pads"
    PER_SAMPLE = "treats each index of its first dim alone, unless it is training"
    ATTENDS = "is attention, over its last two dims"
    EINSUM = "multiplies its `tensors` as its `equation` says"
    RECURRENT = "runs a recurrent network over a sequence"

    SIZE = "reads only its operand's type or strides"
    ARITHMETIC = "computes on Python numbers"
    ITEM = "turns a tensor's one element into a Python number"
    UNINITIALIZED = "gives a tensor whose values mean nothing"
    UNIQUE = "gives the distinct elements, and perhaps their positions and counts"
    QUANTIZED = "belongs to a quantization scheme"
    DECOMPRESS = "gives more bytes than it takes, from a weight that was made small on purpose"
    CHOOSES_SCALE = "gives a scale and a whole zero point"
    CONVERTS = "converts between floats and the integers of its `quantization`, and with no tables is pointwise"
    AUTOCAST = "runs in the lower precision of an autocast region"
    CONTRACTS = "sums products as the ops of `AUTOCAST` do, though autocast does not lower it"
    FOR_EACH = "applies one op to each item of its lists"
    WIDEST = "runs in the widest dtype of its operands in an autocast region"
    NORM = "normalizes, so that its result fits a half type whatever its input"
    NEEDS_RANGE = "may leave the range of a half type, or sums many terms"
    READS_BITS = "means something else in another floating type"

    KEEPS_DTYPE = "gives the floating dtype that all its tensors have, unless a number is complex"
    KEEPS_INTEGERS = "gives the integer dtype that all its tensors have, if its numbers are integers"
    SELECTS = "gives no numbers but those of its operands"
    FINDS_POSITIONS = "gives positions as its last result, and before them no integers but those of its operands"
    MULTIPLIES = "multiplies its two operands"
    DIVIDES = "divides its first operand by its second"
    SHIFTS_LEFT = "multiplies its first operand by a power of two"
    SHIFTS_RIGHT = "divides its first operand by a power of two"
    POWER = "raises its first operand to the power of its second"
    MULTIPLIES_ALONG = "multiplies the elements of `self` with each other"
    REMAINDER = "gives less than its second operand"
    MASKS_BITS = "keeps the bits that both its operands have"

    KEEPS_ORDER = "as a view, shows every element in its order"
    REPEATS = "as a view, may show an element several times"
    CHANGES_SIGN = "as a view, negates or conjugates"
    OWN_INVERSE = "as a view, is undone by itself"
    STOPS_GRADIENT = "as a view, is hidden from autograd"
    REPLACES_SOME = "replaces some elements of `self` without reading them, unless it is told to accumulate"
    IDEMPOTENT = "changes every element of `self` in a way that doing it again leaves as it is"


class Roles(NamedTuple):
    """Which arguments of a layer are its activation, its weight and its bias, and the weight's axis of outputs."""

    activation: str
    weight: str
    bias: str | None = None
    output_axis: int = 0


_NARROW = (
    "Tensor input, Tensor weight, Quantization quantization, Tensor? scales, Tensor? zero_points, Tensor? bias, "
    "int? input_bits, int input_group, Tensor? steps, Tensor? offsets=None, "
    "Quantization? table_quantization=None, Tensor? super_scales=None, Tensor? super_offsets=None"
)
# The ops that PyTorch's table lacks, in its syntax. Their names have no overload.
OWN_SCHEMAS = (
    "higher_order::cond(Any pred, Graph true_fn, Graph false_fn, Any[] operands) -> Any[]",
    "higher_order::while_loop(Graph cond_fn, Graph body_fn, Any[] carried_inputs, Any[] additional_inputs) -> Any[]",
    "higher_order::map_impl(Graph f, Tensor[] xs, Any[] pos_args) -> Tensor[]",
    "higher_order::scan(Graph combine_fn, Tensor[] init, Tensor[] xs, Any[] additional_inputs) -> Tensor[]",
    "higher_order::executorch_call_delegate(Graph graph, Any[] operands) -> Any[]",
    "shape::dim() -> SymInt",
    "shape::tie_product_equal(SymInt[] lhs, SymInt[] rhs) -> ()",
    "exjax::linear(Graph graph, Tensor[] operands) -> Tensor[]",
    "exjax::convolution(Graph graph, Tensor[] operands) -> Tensor",
    "exjax::group_norm(Graph graph, Tensor[] operands) -> Tensor",
    "exjax::pointwise(Graph graph, Tensor[] operands) -> Tensor",
    "exjax::attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float scale, bool safe, "
    "bool fills=True, SymInt? left=None, SymInt? right=None, Tensor? query_segments=None, Tensor? key_segments=None, "
    "float dropout_p=0., float? softcap=None, Tensor? sinks=None) -> Tensor",
    "exjax::update_cache(Tensor cache, Tensor new, Tensor start) -> Tensor",
    "exjax::cached_attention(Tensor query, Tensor key, Tensor value, Tensor first, Tensor stop, Tensor? bias, "
    "float scale, float? softcap, Tensor? sinks) -> Tensor",
    "exjax::checkpoint(Graph graph, Any[] operands) -> Any[]",
    "exjax::scan(Graph graph, Any[] operands, Any[] numbers, int carried, int stacked, int length) -> Tensor[]",
    # These stand for a scan while its body lies open to the passes, and so have no kernels.
    "exjax::scan_carry(Tensor self, int index) -> Tensor",
    "exjax::scan_slice(Any self) -> Any",
    "exjax::scan_final(Tensor self, int index) -> Tensor",
    "exjax::scan_stack(Tensor(a) self) -> Tensor(a)",
    "exjax::scan_end(Tensor[] carries, Tensor[] finals, int length) -> ()",
    "exjax::reorder(Tensor self) -> Tensor",
    "exjax::positions(Tensor self) -> Tensor",
    "exjax::vmap(Graph graph, Tensor[] batched, Any[] operands, int[] in_dims, int[] out_dims, SymInt size, "
    "bool same_draws) -> Tensor[]",
    "exjax::jvp(Graph graph, Tensor[] primals, Tensor[] tangents, Any[] operands) -> Tensor",
    "exjax::custom_backward(Graph? backward, Tensor[] outputs, Tensor[] inputs, Any[] operands, str name) -> Tensor[]",
    "exjax::lost_backward(Tensor self, Tensor[] inputs, str cause) -> Tensor",
    "exjax::require_equal(Tensor self, Tensor other, str cause) -> ()",
    "exjax::put_where(Tensor self, Tensor index, Tensor source, Tensor mask) -> Tensor",
    "exjax::if_sizes(Tensor self, Any[] cases, Tensor then, Tensor otherwise) -> Tensor",
    "exjax::write_detached(Tensor self, Tensor value) -> Tensor",
    "exjax::running_statistics(Tensor input, Tensor running_mean, Tensor running_var, float momentum, "
    "bool per_instance=False) -> (Tensor, Tensor)",
    "exjax::fold_batch_norm(Tensor filter, Tensor? filter_bias, Tensor? weight, Tensor? bias, Tensor running_mean, "
    "Tensor running_var, float eps) -> (Tensor, Tensor)",
    "exjax::extent(Tensor self) -> Tensor",
    "exjax::deviation(Tensor actual, Tensor expected, int? axis) -> Tensor",
    "exjax::error_histogram(Tensor actual, Tensor expected) -> Tensor",
    "exjax::drift(Tensor actual, Tensor expected, int axis) -> Tensor",
    "exjax::quantize(Tensor input, Quantization quantization, Tensor? scales=None, Tensor? zero_points=None, "
    "bool rounds_last=False) -> Tensor",
    "exjax::dequantize(Tensor input, Quantization quantization, ScalarType dtype, Tensor? scales=None, "
    "Tensor? zero_points=None, Tensor? offsets=None) -> Tensor",
    "exjax::unpack_int4(Tensor packed) -> Tensor",
    "exjax::round_groups(Tensor self, int bits, int group_size, int dim=-1) -> Tensor",
    f"exjax::narrow_linear({_NARROW}) -> Tensor",
    "exjax::grouped_linear(Tensor input, Tensor weight, Tensor ends) -> Tensor",
    f"exjax::narrow_grouped_linear({_NARROW.replace('Tensor? bias', 'Tensor ends')}) -> Tensor",
    "exjax::channel_terms(Tensor weight, Tensor scale, Tensor? bias) -> (Tensor, Tensor, Tensor)",
    "exjax::quantized_linear(Tensor input, Tensor weight, Tensor scales, Tensor sums, Tensor bias, Tensor scale, "
    "Tensor zero_point, Quantization? output) -> Tensor",
    "exjax::quantized_convolution(Tensor input, Tensor weight, Tensor scales, Tensor sums, Tensor bias, float scale, "
    "int zero_point, Quantization? output, int[] stride, int[] padding, int[] dilation, int groups) -> Tensor",
    "exjax::quantized_avg_pool2d(Tensor self, int[] kernel_size, int[] stride, int[] padding, bool ceil_mode, "
    "bool count_include_pad, int? divisor_override, float scale, int zero_point, Quantization output) -> Tensor",
    "exjax::quantized_adaptive_avg_pool2d(Tensor self, SymInt[] output_size, float scale, int zero_point, "
    "Quantization output) -> Tensor",
)
# Python's functions of symbolic numbers, in the namespace `operator`. Their arguments go by position.
OPERATORS = (
    "abs add and_ ceil eq float floor floordiv ge gt int ite le log2 lshift lt max min mod mul ne neg not or_ pos pow "
    "round rshift sqrt sub truediv trunc xor"
)

_DROPOUTS = "dropout feature_dropout alpha_dropout feature_alpha_dropout"
_TRANSPOSED = "conv_transpose1d conv_transpose2d conv_transpose3d"
_CONVOLUTIONS = f"convolution _convolution conv1d conv2d conv3d {_TRANSPOSED}"
_PRODUCTS = "linear matmul mm bmm addmm scaled_dot_product_attention"
_RECURRENT = "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"
_MAX_POOLS = "max_pool1d max_pool2d max_pool3d"
_QUANTIZED = "quantized_decomposed::"

# The schemas add POINTWISE and RANDOM from PyTorch's tags, and VIEW and MUTATING from its alias annotations.
MEMBERS = {
    Trait.POINTWISE: (
        "detach _to_copy to.dtype hardswish hardsigmoid hardtanh relu6 leaky_relu gelu silu mish elu exjax::reorder "
        f"{_QUANTIZED}add.default {_QUANTIZED}quantize_per_tensor.default {_QUANTIZED}dequantize_per_tensor.default "
        "exjax::scan_carry exjax::scan_final"
    ),
    Trait.PRODUCT: f"{_PRODUCTS} exjax::attention exjax::quantized_linear exjax::narrow_linear",
    Trait.GROUPED: "exjax::grouped_linear exjax::narrow_grouped_linear",
    Trait.CONVOLUTION: f"{_CONVOLUTIONS} exjax::quantized_convolution",
    Trait.RANDOM: "exjax::attention",
    Trait.HOST: (
        "item _local_scalar_dense allclose equal masked_select nonzero nonzero_numpy argwhere where.default bincount "
        "_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive tensor_split.tensor_indices_or_sections "
        "_pack_padded_sequence _pad_packed_sequence linalg_ldl_factor linalg_ldl_factor_ex linalg_ldl_solve"
    ),
    Trait.FUSED: "exjax::linear exjax::convolution exjax::group_norm exjax::pointwise",
    Trait.TRANSFORMS: "exjax::vmap exjax::jvp exjax::custom_backward",
    Trait.ALONG_DIM: "cat.default slice.Tensor chunk split.Tensor split_with_sizes mean.dim sum.dim_IntList amax",
    Trait.RESHAPE: (
        "view.default view_copy.default _unsafe_view reshape flatten.using_ints unflatten.int "
        "squeeze squeeze_copy unsqueeze unsqueeze_copy"
    ),
    Trait.PERMUTE: "permute permute_copy transpose.int transpose_copy.int t t_copy numpy_T mT",
    Trait.EXPAND: "expand expand_copy",
    Trait.COPY: (
        "alias alias_copy clone contiguous lift_fresh_copy _to_copy type_as to view.default reshape expand _unsafe_view"
    ),
    Trait.CAST: "_to_copy to.dtype",
    Trait.DROPOUT: _DROPOUTS,
    Trait.ROW_NORM: "layer_norm rms_norm",
    Trait.POOL: (
        f"{_MAX_POOLS} max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices "
        "avg_pool1d avg_pool2d avg_pool3d exjax::quantized_avg_pool2d"
    ),
    Trait.MAX_POOL: _MAX_POOLS,
    Trait.TRANSPOSED: _TRANSPOSED,
    Trait.HOLDS_MATRICES: (
        f"{_RECURRENT} embedding_bag _embedding_bag _embedding_bag_forward_only bilinear convolution conv1d conv2d "
        "conv3d linear einsum matmul mm addmm bmm baddbmm _grouped_mm exjax::grouped_linear"
    ),
    Trait.ELEMENTWISE: (
        "__and__ __or__ absolute arccos arcsin arctan copy divide floor_divide greater greater_equal less less_equal "
        "log_sigmoid masked_fill multiply negative not_equal rsub subtract true_divide where.Scalar where.ScalarSelf "
        f"where.ScalarOther fill.Tensor one_hot {_DROPOUTS}"
    ),
    Trait.FILLS: (
        "zeros ones full empty zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty "
        "fill.Scalar"
    ),
    Trait.TILES: "repeat expand_as broadcast_to",
    Trait.COUNTS: "arange",
    Trait.SLICES: "slice.Tensor slice_copy.Tensor",
    Trait.INDEXES: "index.Tensor _unsafe_index.Tensor",
    Trait.LOOKS_UP: "embedding",
    Trait.STACKS: "stack",
    Trait.ONLY_ALONG_DIM: (
        "cat concat concatenate slice slice_copy slice_scatter select select_copy select_scatter narrow chunk split "
        "split_copy split_with_sizes split_with_sizes_copy unbind unbind_copy unfold flip roll glu index_select gather "
        "take_along_dim softmax _softmax _safe_softmax log_softmax _log_softmax logsumexp sum mean prod amax amin "
        "max.dim min.dim argmax argmin all any var std var_mean std_mean norm linalg_vector_norm linalg_norm cumsum "
        "cumprod sort argsort topk cosine_similarity repeat_interleave.self_int"
    ),
    Trait.ON_LAST_DIMS: (
        "layer_norm native_layer_norm rms_norm tril triu pad constant_pad_nd pixel_shuffle pixel_unshuffle"
    ),
    Trait.PER_SAMPLE: (
        "batch_norm native_batch_norm _native_batch_norm_legit_no_training group_norm native_group_norm instance_norm "
        "prelu channel_shuffle im2col adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d "
        "_adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d upsample_nearest1d "
        "upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d "
        "upsample_trilinear3d reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d "
        "exjax::quantized_adaptive_avg_pool2d"
    ),
    Trait.ATTENDS: "scaled_dot_product_attention exjax::attention",
    Trait.EINSUM: "einsum",
    Trait.RECURRENT: "lstm.input gru.input rnn_tanh.input rnn_relu.input",
    Trait.SIZE: "sym_size sym_numel sym_stride sym_storage_offset sym_is_contiguous _assert_tensor_metadata",
    Trait.ITEM: "item _local_scalar_dense",
    Trait.UNINITIALIZED: "empty empty_like empty_permuted empty_strided new_empty new_empty_strided",
    Trait.UNIQUE: "_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive",
    Trait.QUANTIZED: (
        "exjax::quantized_linear exjax::quantized_convolution exjax::quantized_avg_pool2d "
        "exjax::quantized_adaptive_avg_pool2d exjax::narrow_linear exjax::quantize exjax::dequantize "
        "exjax::round_groups exjax::narrow_grouped_linear"
    ),
    Trait.DECOMPRESS: (
        f"{_QUANTIZED}dequantize_per_tensor {_QUANTIZED}dequantize_per_channel {_QUANTIZED}dequantize_per_token "
        f"{_QUANTIZED}dequantize_per_channel_group torchao::dequantize_affine "
        "torchao::dequantize_affine_float8_non_decomposed exjax::unpack_int4 exjax::dequantize"
    ),
    Trait.CONVERTS: "exjax::quantize exjax::dequantize",
    Trait.CHOOSES_SCALE: (
        f"{_QUANTIZED}choose_qparams {_QUANTIZED}choose_qparams_symmetric {_QUANTIZED}choose_qparams_per_token "
        f"{_QUANTIZED}choose_qparams_per_token_asymmetric {_QUANTIZED}_choose_qparams_per_token_asymmetric_impl "
        "torchao::choose_qparams_affine"
    ),
    Trait.WIDEST: "addcdiv addcmul atan2 bilinear cat cross dot index_copy index_put scatter_add stack tensordot vdot",
    Trait.AUTOCAST: (
        f"{_CONVOLUTIONS} conv_tbc {_PRODUCTS} mv addmv addr addbmm baddbmm einsum tensordot linalg_vecdot "
        f"linalg_multi_dot chain_matmul prelu _native_multi_head_attention _transformer_encoder_layer_fwd "
        f"{_RECURRENT} _thnn_fused_lstm_cell _thnn_fused_gru_cell _cudnn_rnn _scaled_dot_product_flash_attention "
        "exjax::grouped_linear"
    ),
    Trait.CONTRACTS: (
        "bilinear _trilinear dot vdot inner linalg_matmul _addmm_activation _grouped_mm mkldnn_rnn_layer miopen_rnn "
        "cudnn_convolution cudnn_convolution_transpose miopen_convolution miopen_convolution_transpose "
        "miopen_depthwise_convolution _scaled_dot_product_attention_math exjax::attention"
    ),
    Trait.NORM: (
        "layer_norm rms_norm group_norm instance_norm batch_norm native_layer_norm native_group_norm native_batch_norm "
        "_native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training"
    ),
    Trait.NEEDS_RANGE: (
        "exp exp2 expm1 log log2 log10 log1p logit logaddexp xlogy pow float_power square sqrt rsqrt reciprocal sinh "
        "cosh tan acos asin erfinv lgamma digamma softplus sum mean"
    ),
    Trait.READS_BITS: "view.dtype view_copy.dtype nextafter",
    Trait.SELECTS: (
        "cat concat concatenate select select_copy narrow chunk split split_copy split_with_sizes unbind unbind_copy "
        "split_with_sizes_copy flip roll pad constant_pad_nd index_select gather take take_along_dim masked_select "
        "where masked_fill.Scalar max.default min.default amax amin maximum minimum clamp"
    ),
    Trait.FINDS_POSITIONS: (
        "argmax argmin max.dim min.dim sort argsort topk kthvalue nonzero searchsorted bucketize multinomial one_hot "
        "embedding_bag _embedding_bag _embedding_bag_forward_only max_pool1d_with_indices max_pool2d_with_indices "
        "max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d"
    ),
    Trait.KEEPS_DTYPE: "add sub mul div relu hardtanh hardswish hardsigmoid leaky_relu silu sigmoid dropout_",
    Trait.KEEPS_INTEGERS: "add sub mul",
    Trait.MULTIPLIES: "mul multiply",
    Trait.DIVIDES: "div divide floor_divide true_divide",
    Trait.SHIFTS_LEFT: "__lshift__ bitwise_left_shift",
    Trait.SHIFTS_RIGHT: "__rshift__ bitwise_right_shift",
    Trait.POWER: "pow",
    Trait.MULTIPLIES_ALONG: "prod cumprod",
    Trait.REMAINDER: "remainder fmod",
    Trait.MASKS_BITS: "__and__ bitwise_and",
    Trait.KEEPS_ORDER: (
        "view.default view_as squeeze unsqueeze unflatten alias detach lift_fresh positive resolve_conj resolve_neg "
        "atleast_1d atleast_2d atleast_3d reshape reshape_as flatten ravel contiguous to type_as sum_to_size "
        f"_unsafe_view {_DROPOUTS}"
    ),
    Trait.REPEATS: "expand expand_as broadcast_to broadcast_tensors meshgrid unfold as_strided",
    Trait.CHANGES_SIGN: "_neg_view conj _conj mH matrix_H adjoint",
    Trait.OWN_INVERSE: "t transpose swapaxes swapdims mT mH adjoint numpy_T conj _conj",
    Trait.STOPS_GRADIENT: "detach data",
    Trait.REPLACES_SOME: (
        "index_fill index_copy index_put _index_put_impl masked_fill masked_scatter put scatter.src scatter.value "
        "tril triu fill_diagonal_"
    ),
    Trait.IDEMPOTENT: (
        "fill zero copy relu relu6 hardtanh clamp.default clip.default clamp_min.default clamp_max.default abs "
        "absolute sign sgn floor ceil round trunc fix nan_to_num"
    ),
}
# What every op of a namespace is.
NAMESPACES = {
    "operator": Trait.ARITHMETIC,
    "quantized_decomposed": Trait.QUANTIZED,
    "torchao": Trait.QUANTIZED,
    "llama": Trait.CACHE,
}

ROLES = {
    Roles("input", "weight", "bias"): f"linear {_CONVOLUTIONS} exjax::quantized_linear exjax::quantized_convolution",
    Roles("mat1", "mat2", "self", output_axis=1): "addmm",
    Roles("self", "mat2", output_axis=1): "mm",
    Roles("self", "other", output_axis=1): "matmul",
    Roles("input", "weight", output_axis=1): "exjax::grouped_linear",
    Roles("indices", "weight"): "embedding",
}
