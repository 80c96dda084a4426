"""An embedding of a quantized table, which dequantizes only the rows that are asked for."""

from dataclasses import replace

from exjax.passes.layers import DEQUANTIZED
from exjax.passes.rewrite import Rewriter
from exjax_ir.graph import Node, Value
from exjax_ir.quantization import DEQUANTIZE, Quantization


def dequantized_rows(b: Rewriter, embedding: Node, source: Node) -> Value | None:
    """The rows that `embedding` asks for, of what the dequantize node gives. None if a block spans some rows."""
    args, index_shape = dict(source.args), embedding.args["indices"].tensor.shape
    quantization: Quantization = args["quantization"]
    along_rows, along_columns = quantization.block[:1], quantization.block[1:]
    if along_rows not in ((), (1,), (None,)):
        return None

    def rows(table: Value) -> Value:
        # A table of scales may be quantized in its turn, as in GGUF's K formats.
        if (found := DEQUANTIZED.match(table, b)) and (floats := dequantized_rows(b, embedding, found["source"])):
            return floats
        type = table.tensor.with_shape((*index_shape, table.tensor.shape[1]))
        return b.add(embedding.op, type, **{**embedding.args, "weight": table})

    args["input"] = rows(args["input"])
    for name in ("scales", "zero_points", "offsets"):
        if args.get(name) and along_rows == (1,):
            args[name] = rows(b.reshape(args[name], quantization.counts(source.output.tensor.shape)))
    args["quantization"] = replace(quantization, block=along_rows * len(index_shape) + along_columns)
    return b.add(DEQUANTIZE, source.output.tensor.with_shape((*index_shape, source.output.tensor.shape[1])), **args)
