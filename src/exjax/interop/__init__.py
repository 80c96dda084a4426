"""Handing a program to other libraries: Flax, StableHLO, PyTorch and ExecuTorch."""
