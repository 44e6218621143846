"""`trainlib replay`. command.py leads, and inside.py is what runs in the training processes."""
