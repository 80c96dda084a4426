"""Linear layers, convolutions, attention, norms and pooling."""
