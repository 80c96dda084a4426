"""The matrix product: one driver, over rows, weights, a microkernel and a store."""
