"""Loaders, batches, and reading files."""
