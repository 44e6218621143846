"""Readers of users' files, for recipes. The rest of the library does not import them."""
