"""A run and its folder: where it starts, what it records, and how it stops."""
