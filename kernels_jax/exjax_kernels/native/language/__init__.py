"""The language that kernels are written in: values, loops, masks, functions and dot products."""
