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
from mechicl.probes.behaviour.responses import VERDICT_WORDS, responses_of, signed
from mechicl.probes.registry import register
from mechicl.probes.wording import Wording, listed
from mechicl.table_text import cell_text as number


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


def _outcome(rows: pd.DataFrame) -> str:
    """What the two sides show, said once if it is the same."""
    sides = {}
    for row in rows.to_dict("records"):
        sides[row["side"]] = VERDICT_WORDS.get(row["verdict"]) or (
            f"predictions level off at {signed(row['side'], row['B'])}"
        )
    if len(set(sides.values())) == 1:
        return next(iter(sides.values()))
    if rows["B"].notna().all():
        return f"predictions level off at {listed(map(signed, rows['side'], rows['B']))}"
    return listed(f"{words} on the {side} side" for side, words in sides.items())


def saturation_findings(table: pd.DataFrame) -> Iterator[str]:
    if table.loc[table["frozen"] == "nothing", "B"].isna().all():
        yield "Freezing cannot tell which part makes the boundary, since the intact model has none."
        return
    for frozen, rows in table[table["frozen"] != "nothing"].groupby("frozen", sort=False):
        reach = rows["accurate_to"].min(skipna=False)
        accuracy = f"They are accurate up to labels of size {number(reach)}."
        if pd.isna(reach):
            accuracy = "On at least one side they are accurate at no size."
        parts = f"the {frozen}" if frozen == "final LayerNorm" else frozen
        yield f"With {parts} frozen, {_outcome(rows)}. {accuracy}"


_WORDING = Wording(
    "Which parts make the predictions stop growing?",
    "The boundary is measured again with some parts frozen: LayerNorm divides by what it would for "
    "labels of the usual size, or the heads attend as they would for those. A part whose freezing "
    "moves B, or removes it, helps to make the boundary. An empty cell has no value to measure.",
    {
        "frozen": "frozen",
        "side": "side",
        "verdict": "verdict",
        "B": "B",
        "accurate_to": "accurate up to a size of",
    },
)


@register(draw=None, findings=saturation_findings, wording=_WORDING, labels=("frozen", "side"))
@measurement
def saturation(model: Model, *, prompts: int = 32, seed: int = 0) -> pd.DataFrame:
    """Find which parts make the predictions stop growing.

    Returns the boundary value `B` for each `side`, with LayerNorm scales or attention patterns
    `frozen` at their values for typical labels. A part whose freezing moves B, or removes it, helps
    to make the boundary. `accurate_to` is the size up to which predictions are then right.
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
