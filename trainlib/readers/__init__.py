"""Readers of users' files, for the recipes to call. The rest of the library does not import them."""
