"""What train.py needs around the loop: its folder, its logs, its signals."""
