"""The arithmetic of a tile, and the packing that it reads, for each weight format."""
