"""Does a language model need its induction heads to retrieve?"""

from collections.abc import Iterator

import pandas as pd
import torch
from torch import Tensor

from mechicl.errors import NotApplicable, UserError
from mechicl.hooks import Intervention, Site, edits_for, hooked
from mechicl.language import LanguageModel
from mechicl.probes.attention.prefix_matching import prefix_matching
from mechicl.probes.attention.scoring import TEXT_PROMPTS
from mechicl.probes.behaviour.accuracies import difference_columns
from mechicl.probes.behaviour.synthetic_words import (
    CLASSES,
    commonest_label_correct,
    synthetic_correct,
    synthetic_scripts,
)
from mechicl.probes.causal.controls import with_clear_pattern, with_controls
from mechicl.probes.registry import register
from mechicl.probes.wording import Wording, with_interval
from mechicl.table_text import cell_text as number

_WORDING = Wording(
    "Does the model need its induction heads to retrieve?",
    "Ten words go round with their labels, and accuracy is on words that have come before. The "
    "heads that match prefixes are set to zero, and so, as a control, are as many random heads of "
    "the same layers.",
    {
        "without": "ablated",
        "accuracy": "accuracy",
        "change": "change in accuracy",
        "heads": "heads",
    },
)


def _findings(table: pd.DataFrame) -> Iterator[str]:
    intact, induction, random = (row for _, row in table.iterrows())
    yield (
        f"Accuracy is {number(intact['accuracy'])} with every head. It changes by "
        f"{with_interval(induction, 'change')} without the induction heads, and by "
        f"{with_interval(random, 'change')} without random ones."
    )
    if intact["accuracy"] <= intact["commonest_label"]:
        yield "This test cannot tell: the intact model does no better than the commonest label."
    elif induction["high"] < min(0, random["low"]):
        yield "So retrieval needs the induction heads, more than it needs others."
    else:
        yield "These prompts do not show that the induction heads matter more than others."


@register(draw=None, findings=_findings, wording=_WORDING)
def induction_ablation(
    model: LanguageModel, *, examples: int = 20, prompts: int = TEXT_PROMPTS, seed: int = 0
) -> pd.DataFrame:
    """Test whether a language model needs its induction heads to retrieve.

    Returns the `accuracy` on words that have come before: intact, with the induction heads zeroed,
    and with as many random heads of their layers zeroed. They are needed if their `change` is
    clearly below the control's. Its interval is over prompts, for the heads that were drawn.
    """
    if examples < CLASSES:
        raise UserError(f"examples must be at least {CLASSES}, so that a word recurs.")
    model.require_hooks("attn.hook_z", "the outputs of single heads")
    ranked = with_clear_pattern(prefix_matching(model, seed=seed + 1))
    top, controls = with_controls(ranked, model.cfg.n_heads, seed)
    if not top:
        raise NotApplicable(f"No head of {model.name} matches prefixes clearly.")
    scripts, classes = synthetic_scripts(model, True, examples, prompts, seed)

    def accuracy(sites: tuple[Site, ...]) -> Tensor:
        with hooked(model, edits_for(Intervention(sites, "zero"), {})):
            return synthetic_correct(model, scripts, classes)[:, CLASSES:]

    random = torch.stack([accuracy(sites) for sites in controls]).mean(0)
    scores = torch.stack([accuracy(()), accuracy(top), random], dim=-1)
    columns = {
        "without": ["nothing", "induction heads", "random heads"],
        "accuracy": scores.mean((0, 1)).numpy(),
    }
    table = pd.DataFrame(columns | difference_columns(scores - scores[..., :1], "change"))
    table.loc[0, ["low", "high"]] = 0.0  # the intact model against itself
    names = " ".join(map(str, top))
    if spared := " ".join(str(site) for site in ranked if site not in top):
        names += f" (not {spared}, to leave room for the control)"
    commonest = float(commonest_label_correct(classes)[:, CLASSES:].mean())
    return table.assign(
        chance=1 / CLASSES, commonest_label=commonest, heads=["", names, f"{len(top)} in each draw"]
    )
