"""The words that pages, axes and hover labels use for a table's columns."""

import re
from collections.abc import Mapping
from typing import TypeAlias

# Words for some columns of one table, which come before the usual ones.
Headings: TypeAlias = Mapping[str, str] | None

_CODE_NAME = re.compile("[a-zA-Z][a-z0-9]*(_[a-z0-9]+)+")
_ENDS = {"low": "95% low", "high": "95% high"}

HEADINGS = {
    **_ENDS,
    "alpha": "α",
    "beta": "β",
    "blocks": "blocks passed",
    "delta": "δ",
    "error_rate": "error rate",
    "fed_by": "fed by previous-token heads",
    "fitted_to": "probe fitted to",
    "from_head": "sending head",
    "from_layer": "sending layer",
    "in_circuit": "in the circuit",
    "increase": "rise in error",
    "intact": "error when intact",
    "k": "examples in context",
    "k_from": "fewest examples",
    "k_to": "most examples",
    "kl": "KL to the truth",
    "label_scale": "share restored by the label scale",
    "largest_trained": "largest label in training",
    "late": "accuracy in the later half",
    "late_error": "relative error late in the prompt",
    "layer_norm_bound": "most that LayerNorm allows",
    "lr": "learning rate",
    "non_numbers": "answers that were not numbers",
    "r2": "R²",
    "rank_in_layer": "rank in its layer",
    "rate": "error rate",
    "recovered": "share recovered",
    "relative": "relative error",
    "seed_mean": "mean over seeds",
    "seed_std": "standard deviation over seeds",
    "sigma": "σ",
    "step": "training step",
    "untrained": "beyond what it trained on",
    "worst_share": "share held by the worst 1% of prompts",
    "zero_error": "error of the trivial predictor",
}


def heading(column: object, own: Headings = None) -> str:
    """Return the words that pages use for a column. `own` gives words that come first."""
    name, known = str(column), {**HEADINGS, **(own or {})}
    if name in known:
        return known[name]
    measure, _, end = name.rpartition("_")
    if measure and end in _ENDS:
        return f"{heading(measure, own)}, {_ENDS[end]}"
    return name.replace("_", " ") if _CODE_NAME.fullmatch(name) else name
