"""The table of verdicts, and that of the papers' main findings."""

from collections.abc import Mapping, Sequence

import pandas as pd

from mechicl.experiments.claims import Verdict
from mechicl.experiments.experiment import Experiment
from mechicl.experiments.scales import Scale
from mechicl.scheduling import Failures

NOT_JUDGED, NOT_RUN = "not judged", "not run"
_COLUMNS = ["experiment", "verdict", "claim", "seeds", "judged_by", "reason", "premises"]


def _seed_counts(table: pd.DataFrame) -> str:
    """How many seeds each trained model has."""
    if not {"model", "seed"} <= set(table):
        return ""
    if "training_steps" in table:
        table = table.dropna(subset="training_steps")
    return " or ".join(map(str, sorted(set(table.groupby("model")["seed"].nunique()))))


def judge(
    experiments: Sequence[Experiment],
    tables: Mapping[str, pd.DataFrame],
    scale: Scale,
    failures: Failures,
) -> pd.DataFrame:
    """A row for each claim. A claim that raises is added to `failures`."""
    rows = []
    for each in experiments:
        table = tables.get(each.id)
        seeds = "" if table is None else _seed_counts(table)
        for claim in each.claims:
            verdict, judged_by, reason = NOT_RUN if table is None else NOT_JUDGED, "", ""
            if table is not None and scale.name != "smoke":
                try:
                    ruling = claim.rule(table)
                except Exception as error:
                    failures[each.id] = f"The claim “{claim.text}” raised {error!r}."
                else:
                    verdict, reason = ruling.verdict.value, ruling.reason
                    if ruling.verdict is not Verdict.UNTESTABLE:
                        judged_by = "median" if ruling.by_median else "mean"
            premises = "; ".join(premise.text for premise in claim.premises)
            rows.append((each.id, verdict, claim.text, seeds, judged_by, reason, premises))
    return pd.DataFrame(rows, columns=_COLUMNS)


def main_findings(
    experiments: Sequence[Experiment],
    tables: Mapping[str, pd.DataFrame],
    verdicts: pd.DataFrame,
    failures: Failures,
) -> pd.DataFrame:
    """A row for each measured claim that has a headline. `verdicts` is from `judge`."""
    claims = [(each.id, claim) for each in experiments for claim in each.claims]
    rows = []
    for (name, claim), verdict in zip(claims, verdicts["verdict"], strict=True):
        headline = claim.headline
        if headline and name in tables and name not in failures:
            ours = " and ".join(f"{number:.3g}" for number in headline.ours(tables[name]))
            rows.append((headline.finding, headline.measure, ours, headline.theirs, verdict, name))
    columns = ["finding", "measure", "ours", "theirs", "verdict", "experiment"]
    return pd.DataFrame(rows, columns=columns)
