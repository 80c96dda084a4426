"""Layers on floats whose weights are narrower: int8, int4 or bfloat16."""
