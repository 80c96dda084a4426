"""Quantized ops: those of PyTorch, bit for bit, and the integer kernels that they fuse into."""
