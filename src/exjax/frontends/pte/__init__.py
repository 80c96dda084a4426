"""ExecuTorch's `.pte` programs and `.ptd` weights."""
