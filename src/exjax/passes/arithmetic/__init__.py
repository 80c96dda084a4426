"""Choosing how each quantized layer multiplies."""
