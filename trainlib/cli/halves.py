"""A trial of `trainlib check`: is a batch's loss the mean of the losses of its two halves?"""

import statistics
from typing import Any

import torch
from torch import nn

from trainlib.data.batches import GlobalBatch, MicroBatch
from trainlib.data.nests import copy_nest, is_column, map_nest
from trainlib.loop.joint import JointLoss
from trainlib.loop.losses import split_result
from trainlib.loop.samples import join
from trainlib.seeding import seed_generators

_DRAWS = 12


def compare_halves(
    model: nn.Module, recipe: Any, batch: GlobalBatch, device: torch.device
) -> dict[str, Any]:
    """The two losses and whether they "differ", or else why they could not be compared."""
    whole = batch.micro_batches[0]
    if whole.samples < 2:
        return {"untried": "a micro-batch has only one sample"}
    for module in model.modules():
        # Batch statistics couple samples too, but that is the model's known way to train.
        if hasattr(module, "track_running_stats") or "Drop" in type(module).__name__:
            module.training = False

    def loss_of(parts: list[MicroBatch], seed: int) -> float:
        seed_generators(seed, device)
        if isinstance(joint := recipe.compute_loss, JointLoss):  # Only its features count.
            features = [joint.features(model, _data(part, device)) for part in parts]
            return _value(joint.loss(model, join(features)))
        counted = [(part, n) for part in parts if (n := part.count(recipe.count_items))]
        losses = [
            _value(recipe.compute_loss(model, _data(part, device))) * n for part, n in counted
        ]
        return sum(losses) / sum(items for _, items in counted)

    def compare(cut: int, draws: int) -> dict[str, Any]:
        parts = [_part(whole, 0, cut), _part(whole, cut, whole.samples)]
        pairs = [(loss_of([whole], seed), loss_of(parts, seed)) for seed in range(draws)]
        first, second = map(statistics.mean, zip(*pairs, strict=True))
        noise = statistics.stdev(a - b for a, b in pairs) / draws**0.5 if draws > 1 else 0
        differ = abs(first - second) > 1e-4 * abs(first) + 1e-7 + 6 * noise
        return {"whole": first, "halves": second, "differ": differ}

    # Two halves can agree by chance, such as when they hold equally many items.
    uneven = {whole.samples * eighths // 8 for eighths in (1, 2, 6, 7)}
    cuts = [whole.samples // 2, *sorted(cut for cut in uneven if 1 < cut < whole.samples - 1)]
    try:
        draws = 1 if loss_of([whole], 0) == loss_of([whole], 1) else _DRAWS
        results = [compare(cut, draws) for cut in cuts]
    except Exception as error:  # Not every batch can be cut by its first dimension.
        return {"untried": f"the batch cannot be cut in two ({type(error).__name__})"}
    return next((result for result in results if result["differ"]), results[0])


def _part(micro: MicroBatch, start: int, stop: int) -> MicroBatch:
    def cut(leaf: Any) -> Any:
        return leaf[start:stop] if is_column(leaf) and len(leaf) == micro.samples else leaf

    return MicroBatch(map_nest(cut, micro.data), stop - start, micro.number)


def _data(micro: MicroBatch, device: torch.device) -> Any:
    with torch.no_grad():
        return copy_nest(micro.data_on(device))  # The loss may change its batch.


def _value(result: Any) -> float:
    return float(split_result(result)[0].detach())
