"""What a call takes and gives: its structure, its checked inputs, and the state."""
