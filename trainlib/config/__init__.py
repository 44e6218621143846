"""The settings of train.py. Library functions never see them."""
