"""What runs a kernel: the processor, LLVM, XLA's foreign function interface, and threads."""
