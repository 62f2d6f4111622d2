"""An experiment of your own: mechicl reproduce examples/own_experiment.py"""

from mechicl.experiments import Claim, Experiment, below, learnt, over_seeds, span
from mechicl.report import curves

EXPERIMENTS = [
    Experiment(
        "depth",
        "Does depth help with wider coefficients?",
        runs=lambda scale: {f"{n} layers": scale.lines(layers=n, seeds=3) for n in (2, 4)},
        study=lambda bench: bench.each(lambda model: bench.by_length(model, ["coefficients x 3"])),
        view=lambda table: curves(over_seeds(table, "model", "k"), "k", "error", "model"),
        claims=[
            Claim(
                "Four layers do better than two.",
                lambda t: below(
                    span(t, "late", model="4 layers"), span(t, "late", model="2 layers")
                ),
                premises=[learnt()],
            )
        ],
        caption="Error against the number of examples, with coefficients three times as wide.",
    )
]
