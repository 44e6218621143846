"""A thin library of training functions on Accelerate. docs/api.md describes each name."""

from trainlib import launcher  # noqa: F401  # First: it notes the parent before torch's slow import.

# isort: split
from trainlib.accelerator import build_accelerator
from trainlib.batches import GlobalBatch
from trainlib.checkpoint.state import load_state, save_state
from trainlib.checkpoint.store import find_checkpoint
from trainlib.checkpoint.weights import load_weights, read_info
from trainlib.config.parse import parse_config
from trainlib.config.schema import Config, setting
from trainlib.ema import ModelEma
from trainlib.epoch import train_one_epoch
from trainlib.errors import Interrupted, RunError, UserError
from trainlib.evaluation import evaluate, predict
from trainlib.hooks import Hooks
from trainlib.loader import GeneratedData, build_loader
from trainlib.losses import sum_losses
from trainlib.meters import Meters
from trainlib.optim import build_optimizer
from trainlib.progress import Progress
from trainlib.rates import scale_lr, set_lr
from trainlib.recipe import Recipe
from trainlib.run.console import start_console
from trainlib.run.exits import clean_exit
from trainlib.run.interrupts import Interrupts
from trainlib.run.logger import Logger, read_history
from trainlib.run.reporter import Reporter
from trainlib.run.results import Results
from trainlib.run.run import Run
from trainlib.schedule import build_scheduler
from trainlib.seeding import seed_everything
from trainlib.step import train_step
from trainlib.timers import Timers
from trainlib.wrapping import prepare_model

__all__ = [
    "Config",
    "GeneratedData",
    "GlobalBatch",
    "Hooks",
    "Interrupted",
    "Interrupts",
    "Logger",
    "Meters",
    "ModelEma",
    "Progress",
    "Recipe",
    "Reporter",
    "Results",
    "Run",
    "RunError",
    "Timers",
    "UserError",
    "build_accelerator",
    "build_loader",
    "build_optimizer",
    "build_scheduler",
    "clean_exit",
    "evaluate",
    "find_checkpoint",
    "load_state",
    "load_weights",
    "parse_config",
    "predict",
    "prepare_model",
    "read_history",
    "read_info",
    "save_state",
    "scale_lr",
    "seed_everything",
    "set_lr",
    "setting",
    "start_console",
    "sum_losses",
    "train_one_epoch",
    "train_step",
]
