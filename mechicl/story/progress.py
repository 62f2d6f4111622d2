"""How a run went: its loss, and the reference predictors that it passed on the way."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from mechicl.evaluation import Results
from mechicl.evaluation.estimates import mean_of
from mechicl.evaluation.intervals import POSITIVE
from mechicl.evaluation.predictors import estimator
from mechicl.evaluation.scoring import KL, predictions
from mechicl.hooks import measurement
from mechicl.model import Model
from mechicl.probes.snapshots import on_snapshots
from mechicl.probes.wording import listed
from mechicl.report import Section, add_level, curves
from mechicl.store import Run
from mechicl.story.answers import Answer, no_answer
from mechicl.story.sizes import fewer_if_long
from mechicl.table_text import cell_text
from mechicl.tasks import Prompts, Table, Task, divergence
from mechicl.tasks.shifts import IN_DISTRIBUTION, later_half
from mechicl.training.watch import watched_prompts

_PROMPTS = 64
# The share of its whole fall that the error has made when a run is said to have levelled off.
_MOST = 0.9
# Under this fall in relative error, there is nothing to date.
_LEAST_FALL = 0.05
# The median reaches one row further each way for this many rows of the log.
_ROWS_A_WINDOW = 12


def loss_curve(run: Run, step: int, results: Results) -> Answer:
    """The log up to `step`. `results` give the references' levels, on the training task."""
    task, rows = run.spec.task, [row for row in run.metric_rows() if row["step"] <= step]
    if not rows:
        return no_answer("The run has no log of its training up to this step.")
    log = pd.DataFrame(rows)
    # Runs and tasks differ in what they log. The loss hides what these show.
    further = [name for name in (KL, "accuracy") if name in log] or ["late_error"]
    headings = {"loss": f"training loss ({task.objective.name})"}
    figures = {
        name: curves(log, "step", name, log_x=True, log_y=name != "accuracy", headings=headings)[0]
        for name in ("loss", *further)
    }
    caption = "The loss is on fresh training prompts, averaged since the point before."
    if isinstance(task, Table):
        caption = "The loss is on the training rows, averaged since the point before."
    elif task.milestones():
        caption += " It levels off above 0, since the next symbol is partly random."
    elif task.objective.scores_all:
        caption += " It levels off above 0, since the first labels cannot be predicted."
    if log["points"].nunique() > 1 or log["dim"].nunique() > 1:
        caption += " A curriculum made the task harder as it went, which can raise the loss."
    if "late_error" not in further:
        caption += " The other curves are measured on the same few prompts at every step."
    if task.milestones():
        caption += " Dotted lines are the levels of reference predictors."
        _add_levels(figures, task, results)
    sentences, facts = _fall(log, task.objective.trivial_name)
    if facts and isinstance(task, Table):
        sentences.append("That is on the training rows, which a model can memorise.")
    if facts:
        caption += f" Progress is the error's fall from that of {task.objective.trivial_name}."
    return Answer(
        sentences, [Section("Training", caption, list(figures.values()), findings=sentences)], facts
    )


def _add_levels(figures: Mapping[str, go.Figure], task: Task, results: Results) -> None:
    fresh = results.by_length[results.by_length["suite"] == IN_DISTRIBUTION]
    for name in task.milestones():
        add_level(figures["loss"], fresh.loc[fresh["predictor"] == name, "error"].mean(), name)
    if KL in figures and (truth := task.truth(watched := watched_prompts(task))) is not None:
        for name, predicted in _references(task, watched).items():
            add_level(figures[KL], float(_late_divergence(truth, predicted).mean()), name)


def _references(task: Task, prompts: Prompts) -> dict[str, Tensor]:
    return {
        name: predictions(name, estimator(name, task), prompts, task.objective)
        for name in task.milestones()
    }


def _late_divergence(reference: Tensor, predicted: Tensor) -> Float[Tensor, " prompt"]:
    return divergence(reference, predicted)[:, later_half(predicted.shape[1])].mean(1)


def _without_noise(errors: pd.Series) -> pd.Series:
    """A running median, which keeps a steady fall as it is. One bad batch must not date it."""
    window = len(errors) // _ROWS_A_WINDOW * 2 + 1
    return errors.rolling(window, center=True).median().ffill().fillna(errors)


def _fall(log: pd.DataFrame, trivial_name: str) -> tuple[list[str], dict[str, int]]:
    errors = _without_noise(log.set_index("step")["late_error"])
    fall = 1 - errors.iloc[-1]
    if not fall > _LEAST_FALL:
        last = f"Up to step {errors.index[-1]:,}, the last in the log,"
        return [f"{last} the error had barely fallen below that of {trivial_name}, if at all."], {}
    # A curriculum can raise the error again, so a level counts once the error stays under it.
    worst_from_here = errors[::-1].cummax()[::-1]
    half, most = ((worst_from_here <= 1 - share * fall).idxmax() for share in (0.5, _MOST))
    sentence = (
        f"In {errors.index[-1]:,} steps of training, it had made half of its progress by step "
        f"{half:,}, and {_MOST:.0%} by step {most:,}."
    )
    return [sentence], {f"step by which it made {_MOST:.0%} of its progress": int(most)}


def stages(model: Model, order: Sequence[str], seed: int = 0) -> Answer:
    """The KL from each of the task's milestones to each snapshot, which shows the stages.

    `order` is that of the page's other figures, so that each reference keeps its colour.
    """
    task = model.task
    prompts = task.prompts(fewer_if_long(task, _PROMPTS), seed)
    references = _references(task, prompts)

    @measurement
    def distances(snapshot: Model) -> pd.DataFrame:
        own = predictions(snapshot.name, snapshot, prompts, task.objective)
        gaps = (_late_divergence(each, own) for each in references.values())
        rows = [mean_of(gap).columns("distance", within=POSITIVE) for gap in gaps]
        return pd.DataFrame(rows).astype(float).assign(reference=list(references))

    table = on_snapshots(distances, model)
    nearest = table.sort_values("distance").drop_duplicates("step").sort_values("step")
    spans, closeness = [], []
    for name, group in groupby(nearest.itertuples(), key=lambda row: row.reference):
        rows = list(group)
        start, end, least = rows[0].step, rows[-1].step, min(row.distance for row in rows)
        when = f"at step {start:,}" if start == end else f"from step {start:,} to {end:,}"
        spans.append(f"{name} {when}")
        closeness.append(f"{cell_text(least)} for {name}")
    sentence = f"Of the reference predictors, it was most like {', then '.join(spans)}."
    findings = [sentence, f"The least KL in each stage was {listed(closeness)}."]
    caption = (
        "The KL from each reference's predictions to the model's, over the later half of "
        f"{len(prompts.xs)} prompts, at each snapshot after step 0. A curve that dips and then "
        "rises is a stage: the model predicted like that reference for a while, and then left it."
    )
    headings = {"distance": "KL from the reference to the model"}
    shown = table[table["step"] > 0]
    figures = curves(
        shown,
        "step",
        "distance",
        "reference",
        log_x=True,
        log_y=True,
        headings=headings,
        order=order,
    )
    return Answer([sentence], [Section("Stages", caption, figures, findings=findings)])
