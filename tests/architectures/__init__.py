"""Every generating class of transformers in a tiny form, against its own greedy tokens: `make architectures`."""
