"""`Run`: what train.py calls to resume, log, save and finish."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Self

from accelerate import Accelerator
from torch import nn

from trainlib.checkpoint.checkpointer import Checkpointer
from trainlib.checkpoint.files import WriteError, write_file
from trainlib.checkpoint.store import checkpoint_name
from trainlib.checkpoint.writer import Writer
from trainlib.config.schema import Config
from trainlib.data.fetching import is_stream
from trainlib.data.loader import Loader
from trainlib.distributed.collectives import on_main, wait_for_all
from trainlib.distributed.fsdp import gather_state
from trainlib.distributed.unwrapping import plain_state_dict, unwrap
from trainlib.errors import Diverged, Interrupted, SettingError, naming_lines
from trainlib.loop.evaluation import evaluate
from trainlib.loop.hooks import Hooks
from trainlib.optim.modes import in_eval_mode, optimizers_with_modes
from trainlib.recipe.changes import Changes, change_roots
from trainlib.recipe.notebook import refuse_trained_variables
from trainlib.recipe.outputs import RecipeOutputs
from trainlib.recipe.recipe import Recipe
from trainlib.recipe.watcher import WATCHER
from trainlib.report.console import show_results
from trainlib.run import start_checks
from trainlib.run.best import Best
from trainlib.run.commands import continue_command
from trainlib.run.failures import add_advice, record_failure
from trainlib.run.guards import Guards
from trainlib.run.interrupts import Interrupts
from trainlib.run.launch import as_in_a_new_process
from trainlib.run.restore import optimizers_as_built, restore_objects
from trainlib.run.resume import read_run_metadata
from trainlib.run.run_folder import RunFolder
from trainlib.run.run_weights import write_final_weights
from trainlib.run.summary import Record, read_summary

log = logging.getLogger("trainlib")


class Run:
    """One training run, as a context manager. docs/runs.md describes the files of its folder.

    Entering it locks the folder and decides where to start; nothing is written until `resume`.
    Call its methods on all processes: process 0 does the writing.

    Args:
        cfg: The settings.
        recipe: The run's `Recipe`.
        data: The splits from `recipe.build_data()`, so that a resume notices changed data.
        accelerator: The `Accelerator` of this process.

    Attributes:
        folder: The run's folder, once it is entered.
        checkpoint: The checkpoint that it resumes from, or None, once it is entered.
        best: Follows `eval.metric`. Its `out_of_patience` says when to stop early.
        extra: A dict for you to fill. It is saved with each checkpoint, and restored by `resume`.
    """

    def __init__(
        self, cfg: Config, recipe: Recipe, data: Mapping[str, Any], accelerator: Accelerator
    ) -> None:
        if watcher := WATCHER.get():  # Only in `trainlib check`, `lr` and `replay`.
            watcher.adjust(cfg, recipe, self)
        self._cfg = cfg
        self._recipe = recipe
        self._progress = recipe.progress
        self._data = data
        self._accelerator = accelerator
        self._identity = start_checks.identify_launch(cfg, recipe, data)
        self._data_checks = start_checks.DataChecks(recipe, self._identity.fingerprint)
        recipe.check_stream = self._data_checks.check_stream
        self._outputs = RecipeOutputs(recipe, cfg.seed, accelerator.device)

        self.best = Best(cfg.eval, recipe, self._weights_metadata)
        self._files = RunFolder(cfg, recipe, self._identity, self.best)
        self.closing = self._files.closing  # What to undo when the run ends, however it does.
        self.writer = Writer()
        self.extra: dict[str, Any] = {}
        self.objects: dict[str, Any] = {"progress": self._progress, "best": self.best}
        self._changes = Changes({"model": nn.Module()})  # `resume` gives it the real model.
        self._guards = Guards(self.objects, self._changes, self.extra)
        self._hooks = Hooks()  # The script's, once they have fired.
        self._saves_on_signal = False
        self._stop: Interrupted | None = None  # Once the run has saved for it.
        self._job_error: Exception | None = None  # What a validation or an analysis has raised.

    @staticmethod
    def isolated(launch: Callable[[Config], dict[str, Any]], cfg: Config) -> dict[str, Any]:
        """Return `launch(cfg)`, called as if in a new process, so that one can make many runs.

        `trainlib.launch` does this too. Use this one to build the accelerator in your own way.

        Args:
            launch: A function that makes one run, from `build_accelerator` on.
            cfg: The settings to call it with.
        """
        with as_in_a_new_process(cfg):
            return launch(cfg)

    def __enter__(self) -> Self:
        """Lock the folder, and choose its newest intact checkpoint if this is the same run."""
        try:
            self._files.lock()
            if not (self._files.start.checkpoint or self._files.start.finished):
                refuse_trained_variables(self._recipe.module)
        except BaseException:
            self.closing.close()
            raise
        self.folder = self._files.path
        self.checkpoint = self._files.start.checkpoint
        start_checks.recall_base(self._cfg, self._recipe, self.checkpoint)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Save after a signal or a failed validation, record how the run ended, and unlock."""
        if (
            self._stop and error
        ):  # What goes wrong in the step after it is for the resume to report.
            self._close(self._stop)
            raise self._stop from None
        try:
            if isinstance(error, Interrupted) and self._saves_on_signal:
                self.interrupted(error)
            elif error is self._job_error and not isinstance(error, Diverged | WriteError | None):
                # Weights that have diverged are not worth saving, and a failed write would recur.
                self._save_after_failure()
        except BaseException as failure_to_save:
            error = failure_to_save
            raise
        finally:
            self._close(error)

    def _save_after_failure(self) -> None:
        """Try to save the steps since the last checkpoint, without hiding the first error."""
        try:
            wait_for_all(seconds=10)  # A process that has not failed never gets here.
            self.save()
            self._checkpointer.wait()
        except Exception as error:
            log.warning(f"Step {self._progress.step} could not be saved: {error}")

    def _close(self, error: BaseException | None) -> None:
        """Finish writing, record the error if there is one, and release everything."""
        watcher = WATCHER.get()
        if watcher and watcher.hooks and isinstance(error, Exception):
            watcher.fail(error)
        self.writer.close()
        if isinstance(error, Exception):
            self._files.final_status = "failed"
            add_advice(error, self._cfg, self._files, self._recipe.loader)
            if self._files.logger:
                record_failure(error, self._files, in_job=error is self._job_error)
        elif error is not None:
            self._files.final_status = "interrupted"
        self._progress.run_hooks = None
        with suppress(OSError):  # A full disk has been reported already.
            self.closing.close()
        if isinstance(error, SettingError):  # Say which line of which config file has the mistake.
            with naming_lines(self._cfg.source.origins):
                raise error

    def build_val_loaders(self, model: nn.Module) -> tuple[Loader | None, dict[str, Loader]]:
        """Return the loader of `eval.split`, or None, and those of `eval.extra_splits` by name.

        Args:
            model: The plain model. Unless there are eval hooks, it scores one batch, so that a
                mistake shows before training.
        """
        build_loader = partial(self._recipe.build_loader, self._data)
        others = {name: build_loader(name) for name in self._cfg.eval.extra_splits}
        if "val" not in self._data and not self._cfg.needs_validation:
            splits = ", ".join(self._data)
            log.info(f"There is no 'val' among the splits ({splits}): not validating.")
            return None, others
        val = build_loader(self._cfg.eval.split)
        self._recipe.model = model  # The script may have wrapped the one that the recipe built.
        if not is_stream(val.dataset):  # A stream may be readable only once.
            score = partial(evaluate, model, val, self._accelerator, **self._recipe.eval_functions)
            self._recipe.state.build(model)
            with self._recipe.state.kept():
                self.best.check(score, self._recipe.compute_metrics)
        return val, others

    def resume(self, objects: Mapping[str, Any]) -> bool:
        """Load the objects if there is a checkpoint, and open the folder for writing.

        Args:
            objects: What `save` is to save, by name: anything with a `state_dict`, or None. The
                progress and the best weights are added to them.

        Returns:
            Whether there is anything left to train. If not, it has shown the run's results.
        """
        cfg, recipe, start = self._cfg, self._recipe, self._files.start
        self.objects = {name: v for name, v in objects.items() if v is not None} | self.objects
        if recipe.frozen:
            self.objects["build_frozen"] = recipe.frozen
        model = unwrap(objects.get("model"))
        if model is not None:  # What hooks change outside any state_dict is saved too.
            self._changes = Changes(
                change_roots(model, recipe, self._data), self._accelerator.device
            )
            self.objects["changes"] = self._changes
            self.objects |= recipe.state.build(model)
            recipe.base.forget_trainable(model)
        self._optimizers_as_built = optimizers_as_built(self.objects)
        self._checkpointer = Checkpointer(
            self.folder / "checkpoints",
            self.objects,
            self._accelerator,
            self.writer,
            start_checks.build_resume_check(cfg, recipe, start, self.objects),
            keep=cfg.checkpoint.keep,
        )

        # A finished run is loaded only if something has changed, which may give it more steps.
        if start.checkpoint is not None and (start.differences or not start.finished):
            self.extra |= restore_objects(cfg, start, self.objects, self._accelerator)
            if start_checks.expects_same_streams(cfg, recipe, start, self._changes):
                self._identity.fingerprint.expect_streams(read_run_metadata(start.checkpoint))
        if start.finished and (not start.differences or self._progress.done):
            start_checks.report_finished_run(cfg, start, self._progress)
            return False
        start_checks.drop_past_skip_steps(self._progress)
        if model is not None:
            self._data_checks.check_loss_soon(model)

        on_main(partial(self._files.open, self._accelerator))
        if model is not None:
            self.best.share_frozen(model, self.folder / "best.safetensors")
        resumed_step = self._progress.step if start.checkpoint else None
        self._checkpointer.check.start(resumed_step, start_checks.obstacle_to_check(start))
        self._guards = Guards(self.objects, self._changes, self.extra)
        self.closing.enter_context(self._guards.watch_optimizers())
        self._progress.run_hooks = self._add_own_hooks
        return True

    def _add_own_hooks(self, hooks: Hooks) -> None:
        """Add the run's hooks after the script's. The script's `Hooks` call it when first fired."""
        self._hooks = hooks
        self.best.watch(hooks)
        self._guards.watch(hooks, must_be_exact=self._files.start.must_be_exact)
        hooks.on("step:after")(self._checkpointer.after_update)

    def log(self, values: Mapping[str, Any], *, prefix: str = "") -> None:
        """Add a row to metrics.jsonl and the trackers, under the current step.

        Args:
            values: Numbers by name.
            prefix: Text to put before each name, such as "val/".
        """
        if self._stop:  # The resume makes this step again, and logs it.
            return
        self.writer.check()
        self._guards.check_at_log()
        self._files.log_row({prefix + name: value for name, value in values.items()})

    def _weights_metadata(self) -> Record:
        """Return what a weights file stores beside its tensors."""
        metadata: Record = {"info": self._recipe.info, "progress": self._progress.counters()}
        if changes := self._changes.for_weight_file():
            metadata["changes"] = changes
        return metadata

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the model the weights to score and to keep, for the length of a `with` block.

        Those are the average of the "ema" that `resume` was given, or that of a schedule-free
        optimizer. With neither, the model stays as it is.
        """
        try:
            with ExitStack() as stack:
                for optimizer in optimizers_with_modes(*self.objects.values()):
                    stack.enter_context(in_eval_mode(optimizer))
                if "ema" in self.objects:
                    stack.enter_context(self.objects["ema"].applied())
                yield
        except Exception as error:
            # Tell `__exit__` whether it may save. It may after a job such as a validation, since
            # jobs run between steps, and the model has its training weights back by now.
            if self._hooks.running_job:
                self._job_error = error
            raise

    def keep_if_best(self, metrics: Mapping[str, float], model: nn.Module) -> bool:
        """Record a validation, and return whether it is the best so far.

        Args:
            metrics: What `evaluate` returned. It must include `eval.metric`.
            model: The model that was scored. If it is the best, it goes to best.safetensors.
        """
        is_best = self.best.update(metrics, self._progress.step)
        if is_best:
            self.best.keep_weights(model, self.folder / "best.safetensors", self.writer)
        return is_best

    def save(self) -> None:
        """Copy the state, and write it as a checkpoint while training continues.

        Old checkpoints are removed once it is written. If the writing fails, the next `log`, `save`
        or `finish` raises the error.
        """
        self._guards.check_at_log()
        self._guards.check_replicas()
        metadata = {
            **self._weights_metadata(),
            **self._files.lineage(),
            **on_main(self._files.flush_log),
            "best": self.best.record,
            "optimizers": self._optimizers_as_built,
            "base_repeats": self._recipe.base.repeats,
        }
        summary = self._files.summary_as_json("running")
        self._checkpointer.save(
            self._progress.step,
            {**self.extra, "trainlib": metadata},
            best_id=repr(self.best.record),
            edit=self._recipe.base.leave_out_of_checkpoint,
            when_written=partial(write_file, self.folder / "summary.json", summary),
            is_last=self._progress.done,
        )

    def analyze(self, model: nn.Module, data: Mapping[str, Any]) -> None:
        """Call the recipe's `analyze`, if it has one, with this step's own folder.

        Args:
            model: The plain model.
            data: The splits from `recipe.build_data()`.
        """
        if self._recipe.analyze is None:
            return
        folder = self.folder / "analysis" / checkpoint_name(self._progress.step)
        state = gather_state(plain_state_dict(model))

        def write() -> None:
            # A resume can repeat this job, and then keeps the earlier result.
            if self._files.logger and not folder.exists():
                self._outputs.analyze(folder, model, state, data)
                self._files.logger.log_pictures(folder, self._progress.step)

        on_main(write)

    def save_on_signal(self, hooks: Hooks) -> None:
        """From now on, a signal or `train.time_limit` makes the run save and raise `Interrupted`.

        Args:
            hooks: The run's hooks. Call it before you add jobs, so that a stop need not wait.
        """
        interrupts = Interrupts(hooks, time_limit=self._cfg.train.time_limit)
        interrupts.save_first = self._save_before_the_last_step
        self.closing.enter_context(interrupts)
        self._saves_on_signal = True

    def _save_before_the_last_step(self, stop: Interrupted) -> None:
        """Save for a stop. The loop then makes one more step, for the resume to compare with."""
        self.interrupted(stop)
        self._stop = stop

    def interrupted(self, stop: Interrupted) -> None:
        """Save a checkpoint, wait until it is written, and say how to continue.

        `save_on_signal` calls this. Call it yourself if you enter `Interrupts` yourself.

        Args:
            stop: The `Interrupted` that was caught. Raise it again afterwards.
        """
        self.save()
        self._checkpointer.wait()
        same = "" if self._cfg.resume == "never" else "the same command again, or "
        log.warning(
            f"Stopped by {stop} at step {self._progress.step}, and saved in {self.folder}. "
            f"To continue, run {same}this command:\n  {continue_command(self._cfg, self.folder)}"
        )
        on_main(partial(self._files.write_summary, "interrupted"))

    def finish(self, model: nn.Module) -> None:
        """Write the final weights, the recipe's export and the summary, and show the results.

        Args:
            model: The plain model, whose weights go to model.safetensors.
        """
        self._guards.check_skip_steps()
        if self.checkpoint is None and not self._progress.meters.skipped:
            self._guards.check_trained()
        state = gather_state(plain_state_dict(model))
        to_store = self._recipe.base.leave_out(state)  # Process 0 has all of it, and no shards.
        self._checkpointer.wait()

        def write() -> None:
            metadata = self._weights_metadata()
            files = write_final_weights(self.folder, model, to_store, metadata, self.best)
            best_state = self.best.weights if self._cfg.eval.weights == "best" else {}
            self._outputs.export(self.folder / "export", model, state, best_state)
            self._files.flush_log()
            self._checkpointer.prune()  # A kill may have come between the last save and its prune.
            self._files.write_summary("finished", stopped_early=self._progress.stopped, files=files)
            show_results(read_summary(self.folder), self.folder)

        on_main(write)

    def summary(self) -> dict[str, Any]:
        """Return what summary.json holds now."""
        return on_main(partial(read_summary, self.folder))
