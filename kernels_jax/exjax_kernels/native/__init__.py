"""CPU kernels that are written in Python and compiled by LLVM. Importing this package does not load LLVM."""
