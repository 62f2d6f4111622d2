"""mechicl's own experiments: the projection, the boundary, and what the recipe changes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechicl import probes
from mechicl.experiments.claims import Claim, Span, Verdict, all_of, below, given, similar, span
from mechicl.experiments.experiment import Bench, Experiment, over_seeds
from mechicl.experiments.naim import tables as naim_tables
from mechicl.experiments.scales import Scale
from mechicl.model import Transformer
from mechicl.probes.boundaries import NO_BOUNDARY
from mechicl.report import curves, dots
from mechicl.store import PRESETS
from mechicl.training import RunSpec

_VARIANTS: dict[str, dict[str, object]] = {
    "no final LayerNorm": {"model.final_norm": False},
    "signed averaging": {"model.attention": "signed-averaging"},
    "linear attention": {"model.attention": "linear"},
    "normalised labels": {"model.normalise_labels": True},
}
_WIDE = "coefficients x 10"


def _three_seeds(scale: Scale) -> dict[str, list[RunSpec]]:
    return {"3L4AH": scale.lines(seeds=3)}


def _agreement(bench: Bench) -> pd.DataFrame:
    table = bench.each(partial(probes.projection_agreement, prompts=bench.scale.pick(32, 128, 256)))
    # The fitted settings differ between seeds, and the claims are about the kind of rival.
    return table.assign(
        rival=table["candidate"].str.extract(r"^([^:,]+)")[0].str.replace(" (", " by ", regex=False)
    )


def _gap(table: pd.DataFrame, rival: str) -> Span:
    return span(table, "gap", test=_WIDE, rival=rival)


def _architectures(scale: Scale) -> dict[str, list[RunSpec]]:
    usual = {
        "standard": scale.lines(seeds=3),
        "trained on U(-5, 5)": naim_tables.model(scale, (3, 4, 64), "U"),
    }
    return usual | {name: scale.lines(settings=changes) for name, changes in _VARIANTS.items()}


def _draw_bounds(table: pd.DataFrame) -> list[go.Figure]:
    named = table.assign(low=table["B_low"], high=table["B_high"])
    named["model"] += np.where(table["B"].isna(), " (none found)", "")
    return dots(over_seeds(named, "model", "side"), "model", "B", "side")


def _unbounded(table: pd.DataFrame, name: str) -> Verdict:
    verdicts = {NO_BOUNDARY: Verdict.HOLDS, "boundary": Verdict.FAILS}
    return all_of(
        verdicts.get(v, Verdict.INCONCLUSIVE) for v in table["verdict"][table["model"] == name]
    )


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
    rows = naim_tables.by_sigma(bench)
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
        "projection",
        "The projection to neighbour sequences, against its rivals",
        _agreement,
        lambda t: dots(over_seeds(t, "test", "rival"), "rival", "gap", facet="test", log=True),
        _three_seeds,
        [
            Claim(
                "At σ = 10, the model is closer to the projection than to least squares.",
                lambda t: below(_gap(t, "projection by functions"), _gap(t, "least-squares")),
            ),
            Claim(
                "It is closer to the projection than to clipped least squares.",
                lambda t: below(
                    _gap(t, "projection by functions"), _gap(t, "clipped-least-squares")
                ),
            ),
        ],
        "How far each rival is from the model, where the projection and least squares disagree.",
    ),
    Experiment(
        "projection-distance",
        "Error against the distance to training sequences",
        lambda bench: bench.each(
            partial(probes.nearest_sequences, prompts=bench.scale.pick(50, 256, 1024))
        ),
        lambda t: dots(t.astype({"seed": str}), "test", "correlation", "seed"),
        _three_seeds,
        [
            Claim(
                "Error follows the distance, once the labels' size is accounted for.",
                lambda t: all_of(
                    below(0, span(t, "correlation", test=test)) for test in t["test"].unique()
                ),
            ),
            Claim(
                "It follows it more than the distance to sequences that training never used.",
                lambda t: all_of(
                    below(0, span(t, "excess", test=test)) for test in t["test"].unique()
                ),
            ),
        ],
        "The partial rank correlation for each seed.",
    ),
    Experiment(
        "projection-hole",
        "Coefficients held out of training",
        lambda bench: bench.each(partial(probes.hole, prompts=bench.scale.prompts)),
        lambda t: curves(over_seeds(t, "radius"), "radius", "pull"),
        lambda s: {"with a hole": s.lines(settings={"task": PRESETS["lines-hole"].task}, seeds=3)},
        [
            Claim(
                "Lines inside the hole are pulled over half way to its edge.",
                lambda t: below(0.5, span(t, "excess", radius=0.5)),
            )
        ],
        "The pull towards the edge, against the distance from the hole's "
        "centre as a share of its radius.",
    ),
    Experiment(
        "boundary",
        "Boundary values by architecture",
        lambda bench: bench.each(partial(probes.boundary, prompts=bench.scale.pick(4, 64, 256))),
        _draw_bounds,
        _architectures,
        [
            Claim(
                "After training on U(-5, 5), B is about 30.",
                lambda t: similar(span(t, "B", model="trained on U(-5, 5)"), Span(30, 30)),
            ),
            *(
                Claim(f"With {name}, there is no boundary.", partial(_unbounded, name=name))
                for name in _VARIANTS
            ),
        ],
        "The largest median prediction on each side. A model without a "
        "boundary is not thereby accurate.",
    ),
    Experiment(
        "boundary-errors",
        "The same architectures on Naim et al.'s Table 2",
        naim_tables.by_sigma,
        naim_tables.draw,
        _architectures,
        [
            Claim(
                "With normalised labels, the error at σ = 10 is under 1.",
                lambda t: below(span(t, model="normalised labels", sigma=10), 1),
            )
        ],
        "Squared error from the third point on, against σ.",
    ),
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
