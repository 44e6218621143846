"""Every setting, with its default and its meaning."""

import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainlib.errors import SettingError
from trainlib.intervals import Interval


def setting(default: Any, help: str, **rules: Any) -> Any:
    """Declare a field in a subclass of `Config`.

    Args:
        default: The value where no config file and no argument sets one.
        help: What `--help` says about it.
        **rules: The bounds `at_least`, `above` and `below`; the `units` that an interval may have,
            of "step", "ep", "%" and "s"; and `free=True` if a resume accepts a change.
    """
    metadata = {"help": help, **rules}
    if isinstance(default, dict | list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


STEPS = ("step", "ep", "%")
LOSS_SETTINGS = ("seed", "data_seed", "data", "model", "loss")  # What a loss depends on.
SCORE_SETTINGS = (*LOSS_SETTINGS, "predict")  # What the other metrics depend on.
# Such as loss, loss/main, top1_error, word_error_rate and rmse_log, but not neg_loss.
_LESS_IS_BETTER = re.compile(
    r"(?!.*(neg|minus|inv|1-))(.*[\W_])?"
    r"(loss|error|err|perplexity|ppl|nll|cross_entropy|bpb|bpc|mae|mape|r?mse|[cw]er|abs_rel|sq_rel)"
    r"(_rate|_log|_?\d+|[/@].*)?",
    re.IGNORECASE,
)


@dataclass
class Train:
    epochs: int | float = setting(10, "The run's length in epochs.", above=0)
    max_steps: Interval | None = setting(
        None, "The run's length, as 500 or 2ep. It overrides train.epochs.", units=("step", "ep")
    )
    batch_size: int = setting(128, "Samples in one step, on all processes together.", at_least=1)
    micro_batch_size: int | None = setting(
        None, "Samples in one forward pass. Default: batch_size / processes.", at_least=1, free=True
    )
    shuffle: bool = setting(True, "Shuffle the training samples anew for each epoch.")
    drop_last: bool = setting(False, "Leave out an epoch's last batch if it is short.")
    num_workers: int = setting(0, "Loader workers for each process.", at_least=0, free=True)
    threads: int | None = setting(
        None, "CPU threads for each process. Default: a share of the cores.", at_least=1, free=True
    )
    precision: Literal["fp32", "bf16", "fp16", "auto"] | None = setting(
        None,
        "fp32, bf16, fp16, or auto for bf16 where the hardware has it. Default: the launcher's.",
    )
    clip_grad_norm: float | None = setting(None, "Clip the gradients to this norm.", above=0)
    clip_norm_type: float = setting(2.0, "The norm to clip and log: 2, 1, inf.", above=0)
    ema_decay: float | None = setting(
        None,
        "The decay of a moving average of the weights, which is validated and kept.",
        at_least=0,
        below=1,
    )
    compile: bool | str = setting(
        False, "Use torch.compile: true, a mode such as reduce-overhead, or a backend's name."
    )
    deterministic: bool = setting(
        False, "Use deterministic GPU kernels, so that results are bit-identical."
    )
    on_nonfinite: Literal["stop", "skip"] = setting(
        "stop", "At a NaN or infinite loss or gradient: stop, or skip that update."
    )
    sync_batchnorm: bool = setting(False, "On several GPUs, share BatchNorm's batch statistics.")
    ddp: dict[str, Any] = setting(
        {}, "Options of DistributedDataParallel, such as find_unused_parameters.", free=True
    )
    timeout: str = setting(
        "30min", "How long a process waits for the others.", units=("s",), free=True
    )
    time_limit: Interval | None = setting(
        None, "Save and stop this long after the launch: 90s, 15min, 2h.", units=("s",), free=True
    )
    group_by_length: bool = setting(
        False, "Batch samples of similar length, by the dataset's sample_lengths."
    )
    max_samples: int | None = setting(None, "Train on only the first N samples.", at_least=1)
    skip_steps: list[int] = setting([], "Steps whose update is left out, counted from 1.")

    def __post_init__(self) -> None:
        self.skip_steps = sorted(set(self.skip_steps))
        if self.skip_steps and self.skip_steps[0] < 1:
            key = "train.skip_steps"
            raise SettingError(f"{key} counts steps from 1, and has {self.skip_steps[0]}.", key)


@dataclass
class Eval:
    every: Interval | None = setting(
        "1ep", "How often to validate. The run also validates at its end.", units=STEPS, free=True
    )
    at_start: bool = setting(False, "Also validate before the first step.", free=True)
    metric: str = setting("loss", "The validation figure that chooses the best weights.")
    goal: Literal["min", "max"] = setting(
        None, "min or max. It is needed unless eval.metric is named like a loss or an error."
    )
    patience: int | None = setting(
        None, "Stop after this many validations in a row with no new best.", at_least=1
    )
    batch_size: int | None = setting(
        None,
        "Samples in one validation pass on each process. Default: the micro-batch size.",
        at_least=1,
        free=True,
    )
    split: str = setting("val", "The split to validate, evaluate or predict on.")
    weights: str = setting(
        "best", "The weights to evaluate, predict with or export: best, last or a file.", free=True
    )
    extra_splits: list[str] = setting(
        [],
        "More splits to score at each validation. They do not choose the best weights.",
        free=True,
    )
    max_samples: int | None = setting(
        None, "Validate, evaluate or predict on only a split's first N samples.", at_least=1
    )

    def __post_init__(self) -> None:
        if not self.goal and _LESS_IS_BETTER.fullmatch(self.metric.removeprefix("val/")):
            self.goal = "min"


@dataclass
class Checkpoint:
    every: Interval | None = setting(
        "1ep",
        "How often to save, which can be a time. The run also saves at its end.",
        units=(*STEPS, "s"),
        free=True,
    )
    keep: int | None = setting(
        3, "How many checkpoints to keep; null keeps all.", at_least=1, free=True
    )
    at_start: bool = setting(False, "Also save before the first step.", free=True)
    store_frozen: bool = setting(
        True, "With false, frozen weights that `build_model` gives again are left out.", free=True
    )


@dataclass
class Analyze:
    every: Interval | None = setting(
        None,
        "How often to call the recipe's analyze. The run also calls it at its end.",
        units=STEPS,
        free=True,
    )
    at_start: bool = setting(False, "Also analyse before the first step.", free=True)


@dataclass
class Log:
    every: Interval | None = setting(
        50, "How often to log. The run also logs at each epoch's end.", units=STEPS, free=True
    )
    level: Literal["debug", "info", "warning", "error"] = setting(
        "info", "debug, info, warning or error.", free=True
    )
    trackers: list[str] = setting(
        [], "Accelerate's trackers beside TensorBoard, such as [wandb].", free=True
    )
    timing: bool = setting(
        False, "Time forward, backward, sync and optimizer. Slows a GPU.", free=True
    )
    profile: bool = setting(False, "Write a torch.profiler trace of 5 steps.", free=True)


@dataclass
class Source:
    """Where a config came from: the script, the command line and the files."""

    name: str = "run"  # That of the last config file, or else of the recipe.
    script: Path | None = None
    arguments: list[str] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)  # Where else a recipe is looked for.
    as_typed: dict[str, str] = field(default_factory=dict)  # The command line's values.
    origins: dict[str, str] = field(default_factory=dict)  # The file and line that set each key.
    files: list[Path] = field(default_factory=list)
    secrets: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # See environment.py.
    inherited: set[str] = field(default_factory=set)  # Sections that come from a stored run.
    edited: list[Path] = field(default_factory=list)  # Files that the run's own copies replace.
    # For each config file by its name, checksums of its settings. They show a later edit.
    contents: dict[str, dict[str, int]] = field(default_factory=dict)
    auto_precision: bool = False  # Whether `train.precision` was "auto", once that is replaced.
    directory: Path = field(default_factory=Path.cwd)
    began: float = field(default_factory=time.time)

    def is_typed(self, key: str) -> bool:
        """Return whether the command line sets this key, or a section that it lies in."""
        return any(f"{key}.".startswith(f"{typed}.") for typed in self.as_typed)

    def gives(self, key: str) -> bool:
        """Return whether the command line or a config file sets this dotted key."""
        return key in self.as_typed or key in self.origins


@dataclass
class Config:
    """The settings of a run, as nested dataclasses. They are all listed in docs/config.md."""

    recipe: str = setting("recipes/images", "A .py file, a folder, or an importable module.")
    mode: Literal["train", "eval", "predict", "export"] = setting(
        "train", "train, eval, predict or export.", free=True
    )
    output_dir: str | None = setting(
        None, "The run's folder. Default: runs/<config or recipe name>.", free=True
    )
    seed: int = setting(0, "The seed from which all randomness is derived.")
    resume: str = setting(
        "auto",
        "Where to continue from: auto, latest, never, or a checkpoint's or a run's folder.",
        free=True,
    )
    init_from: str | None = setting(None, "Weights to start from. The step count starts at zero.")
    data: dict[str, Any] = setting({}, "Settings of the recipe's build_data and build_collate.")
    model: dict[str, Any] = setting(
        {}, "Settings of the recipe's build_model, build_frozen, build_state and export."
    )
    loss: dict[str, Any] = setting(
        {}, "Settings of the recipe's compute_loss, train_step, count_items and hooks."
    )
    predict: dict[str, Any] = setting(
        {}, "Settings of the recipe's predict, compute_metrics and analyze."
    )
    optimizer: dict[str, Any] = setting(
        {"type": "AdamW", "lr": 1e-3},
        "Keyword arguments of build_optimizer: type (a torch.optim name or an import path), lr, "
        "paramwise_options, rest (for Muon), and the type's own, such as weight_decay.",
        outlive_type=("lr", "paramwise_options"),
        supplied=("model",),
    )
    scheduler: dict[str, Any] = setting(
        {"type": "constant"},
        "Keyword arguments of build_scheduler: type (constant, step, exp, poly, inv, linear, "
        "cosine, wsd, plateau, or a torch scheduler's name), by_epoch, warmup, warmup_type, "
        "warmup_factor, and the type's own.",
        outlive_type=("warmup", "warmup_type", "warmup_factor"),
        supplied=("optimizer", "total_steps", "steps_per_epoch"),
    )
    train: Train = field(default_factory=Train)
    eval: Eval = field(default_factory=Eval)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    analyze: Analyze = field(default_factory=Analyze)
    log: Log = field(default_factory=Log)
    data_seed: int | None = setting(
        None, "The seed for build_data, to keep one split while seed varies. Default: seed."
    )

    def __post_init__(self) -> None:
        self.source = Source()
        if not self.eval.goal and self.mode == "train":
            raise SettingError(
                f"Is a higher or a lower '{self.eval.metric}' better? Set eval.goal to max or min, "
                "where you set eval.metric.",
                "eval.metric",
            )

    @property
    def steered_by_validation(self) -> bool:
        """Whether validation changes the training, through early stopping or the schedule."""
        return bool(self.eval.patience) or "plateau" in str(self.scheduler.get("type")).lower()

    @property
    def needs_validation(self) -> bool:
        """Whether a setting would be ignored if there were no validation."""
        is_usual = (self.eval.split, self.eval.metric) == ("val", "loss")
        return self.steered_by_validation or not is_usual or bool(self.eval.extra_splits)
