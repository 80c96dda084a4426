"""What every layer may use: atomic writes, progress, memory, and weights that are mapped from a file."""
