"""Whether Adam and the fast recipe learn the same thing, at the same error."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from mechicl import probes
from mechicl.experiments.claims import Claim, Verdict, all_of, below, given, similar, span
from mechicl.experiments.experiment import Bench, Experiment, over_seeds
from mechicl.experiments.naim import tables
from mechicl.experiments.scales import Scale
from mechicl.model import Transformer
from mechicl.report import dots
from mechicl.training import RunSpec


def _recipes(scale: Scale) -> dict[str, list[RunSpec]]:
    adam, fast = (replace(scale, recipe=name) for name in ("adam", "fast"))
    steps = scale.pick(2, 1400, 20_000)
    runs = {
        f"fast {share}": fast.lines(settings={"steps": max(1, int(share * steps))}, seeds=3)
        for share in (0.4, 0.6, 1)
    }
    return runs | {"adam": adam.lines(settings={"steps": 2 * steps}, seeds=3)}


def _compare_recipes(bench: Bench) -> pd.DataFrame:
    """Adam's runs, and the fast runs of whichever length comes closest to their error at σ = 1."""
    rows = tables.by_sigma(bench)
    levels = np.log(rows[rows["sigma"] == 1].groupby("model")["error"].mean())
    matched = (levels.drop("adam") - levels["adam"]).abs().idxmin()
    pair = replace(bench, models={"adam": bench.models["adam"], "fast": bench.models[matched]})
    rows = rows[rows["model"].isin(["adam", matched])].replace({"model": {matched: "fast"}})
    errors = rows.assign(
        measure="error rate at σ = " + rows["sigma"].astype(str),
        value=rows["error_rate"],
        low=rows["rate_low"],
        high=rows["rate_high"],
    )

    def inside(model: Transformer) -> pd.DataFrame:
        bound = probes.boundary(model, prompts=bench.scale.pick(4, 64, 64))[
            ["B", "B_low", "B_high"]
        ].mean()
        found = [("B", *bound)]
        for name in ("soft-prefix-matching", "previous-token"):
            scores = probes.probe(name, model, prompts=bench.scale.pick(8, 256, 256)).table
            found.append(
                (f"highest {name}", *scores.loc[scores["score"].idxmax(), ["score", "low", "high"]])
            )
        return pd.DataFrame(found, columns=["measure", "value", "low", "high"]).assign(
            steps=model.origin and model.origin.step
        )

    return pd.concat(
        [errors[["model", "seed", "measure", "value", "low", "high"]], pair.each(inside)]
    )


def _alike(table: pd.DataFrame, *measures: str) -> Verdict:
    return all_of(
        similar(*(span(table, "value", model=m, measure=name) for m in ("adam", "fast")))
        for name in measures
    )


def _at_equal_error(judge: Callable[[pd.DataFrame], Verdict]) -> Callable[[pd.DataFrame], Verdict]:
    """The recipes' mean errors at σ = 1 must be within a factor of 1.5."""

    def judged(table: pd.DataFrame) -> Verdict:
        errors = table[table["measure"] == "error rate at σ = 1"].groupby("model")["value"].mean()
        return given(below(errors.max() / errors.min(), 1.5), judge(table))

    return judged


EXPERIMENTS = [
    Experiment(
        "recipes",
        "Adam and the fast recipe, at about the same error",
        _compare_recipes,
        lambda t: dots(over_seeds(t, "measure", "model"), "measure", "value", "model", log=True),
        _recipes,
        [
            Claim(
                "The recipes give similar errors at σ = 5 and 10.",
                _at_equal_error(lambda t: _alike(t, "error rate at σ = 5", "error rate at σ = 10")),
            ),
            Claim("They give similar boundary values.", _at_equal_error(lambda t: _alike(t, "B"))),
            Claim(
                "They give similar highest head scores.",
                _at_equal_error(
                    lambda t: _alike(t, "highest soft-prefix-matching", "highest previous-token")
                ),
            ),
        ],
        "Each measure under the two recipes. The first row shows how "
        "well their errors were matched.",
    ),
]
