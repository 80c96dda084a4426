"""What the readers share: mutation, views and the structure of a call."""
