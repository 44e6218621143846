"""Optimizers, schedules and the moving average of the weights."""

from trainlib.optim.build import build_optimizer as build_optimizer  # It was released here.
