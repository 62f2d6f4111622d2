"""Does the error grow with the distance to the training sequences?"""

from collections.abc import Iterator

import pandas as pd
import torch
from torch import Tensor

from mechicl.errors import NotApplicable
from mechicl.evaluation.estimates import Estimate, mean_of
from mechicl.hooks import PROMPTS, measurement
from mechicl.predictor import Predictor
from mechicl.probes.behaviour.bank import (
    FACTORS,
    Distance,
    Projection,
    bank_size,
    run_of,
)
from mechicl.probes.behaviour.comparison import guess, late_points, regression_task
from mechicl.probes.behaviour.on_text import predictor_probe
from mechicl.probes.wording import Wording, with_interval
from mechicl.store import Run
from mechicl.store.stream import sequences_seen
from mechicl.table_text import cell_text as number
from mechicl.tasks.regression.suites import widenings

# Ranks lie within √3 deviations of their mean, so one prompt pulls their correlation by at most
# this over the number of prompts. No tail can be longer.
_PULL = 6.0


def _ranks(values: Tensor) -> Tensor:
    return torch.tensor(pd.Series(values.numpy()).rank(pct=True).to_numpy())


def _correlation(first: Tensor, second: Tensor) -> Estimate:
    terms = torch.stack([first, second, first * second, first**2, second**2], dim=1)
    a, b, ab, aa, bb = mean_of(terms).draws.unbind(1)
    return Estimate((ab - a * b) / ((aa - a**2) * (bb - b**2)).sqrt())


def nearest_findings(table: pd.DataFrame) -> Iterator[str]:
    for _, row in table.iterrows():
        verdict = "is" if row["excess_low"] > 0 else "is not"
        yield (
            f"On “{row['test']}”, given the labels' size, error and distance to the training "
            f"sequences correlate by {with_interval(row, 'correlation')}. That {verdict} "
            "clearly more than for sequences that training never used "
            f"({number(row['unseen_bank'])})."
        )


_WORDING = Wording(
    "Does the error grow with the distance to the training sequences?",
    "This is the rank correlation of a prompt's error with its distance to the nearest training "
    "sequence, once the size of its labels is allowed for. The control uses as many sequences that "
    "training never saw. Only the excess over it is a sign of memory.",
    {
        "test": "test",
        "correlation": "correlation",
        "unseen_bank": "control",
        "excess": "excess over the control",
    },
)


@predictor_probe(draw=None, findings=nearest_findings, wording=_WORDING)
@measurement
def nearest_sequences(
    subject: Predictor,
    *,
    run: Run | str | None = None,
    distance: Distance = "functions",
    bank: int | None = None,
    prompts: int = PROMPTS,
    seed: int = 0,
) -> pd.DataFrame:
    """Test whether the error grows with the distance to the nearest training sequence.

    Returns a row for each `test`. `correlation` is that of their ranks, once the labels' size and
    spread are regressed out. `unseen_bank` is the same for sequences that training never used, and
    only the `excess` over that is a sign of memory. `bank` is how many sequences are searched.
    `run` is the run that they come from, by default the subject's own.
    """
    source = run_of(subject, run)
    task = regression_task(subject, source.spec.task)
    if prompts < 50:
        raise NotApplicable("A partial correlation needs at least 50 prompts.")
    size, rows = bank_size(source, distance, bank), []
    if size > sequences_seen(source):
        raise NotApplicable(f"bank is over the {sequences_seen(source):,} sequences of training.")
    banks = [Projection(source, distance, size, unseen=unseen) for unseen in (False, True)]
    for test, each in widenings(task, FACTORS[:2]).items():
        drawn = each.prompts(prompts, seed)
        labels = drawn.ys[..., 0].double()
        error = _ranks(
            (guess(subject, drawn) - labels)[:, late_points(subject, task)].square().mean(1)
        )
        apart = [_ranks(bank.nearest(drawn.xs, drawn.ys)) for bank in banks]
        sizes = torch.stack(
            [_ranks(s) for s in (labels.norm(dim=1), labels.abs().amax(1), labels.std(1))], 1
        )
        controls = torch.cat([torch.ones_like(sizes[:, :1]), sizes, sizes**2, sizes**3], dim=1)
        both = torch.stack([error, *apart], dim=1)
        left = both - controls @ torch.linalg.lstsq(controls, both, driver="gelsd").solution
        seen, unseen = (_correlation(left[:, 0], left[:, index]) for index in (1, 2))
        correlation = seen.columns("correlation", within=(-_PULL, _PULL))
        excess = Estimate(seen.draws - unseen.draws)
        rows.append(
            {"test": test}
            | {key: min(max(value, -1.0), 1.0) for key, value in correlation.items()}
            | {"unseen_bank": float(unseen.draws[0])}
            | excess.columns("excess", "excess_", within=(-2 * _PULL, 2 * _PULL))
        )
    return pd.DataFrame(rows)
