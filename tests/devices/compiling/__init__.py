"""`make gpu-compile`: programs that are compiled for an H100 and lowered for a TPU, with neither at hand."""
