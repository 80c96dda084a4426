"""`make gpu-check`. It needs no network: all weights are random."""
