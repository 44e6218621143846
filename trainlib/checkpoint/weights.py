"""Load weights into a model, and report what does not fit."""

import logging
from pathlib import Path

from torch import nn

from trainlib.checkpoint.model_weights import LoadReport, load_matching_weights
from trainlib.checkpoint.weight_files import ReadWeights, read_weights
from trainlib.errors import UserError

log = logging.getLogger("trainlib")


def load_weights(model: nn.Module, path: str | Path, *, strict: bool = True) -> LoadReport:
    """Load weights into a model. A file that fails its checksum is an error.

    Args:
        model: The model to load them into.
        path: A .safetensors, .pt or .pth file, a `save_pretrained` folder, a checkpoint, or a run's
            folder for its last weights. Pickles are read with `weights_only=True`.
        strict: If False, it loads what fits, so a new head is fine. It is still an error if most
            of the file goes unused while a part of the model gets no weights.

    Returns:
        A report that lists the keys as `loaded`, `missing`, `unexpected` and `misshaped`.
    """
    found = path if isinstance(path, ReadWeights) and path.state else read_weights(path)
    if found.fault:
        raise UserError(f"{found.fault} Use an intact copy.")
    report = load_matching_weights(model, found.state, found, strict=strict)
    found.state = {}  # The caller may keep `found`, which must not keep the tensors in memory.
    # Nothing else tells the user that a part of the model starts untrained.
    level = logging.WARNING if report.missing or report.misshaped else logging.INFO
    log.log(level, f"Loaded {len(report.loaded)} tensors from {found}. {report}".strip())
    return report
