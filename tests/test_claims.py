"""Every claim on planted tables, and the rules by which claims are judged."""

import io
from math import inf, isnan, nan

import pandas as pd
import pytest
from planted_tables import PLANTED
from planting import edited, fact, grid, only, put, twins

from mechicl.experiments import (
    CATALOG,
    Claim,
    Experiment,
    Premise,
    Verdict,
    all_of,
    any_of,
    below,
    given,
    learnt,
    over_seeds,
    scale_named,
    similar,
    span,
)
from mechicl.experiments.site import site
from mechicl.experiments.spans import Span, mean
from mechicl.experiments.trends import outlasts_training, shorter
from mechicl.experiments.verdicts import judge, main_findings
from mechicl.table_text import to_csv

CLAIMS = [(name, index) for name, each in CATALOG.items() for index in range(len(each.claims))]
SPOILT_SET_UPS = [
    fact(training_error=0.9),
    fact(training_dim=5),
    fact(training_points=24),
    fact(model_weights=10**5),
]


def saved(table):
    return pd.read_csv(io.StringIO(to_csv(table, digits=5)))


def test_every_claim_has_planted_tables():
    planted = [(name, index) for name, (_, edits) in PLANTED.items() for index in range(len(edits))]
    assert sorted(planted) == sorted(CLAIMS)


@pytest.mark.parametrize(("name", "index"), CLAIMS)
def test_a_claim_holds_fails_or_is_untestable_as_planted(name, index):
    claim, (table, edits) = CATALOG[name].claims[index], PLANTED[name]
    refute, *spoilers = edits[index]
    holding, failing = saved(table), saved(refute(table))
    assert claim.rule(holding) == ("holds", "", False)
    assert claim.rule(failing) == ("fails", "", False)

    spoilt = [saved(spoil(table)) for spoil in spoilers]
    if "training_error" in table:
        assert claim.premises
        spoilt += [spoil(table) for spoil in SPOILT_SET_UPS]
        assert claim.rule(SPOILT_SET_UPS[0](refute(table))).verdict == "untestable"
    for premise in claim.premises:
        ruling = claim.rule(next(each for each in spoilt if premise.objection(each)))
        assert ruling.verdict == "untestable"
        assert premise.text in ruling.reason


def test_verdicts_need_their_intervals():
    table = pd.DataFrame(
        {"seed": [0, 1], "model": "a", "error": [1, 2], "low": [0.9, 1.8], "high": [1.1, 2.2]}
    )
    assert span(table, model="a") == (0.9, 2.2)
    assert [below(span(table), bar) for bar in (3, 2, 0.5)] == ["holds", "inconclusive", "fails"]
    assert [similar(Span(1, 1), Span(*s)) for s in [(0.9, 1.1), (1, 2), (2, 3)]] == [
        "holds",
        "inconclusive",
        "fails",
    ]
    assert all_of([Verdict.HOLDS, Verdict.INCONCLUSIVE]) == all_of([]) == "inconclusive"
    assert below(Span(float("nan"), float("nan")), 1) == "inconclusive"


def test_bounds_are_found_by_name():
    table = pd.DataFrame({"error": [0.1], "median": 0.01, "other": 0.02, "high": 0.3, "low": 0.05})
    assert span(table) == (0.05, 0.3)
    assert span(table, "other") == (0.02, 0.02)
    own = pd.DataFrame({"loss": [0.1], "low": 0.05, "high": 0.3, "training_error": 0.2})
    assert span(own, "loss") == (0.05, 0.3)


def test_a_missing_number_is_not_averaged_away():
    table = pd.DataFrame({"seed": [0, 0, 1], "B": [8, nan, 9], "B_low": [7, nan, 8]})
    assert all(map(isnan, span(table.assign(B_high=[9, nan, 10]), "B")))
    with pytest.raises(LookupError, match="seed"):
        span(table, "B", seed=[1, 2])


def heavy_tailed(**changes):
    """By their means `a` is the worse, and by their medians `b`."""
    columns = {"model": ["a", "b"], "seed": 0, "error": [5, 2], "low": [1, 1.5], "high": [inf, 3]}
    medians = {"median": [0.2, 1], "median_low": [0.1, 0.9], "median_high": [0.3, 1.1]}
    return saved(pd.DataFrame(columns | medians | changes))


A_IS_BETTER = Claim("", lambda t: below(span(t, model="a"), span(t, model="b")))


def test_an_open_mean_is_judged_by_medians_on_both_sides():
    assert span(heavy_tailed(), model="a") == (1, inf)
    ruling = A_IS_BETTER.rule(heavy_tailed())
    assert (ruling.verdict, ruling.by_median) == ("holds", True)
    # a's median is under b's mean, but over b's median.
    crossed = heavy_tailed(median=[1.3, 1], median_low=[1.2, 0.9], median_high=[1.4, 1.1])
    assert A_IS_BETTER.rule(crossed).verdict == "fails"


@pytest.mark.parametrize(
    ("table", "verdict"),
    [
        (heavy_tailed(low=[4, 1.5]), "fails"),
        (heavy_tailed(high=[9, 3]), "inconclusive"),
        (heavy_tailed().drop(columns=["median", "median_low", "median_high"]), "inconclusive"),
        (heavy_tailed(median=nan, median_low=nan, median_high=nan), "inconclusive"),
    ],
    ids=["open but settled", "wide but closed", "no medians", "empty medians"],
)
def test_medians_are_used_for_nothing_else(table, verdict):
    ruling = A_IS_BETTER.rule(table)
    assert (ruling.verdict, ruling.by_median) == (verdict, False)


def test_an_open_row_that_a_claim_does_not_read_changes_nothing():
    claim = Claim("", lambda t: below(span(t, model="b"), 2))
    assert claim.rule(heavy_tailed()).verdict == "inconclusive"


def test_a_band_covers_every_seed():
    table = pd.DataFrame({"k": 0, "late": [1, 3], "late_low": [0, 2], "late_high": [inf, 4]})
    assert over_seeds(table, "k").iloc[0].tolist() == [0, 2, 0, inf]


def test_a_premise_must_be_shown_to_hold():
    holds, fails, inconclusive, untestable = Verdict
    assert [given(premise, fails) for premise in Verdict] == [fails, *[untestable] * 3]
    assert [all_of([each, untestable]) for each in Verdict] == [
        untestable,
        fails,
        *[untestable] * 2,
    ]
    assert [any_of([each, fails]) for each in Verdict] == list(Verdict)
    unsure = Claim("", lambda _: holds, [Premise("the control works", lambda _: inconclusive)])
    assert unsure.rule(pd.DataFrame())[:2] == (untestable, "Premise not shown: the control works.")


def test_one_seed_that_did_not_learn_bars_a_claim_and_a_baseline_does_not():
    table = fact(only("baseline"), training_steps=nan, training_error=nan)(
        grid(model=["a", "baseline"])
    )
    assert not learnt().objection(table)
    assert "“a” has 0.8" in learnt().objection(fact("seed == 1", training_error=0.8)(table))


@pytest.mark.parametrize(
    ("paper_steps", "threshold", "is_met"),
    [(64_000, 13.9, False), (64_000, 14.1, True), (64_000, 9, True), (4000, 10.1, True)],
)
def test_a_trend_goes_on_by_the_same_amount_for_each_doubling(paper_steps, threshold, is_met):
    """From 8 at 1,000 steps to 10 at 4,000, and so 14 at 64,000."""
    table = edited(grid(model=twins("a")), put("B", 10), put("B", 8, only(shorter("a"))))
    premise = outlasts_training("a", "B", lambda t: mean(t, "B"), [threshold], paper_steps)
    assert (not premise.objection(table)) == is_met


def test_a_head_near_the_bar_may_count_or_not():
    (claim,), (table, _) = CATALOG["wang-fig-10"].claims, PLANTED["wang-fig-10"]
    borderline = put("score", 0.501, "model == '50..450' and layer == 1 and head > 0")
    assert claim.rule(borderline(table)).verdict == "inconclusive"


def test_the_page_opens_with_the_main_findings_and_gives_reasons():
    tables = {name: table for name, (table, _) in PLANTED.items()}
    tables["wang-fig-5"] = fact(training_dim=3)(tables["wang-fig-5"])
    tables["tails"] = heavy_tailed()
    experiments = [
        Experiment(name, each.title, each.study, lambda _: [], claims=each.claims)
        for name, each in CATALOG.items()
    ]
    experiments.append(Experiment("tails", "", None, lambda _: [], claims=[A_IS_BETTER]))
    scale, failures = scale_named("overnight"), {}
    verdicts = judge(experiments, tables, scale, failures)
    headlines = main_findings(experiments, tables, verdicts, failures)
    page = site(experiments, tables, verdicts, headlines, scale, failures)

    assert not failures
    assert verdicts["judged_by"].iloc[[0, -1]].tolist() == ["mean", "median"]
    assert [each.link for each in page.findings[:-1]] == headlines["experiment"].tolist()
    shown = headlines.set_index("experiment")[["ours", "theirs", "verdict"]]
    assert len(shown) == 6
    assert shown.loc["wang-fig-1"].tolist() == ["1.2 and 1", "1.21 and 1.03", "holds"]
    assert shown.loc["wang-fig-5", "verdict"] == "untestable"
    assert "with 7 dimensions and 101 points (here 3 and 101)" in page.html()
    assert "“6L4AH” and “1L4AH” learnt the training task" in page.html()
