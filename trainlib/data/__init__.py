"""Loaders, batches and samplers, and checksums of data files."""
