"""Wang et al.'s models of some function classes, tested on others."""

from functools import partial

import pandas as pd

from mechicl.experiments.by_length import BY_LENGTH, draw, late, on_tests
from mechicl.experiments.claims import (
    NEAR_ZERO,
    SIMILAR,
    SOLVED,
    Claim,
    Verdict,
    all_of,
    below,
    given,
    similar,
    span,
)
from mechicl.experiments.experiment import Experiment
from mechicl.tasks import Pool

CLASSES = ("linear", "quadratic", "relu-net")
UNSEEN_CLASSES = ("square-root", "cubic", "linear-quadratic", "sigmoid-net")
_SMALL = "On a laptop: 4 layers of width 64, 5 dimensions, 31 points and one seed."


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
