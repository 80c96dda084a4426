"""Native layers that JAX can differentiate, on weights as PyTorch holds them."""
