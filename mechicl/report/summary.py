"""A summary of tests as people read it: a row for each test, and a column for each predictor."""

import pandas as pd

from mechicl.evaluation import Results
from mechicl.evaluation.language import NON_NUMBERS
from mechicl.evaluation.scoring import ERROR
from mechicl.evaluation.tables import ROUNDING
from mechicl.report.headings import heading
from mechicl.table_text import cell_text

# A few prompts carry the mean if the worst hundredth of them hold this share of the error.
_CARRIED = 0.25
# A terminal's table of more tests than this is sorted.
_SHORT = 12
_TEST, _MEASURE = ["suite", "test"], "measure"


def is_unsettled(summary: pd.DataFrame) -> pd.Series:
    """Where a few prompts carry the mean, or may. Errors of rounding alone never count."""
    is_carried = (summary["worst_share"] > _CARRIED) | (summary["high"] > 1.5 * summary["error"])
    return is_carried & (summary["relative"] > ROUNDING)


def measures_of(results: Results) -> dict[str, str]:
    """The error's column and those of the task's further measures, each with its heading."""
    summary, task = results.summary, results.task
    further = [name for name in summary if f"{name}_low" in summary and name != "median"]
    divided = "" if task.error_scale == 1 else f" / {task.error_scale:.4g}"
    return {ERROR: task.objective.name + divided} | {name: heading(name) for name in further}


def side_by_side(summary: pd.DataFrame, measure: str = ERROR) -> pd.DataFrame:
    """One measure. The error has its median by a doubtful mean, and its spread over seeds."""
    summary = summary.assign(predictor=summary["predictor"].map(_own_column))
    wide = summary.pivot_table(measure, _TEST, "predictor", sort=False, dropna=False)
    tests = pd.MultiIndex.from_frame(summary[_TEST].drop_duplicates())
    wide = wide.reindex(index=tests, columns=summary["predictor"].unique())
    if measure == ERROR:
        _add_doubts(wide, summary)
    wide = wide.reset_index().rename_axis(columns=None)
    untrained = summary.groupby(_TEST, sort=False)["untrained"].any().to_numpy()
    wide.loc[untrained, "test"] += " (untrained)"
    return wide


def _own_column(name: str) -> str:
    """A run may well be named "test", as one of the table's other columns is."""
    return f"{name} (predictor)" if name in (*_TEST, _MEASURE) else name


def _add_doubts(wide: pd.DataFrame, summary: pd.DataFrame) -> None:
    for row in summary[is_unsettled(summary)].itertuples():
        wide[row.predictor] = wide[row.predictor].astype(object)
        both = f"{cell_text(row.error)} (median {cell_text(row.median)})"
        wide.loc[(row.suite, row.test), row.predictor] = both
    if NON_NUMBERS in summary:
        for name, rows in summary.groupby("predictor", sort=False):
            if rows[NON_NUMBERS].any():
                shares = rows.set_index(_TEST)[NON_NUMBERS]
                wide[f"not numbers from {name}"] = shares.map(lambda share: f"{100 * share:.3g}%")
    if "seeds" in summary:
        for _, rows in summary[summary["seeds"] > 1].groupby([*_TEST, "seed_mean"], sort=False):
            first = rows.iloc[0]
            spread = f"{cell_text(first['seed_mean'])} ± {cell_text(first['seed_std'])}"
            wide.loc[(first["suite"], first["test"]), f"seeds of {first['predictor']}"] = spread


def for_terminal(results: Results) -> tuple[pd.DataFrame, str]:
    """All measures in one table, and a note on its order if it is long enough to be sorted."""
    summary, measures, note = results.summary, measures_of(results), ""
    tables = {words: side_by_side(summary, name) for name, words in measures.items()}
    first = summary[summary["predictor"] == summary["predictor"].iloc[0]]
    if len(first) > _SHORT and not results.protocols:
        # The first test is the yardstick for the rest, so it keeps its place.
        shares = first["relative"].reset_index(drop=True)
        order = [0, *shares[1:].sort_values(ascending=False, kind="stable").index]
        tables = {words: table.iloc[order] for words, table in tables.items()}
        note = (
            f"After the first, tests are sorted by the error of {first['predictor'].iloc[0]} as a "
            f"share of that of {results.task.objective.trivial_name}, the worst first."
        )
    if len(tables) == 1:
        return tables[measures[ERROR]], note
    return pd.concat(tables, names=[_MEASURE]).reset_index(level=0), note
