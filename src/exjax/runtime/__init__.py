"""Running programs: compiled, or as pure JAX functions."""
