"""Layers on bytes: exact int32 sums, which are scaled and requantized before the store."""
