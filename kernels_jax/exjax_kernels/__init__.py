"""The kernel registry, JAX kernels for PyTorch's ops, and native ones for a CPU."""
