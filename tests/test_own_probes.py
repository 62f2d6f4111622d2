import json
from pathlib import Path

import pandas as pd
import pytest
from conftest import TINY, random_model

import mechicl
from mechicl import UserError, plugins, probes
from mechicl.probes import PROBES

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(plugins, "LOADED", {})
    yield
    PROBES.pop("stream-size", None)


def test_a_plugins_probe_is_listed_and_runs_over_snapshots_and_shifts(cli):
    plugin = f"--plugin={EXAMPLES / 'own_probe.py'}"
    assert "stream-size" in cli("list", "probes", plugin)
    command = ["probe", "stream-size", "retrieval", plugin, "--prompts=2", "--json"]
    rows = json.loads(cli(*command, "--snapshots", "--ablate=L0H6", "--out=page.html"))
    assert {row["step"] for row in rows} == {0, 20, 200, 2000}
    assert cli(*command, "--suite=shift 500..600") != cli(*command)


def test_a_plain_function_names_what_a_model_lacks():
    def layers(model):
        return pd.DataFrame({"layers": [model.cfg.n_layers]})

    assert probes.probe(layers, "retrieval").table["layers"].item() == 2
    with pytest.raises(UserError, match=r"needs model\.cfg"):
        probes.probe(layers, "zero")


def test_heads_are_matched_between_seeds_by_rank(tiny_run, tmp_path):
    other = mechicl.train("lines", tmp_path / "other", TINY | {"seed": 1}, device="cpu")
    result = probes.probe("entropy", [tiny_run, other], prompts=4)
    best = result.table.query("layer == 1").groupby("model")["score"].max()
    row = result.table.query("layer == 1 and rank_in_layer == 1").iloc[0]
    assert (row["seed_mean"], row["seed_std"]) == pytest.approx((best.mean(), best.std()))
    assert "do not correspond" in result.html()


def test_a_report_keeps_two_models_of_one_name_apart(tiny_run):
    model = random_model()
    model.name = tiny_run.model().name
    plan = probes.Plan(runs=str(tiny_run.folder), sites="L0H0", prompts=2, replacements="zero")
    assert probes.ablation_report(model, plan).table["run"].nunique() == 2


def test_adding_probes_and_baselines_to_a_sweep_retrains_nothing(cli):
    text = 'steps = 2\ntask.points = 9\n[grid]\nmodel.blocks = ["attention-only", "mlp-only"]\n'
    text += "[evaluate]\nprompts = 8\n"
    Path("s.toml").write_text(text)
    cli("sweep", "s.toml", "--workers=1")
    weights = {path: path.stat().st_mtime_ns for path in Path().rglob("*.safetensors")}
    Path("s.toml").write_text(text + 'baselines = true\nprobes = [{name="entropy", prompts=2}]')
    rows = json.loads(cli("sweep", "s.toml", "--workers=1", "--json"))
    assert {"model", "least-squares"} <= {row["predictor"] for row in rows}
    assert weights == {path: path.stat().st_mtime_ns for path in Path().rglob("*.safetensors")}
    table = pd.read_csv("sweeps/s/probe-entropy.csv")
    assert "MLP-only" in table["not_applicable"].iloc[-1]
    expected = probes.entropy(mechicl.load(table["run"][0]), prompts=2)["score"].tolist()
    assert table["score"].dropna().tolist() == pytest.approx(expected)
