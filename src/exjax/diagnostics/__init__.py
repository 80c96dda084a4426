"""Finding where a program differs from PyTorch, and where its time goes."""
