import json
import re
import runpy
from pathlib import Path

import pytest
from conftest import tiny_flags

from mechicl import plugins
from mechicl.tasks import FunctionClass

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    monkeypatch.setattr(FunctionClass, "kinds", dict(FunctionClass.kinds))
    monkeypatch.setattr(plugins, "LOADED", {})


def test_a_users_class_trains_evaluates_and_is_not_needed_to_predict(cli, tmp_path):
    plugin = f"--plugin={EXAMPLES / 'sinusoids.py'}"
    train = ["train", "--set=task.function=sinusoid", *tiny_flags(), "--out=run", "--no-report"]
    cli(*train, plugin)
    assert "gradient-descent" in cli(
        "eval", "run", "gradient-descent:steps=2", "--suite=sorted", "--prompts=4", plugin
    )
    assert {
        row["target"] for row in json.loads(cli("probe", "linear-probes", "run", "--json", plugin))
    } == {"label", "a", "w"}
    (tmp_path / "a.csv").write_text("x,y\n1,2\n3,\n")
    predicted = cli("predict", "run", "a.csv", plugin)

    del FunctionClass.kinds["sinusoid"]
    assert cli("predict", "run", "a.csv") == predicted
    assert "--plugin" in cli("eval", "run", status=2)
    assert "--plugin" in cli("probe", "prefix-matching", "run", status=2)
    (tmp_path / "edited.py").write_text(
        (EXAMPLES / "sinusoids.py").read_text().replace("torch.sin", "torch.cos")
    )
    assert "code of its task has changed" in cli(*train, "--plugin=edited.py", status=2)


def test_own_predictor():
    table = runpy.run_path(EXAMPLES / "own_predictor.py")["table"].set_index(["predictor", "test"])
    # Two independent inputs differ by 2 in mean square, and the slope's is 1.
    assert table.loc[("LastLabel", "in distribution"), "error"] == pytest.approx(2, rel=0.15)


def test_tour():
    errors = runpy.run_path(EXAMPLES / "tour.py")["errors"].query("k == 23")["error"].tolist()
    assert errors[0] < 0.1 < 0.8 < errors[1]


def test_own_experiment_plan_and_sweep(cli, tmp_path):
    verdicts = cli("reproduce", EXAMPLES / "own_experiment.py", "--scale=smoke", "--workers=1")
    assert "Four layers" in verdicts
    table = tmp_path / "reproduction/smoke/tables/depth.csv"
    written = table.stat().st_mtime_ns
    assert cli("reproduce", EXAMPLES / "own_experiment.py", "--scale=smoke") == verdicts
    assert table.stat().st_mtime_ns == written
    assert "L1H0+L1H1+L1H2" in cli("ablate", "--plan", EXAMPLES / "plan.toml", "--prompts=8")
    assert len(json.loads(cli("sweep", EXAMPLES / "sweep.toml", "--plan", "--json"))) == 6


def python_blocks():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        if blocks := re.findall(
            r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL
        ):
            yield pytest.param("\n".join(blocks), id=page.name)


@pytest.mark.parametrize("code", list(python_blocks()))
def test_the_manuals_python_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    exec(code, names)
    assert "mechicl" in names
