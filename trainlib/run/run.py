"""The record of one run: what train.py calls to resume, log, save and finish."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainlib.checkpoint import store
from trainlib.checkpoint.files import WriteError, fingerprint, to_json, write_file, writing
from trainlib.checkpoint.model_weights import check_finite, must_be_finite
from trainlib.checkpoint.sharing import Sharing
from trainlib.checkpoint.state import Snapshot
from trainlib.checkpoint.weight_files import write_weights
from trainlib.checkpoint.writer import Writer
from trainlib.config.environment import without_secrets
from trainlib.config.fields import flatten, show, to_yaml
from trainlib.config.run_config import as_file, place_for_config
from trainlib.config.schema import Config
from trainlib.data.fetching import is_stream
from trainlib.data.loader import Loader
from trainlib.distributed.accelerator import precision_of
from trainlib.distributed.collectives import on_main, wait_for_all
from trainlib.distributed.fsdp import gather_state
from trainlib.distributed.processes import is_main
from trainlib.distributed.unwrapping import plain_state_dict, unwrap
from trainlib.errors import (
    Diverged,
    Interrupted,
    RunError,
    SettingError,
    UserError,
    as_argument,
    hide_secrets,
    name_some,
    naming_lines,
)
from trainlib.loop.compile import compile_setting
from trainlib.loop.evaluation import evaluate
from trainlib.loop.hooks import Hooks
from trainlib.optim.modes import in_eval_mode, with_modes
from trainlib.recipe.changes import Changes, changeable
from trainlib.recipe.checks import may_have_eval_hooks
from trainlib.recipe.importing import asks_for
from trainlib.recipe.loss_check import check_loss
from trainlib.recipe.outputs import RecipeOutputs
from trainlib.recipe.recipe import Recipe
from trainlib.recipe.stale import refuse_stale_modules
from trainlib.recipe.watcher import WATCHER
from trainlib.report import console
from trainlib.report.history import read_history
from trainlib.report.logger import Logger
from trainlib.report.trackers import find_trackers
from trainlib.run.best import Best
from trainlib.run.choosing import claim_folder
from trainlib.run.commands import command_for
from trainlib.run.exits import halved_batches
from trainlib.run.fingerprint import CAUSES, Fingerprint
from trainlib.run.folder import Aside, check_shared, final_results
from trainlib.run.guards import Guards
from trainlib.run.identity import Identity, changes_the_validation, facts_of_data
from trainlib.run.interrupts import Interrupts
from trainlib.run.launch import as_in_a_new_process
from trainlib.run.restore import optimizers_as_built, restore, restore_best, rewind
from trainlib.run.resume import Start, decide, stored_facts
from trainlib.run.stored import store_code
from trainlib.run.summary import (
    Launch,
    current_job,
    note_launch,
    provenance,
    read_record,
    read_summary,
)

log = logging.getLogger("trainlib")


class Run:
    """A run's folder, as a context manager. Its files are described in docs/runs.md.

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
        self.best = Best(cfg.eval, self._facts)
        self._cfg, self._recipe, self._accelerator = cfg, recipe, accelerator
        self._progress = recipe.progress
        with naming_lines(cfg.source.origins):
            self._trackers = find_trackers(cfg.log.trackers)
        self._as_launched = {  # The settings of `train` that the launcher can give too.
            "precision": precision_of(accelerator),
            "compile": compile_setting(cfg.train.compile, accelerator),
        }
        refuse_stale_modules(recipe.code)
        compared = {key: value for key, value in recipe.info.items() if not key.startswith("_")}
        facts = flatten(self._as_launched, "train.") | flatten(compared, "info.")
        facts |= facts_of_data(data)
        self._identity = Identity.of(cfg, facts, recipe.code, Fingerprint.of(cfg, data))
        recipe.check_stream = self._check_stream
        self.closing = ExitStack()  # What to undo when the run ends, however it does.
        self._logger: Logger | None = None
        self._saves_on_signal = False
        self._awaits_loss_check: str | None = None  # The name of the training split.
        self._hooks = Hooks()  # The script's, once they have fired.
        self._has_failed_to_look = False  # Whether a validation or an analysis has raised.
        self.writer, self._sharing = Writer(), Sharing(None, None)
        self._outputs = RecipeOutputs(recipe, cfg.seed, accelerator.device)
        self.objects: dict[str, Any] = {}
        self._optimizers_as_built: dict[str, Any] = {}
        self._data, self._changes = data, Changes({"model": nn.Module()})
        self.guards = Guards({"progress": self._progress}, self._changes, {})
        self._provenance: dict[str, Any] = {}
        self._launches: list[Launch] = []
        self._config_files = cfg.source.contents
        self._tracker_ids: dict[str, str] = {}
        self._ending = "finished"  # What the trackers are told.
        self._logged = Counter[int]()  # The rows of the present step.
        self.extra: dict[str, Any] = {}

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
        """Lock the folder, and choose its newest whole checkpoint if this is the same run."""

        def begin() -> Start:
            folder, claim = claim_folder(self._cfg, self._identity)
            self.closing.callback(claim.release)
            return decide(self._cfg, self._identity, folder, exports=bool(self._recipe.export))

        try:
            self._start = on_main(begin)
            check_shared(self._start.folder)
        except BaseException:
            self.closing.close()
            raise
        self.folder, self.checkpoint = self._start.folder, self._start.checkpoint
        self._cfg.checkpoint.keep = self._identity.settings["checkpoint.keep"] = self._start.keep[0]
        for notice in self._start.notices:
            log.warning(notice)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if isinstance(error, Interrupted) and self._saves_on_signal:
                self.interrupted(error)
            elif self._has_failed_to_look and not isinstance(error, Diverged | WriteError | None):
                self._save_after_failure()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._close(error)

    def _save_after_failure(self) -> None:
        """Keep the steps since the last checkpoint. The error to report is still the first one."""
        try:
            wait_for_all(seconds=10)  # A process that has not failed is somewhere else.
            self.save()
            on_main(self.writer.wait)
        except Exception as error:
            log.warning(f"Step {self._progress.step} could not be saved: {error}")

    def _close(self, error: BaseException | None) -> None:
        if (watcher := WATCHER.get()) and watcher.hooks and isinstance(error, Exception):
            watcher.fail(error)
        self.writer.close()
        cause: dict[str, Any] = {"failed_in_job": True} if self._has_failed_to_look else {}
        if isinstance(error, Diverged):
            cause = {"diverged": True, "diverged_at": error.step}
            command = f"trainlib replay {as_argument(self.folder)}"
            command += f" --step {error.step}" if error.step else ""
            error.args = (f"{error}\nTo find the sample or the layer at fault, run: {command}",)
        if isinstance(error, Exception):
            self._say_how_to_continue(error)
        if error is not None:
            self._ending = "failed" if isinstance(error, Exception) else "interrupted"
        if isinstance(error, Exception) and self._logger is not None:
            log.error(f"{type(error).__name__}: {error}", extra={"file_only": True})
            with suppress(RunError):
                self._write_summary("failed", error=hide_secrets(str(error)), **cause)
        with suppress(OSError):  # A full disk has been reported already.
            self.closing.close()
        if isinstance(error, SettingError):  # Such as build_optimizer's, which sees no config file.
            with naming_lines(self._cfg.source.origins):
                raise error

    def _command(self, **options: str) -> str:
        """Return the command that continues this run, or with `options` another one for it."""
        if self._cfg.resume == "never":
            options.setdefault("resume", "auto")
        return command_for(self._cfg.source, self.folder, options)

    def _say_how_to_continue(self, error: Exception) -> None:
        loader = self._recipe.loader
        smaller = halved_batches(error, self._cfg, loader.sampler.micro_batch_size if loader else 1)
        if smaller:
            error.add_note(
                f"To continue with the same global batch, run:\n  {self._command(**smaller)}"
            )
        elif self._logger and store.by_step(self.folder / "checkpoints"):
            command = self._command(resume="latest")
            error.add_note(
                f"Once that is fixed, to continue from the last checkpoint, run:\n  {command}"
            )
        if isinstance(error, WriteError):
            error.add_note(self._how_to_go_elsewhere())

    def _how_to_go_elsewhere(self) -> str:
        if not store.by_step(self.folder / "checkpoints"):
            return "Fix this, or choose another --output_dir, and run the command again."
        return (
            "Earlier checkpoints are untouched. To continue elsewhere, add: "
            f"--output_dir ANOTHER_FOLDER --resume {as_argument(self.folder)}"
        )

    def build_val_loaders(self, model: nn.Module) -> tuple[Loader | None, dict[str, Loader]]:
        """Return the loader of `eval.split`, or None, and those of `eval.extra_splits` by name.

        Args:
            model: The plain model. Unless there are eval hooks, it scores one batch, so that a
                mistake shows before training.
        """
        cfg, recipe, data = self._cfg, self._recipe, self._data
        others = {name: recipe.build_loader(data, name) for name in cfg.eval.extra_splits}
        if "val" not in data and not cfg.needs_validation:
            log.info(f"There is no 'val' among the splits ({', '.join(data)}): not validating.")
            return None, others
        val = recipe.build_loader(data, cfg.eval.split)
        score = partial(evaluate, model, val, self._accelerator, **recipe.eval_functions)
        # Hooks would miss or count the trial's batch, and a stream may be readable only once.
        if not (
            may_have_eval_hooks(recipe.build_hooks(model), recipe.code) or is_stream(val.dataset)
        ):
            self.best.check(score, recipe.compute_metrics)
        return val, others

    def resume(self, objects: Mapping[str, Any]) -> bool:
        """Load the objects if there is a checkpoint, and open the folder for writing.

        Args:
            objects: What `save` is to save, by name: anything with a `state_dict`, or None. The
                progress and the best weights are added to them.

        Returns:
            Whether there is anything left to train. If not, it has shown the run's results.
        """
        start = self._start
        self.objects = {name: thing for name, thing in objects.items() if thing is not None}
        self.objects |= {"progress": self._progress, "best": self.best}
        if self._recipe.frozen:
            self.objects["build_frozen"] = self._recipe.frozen
        if "model" in objects:  # What hooks change outside any state_dict is saved too.
            roots = changeable(unwrap(objects["model"]), self._recipe, self._data)
            self.objects["changes"] = self._changes = Changes(roots, self._accelerator.device)
        self._optimizers_as_built = optimizers_as_built(self.objects)
        self._sharing = Sharing(objects.get("model"), self._cfg.checkpoint.keep)
        if start.checkpoint is not None and (start.differences or not start.finished):
            self.extra |= restore(
                start.checkpoint,
                self.objects,
                start.differences,
                self._accelerator,
                forget_best=changes_the_validation(self._cfg, start.differences),
            )
        if start.finished and (not start.differences or self._progress.done):
            more = "raise eval.patience" if self._progress.stopped else "make it longer"
            advice = f" For these changes to matter, {more}." if start.differences else ""
            if changes_the_validation(self._cfg, start.differences):
                advice += " Its figures are from before; --mode eval scores it as things are now."
            if not self._cfg.output_dir:  # Its result must not pass for that of this command.
                raise UserError(
                    f"{self.folder} has already finished.{advice} To see its results, run: "
                    f"{self._command()}"
                )
            again = self._command(resume="never")
            log.info(f"This run has already finished.{advice} To start over, run: {again}")
            console.show_results(read_summary(self.folder), self.folder)
            return False
        self._plan_skips()
        self._expect_streams()
        loader = self._recipe.loader
        if "model" in objects and loader and loader.sampler.micro_batches > 1:
            self._awaits_loss_check = loader.name
            if not is_stream(loader.dataset):
                self._check_loss([])
        on_main(self._prepare_folder)
        self._progress.run_hooks = self._adopt
        self.closing.callback(setattr, self._progress, "run_hooks", None)
        self.guards = Guards(
            self.objects, self._changes, self.extra, must_be_exact=start.must_be_exact
        )
        self.closing.enter_context(register_optimizer_step_post_hook(self.guards.note_step))
        return True

    def _expect_streams(self) -> None:
        """A stream must give the items that it gave before, unless the training steers it."""
        start, recipe = self._start, self._recipe
        if start.checkpoint is None or start.differences or self._cfg.resume == "latest":
            return
        if self._changes.has_hook_changes_outside_the_model():
            return
        if not asks_for(recipe.module, "build_data", "progress"):
            stored = stored_facts(start.checkpoint)
            self._identity.fingerprint.expect_streams(stored.get("fingerprint"))

    def _check_loss(self, items: list[Any]) -> None:
        self._awaits_loss_check = None
        obstacle = check_loss(unwrap(self.objects["model"]), self._recipe, self._accelerator, items)
        if obstacle:
            log.info(f"A batch's loss is not compared with its parts': {obstacle}.")

    def _check_stream(
        self, split: str, purpose: str, epoch: int, items: list[Any], read_again: Callable[[], Any]
    ) -> None:
        """Check a stream by the first items of a pass, so that no item is read only for that."""
        fingerprint = self._identity.fingerprint
        for change in fingerprint.check_stream(split, purpose, epoch, items, read_again).values():
            raise UserError(f"These differ from what the run had: {change}. {CAUSES}")
        if (split, purpose) == (self._awaits_loss_check, "train"):
            self._check_loss(items)

    def _plan_skips(self) -> None:
        progress, last = self._progress, self._progress.total_steps
        progress.steps_to_skip = {step for step in progress.steps_to_skip if step > progress.step}
        if last and (late := sorted(step for step in progress.steps_to_skip if step > last)):
            log.info(f"train.skip_steps has {name_some(late)}, but the run ends at step {last}.")

    def _adopt(self, hooks: Hooks) -> None:
        self.best.watch(hooks)
        self.guards.watch(hooks)
        self._hooks = hooks

    def _prepare_folder(self) -> None:
        start, folder, step = self._start, self.folder, self._progress.step
        self._provenance = provenance(self._cfg.source)
        record = read_record(folder)
        goes_on = start.checkpoint is not None and start.is_own
        if goes_on:  # Also when resumed from its config.yaml.
            self._provenance["name"] = record.get("name", self._cfg.source.name)
            self._config_files = record.get("config_files", {}) | self._config_files
        self._tracker_ids |= start.tracker_ids
        config, aside = place_for_config(folder, self._cfg.source.files), Aside(folder)
        code = self._recipe.code
        files = code.to_store()
        store_code(folder, files.values(), aside, replaces_a_run=bool(record) and not goes_on)
        rewind(start, step, self.best, config, aside)
        resolved, script = self._resolved_config(), self._cfg.source.script
        self._launches = note_launch(
            start.checkpoint, step, resolved, script, code.digests, files, self._accelerator.device
        )
        self._write_summary("running")
        if config is not None:
            write_file(config, as_file(resolved))

        aside.move(*filter(Path.is_symlink, [folder / "train.log", folder / "profile.json"]))
        with writing(folder / "train.log"):
            self.closing.enter_context(console.copying_console_to(folder / "train.log"))
        console.log_details(f"{self._provenance['command']}\n{to_yaml(resolved)}")
        aside.tell()
        if start.checkpoint is not None:
            log.info(f"Resuming at step {step}, from {start.checkpoint}.")
        self._logged = Counter(row["step"] for row in read_history(folder))
        self._logger = logger = Logger(folder, from_step=step if start.is_own else 0)
        self.closing.callback(lambda: logger.close(status=self._ending))
        if self._trackers:
            flat = {k: show(v) if isinstance(v, list) else v for k, v in flatten(resolved).items()}
            ids = self._tracker_ids
            logger.add_trackers(self._accelerator, self._trackers, folder.name, flat, ids=ids)
            self._write_summary("running")

    def _resolved_config(self) -> dict[str, Any]:
        resolved: dict[str, Any] = without_secrets(self._cfg)
        resolved |= {"output_dir": str(self.folder), "recipe": self._recipe.path}
        resolved["train"] |= self._as_launched
        if resolved["resume"] == "never":  # That was meant for one launch.
            resolved["resume"] = "auto"
        return resolved

    def log(self, values: Mapping[str, Any], *, prefix: str = "") -> None:
        """Add a row to metrics.jsonl and the trackers, under the current step.

        Args:
            values: Numbers by name.
            prefix: Text to put before each name, such as "val/".
        """
        self.writer.check()
        self.guards.check_orphans()
        self.guards.check_skipped()
        if self._logger is not None and values:
            self._logged = Counter({self._progress.step: self._logged[self._progress.step] + 1})
            row = {prefix + name: value for name, value in values.items()}
            self._logger.log(
                {"step": self._progress.step, "epoch": self._progress.epoch_number, **row}
            )

    def _facts(self) -> dict[str, Any]:
        facts = {"info": self._recipe.info, "progress": self._progress.counters()}
        return facts | ({"changes": changes} if (changes := self._changes.of_the_model()) else {})

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the model the weights to score and to keep, for the length of a `with` block.

        Those are the average of the "ema" that `resume` was given, or that of a schedule-free
        optimizer. With neither, the model stays as it is.
        """
        with self._looking(), ExitStack() as stack:
            for optimizer in with_modes(*self.objects.values()):
                stack.enter_context(in_eval_mode(optimizer))
            if "ema" in self.objects:
                stack.enter_context(self.objects["ema"].applied())
            yield

    @contextmanager
    def _looking(self) -> Iterator[None]:
        """Note an exception that leaves the training's state whole, so that it can be saved."""
        try:
            yield
        except Exception:
            self._has_failed_to_look = bool(self._hooks.running_job)
            raise

    def keep_if_best(self, metrics: Mapping[str, float], model: nn.Module) -> bool:
        """Note a validation, and return whether it is the best so far.

        Args:
            metrics: What `evaluate` returned. It must include `eval.metric`.
            model: The model that was scored. If it is the best, it goes to best.safetensors.
        """

        def write() -> None:
            self.best.keep(state, facts)
            check_finite(self.best.weights, must_be_finite(model))
            file = self.folder / "best.safetensors"
            job = partial(write_weights, file, self.best.weights, self.best.facts)
            self.writer.submit("best", job, sum(getattr(v, "nbytes", 0) for v in state.values()))

        scored = self.best.take_scored(unwrap(model))
        if is_best := self.best.update(metrics, self._progress.step):
            state, facts = scored or (gather_state(plain_state_dict(model)), self._facts())
            on_main(write)
        return is_best

    def save(self) -> None:
        """Copy the state, and write it as a checkpoint while training goes on.

        Old checkpoints are removed once it is whole. If the writing fails, the next `log`, `save`
        or `finish` raises the error.
        """

        def make_room() -> int:
            self.writer.wait("checkpoint")
            return self._logger.flush() if self._logger else 0

        self.guards.check_orphans()
        self.guards.check_replicas()
        self.guards.check_skipped()
        facts = {
            **self._facts(),
            **self._lineage(),
            "rows": on_main(make_room),
            "rows_at_step": self._logged[self._progress.step],
            "best": self.best.record,
            "optimizers": self._optimizers_as_built,
        }
        folder = self.folder / "checkpoints" / store.checkpoint_name(self._progress.step)
        extra, summary = {**self.extra, "trainlib": facts}, self._summary("running")
        share = (
            partial(self._sharing.take_out, folder, best_id=repr(self.best.record))
            if is_main()
            else None
        )
        snapshot = Snapshot(folder, self.objects, self._accelerator, extra, self.writer.copy, share)

        def write() -> None:
            snapshot.write()
            store.prune(folder.parent, self._cfg.checkpoint.keep)
            write_file(self.folder / "summary.json", summary)

        on_main(lambda: self.writer.submit("checkpoint", write, snapshot.size))

    def analyze(self, model: nn.Module, data: Mapping[str, Any]) -> None:
        """Call the recipe's `analyze`, if it has one, with this step's own folder.

        Args:
            model: The plain model.
            data: The splits from `recipe.build_data()`.
        """
        folder = self.folder / "analysis" / store.checkpoint_name(self._progress.step)
        if self._recipe.analyze is None:
            return
        state = gather_state(plain_state_dict(model))

        def write() -> None:
            if self._logger and not folder.exists():
                self._outputs.analyze(folder, model, state, data)
                self._logger.log_pictures(folder, self._progress.step)

        on_main(write)

    def save_on_signal(self, hooks: Hooks) -> None:
        """From now on, a signal or `train.time_limit` makes the run save and raise `Interrupted`.

        Args:
            hooks: The run's hooks. Call it before you add jobs, so that a stop need not wait.
        """
        self.closing.enter_context(Interrupts(hooks, time_limit=self._cfg.train.time_limit))
        self._saves_on_signal = True

    def interrupted(self, stop: Interrupted) -> None:
        """Save a checkpoint, wait until it is written, and say how to continue.

        `save_on_signal` sees to this. Call it yourself if you enter `Interrupts` yourself.

        Args:
            stop: The `Interrupted` that was caught. Raise it again afterwards.
        """
        self.save()
        on_main(self.writer.wait)
        same = "" if self._cfg.resume == "never" else "the same command again, or "
        log.warning(
            f"Stopped by {stop} at step {self._progress.step}, and saved in {self.folder}. "
            f"To continue, run {same}this command:\n  {self._command()}"
        )
        on_main(lambda: self._write_summary("interrupted"))

    def finish(self, model: nn.Module) -> None:
        """Write the final weights, the recipe's export and the summary, and show the results.

        Args:
            model: The plain model, whose weights go to model.safetensors.
        """
        self.guards.check_skipped()
        if self.checkpoint is None and not self._progress.meters.skipped:
            self.guards.check_trained()
        last = gather_state(plain_state_dict(model))

        def write() -> None:
            self.writer.wait()
            check_finite(last, must_be_finite(model))
            aside = Aside(self.folder)
            aside.move(*final_results(self.folder))  # The user's, put there since the launch.
            if self.best.record:
                restore_best(self.folder / "best.safetensors", self.best, aside)
            aside.tell()
            write_weights(self.folder / "model.safetensors", last, self._facts())
            best = self.best.weights if self._cfg.eval.weights == "best" else {}
            self._outputs.export(self.folder / "export", model, last, best)
            if self._logger:
                self._logger.flush()
            store.prune(self.folder / "checkpoints", self._cfg.checkpoint.keep)  # If a kill cut in.
            files = {
                file.name: fingerprint(file)
                for file in sorted(self.folder.glob("*.safetensors"))
                if file.stem in ("best", "model")
            }
            self._write_summary("finished", stopped_early=self._progress.stopped, files=files)
            console.show_results(read_summary(self.folder), self.folder)

        on_main(write)

    def summary(self) -> dict[str, Any]:
        """Return what summary.json holds now."""
        return on_main(lambda: read_summary(self.folder))

    def _write_summary(self, status: str, **more: Any) -> None:
        write_file(self.folder / "summary.json", self._summary(status, **more))

    def _summary(self, status: str, **more: Any) -> bytes:
        results = {
            "status": status,
            "step": self._progress.step,
            "metrics": self.best.last,
            "best": self.best.record,
        }
        return to_json(results | more | self._provenance | self._lineage(), indent=2)

    def _lineage(self) -> dict[str, Any]:
        """What tells this run from others. Checkpoints have it too, in case the summary is lost."""
        return {
            "format_version": store.FORMAT_VERSION,
            "name": self._provenance.get("name"),
            "job": current_job(),
            "folder": str(self.folder.resolve()),
            "origin": self._start.origin,
            "trackers": self._tracker_ids,
            "settings": self._identity.settings,
            "keep_was_typed": self._start.keep[1],
            "code": self._recipe.code.digests,
            "fingerprint": self._identity.fingerprint.to_text(),
            "config_files": self._config_files,
            "launches": self._launches,
        }
