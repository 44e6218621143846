"""The training loop, its step, evaluation, hooks and meters."""
