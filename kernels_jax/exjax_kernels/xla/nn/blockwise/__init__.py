"""Attention that holds one block of its scores at a time, so that its memory is linear in the length."""
