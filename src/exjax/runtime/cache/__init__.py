"""`compile(cache=)`: lowered programs, packed weights and machine code, kept for later processes."""
