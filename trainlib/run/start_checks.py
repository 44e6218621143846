"""What a run checks and reports before its first step."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from trainlib.checkpoint.resume_check import RECORD_FILE, ResumeCheck
from trainlib.checkpoint.weight_files import read_info
from trainlib.config.fields import flatten
from trainlib.config.schema import Config
from trainlib.data.fetching import is_stream
from trainlib.distributed.accelerator import precision_of
from trainlib.errors import RunError, UserError, name_some
from trainlib.loop.compile import compile_setting
from trainlib.loop.progress import Progress
from trainlib.recipe.changes import Changes
from trainlib.recipe.importing import asks_for
from trainlib.recipe.loss_check import check_loss
from trainlib.recipe.recipe import Recipe
from trainlib.recipe.stale import refuse_stale_modules
from trainlib.recipe.watcher import WATCHER
from trainlib.report.console import show_results
from trainlib.run.commands import continue_command
from trainlib.run.fingerprint import CAUSES, Fingerprint
from trainlib.run.identity import Identity, changes_the_validation, describe_splits
from trainlib.run.resume import Start, read_run_metadata
from trainlib.run.summary import read_summary

log = logging.getLogger("trainlib")


def identify_launch(cfg: Config, recipe: Recipe, data: Mapping[str, Any]) -> Identity:
    """Return the settings, code and data of this launch, to compare with those of stored runs."""
    refuse_stale_modules(recipe.code)
    info = {key: value for key, value in recipe.info.items() if not key.startswith("_")}
    known = {
        "train.precision": precision_of(recipe.accelerator),  # The launcher can give these too.
        "train.compile": compile_setting(cfg.train.compile, recipe.accelerator),
        **flatten(info, "info."),
        **describe_splits(data),
    }
    return Identity.of(cfg, known, recipe.code, Fingerprint.of(cfg, data))


def recall_base(cfg: Config, recipe: Recipe, checkpoint: Path | None) -> None:
    """Before the model is built, tell the recipe what an earlier launch knew of its frozen base.

    A recipe can note in `info["_revisions"]` which version of a model on the Hub it has loaded.
    """
    info = {}
    if checkpoint:
        metadata = read_run_metadata(checkpoint)
        recipe.base.repeats = metadata.get("base_repeats", False)
        info = metadata.get("info", {})
    elif cfg.init_from:
        with suppress(UserError, RunError):  # Loading the weights reports that, if it comes to it.
            info = read_info(cfg.init_from)
    if "_revisions" in info:
        recipe.info["_revisions"] = info["_revisions"]


def report_finished_run(cfg: Config, start: Start, progress: Progress) -> None:
    """Show the results of a run that has nothing left to train, if `output_dir` names it.

    Otherwise raise, so that an old result never passes for that of this command.
    """
    advice = ""
    if start.differences:
        remedy = "raise eval.patience" if progress.stopped else "make it longer"
        advice = f" For these changes to matter, {remedy}."
    if changes_the_validation(cfg, start.differences):
        advice += " Its metrics are from before; --mode eval scores it as things are now."
    if not cfg.output_dir:
        command = continue_command(cfg, start.folder)
        raise UserError(
            f"{start.folder} has already finished.{advice} To see its results, run: {command}"
        )
    command = continue_command(cfg, start.folder, resume="never")
    log.info(f"This run has already finished.{advice} To start over, run: {command}")
    show_results(read_summary(start.folder), start.folder)


def drop_past_skip_steps(progress: Progress) -> None:
    """Forget the steps of `train.skip_steps` that are behind, and name those beyond the end."""
    progress.steps_to_skip = {step for step in progress.steps_to_skip if step > progress.step}
    last = progress.total_steps
    beyond = sorted(step for step in progress.steps_to_skip if last and step > last)
    if beyond:
        log.info(f"train.skip_steps has {name_some(beyond)}, but the run ends at step {last}.")


def build_resume_check(
    cfg: Config, recipe: Recipe, start: Start, objects: Mapping[str, Any]
) -> ResumeCheck:
    """Return the check of this launch's first update, which also records those after its saves."""
    advice = (
        "To have a counter, a buffer or an environment saved, return it from the recipe's "
        "build_state(model). `trainlib check` looks for such state, and for data that do not "
        "repeat. To continue from this checkpoint anyway, run:\n  "
        + continue_command(cfg, start.folder, resume="latest")
    )
    # A validation can change the next update, through a plateau schedule or a hook.
    settings = {"eval.every": cfg.eval.every, "train.micro_batch_size": cfg.train.micro_batch_size}
    return ResumeCheck(
        start.folder / RECORD_FILE,
        objects,
        recipe.accelerator.device,
        # `trainlib check` and replay compare the steps by themselves, and say more.
        advice=None if cfg.resume == "latest" or WATCHER.get() else advice,
        settings=settings,
        is_fp32=precision_of(recipe.accelerator) == "fp32",
    )


def obstacle_to_check(start: Start) -> str | None:
    """Return why this launch need not repeat the update that followed its checkpoint, or None."""
    if not start.is_own:
        return "the checkpoint is another run's"
    return "the settings, the code or the data have changed" if start.differences else None


def expects_same_streams(cfg: Config, recipe: Recipe, start: Start, changes: Changes) -> bool:
    """Return whether streams must give the items that they gave before this resume.

    They need not if changes were accepted, or if the training may steer them.
    """
    if start.differences or cfg.resume == "latest":
        return False
    is_steered = asks_for(recipe.module, "build_data", "progress")
    return not is_steered and not changes.has_hook_changes_outside_the_model()


class DataChecks:
    """Checks the loss on a few samples, and compares streams with those of earlier launches.

    Reading a stream could use up its items, so a stream is checked by the items that begin a pass,
    once the run reads them anyway.
    """

    def __init__(self, recipe: Recipe, fingerprint: Fingerprint) -> None:
        self._recipe = recipe
        self._fingerprint = fingerprint
        self._model_to_check: nn.Module | None = None

    def check_loss_soon(self, model: nn.Module) -> None:
        """With several micro-batches, check that a batch's loss is the mean of its parts' losses.

        It checks at once, or for a stream when `check_stream` gets the first training items.
        """
        loader = self._recipe.loader
        if loader and loader.sampler.micro_batches > 1:
            self._model_to_check = model
            if not is_stream(loader.dataset):
                self._check_loss([])

    def check_stream(
        self, split: str, purpose: str, epoch: int, items: list[Any], read_again: Callable[[], Any]
    ) -> None:
        """Check the items that begin a pass. A stream's loader calls this."""
        changes = self._fingerprint.compare_stream(split, purpose, epoch, items, read_again)
        if changes:
            raise UserError(
                f"These differ from what the run had: {name_some(changes.values())}. {CAUSES}"
            )
        if purpose == "train" and self._recipe.loader and split == self._recipe.loader.name:
            self._check_loss(items)

    def _check_loss(self, stream_items: list[Any]) -> None:
        """Compare a batch's loss with its parts', if that is due and has not been done yet."""
        model = self._model_to_check
        if model is None:
            return
        self._model_to_check = None
        with self._recipe.state.kept():
            obstacle = check_loss(model, self._recipe, self._recipe.accelerator, stream_items)
        if obstacle:
            log.info(f"A batch's loss is not compared with its parts': {obstacle}.")
