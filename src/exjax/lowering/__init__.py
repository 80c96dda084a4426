"""From nodes to kernels: choosing them, calling them, and asking them for result types."""
