"""Wang et al.'s experiments on models trained from scratch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import plotly.graph_objects as go

from mechicl.evaluation import Test
from mechicl.experiments.claims import (
    NEAR_ZERO,
    SIMILAR,
    SOLVED,
    UNSOLVED,
    Claim,
    Span,
    Verdict,
    all_of,
    below,
    given,
    once_learnt,
    similar,
    span,
)
from mechicl.experiments.experiment import Bench, Experiment, over_seeds
from mechicl.experiments.scales import Scale
from mechicl.probes import prefix_matching
from mechicl.report import curves, heatmaps
from mechicl.tasks import Pool, Quadratic
from mechicl.training import RunSpec

CLASSES = ("linear", "quadratic", "relu-net")
UNSEEN_CLASSES = ("square-root", "cubic", "linear-quadratic", "sigmoid-net")
BY_LENGTH = (
    "Normalised squared error against the number of examples. Claims "
    "use the later half of the prompt."
)
_SMALL = "On a laptop: 4 layers of width 64, 5 dimensions, 31 points and one seed."
_SMALL_BINS = (
    "On a laptop: 4 layers of width 64, 3 dimensions, 41 points and one seed. Bins "
    "follow the paper's formula, not its code's."
)
_SMALL_RETRIEVAL = (
    "On a laptop: 2 layers of width 64, and 24 points. The two "
    "narrowest ranges are not the paper's."
)


def draw(table: pd.DataFrame, log_y: bool = False) -> list[go.Figure]:
    return curves(
        over_seeds(table, "test", "model", "k"), "k", "error", "model", "test", log_y=log_y
    )


def late(table: pd.DataFrame, model: str, test: str) -> Span:
    return span(table, "late", model=model, test=test)


def on_tests(
    bench: Bench, tests: Sequence[str | Test], descent: Sequence[str] = ()
) -> pd.DataFrame:
    """The models, and gradient descent within the classes `descent`."""
    tables = [bench.each(lambda model: bench.by_length(model, tests))]
    for name in descent:
        fewer = bench.scale.pick(2, 512, 1280)
        fitted = f"gradient-descent:function={name}" + bench.scale.pick(",steps=2", "", "")
        tables.append(
            bench.by_length(fitted, tests, task=bench.task, prompts=fewer).assign(
                model=f"GD {name}", seed=0
            )
        )
    return pd.concat(tables).assign(dim=bench.task.dim)


def _peaks_at_dim(table: pd.DataFrame, model: str, test: str) -> Verdict:
    """Some length within a quarter of d lies above every length further than half of d from it."""
    dim = table["dim"].iloc[0]
    errors = {k: span(table, model=model, test=test, k=k) for k in table["k"].unique()}
    peak = max(error for k, error in errors.items() if abs(k - dim) <= dim / 4)
    return all_of(below(error, peak) for k, error in errors.items() if abs(k - dim) > dim / 2)


def _mixture_matches_the_best(table: pd.DataFrame, test: str) -> Verdict:
    return all_of(
        below(late(table, "mixture", test), late(table, name, test).times(SIMILAR))
        for name in CLASSES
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
        "wang-fig-1",
        "Models of one function class, tested on others, beside gradient descent",
        partial(on_tests, tests=CLASSES, descent=CLASSES),
        draw,
        lambda s: {name: s.wang(name) for name in CLASSES},
        [
            Claim(
                "On its own class, the linear and the quadratic model reach an error near 0.",
                lambda t: all_of(below(late(t, name, name), NEAR_ZERO) for name in CLASSES[:2]),
            ),
            *(
                Claim(
                    f"On other classes, the {name} model does about as well as "
                    "gradient descent within its own.",
                    partial(
                        lambda t, own: all_of(
                            similar(late(t, own, c), late(t, f"GD {own}", c))
                            for c in CLASSES
                            if c != own
                        ),
                        own=name,
                    ),
                )
                for name in CLASSES
            ),
            Claim(
                "The linear and the quadratic model's errors on each other's "
                "class peak near d examples.",
                lambda t: all_of(
                    [
                        _peaks_at_dim(t, "linear", "quadratic"),
                        _peaks_at_dim(t, "quadratic", "linear"),
                    ]
                ),
            ),
        ],
        BY_LENGTH,
        pd.DataFrame(
            [
                ("linear", "quadratic", 1.21, 1.03),
                ("linear", "relu-net", 0.56, 0.64),
                ("quadratic", "linear", 1.25, 1.23),
                ("quadratic", "relu-net", 0.87, 0.82),
                ("relu-net", "linear", 0.013, 0.034),
                ("relu-net", "quadratic", 0.57, 0.65),
            ],
            columns=["trained on", "tested on", "transformer", "gradient descent"],
        ),
        f"Gradient descent has the settings of the authors' code. {_SMALL}",
    ),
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
        "wang-fig-7",
        "A model of three classes, on four that it never saw",
        partial(on_tests, tests=UNSEEN_CLASSES, descent=["relu-net"]),
        partial(draw, log_y=True),
        lambda s: {name: s.wang(name) for name in (*CLASSES, "mixture")},
        [
            Claim(
                "The mixed model does about as well as the best single-class model.",
                lambda t: all_of(_mixture_matches_the_best(t, test) for test in UNSEEN_CLASSES),
            ),
            Claim(
                "The ReLU model is the best single-class model on all four.",
                lambda t: all_of(
                    below(late(t, "relu-net", test), late(t, m, test))
                    for test in UNSEEN_CLASSES
                    for m in CLASSES[:2]
                ),
            ),
        ],
        BY_LENGTH,
        deviations=(
            f"A batch mixes the classes, where the authors make one update for each. {_SMALL}"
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
    Experiment(
        "wang-fig-13",
        "Larger pools of linear functions, tested on other classes",
        partial(on_tests, tests=CLASSES),
        draw,
        lambda s: {
            f"pool of {size:,}": s.wang("linear", {"task.function": Pool(size=size)})
            for size in s.pick((10**3, 10**6), (10**3, 10**6), (10**3, 10**4, 10**5, 10**6))
        },
        [
            Claim(
                "A thousand times more functions do not clearly help on other classes.",
                lambda t: given(
                    below(late(t, "pool of 1,000,000", "linear"), SOLVED),
                    all_of(
                        below(
                            late(t, "pool of 1,000", c),
                            late(t, "pool of 1,000,000", c).times(SIMILAR),
                        )
                        for c in CLASSES[1:]
                    ),
                ),
            )
        ],
        BY_LENGTH,
        deviations=(
            "The pool is finite, where the authors' code redraws it at every step. "
            f"{_SMALL} It trains two of the four sizes."
        ),
    ),
]
