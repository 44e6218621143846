"""The `trainlib` command."""
