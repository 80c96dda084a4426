"""What differs between devices: exports made on CUDA, and programs that run on a GPU or a TPU."""
