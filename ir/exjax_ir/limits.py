"""Limits on a program from any source. docs/limits.md states them, with those of each file format."""

MAX_GRAPH_NESTING = 32
MAX_TREE_NESTING = 64
MAX_EXPRESSION_NESTING = 100
MAX_RANK = 64
MAX_TENSOR_BYTES = 2**40
# What a file compresses or repeats may together grow to this much, plus this multiple of the file's size.
INFLATION_BYTES, INFLATION_RATIO = 128 * 2**20, 50
