"""A user's recipe: importing it, binding its settings, and checking what it does."""
