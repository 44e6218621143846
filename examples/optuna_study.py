"""An Optuna study with pruning. Kill it at any moment: run again, it goes on in the same trial.

python -m examples.optuna_study runs/study    # or copy it beside your train.py, and run it there

This file is also its own recipe, so that a hook can tell the trial of each validation.
"""

import sys
from pathlib import Path
from typing import Any

import optuna
import torch
from optuna.trial import TrialState
from torch import Tensor, nn
from torch.utils.data import TensorDataset, random_split

import train
import trainlib as tl

TRIALS = 10
trial: optuna.Trial  # The one that is training.


def build_data() -> dict[str, Any]:
    x = torch.randn(2000, 8)
    splits = random_split(TensorDataset(x, x.sin().sum(1, keepdim=True)), [0.8, 0.2])
    return dict(zip(("train", "val"), splits, strict=True))


def build_model(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 1))


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def on_eval_after(metrics: dict[str, float], progress: tl.Progress) -> None:
    # A validation that came after the last checkpoint is made again on resume.
    if progress.epoch not in trial.study.trials[trial.number].intermediate_values:
        trial.report(metrics["loss"], progress.epoch)
    if not progress.done and trial.should_prune():
        progress.stop()  # The run ends in good order, and its summary says "stopped_early".


def run_trial(study: optuna.Study, folder: Path) -> None:
    """A trial that has its parameters already gets the same ones, and so resumes its run."""
    settings = {
        "recipe": __name__,
        "output_dir": folder / f"trial-{trial.number}",
        "optimizer.lr": trial.suggest_float("lr", 1e-4, 1e-1, log=True),
        "model.width": trial.suggest_int("width", 8, 128, log=True),
        "train.epochs": 6,
    }
    try:
        summary = train.main([f"{key}={value}" for key, value in settings.items()])
    except tl.RunError as error:  # Such as a loss that is no longer finite.
        print(f"trial {trial.number}: {error}")
        study.tell(trial, state=TrialState.FAIL)
        return
    if summary["stopped_early"]:
        study.tell(trial, state=TrialState.PRUNED)
    else:
        study.tell(trial, summary["best"]["value"])
    ending = "pruned" if summary["stopped_early"] else "complete"
    print(f"trial {trial.number}: {ending}, loss {summary['best']['value']:.4f}", flush=True)


def main(folder: Path) -> None:
    global trial
    folder.mkdir(parents=True, exist_ok=True)
    storage = optuna.storages.RDBStorage(f"sqlite:///{folder / 'study.db'}")
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2)
    study = optuna.create_study(
        storage=storage, study_name="study", pruner=pruner, load_if_exists=True
    )
    study_id = storage.get_study_id_from_name("study")
    for number in range(TRIALS):
        # Seeded for each trial, so that a new launch does not draw the first trials' values again.
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=number)
        if number == len(study.trials):
            trial = study.ask()
        elif study.trials[number].state == TrialState.RUNNING:  # It was cut short.
            trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, number)
            trial = optuna.Trial(study, trial_id)
        else:
            continue
        run_trial(study, folder)
    print(
        f"best: trial {study.best_trial.number}, loss {study.best_value:.4f}, {study.best_params}"
    )


if __name__ == "__main__":
    with tl.clean_exit():
        main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/study"))
