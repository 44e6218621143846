"""Keep mode eval from reporting a score for something other than what the run validated."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from trainlib.checkpoint.weight_files import ReadWeights
from trainlib.config.environment import without_secrets
from trainlib.config.fields import flatten
from trainlib.config.reading import load_yaml
from trainlib.config.schema import LOSS_SETTINGS, Config
from trainlib.data.generators import PrivateGenerators
from trainlib.distributed.accelerator import precision_of
from trainlib.distributed.collectives import on_main
from trainlib.distributed.processes import world_size
from trainlib.errors import UserError, name_some
from trainlib.loop.evaluation import evaluate
from trainlib.recipe.importing import asks_for
from trainlib.recipe.recipe import Recipe, build_training_data
from trainlib.report.history import read_history
from trainlib.run.as_trained import launch_of_the_weights
from trainlib.run.commands import command_for
from trainlib.run.fingerprint import CAUSES, Fingerprint
from trainlib.run.identity import Differences, Identity, describe_splits, eval_split, is_of_the_data
from trainlib.run.summary import device_name, read_record

log = logging.getLogger("trainlib")

# Beside those of `LOSS_SETTINGS`, the settings that a validation's loss depends on.
_OF_THE_LOSS = (
    "eval.split",
    "eval.max_samples",
    "eval.batch_size",
    "train.batch_size",
    "train.micro_batch_size",
    "train.num_workers",
    "train.precision",
)


class EvalChecks:
    """Compares the data and the loss of an evaluation with those of the run in `folder`."""

    def __init__(self, cfg: Config, recipe: Recipe, folder: Path) -> None:
        self._cfg = cfg
        self._recipe = recipe
        self._folder = folder
        self._record = read_record(folder)
        # Whether a difference stops the command. It turns false once something explains it.
        self._is_strict = cfg.mode == "eval" and cfg.source.as_typed.get("resume") != "latest"
        self._data: Mapping[str, Any] = {}
        self.split_info: dict[str, Any] = {}  # The split's size and content, once it is built.
        self.fingerprint = Fingerprint()

    def check_data(self, data: Mapping[str, Any]) -> None:
        """Raise if the split has other samples than in training.

        It only logs the difference if the user has changed a `data` setting or `data_seed`, or if
        `build_data` gives other samples in this mode on purpose.
        """
        self._data = data
        identity = self._identify(data)
        self.split_info = {key: v for key, v in identity.settings.items() if is_of_the_data(key)}
        self.fingerprint = identity.fingerprint
        changed = identity.changed_settings(self._record)
        if any(key.startswith(("data.", "data_seed")) for key in changed):
            self._is_strict = False
        # A stream that depends on the mode or the progress need not repeat its items.
        if not asks_for(self._recipe.module, "build_data", "run_mode", "progress"):
            self.fingerprint.expect_streams(self._record)
        changes = self._changed_samples(identity)
        if changes and self._is_strict and self._differs_only_by_mode():
            self._is_strict = False
        self._refuse_samples(changes)

    def check_stream(self, *first_items: Any) -> None:
        """Stop if a stream begins with other items than in training."""
        self._refuse_samples(self.fingerprint.compare_stream(*first_items))

    def _identify(self, data: Mapping[str, Any]) -> Identity:
        """Return the identity of this launch, with only the split that is to be scored."""
        name = eval_split(self._cfg)
        split = {name: data[name]} if name in data else {}
        description = describe_splits(split)
        del description["splits"]
        return Identity.of(self._cfg, description, fingerprint=Fingerprint.of(self._cfg, split))

    def _changed_samples(self, identity: Identity) -> Differences:
        """Return how the split's size, hash and samples differ from those of the run."""
        changes = identity.differences(self._record) | identity.changed_data(self._record)
        prefixes = ("samples ", "content of ")
        return {key: text for key, text in changes.items() if key.startswith(prefixes)}

    def _differs_only_by_mode(self) -> bool:
        """Return whether build_data still gives the run's samples when it is called to train."""
        if not asks_for(self._recipe.module, "build_data", "run_mode", "progress", "info"):
            return False
        try:
            return not self._changed_samples(self._identify(build_training_data(self._recipe)))
        except (UserError, OSError):  # The training data need not be here.
            return False

    def _refuse_samples(self, changes: Differences) -> None:
        """Raise if there are such changes, or only log them if they are accepted."""
        if changes:
            message = f"These differ from what the run had: {name_some(changes.values())}."
            if self._is_strict:
                self._refuse(f"{message} {CAUSES}")
            log.info(message)

    def check_loss(self, loss: float | None, weights: ReadWeights) -> None:
        """Stop if the run has scored these weights in this very way, and got another loss."""
        if loss is None or not self._is_strict or not self._repeats_a_validation(weights):
            return
        recorded = on_main(lambda: self._recorded_loss(weights))
        recipe = self._recipe
        is_half = recipe.accelerator.native_amp or any(
            parameter.itemsize < 4 for parameter in recipe.model.parameters()
        )
        rounding = 2e-2 if is_half else 1e-3
        if recorded is None or math.isclose(loss, recorded, rel_tol=rounding, abs_tol=1e-6):
            return
        message = f"These weights have a loss of {loss:.5g}, and the run recorded {recorded:.5g}."
        # A random loss may explain the gap. One more score measures its noise only roughly, so a
        # change of a thousandth of the gap is accepted as enough.
        keeps_generators = PrivateGenerators(recipe.model, recipe.compute_loss).found
        if keeps_generators or 1000 * abs(self._score_again() - loss) > abs(recorded - loss):
            log.info(f"{message} The loss has noise, so it need not repeat.")
            return
        self._refuse(
            f"{message} Something that the loss depends on is not as it was: the data, a file that "
            "the recipe reads, the weights of build_frozen, a variable that training had set, or "
            "the state of build_state, which only a checkpoint of the weights' step has."
        )

    def _repeats_a_validation(self, weights: ReadWeights) -> bool:
        """Return whether the run has validated these weights in this way, so the loss must repeat.

        That takes the same code, settings, kind of device and number of processes.
        """
        cfg, recipe = self._cfg, self._recipe
        launch = launch_of_the_weights(cfg, self._record)
        # A run from before 0.2 has no "files", so its code cannot be compared.
        if "files" not in launch or asks_for(recipe.module, "compute_loss", "run_mode"):
            return False
        if weights.name != "best.safetensors":  # Hooks may change the final ones after scoring.
            hooks = recipe.build_hooks(recipe.model)
            is_final = weights.parent.resolve() == self._folder.resolve()
            if not is_final or hooks.has("eval:after") or hooks.has("run:after"):
                return False
        then = flatten(load_yaml(launch["config"]))
        now = flatten(without_secrets(cfg)) | {"train.precision": precision_of(recipe.accelerator)}
        for key in then | now:
            matters = key in _OF_THE_LOSS or key.partition(".")[0] in LOSS_SETTINGS
            if matters and then.get(key) != now.get(key):
                return False
        device = device_name(recipe.accelerator.device)
        if (launch["processes"], launch.get("device", device)) != (world_size(), device):
            return False
        return not recipe.code.changed_since(launch["code"])

    def _recorded_loss(self, weights: ReadWeights) -> float | None:
        """Return the loss that the run logged for its validation at the step of these weights."""
        rows = read_history(self._folder)
        losses = {row["step"]: row["val/loss"] for row in rows if "val/loss" in row}
        return losses.get(weights.facts.get("progress", {}).get("step"))

    def _score_again(self) -> float:
        """Return the loss of one more validation."""
        recipe = self._recipe
        loader = recipe.build_loader(self._data, self._cfg.eval.split)
        hooks = recipe.build_hooks(recipe.model)
        return evaluate(
            recipe.model, loader, recipe.accelerator, hooks=hooks, **recipe.eval_functions
        )["loss"]

    def _refuse(self, message: str) -> NoReturn:
        folder = Path(self._cfg.output_dir or self._folder)
        command = command_for(self._cfg.source, folder, resume="latest")
        raise UserError(f"{message}\nTo score things as they are now, run: {command}")
