"""Passes that lay arrays out as their kernels want them."""
