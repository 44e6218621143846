"""Load a user's module of plain functions, and hand each its settings."""

import hashlib
import json
import logging
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from trainlib.config.schema import Config
from trainlib.data.build import build_loader, fit_micro_batch_size
from trainlib.data.loader import Loader
from trainlib.data.streaming import FirstItems, StreamLoader
from trainlib.distributed.batchnorm import sync_batchnorm
from trainlib.distributed.collectives import main_first
from trainlib.distributed.fsdp import is_sharded
from trainlib.distributed.fsdp_setup import shard_model, wants_sharding
from trainlib.errors import UserError, did_you_mean, name_some
from trainlib.loop.custom_step import as_step_fn
from trainlib.loop.hooks import Hooks
from trainlib.loop.joint_loss import JointLoss
from trainlib.loop.model_state import read_only_eval
from trainlib.loop.progress import Progress
from trainlib.loop.step import train_step
from trainlib.optim.build import build_optimizer
from trainlib.optim.combined import Optimizers
from trainlib.optim.half_weights import refuse_fp16_weights
from trainlib.recipe.base import Base
from trainlib.recipe.binding import bind, check_section, options_for
from trainlib.recipe.changes import apply_to_model
from trainlib.recipe.checks import (
    check_sync_batchnorm,
    lengths_of,
    plan_for_a_stream,
    refuse_uncalled,
)
from trainlib.recipe.code import Code
from trainlib.recipe.frozen import Frozen
from trainlib.recipe.importing import SCRIPT, asks_for, import_recipe, own_function
from trainlib.recipe.notebook import Notebook, is_notebook
from trainlib.recipe.progress import RunProgress
from trainlib.recipe.settings import FUNCTIONS, built_values, find_function, hooks_of
from trainlib.recipe.state import State
from trainlib.recipe.watcher import WATCHER
from trainlib.seeding import seed_everything

log = logging.getLogger("trainlib")


class Recipe:
    """Imports the recipe, and binds its functions to their settings: see docs/recipes.md.

    Its `compute_loss`, `count_items`, `predict`, `compute_metrics`, `analyze` and `export` are
    ready to call. An optional one that the recipe lacks is None.

    Args:
        cfg: The settings. `cfg.recipe` says which recipe to import.
        accelerator: The `Accelerator` of this process.

    Attributes:
        module: The recipe's module.
        info: The metadata that the recipe's `describe` returned.
        progress: The run's `Progress`.
    """

    def __init__(self, cfg: Config, accelerator: Accelerator) -> None:
        loaded_before = set(sys.modules)
        seed_everything(cfg.seed, purpose="import")  # A recipe may draw at its top level.
        self.module, found = import_recipe(cfg.recipe, cfg.source.folders)
        if is_notebook(self.module):
            self.module = Notebook(cfg)
        self.code = Code(self.module, cfg.source.script, loaded_before)
        self.path = cfg.recipe if found is None else str(found)  # As seen from the current folder.
        self.info: dict[str, Any] = {}
        self.progress = RunProgress()
        self.progress.steps_to_skip = set(cfg.train.skip_steps)
        self._cfg = cfg
        self.accelerator = accelerator
        self.loader: Loader | None = None  # The training loader, once it is built.
        # What hooks had set on the model whose weights will be loaded: see `apply_to_model`.
        self.stored_changes: list[Any] = []
        self._data_seed = cfg.seed if cfg.data_seed is None else cfg.data_seed

        # The values that any function of the recipe gets, if it has a parameter of that name.
        self.context: dict[str, Any] = {
            "info": self.info,
            "progress": self.progress,
            "run_mode": cfg.mode,
            **dict.fromkeys(built_values(self.module)),
        }
        self.frozen: Frozen | None = None  # Once the model is built.
        self.state = State(self._bind("build_state"), self.context, cfg.seed, accelerator)
        # In mode predict, `Results` names the folder where `predict` may write files of its own.
        self.predict_context = ChainMap({"predictions_folder": None}, self.context)

        self.check_data: Callable[[Any], None] = lambda data: None  # `Results` sets it.
        self.check_stream: FirstItems | None = None  # `Run` and `Results` set it.
        self.base = Base()
        self.model = nn.Module()  # The last one that was built.
        self._data: dict[str, Any] | None = None  # Likewise.

        self._build_model = self.require("build_model")
        self.compute_loss = self._find_loss()
        self._describe = self._bind("describe")
        self._build_collate = self._bind("build_collate")
        check_section(self.module, cfg, "predict")
        self.count_items = self._bind("count_items")
        self.predict = self._find_predict()
        self.compute_metrics = self._bind("compute_metrics")
        self.analyze = self._bind("analyze")
        self.export = self._bind("export")
        watcher = WATCHER.get()
        if watcher:  # Only in `trainlib check`, `lr` and `replay`.
            watcher.adjust(cfg, self)

    def require(self, name: str) -> Callable[..., Any]:
        """Return a function of the recipe with its settings bound, or raise `UserError`.

        Args:
            name: One of the names that a recipe can define, such as "predict".
        """
        function = self._bind(name)
        if function is not None:
            return function
        if self._cfg.source.edited:
            raise UserError(
                f"The run's own recipe has no {name}, and yours has other edits too, which may "
                "change the model. Copy the run's recipe from its code/, add that function to the "
                f"copy, and name it with --recipe. To use yours, add --recipe {self._cfg.recipe}"
            )
        others = [k for k, v in vars(self.module).items() if callable(v) and k not in FUNCTIONS]
        similar = get_close_matches(name, others, n=1)
        hint = f"Did you mean to give that name to '{similar[0]}'?" if similar else "Add it."
        arguments = ", ".join(FUNCTIONS[name].positional)
        raise UserError(f"The recipe {self._cfg.recipe} has no {name}({arguments}). {hint}")

    def _has(self, name: str) -> bool:
        """Return whether the recipe has a function of that name, defined in it or imported."""
        return own_function(self.module, name) is not None

    def _defines(self, name: str) -> bool:
        """Return whether a function of that name is defined in the recipe's own module."""
        return getattr(own_function(self.module, name), "__module__", "") == self.module.__name__

    def _find_loss(self) -> Callable[..., Any]:
        """Return the recipe's `compute_loss`, or else the two halves of its joint loss as one."""
        has_joint_loss = self._has("compute_features") or self._has("compute_joint_loss")
        if self._has("compute_loss") or not has_joint_loss:
            return self.require("compute_loss")
        return JointLoss(self.require("compute_features"), self.require("compute_joint_loss"))

    def _find_predict(self) -> Callable[..., Any] | None:
        """Return the recipe's `predict`, if it has one.

        If the recipe imports `predict` but defines its own loss, `predict` gets no `outputs`: the
        new loss may alter the batch before it calls the one that `predict` was written for.
        """
        predict = self._bind("predict")
        if predict and self._defines("compute_loss") and not self._defines("predict"):
            return lambda model, batch: predict(model, batch)  # It hides the parameter `outputs`.
        return predict

    def _bind(self, name: str, model: nn.Module | None = None) -> Callable[..., Any] | None:
        """Return a recipe's function with its keyword arguments bound; None if it is absent."""
        function = find_function(self.module, name, model)
        if function is None:
            return None
        # The keys of `loss` wait for the model, whose methods may name some.
        if function.is_main and function.section != "loss":
            check_section(self.module, self._cfg, function.section)
        context: MutableMapping[str, Any] = self.context
        if name == "predict":
            context = self.predict_context
        elif name == "analyze":  # It reads the splits itself, and not through a loader.
            context = ChainMap({"max_eval_samples": self._cfg.eval.max_samples}, context)
        return bind(function, self._cfg, context)

    @property
    def eval_functions(self) -> dict[str, Any]:
        """The keywords of `evaluate` that a recipe supplies."""
        return {
            "compute_loss": self.compute_loss,
            "count_items": self.count_items,
            "predict_fn": self.predict,
            "compute_metrics": self.compute_metrics,
        }

    def build_data(self) -> dict[str, Any]:
        """Return the splits by name, with "validation" also as "val".

        In training, this also fills `info` from the recipe's `describe`.
        """
        seed_everything(self._data_seed, purpose="data")
        built = main_first(self.require("build_data"))  # So that a cache is filled only once.
        if not isinstance(built, Mapping):
            raise UserError(
                f"build_data must return a mapping such as {{'train': ..., 'val': ...}}, "
                f"not {type(built).__name__}."
            )
        data = {str(split): dataset for split, dataset in built.items() if dataset is not None}
        if "val" not in data and "validation" in data:
            data["val"] = data["validation"]
        if self._describe and not self.info and "train" in data:
            self.info.update(_through_json(self._describe(data)))
        self.check_data(data)
        self._data = data
        return data

    def build_model(self, *, whole: bool = False) -> nn.Module:
        """Return the model, on the device, with the same first weights on every process.

        Args:
            whole: Leave it on the CPU and in one piece. Otherwise, under FSDP, it is sharded.
        """
        if whole or self._cfg.mode != "train" or self._cfg.checkpoint.store_frozen:
            model = self._new_model()
        else:
            model = self.base.build(self._new_model, self.context)
        check_section(self.module, self._cfg, "loss", model)
        if self.frozen is None:
            self._build_frozen(model)
        if self.loader is not None and _lazy_names(model):
            self._materialise(model, self.loader)
        if whole:
            return model.cpu()
        device = self.accelerator.device
        if self._cfg.train.sync_batchnorm and self.accelerator.num_processes > 1:
            model = sync_batchnorm(model)
        if self.loader is not None:
            check_sync_batchnorm(model, self.loader.sampler, self.accelerator)
        if wants_sharding():
            shard_model(model, device, bf16=self.accelerator.native_amp)
        else:
            model.to(device)
        # On MPS, torch can give BatchNorm a wrong gradient in channels-last.
        if device.type == "mps":
            model.to(memory_format=torch.contiguous_format)
        apply_to_model(model, self.stored_changes, device)
        self.model = model
        if self._cfg.mode != "train":
            self.state.load(model)
        return model

    def _new_model(self) -> nn.Module:
        """Return what the recipe's `build_model` gives under the run's seed."""
        seed_everything(self._cfg.seed, purpose="model")
        model = self._build_model()
        if not isinstance(model, nn.Module):
            raise UserError(f"build_model must return an nn.Module, not {type(model).__name__}.")
        return model

    def _build_frozen(self, model: nn.Module) -> None:
        """Build the recipe's frozen models, if it has any and this mode can use them."""
        build = self._bind("build_frozen")
        if build and (self._cfg.mode != "predict" or asks_for(self.module, "predict", "frozen")):
            self.frozen = Frozen(build, model, self._cfg, self.accelerator.device)
            self.context["frozen"] = self.frozen.value

    def _materialise(self, model: nn.Module, loader: Loader) -> None:
        """Give lazy layers their shapes from a training batch, and leave no other trace of it."""
        device = self.accelerator.device
        batch = next(loader.global_batches(purpose="eval"))
        batch.reseed("forward", device)
        with read_only_eval(model.to(device)), self.accelerator.autocast():
            self.compute_loss(model, batch.micro_batches[0].data_on(device))
        names = _lazy_names(model)
        if names:
            raise UserError(
                f"A batch in eval mode leaves these lazy: {name_some(names)}. In build_model, "
                "run a batch through them."
            )

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        """Return the config's optimizer, or the recipe's own. Several are combined into one.

        Args:
            model: The model from `build_model`.
        """
        build = self._bind("build_optimizers")
        if build is None:
            return build_optimizer(model, **self._cfg.optimizer)
        built = build(model)
        if isinstance(built, Optimizer):
            refuse_fp16_weights(built)
            return built
        if not isinstance(built, Mapping) or not built:
            raise UserError(
                "build_optimizers must return an optimizer, or a mapping such as "
                f"{{'generator': ..., 'critic': ...}}, not {type(built).__name__}."
            )
        return Optimizers(built)

    def build_loader(
        self,
        data: Mapping[str, Any],
        split: str,
        *,
        training: bool = False,
        batch_size: int | None = None,
    ) -> Loader:
        """Call `build_loader` with the config's settings and the recipe's collate function.

        Args:
            data: The splits from `build_data`.
            split: The name of the split to load.
            training: Whether it is for training, and not for validation or prediction.
            batch_size: In place of `train.batch_size`, for a further loader to train with.
        """
        cfg = self._cfg
        processes = self.accelerator.num_processes
        if split == "validation" and "val" in data:
            split = "val"
        if split not in data:
            hint = did_you_mean(split, data)
            if not training and split == cfg.eval.split:
                hint += " The setting eval.split names it."
            raise UserError(f"build_data returned no '{split}' split. {hint}")
        dataset = data[split]
        size = batch_size or cfg.train.batch_size
        micro = fit_micro_batch_size(cfg.train.micro_batch_size, size, processes)
        if not training and cfg.eval.batch_size:
            micro = cfg.eval.batch_size
        # A joint loss depends on its batch, so in validation too that is the same on any layout.
        is_global = training or isinstance(self.compute_loss, JointLoss)
        loader = build_loader(
            dataset,
            self.accelerator,
            batch_size=size if is_global else micro * processes,
            micro_batch_size=micro,
            shuffle=training and cfg.train.shuffle,
            drop_last=training and cfg.train.drop_last,
            weights=getattr(dataset, "sample_weights", None) if training else None,
            collate_fn=self._build_collate(split) if self._build_collate else None,
            num_workers=cfg.train.num_workers,
            seed=cfg.seed if training else self._data_seed,
            name=split,
            progress=self.progress,
            lengths=lengths_of(dataset) if training and cfg.train.group_by_length else None,
            max_samples=cfg.train.max_samples if training else cfg.eval.max_samples,
        )
        is_further_loader = batch_size and self.loader
        if training and not is_further_loader:
            self.loader = loader
        if isinstance(loader, StreamLoader):
            loader.on_first_items = self.check_stream
            if training:
                plan_for_a_stream(cfg, loader)
        return loader

    def build_hooks(self, model: nn.Module, optimizer: Optimizer | None = None) -> Hooks:
        """Return `Hooks` that hold the recipe's and the model's own, such as `on_step_after`.

        They get the `loss` settings that they name. As `data`, they get what `build_data` returned.

        Args:
            model: The plain model.
            optimizer: The optimizer, for the hooks that ask for it.
        """
        self.state.build(model)
        shared = {name: value for name, value in self.context.items() if name != "run_mode"}
        hooks = Hooks(
            model=model,
            optimizer=optimizer,
            accelerator=self.accelerator,
            data=self._data,
            **shared,
        )
        for event, hook in hooks_of(self.module, model):
            options = options_for(hook, self._cfg)
            hooks.on(event)(partial(hook.call, **options) if options else hook.call)
        return hooks

    def step_fn(
        self, model: nn.Module, loader: Loader, *, default: Callable[..., Any] = train_step
    ) -> Callable[..., Any]:
        """Return the step function: the recipe's own `train_step`, the model's, or `default`.

        Args:
            model: The plain model.
            loader: The training loader. A recipe's or a model's step cannot accumulate gradients.
            default: The script's own step function.
        """
        refuse_uncalled(self.module, model, self._cfg, self.code)
        own = self._bind("train_step", model)
        if own is None:
            return default
        skips_steps = self._cfg.train.on_nonfinite == "skip" or self.accelerator.scaler is not None
        if skips_steps or loader.sampler.passes > 1 or is_sharded(model):
            raise UserError(
                "A train_step of your own cannot be combined with gradient accumulation "
                "(train.micro_batch_size), FSDP, fp16 or train.on_nonfinite: skip."
            )
        log.info(f"{'step':<11}the recipe's own train_step, in place of the script's")
        return as_step_fn(own)

    def code_hashes(self) -> dict[str, str]:
        """Return checksums of the bytes of the recipe's modules and of the training script."""
        recipe = hashlib.sha256()
        script = hashlib.sha256()
        for key, file in self.code.files.items():
            checksum = script if key == SCRIPT else recipe
            checksum.update(file.text)
        return {"the recipe": recipe.hexdigest(), "the training script": script.hexdigest()}


def build_training_data(recipe: Recipe) -> dict[str, Any]:
    """Return the splits as `build_data` makes them at the start of a training, in any mode."""
    twin = copy(recipe)
    twin.context = recipe.context | {"info": {}, "progress": Progress(), "run_mode": "train"}
    twin.check_data = lambda data: None
    return twin.build_data()


def _lazy_names(model: nn.Module) -> list[str]:
    """Return the names of the parameters and buffers that have no shape yet."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    return [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]


def _through_json(info: Mapping[str, Any]) -> dict[str, Any]:
    """Return `info` as it will be read back from a weight file, so that training sees the same."""
    stored: dict[str, Any] = {}
    culprit = ""
    try:
        for key, value in dict(info).items():
            culprit = f", but '{key}' does not fit"
            stored |= json.loads(json.dumps({key: value}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"describe must return a mapping that JSON can hold{culprit}: {error}."
        ) from None
    return stored
