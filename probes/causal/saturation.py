"""Which parts make predictions stop growing?"""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from torch import Tensor

from mechicl.errors import NotApplicable
from mechicl.hooks import hooked, measurement, record
from mechicl.model import Model
from mechicl.predictor import Inputs, Labels
from mechicl.probes.behaviour.comparison import scalar_task
from mechicl.probes.behaviour.responses import responses_of
from mechicl.probes.registry import register
from mechicl.report.tables import cell_text as number


class _Frozen:
    def __init__(self, model: Model, names: list[str]) -> None:
        self.model, self.names = model, names
        self.typical: Tensor | None = None
        self.cache: dict[str, Tensor] = {}

    def __call__(self, xs: Inputs, ys: Labels, factor: float) -> Tensor:
        if ys is not self.typical:
            self.typical = ys
            _, self.cache = record(self.model, self.model.to_tokens(xs, ys), self.names)
        with hooked(
            self.model, {name: partial(_constant, kept) for name, kept in self.cache.items()}
        ):
            return self.model.outputs(self.model.to_tokens(xs, factor * ys))[:, -1, 0]


def _constant(kept: Tensor, _: Tensor) -> Tensor:
    return kept


def saturation_findings(table: pd.DataFrame) -> Iterator[str]:
    for frozen, rows in table.groupby("frozen", sort=False):
        bounds, reach = (
            " and ".join(number(v) or "none" for v in rows[name]) for name in ("B", "accurate_to")
        )
        yield (
            f"With {frozen} frozen, B on the two sides is {bounds}, and accuracy lasts to {reach}."
        )


@register(draw=None, findings=saturation_findings)
@measurement
def saturation(model: Model, *, prompts: int = 32, seed: int = 0) -> pd.DataFrame:
    """B again, with LayerNorm scales or attention patterns frozen at those of typical labels.

    A part whose freezing moves B, or removes it, takes part in the saturation.
    """
    task = scalar_task(model, None)
    scales = [name for name in model.hook_dict if name.endswith(".hook_scale")]
    patterns = [name for name in model.hook_dict if name.endswith("hook_pattern")]
    if not scales + patterns:
        raise NotApplicable(f"{model.name} has neither LayerNorm nor attention to freeze.")
    frozen = {
        "nothing": [],
        "final LayerNorm": [name for name in scales if name.startswith("ln_final")],
        "the blocks' LayerNorms": [name for name in scales if name.startswith("blocks")],
        "all LayerNorms": scales,
        "attention patterns": patterns,
        "LayerNorms and patterns": scales + patterns if scales and patterns else [],
    }
    rows = []
    for label, names in frozen.items():
        if not names and label != "nothing":
            continue
        for response in responses_of(_Frozen(model, names), task, prompts, seed):
            curve = response.table()
            good = curve["regime"] == "accurate"
            has_begun = good.cummax()
            has_ended = (has_begun & ~good).cummax()
            accurate = curve["label"][has_begun & ~has_ended].abs().max()
            rows.append({"frozen": label} | response.row(seed) | {"accurate_to": accurate})
    return pd.DataFrame(rows).drop(columns=["alpha", "alpha_low", "alpha_high"])
