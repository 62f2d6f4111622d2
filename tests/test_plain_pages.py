"""Pages as a newcomer meets them: plain answers, and names of any kind."""

import pandas as pd
import pytest
from browsing import open_file
from playwright.sync_api import expect

import mechicl
from mechicl import probes
from mechicl.estimators import LeastSquares
from mechicl.model.one_step import gradient_step_model
from mechicl.report import Page, Section, curves, figure_table, heatmaps
from mechicl.report.figures.look import BREAK
from mechicl.report.glossary import terms_in
from mechicl.report.page import slug
from mechicl.report.results import results_page
from mechicl.report.standing import standing_of
from mechicl.report.summary import for_terminal
from mechicl.story import mechanisms
from mechicl.story.progress import _fall
from mechicl.table_text import to_csv
from mechicl.tasks import Markov, named_task

LINES = named_task("lines", points=13)
ONE_STEP = mechicl.make_spec("one-step").task


class FirstThree:
    """Exact on lines, as least squares is, but from its first examples alone."""

    name, task = "planted", LINES

    def predict(self, xs, ys):
        exact = LeastSquares(intercept=True)
        predicted = exact.predict(xs, ys)
        for point in range(4, xs.shape[1]):
            kept = [0, 1, 2, point]
            predicted[:, point] = exact.predict(xs[:, kept], ys[:, kept])[:, -1]
        return predicted


def test_equal_predictions_are_named_though_the_sensitivity_differs():
    first, *_ = probes.probe("algorithm", FirstThree(), prompts=16, companions=False).findings
    assert "its predictions are nearest to those of least-squares" in first
    assert "depends on its context in another way" in first


def test_a_gradient_step_is_tied_with_nothing_else():
    model = gradient_step_model(ONE_STEP, 6)
    (sentence,) = mechanisms.nearest_algorithm(model, 0).sentences
    assert "nearest to those of averaging:rate=6. " in sentence and "move alike" in sentence


@pytest.mark.parametrize(
    ("rate", "verdict"), [(5.2, "at its limit"), (2.5, "partly"), (0.5, "not learnt")]
)
def test_one_linear_layer_is_judged_against_the_best_step(rate, verdict):
    model = {"layer": gradient_step_model(ONE_STEP, rate)}
    results = mechicl.measure(model, "in-distribution", prompts=256, with_baselines=True)
    standing = standing_of(results, "layer")
    assert standing.verdict == verdict and "one step of gradient descent" in standing.evidence


def test_predictors_may_be_named_like_the_columns_of_the_summary():
    named = {"test": "uniform", "suite": "unigram", "measure": "bigram"}
    results = mechicl.measure(named, "in-distribution", task=Markov(points=8), prompts=8)
    table, _ = for_terminal(results)
    errors = table.iloc[0][[f"{name} (predictor)" for name in named]]
    assert errors.map(str).iloc[0].startswith("1.09")  # ln 3
    assert "test (predictor)" in results_page(results).html()


def test_a_page_s_foot_uses_the_names_that_were_given():
    results = mechicl.measure({"mine": "lines"}, "in-distribution", prompts=8)
    assert results_page(results).footer["mine"]["model"] == "lines"


def test_a_long_name_is_wrapped_in_a_figure_and_whole_in_its_data():
    name = "<b>été & $x$ " + "sweeps/" * 12 + "seed-1"
    table = pd.DataFrame({"k": [1, 2], "error": [1.0, 0.5], "run": name})
    (figure,) = curves(table, "k", "error", "run", facet="run")
    for label in (figure.data[0].name, figure.layout.title.text):
        assert label.count(BREAK) == 2 and "<b>" not in label and "$" not in label
    assert figure_table(figure).iloc[0, 0] == name


def test_a_grid_has_room_for_long_names():
    name = "sweeps/" * 24
    table = pd.DataFrame({"run": [name, "b"], "test": name, "score": [1.0, 0.5]})
    (figure,) = heatmaps(table, "test", "run", "score")
    assert figure.layout.meta["min_width"] < 500 and figure.layout.height > 600
    assert figure_table(figure).to_numpy().tolist() == [[name, name, 1.0], ["b", name, 0.5]]


def test_a_file_s_name_keeps_accented_letters():
    assert slug("L'été, σ = 1") == "l-ete-sigma-1"
    assert slug("実験/データ: Мой") == "実験-データ-мой"
    assert slug("実験" * 40) == "実験" * 8


def test_a_table_with_any_headings_is_inert_as_csv():
    table = pd.DataFrame([["=1", "@a", -1.5]], columns=[0, "+x", "+x"])
    assert to_csv(table) == "0,'+x,'+x\n'=1,'@a,-1.5\n"


def test_one_bad_batch_does_not_date_the_learning():
    errors = [1.0] * 9 + [0.2] * 39
    errors[35] = 0.5
    log = pd.DataFrame({"step": range(10, 490, 10), "late_error": errors})
    (sentence,), _ = _fall(log, "predicting 0")
    assert sentence.endswith("by step 100, and 90% by step 100.")


def test_a_run_named_b_is_not_defined_as_a_boundary_value():
    assert not terms_in("Run B has α = 1.")
    assert list(terms_in("B is 9.\nPast the boundary, α is 2.")) == ["B", "α"]


@pytest.mark.slow
def test_wide_tables_share_a_row_and_a_colour_bar_fits_a_phone(page, tmp_path):
    heads = pd.DataFrame({"head": range(8), "layer": 0, "score": 0.11})
    wide = pd.DataFrame({"model": ["12L8AH"]} | {f"σ = {n}": [n**2 * 1.01] for n in range(1, 11)})
    grid, tables = heatmaps(heads, "head", "layer", "score"), {"Ours": wide, "Theirs": wide}
    open_file(page, Page("Layout", [], [Section("Both", "", grid, tables=tables)]), tmp_path)
    assert len({table.bounding_box()["y"] for table in page.locator("table").all()}) == 1
    page.set_viewport_size({"width": 390, "height": 1400})
    for label in page.locator(".colorbar text").all():
        expect(label).to_be_in_viewport(ratio=1)
    assert page.locator(".colorbar text").count() > 2
