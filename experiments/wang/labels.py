"""Wang et al.'s models whose labels are words: retrieval, and what is built on it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import plotly.graph_objects as go

from mechicl.evaluation import Test
from mechicl.experiments.by_length import BY_LENGTH, draw, late, on_tests
from mechicl.experiments.claims import (
    SIMILAR,
    SOLVED,
    UNSOLVED,
    Claim,
    Span,
    all_of,
    below,
    once_learnt,
    span,
)
from mechicl.experiments.experiment import Bench, Experiment
from mechicl.experiments.scales import Scale
from mechicl.probes import prefix_matching
from mechicl.report import heatmaps
from mechicl.tasks import Quadratic
from mechicl.training import RunSpec

_SMALL_BINS = (
    "On a laptop: 4 layers of width 64, 3 dimensions, 41 points and one seed. Bins "
    "follow the paper's formula, not its code's."
)
_SMALL_RETRIEVAL = (
    "On a laptop: 2 layers of width 64, and 24 points. The two "
    "narrowest ranges are not the paper's."
)


def _by_range(
    scale: Scale, preset: str, low: int, highs: Sequence[int], seeds: int = 1
) -> dict[str, list[RunSpec]]:
    return {
        f"{low}..{high}": scale.wang(preset, {"task.labels.shift": (low, high)}, seeds)
        for high in highs
    }


def _on_ranges(bench: Bench, ranges: Sequence[tuple[int, int]], **changes: object) -> pd.DataFrame:
    task = bench.task.replace(**changes)
    tests = [
        Test(f"{low}..{high}", task.replace(labels=task.labels.replace(shift=(low, high))))
        for low, high in ranges
    ]
    return on_tests(bench, tests)


def _matching_heads(table: pd.DataFrame, model: str) -> Span:
    counts = (
        table[table["model"] == model].groupby("seed")["score"].apply(lambda s: (s > 0.5).sum())
    )
    return Span(counts.min(), counts.max())


def _draw_heads(table: pd.DataFrame) -> list[go.Figure]:
    return heatmaps(table[table["seed"] == 0], "head", "layer", "score", "model", (0, 1))


_RETRIEVAL = partial(_by_range, preset="retrieval", low=50, highs=(55, 70, 150, 250, 450), seeds=3)
_BINS = partial(_by_range, preset="linear-retrieval", low=100, highs=(200, 1000, 2000))
_BIN_TESTS = ((100, 200), (500, 600), (3000, 3100))
_FIG_4 = Experiment(
    "wang-fig-4",
    "Linear regression, then retrieval, with unseen labels",
    partial(_on_ranges, ranges=_BIN_TESTS),
    draw,
    _BINS,
    [
        Claim(
            "Training on more labels helps with unseen ones.",
            lambda t: below(late(t, "100..2000", "3000..3100"), late(t, "100..200", "3000..3100")),
        ),
        Claim(
            "Only the widest range copes with unseen labels (error under 0.5).",
            lambda t: all_of(
                [below(late(t, "100..2000", "3000..3100"), UNSOLVED)]
                + [below(UNSOLVED, late(t, m, "3000..3100")) for m in ("100..200", "100..1000")]
            ),
        ),
    ],
    BY_LENGTH,
    pd.DataFrame(
        {
            "trained on": ["100..200", "100..1000", "100..2000"],
            "error on 3000..3100": [0.89, 0.63, 0.11],
        }
    ),
    _SMALL_BINS,
)


EXPERIMENTS = [
    Experiment(
        "wang-fig-3",
        "Retrieval with unseen labels",
        partial(_on_ranges, ranges=((50, 150), (10, 20), (500, 600))),
        partial(draw, log_y=True),
        _RETRIEVAL,
        [
            Claim(
                "All three of the paper's models retrieve seen labels.",
                lambda t: all_of(
                    below(late(t, f"50..{n}", "50..150"), SOLVED) for n in (150, 250, 450)
                ),
            ),
            Claim(
                "Training on more labels helps with unseen ones.",
                lambda t: below(late(t, "50..450", "500..600"), late(t, "50..150", "500..600")),
            ),
            Claim(
                "Training on 50..150 does not carry over to unseen labels.",
                once_learnt(lambda t: below(UNSOLVED, late(t, "50..150", "500..600"))),
            ),
        ],
        BY_LENGTH,
        pd.DataFrame(
            {
                "trained on": ["50..150", "50..250", "50..450"],
                "error on 500..600": [0.99, 0.44, 0.010],
            }
        ),
        _SMALL_RETRIEVAL,
    ),
    _FIG_4,
    replace(
        _FIG_4,
        id="wang-fig-5",
        title="The same models, on bins of a quadratic function",
        study=partial(_on_ranges, ranges=_BIN_TESTS, function=Quadratic()),
        claims=[
            Claim(
                "Every model fails, even on seen labels.",
                once_learnt(
                    lambda t: all_of(
                        below(UNSOLVED, late(t, m, "100..200")) for m in t["model"].unique()
                    )
                ),
            ),
            Claim(
                "The widest range does not do clearly better on unseen labels.",
                once_learnt(
                    lambda t: below(
                        late(t, "100..200", "3000..3100"),
                        late(t, "100..2000", "3000..3100").times(SIMILAR),
                    )
                ),
            ),
        ],
        published=pd.DataFrame(
            {"trained on": ["100..200", "100..1000", "100..2000"], "error, roughly": [1, 0.9, 0.9]}
        ),
    ),
    Experiment(
        "wang-fig-10",
        "Prefix matching in the retrieval models",
        lambda bench: bench.each(partial(prefix_matching, prompts=bench.scale.pick(8, 100, 100))),
        _draw_heads,
        _RETRIEVAL,
        [
            Claim(
                "The widest range gives more heads with a score over 0.5.",
                lambda t: below(_matching_heads(t, "50..150"), _matching_heads(t, "50..450")),
            )
        ],
        "Each head's prefix-matching score, for the first seed.",
        deviations=f"Scores are taken on each model's own task. {_SMALL_RETRIEVAL}",
    ),
    Experiment(
        "wang-fig-11",
        "Word classification, when it is the training task",
        partial(on_tests, tests=["in-distribution"]),
        draw,
        lambda s: {
            "trained on it": s.wang(
                "linear-retrieval", {"task": "word-classification", "task.dim": s.pick(3, 3, 20)}
            )
        },
        [
            Claim(
                "A model trained on the task solves it (error under 0.25).",
                lambda t: below(span(t, "late"), SOLVED),
            )
        ],
        BY_LENGTH,
        deviations="On a laptop: 4 layers of width 64, 3 dimensions, 41 points and one seed.",
    ),
]
