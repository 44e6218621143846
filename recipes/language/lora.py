"""Train low-rank adapters with peft, and export them alone or merged into their model."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainlib import UserError
from trainlib.llm import make_lean
from trainlib.readers.extras import import_extra

from .quantisation import QuantisedLinear

transformers = import_extra("transformers")


def add_lora(
    model: Any,
    rank: int,
    alpha: float | None,
    dropout: float,
    targets: list[str] | str | None,
    new_tokens: list[int],
) -> Any:
    """Freeze the model and add adapters. The embeddings of `new_tokens` train too."""
    peft = import_extra("peft")
    if rank < 1 or not 0 <= dropout < 1 or (alpha is not None and alpha <= 0):
        raise UserError(
            "model.lora_rank must be at least 1, model.lora_alpha above 0, and model.lora_dropout "
            "at least 0 and below 1."
        )
    if isinstance(targets, str):
        targets = targets.replace(",", " ").split()
    _check_targets(model, targets or [])
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha or 2 * rank,
        lora_dropout=dropout,
        target_modules=targets or "all-linear",
        trainable_token_indices=_rows_to_train(model, new_tokens, targets or []),
    )
    try:
        with warnings.catch_warnings():  # peft itself sets this right for GPT-2's kind of layer.
            warnings.filterwarnings("ignore", "fan_in_fan_out is set to")
            model = peft.get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"peft cannot adapt model.lora_targets: {error}") from None
    make_lean(model)
    return model


def _rows_to_train(model: Any, tokens: list[int], targets: list[str]) -> dict[str, Any] | None:
    """Return the new tokens by the names of the input and the output embeddings, for peft."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    rows = {name: tokens for name, layer in model.named_modules() if tokens and layer in ends}
    for target in targets:
        if any(f".{name}".endswith(f".{target}") for name in rows):
            raise UserError(
                f"The embeddings of the added tokens train by themselves, so '{target}' cannot "
                "have an adapter too. Remove it from model.lora_targets."
            )
    return rows or None


def _check_targets(model: Any, targets: list[str]) -> None:
    """peft is silent about a misspelt name as long as another one matches."""
    layers = [name for name, layer in model.named_modules() if list(layer.parameters(False))]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UserError(
                f"model.lora_targets: there is no layer '{target}'. There are: {names}."
            )


def save_adapter(model: Any, folder: Path) -> None:
    config = model.active_peft_config
    if (base := Path(config.base_model_name_or_path)).is_dir():
        config.base_model_name_or_path = str(base.resolve())  # To load from any other folder too.
    # The base's embeddings are frozen. By default, peft would ask the Hub if they were resized.
    # Detached weights could be written to unseen, so the run would back up the whole base.
    weights = model.state_dict(keep_vars=True)
    model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)


@torch.no_grad()
def save_merged(model: Any, folder: Path) -> None:
    """Merging overwrites weights, and undoing it rounds them. So a copy on the host is merged.

    That is in fp32: half precision would round much of what the adapters add away.
    """
    on_host: dict[int, Any] = {
        id(weight): nn.Parameter(weight.to("cpu", torch.float32, copy=True), False)
        for weight in model.parameters()
        if weight.is_floating_point()
    }
    for layer in model.modules():
        if isinstance(layer, QuantisedLinear):
            on_host[id(layer)] = layer.in_fp32()
    twin = copy.deepcopy(model, on_host)
    for layer in twin.modules():
        if isinstance(getattr(layer, "base_layer", None), transformers.Conv1D):
            layer.fan_in_fan_out = True  # While it was quantised, its weight was not transposed.
    base = twin.get_base_model()
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    layers = [getattr(layer, "base_layer", layer) for layer in (embedding, head)]
    if layers != [embedding, head] and layers[0].weight is layers[1].weight:
        # They share a weight, and what is merged into one of them must not reach the other.
        layers[1].weight = nn.Parameter(layers[1].weight.clone(), requires_grad=False)
        base.config.tie_word_embeddings = False
    twin.merge_and_unload().save_pretrained(folder)
