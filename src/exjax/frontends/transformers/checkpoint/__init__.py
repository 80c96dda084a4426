"""A checkpoint as a model whose weights stay in its files. This needs torch and transformers."""
