"""The page that shows the main findings, and the verdicts beside each figure."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version

import pandas as pd
import plotly.graph_objects as go

from mechicl.experiments.experiment import Experiment
from mechicl.experiments.scales import Scale
from mechicl.report import Page, Section
from mechicl.scheduling import Failures
from mechicl.training import RECIPES
from mechicl.version import __version__

_HOW_JUDGED = (
    "A claim is untestable if this scale does not meet its premises. Otherwise it holds or fails "
    "only if its 95% intervals, over prompts and widened to cover every seed, settle it. Where a "
    "mean's interval is open, medians are compared, and the table says so."
)
_MAIN_FINDINGS = (
    "Our numbers are means over seeds, at this scale. Beside an untestable verdict they describe "
    "our set-up, and are no evidence about the paper's."
)


def _claims(experiment: Experiment, verdicts: pd.DataFrame) -> pd.DataFrame | None:
    own = verdicts[verdicts["experiment"] == experiment.id]
    if own.empty:
        return None
    table = own[["verdict", "claim", "premises", "reason"]]
    notes = [claim.note for claim in experiment.claims]
    return table.assign(reading=notes) if any(notes) else table


def site(
    experiments: Sequence[Experiment],
    tables: Mapping[str, pd.DataFrame],
    verdicts: pd.DataFrame,
    headlines: pd.DataFrame,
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
        if len(headlines):
            yield Section("The papers' main findings", _MAIN_FINDINGS, table=headlines)
        yield Section("Verdicts", _HOW_JUDGED, table=verdicts.drop(columns="premises"))
        for each in experiments:
            if each.id in tables:
                caption = f"{each.caption} {each.deviations}"
                yield Section(
                    f"{each.id}: {each.title}",
                    caption,
                    draw(each),
                    _claims(each, verdicts),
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
