"""The verdicts, and the page that shows them beside each figure."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version

import pandas as pd
import plotly.graph_objects as go

from mechicl.experiments.claims import Verdict
from mechicl.experiments.experiment import Experiment
from mechicl.experiments.scales import Scale
from mechicl.report import Page, Section
from mechicl.scheduling import Failures
from mechicl.training import RECIPES
from mechicl.version import __version__

NOT_JUDGED, NOT_RUN = "not judged", "not run"


def _seed_counts(table: pd.DataFrame) -> str:
    """How many seeds each trained model has."""
    if not {"model", "seed"} <= set(table):
        return ""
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
            verdict = NOT_RUN if table is None else NOT_JUDGED
            if table is not None and scale.name != "smoke":
                try:
                    verdict = Verdict(claim.judge(table)).value
                except Exception as error:
                    failures[each.id] = f"The claim “{claim.text}” raised {error!r}."
            rows.append((each.id, verdict, claim.text, seeds))
    return pd.DataFrame(rows, columns=["experiment", "verdict", "claim", "seeds"])


def site(
    experiments: Sequence[Experiment],
    tables: Mapping[str, pd.DataFrame],
    verdicts: pd.DataFrame,
    scale: Scale,
    failures: Failures,
) -> Page:
    def draw(experiment: Experiment) -> list[go.Figure]:
        try:
            return experiment.view(tables[experiment.id])
        except Exception as error:
            failures[experiment.id] = f"Drawing it raised {error!r}."
            return []

    def sections() -> Iterator[Section]:
        caption = (
            "A claim holds or fails only if its 95% intervals, over prompts and widened to cover "
            "every seed, settle it. Otherwise it is inconclusive at this scale."
        )
        yield Section("Verdicts", caption, table=verdicts)
        for each in experiments:
            if each.id in tables:
                own = verdicts.loc[verdicts["experiment"] == each.id, ["verdict", "claim"]]
                caption = f"{each.caption} {each.deviations}"
                yield Section(
                    f"{each.id}: {each.title}",
                    caption,
                    draw(each),
                    own if len(own) else None,
                )
                if each.published is not None:
                    yield Section("", "The published numbers.", table=each.published)

    drawn = list(sections())
    counts = ", ".join(
        f"{count} {verdict}" for verdict, count in verdicts["verdict"].value_counts().items()
    )
    findings = [
        f"Verdicts on {len(verdicts)} claims: {counts or 'none'}.",
        f"The scale is {scale.name}: {scale.summary}. The recipe is "
        f"{scale.recipe}: {RECIPES[scale.recipe].summary}.",
        *(f"{name} failed: {reason}" for name, reason in failures.items()),
    ]
    footer = {
        "scale": vars(scale),
        "versions": {"mechicl": __version__, "torch": version("torch")},
    }
    return Page("Reproduction", findings, drawn, footer)
