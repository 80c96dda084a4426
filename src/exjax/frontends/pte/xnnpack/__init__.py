"""The blobs of ExecuTorch's XNNPACK backend, as ordinary ATen ops."""
