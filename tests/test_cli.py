import json
import subprocess
import sys

import pytest
from conftest import tiny_flags


def test_help_does_not_import_torch():
    code = "import sys, mechicl.cli; assert not {'torch', 'pandas', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_training_does_not_import_plotting():
    code = (
        "import sys, mechicl.api; assert not {'plotly', 'dash', 'circuitsvis'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_train_prints_a_table_and_writes_a_report(cli, tmp_path):
    rows = json.loads(cli("train", *tiny_flags(**{"model.layers": 1}), "--json"))
    assert {row["predictor"] for row in rows} == {"runs/lines", "least-squares", "zero"}
    assert "Predictions for f(x) = 10x" in (tmp_path / "runs/lines/report.html").read_text()
    assert "runs/lines" in cli("list", "runs")


def test_eval_adds_baselines_and_draws(cli, tiny_run, tmp_path):
    table = cli("eval", tiny_run.folder, "--prompts=4", "--out=page.html")
    assert "least-squares" in table.splitlines()[0]
    assert "22 points (untrained positions)" in table
    assert "Grey marks positions" in (tmp_path / "page.html").read_text()
    rows = cli(
        "eval", "ridge:penalty=2", "--task=linear", "--set=task.points=6", "--suite=sorted", "--csv"
    )
    assert len(rows.splitlines()) == 1 + 6


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train line", "Did you mean 'lines'"),
        ("train missing.toml", "no file missing.toml"),
        ("train --set steps", "KEY=VALUE"),
        ("train --set steps=0", "steps"),
        ("train --set task.function=sine", "Unknown function class"),
        ("train --device tpu", "No device 'tpu'"),
        ("train --plugin none.py", "no plugin file"),
        ("eval least-square", "Did you mean 'least-squares'"),
        ("eval ridge:penalty=-1", "penalty"),
        ("eval pool-posterior", "finite pool"),
        ("eval zero --suite gargs", "Did you mean 'garg'"),
        ("eval zero --suite unseen-labels", "does not fit"),
        ("eval zero --prompts 99999999999", "number of prompts"),
        ("eval zero --out data.csv", ".html"),
        ("eval .", "no run.json"),
        ("predict zero none.csv", "no file none.csv"),
        ("import none --out run", "config.yaml"),
        ("list preset", "Did you mean 'presets'"),
    ],
)
def test_mistakes_get_a_message_and_status_2(cli, tmp_path, command, message):
    assert message in cli(*command.split(), status=2)
    assert not list(tmp_path.iterdir())
