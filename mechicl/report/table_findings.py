"""What results on a table of data need said: a model can learn such a task by heart."""

from collections.abc import Iterator

import pandas as pd

from mechicl.evaluation import Results
from mechicl.evaluation.predictors import task_of
from mechicl.table_text import cell_text
from mechicl.tasks import Table
from mechicl.tasks.shifts import IN_DISTRIBUTION
from mechicl.tasks.table import TRAINING_ROWS

# A model seems to have memorised if its error on the training rows is under this share of that
# on the test rows, unless that too is next to nothing beside the error of predicting the mean.
_MEMORISED, _NEGLIGIBLE = 0.5, 0.01


def table_findings(results: Results) -> Iterator[str]:
    """Sentences on a table, and on how each model trained on it does. Other tasks have none."""
    task = results.task
    if not isinstance(task, Table) or task.tested_on != "test":
        return
    rows = task.rows()
    yield (
        f"{task.target} is predicted from {', '.join(task.inputs)}. On the {len(rows.test):,} test "
        f"rows, predicting its mean has an error of {rows.test[:, -1].square().mean():.2f}."
    )
    for name, predictor in results.predictors.items():
        trained = task_of(predictor)
        if not (isinstance(trained, Table) and trained.contents == task.contents):
            continue
        tested, seen = (_rows(results.summary, name, s) for s in (IN_DISTRIBUTION, TRAINING_ROWS))
        if len(tested) and len(seen) and _has_memorised(seen.iloc[0], tested.iloc[0]):
            yield (
                f"{name} seems to have memorised its {len(rows.training):,} training rows: its "
                f"error is {cell_text(seen['error'].iloc[0])} on those, and "
                f"{cell_text(tested['error'].iloc[0])} on the test rows. An earlier snapshot may "
                "do better."
            )
        if len(tested) and task.points > 1:
            alone = _rows(results.by_length, name, IN_DISTRIBUTION).iloc[0]
            if not alone["untrained"]:
                yield _use_of_context(name, alone, tested.iloc[0])


def _rows(table: pd.DataFrame, name: str, suite: str) -> pd.DataFrame:
    return table[(table["predictor"] == name) & (table["suite"] == suite)]


def _has_memorised(seen: pd.Series, tested: pd.Series) -> bool:
    return _is_under(seen, tested, _MEMORISED) and tested["relative"] > _NEGLIGIBLE


def _is_under(row: pd.Series, other: pd.Series, share: float = 1.0) -> bool:
    """A nearly exact model's mean often has an open interval, and then the medians must agree."""
    medians_agree = row["median_high"] < share * other["median_low"]
    return row["error" if medians_agree else "high"] < share * other["low"]


def _use_of_context(name: str, alone: pd.Series, later: pd.Series) -> str:
    gains = "gains" if _is_under(later, alone) else "shows no clear gain"
    return (
        f"{name} {gains} from its context: its error is {cell_text(alone['error'])} with no "
        f"examples, and {cell_text(later['error'])} with {later['k_from']} or more."
    )
