"""3 × 3 convolutions by Winograd's F(4 × 4, 3 × 3), of floats and of bytes."""
