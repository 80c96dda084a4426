"""torch's export schema, from a `.pt2` archive or a live module."""
