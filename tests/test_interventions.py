import copy
import json

import pandas as pd
import pytest
import torch
from conftest import TINY, random_model
from torch.testing import assert_close

import mechicl
from mechicl import UserError, probes
from mechicl.errors import NotApplicable
from mechicl.hooks import MODES, REFERENCE_PROMPTS
from mechicl.model import Transformer
from mechicl.probes import ablate
from mechicl.probes.causal.study_report import findings
from mechicl.seeding import Stream


def test_zero_ablation_equals_zeroing_the_weights(model):
    p, edited = model.task.prompts(5), copy.deepcopy(model).requires_grad_(False)
    edited.blocks[1].attn.W_O[0] = edited.blocks[0].mlp.W_out[:] = edited.blocks[0].mlp.b_out[:] = 0
    assert_close(
        ablate(model, ["L1H0", "L0.mlp"], mode="zero").predict(p.xs, p.ys),
        edited.predict(p.xs, p.ys),
    )


@pytest.mark.parametrize(
    ("tokens", "rows"), [("all", slice(None)), ("x", slice(0, None, 2)), ("y", slice(1, None, 2))]
)
def test_means_are_by_position_on_separate_prompts(model, tokens, rows):
    p, other = model.task.prompts(5), model.task.prompts(REFERENCE_PROMPTS, stream=Stream.REFERENCE)
    mean = model.run_with_cache(model.to_tokens(other.xs, other.ys))[1]["z", 0].mean(0)

    def replace(z, hook):
        z[:, rows, 1] = mean[rows, 1]

    with model.hooks([("blocks.0.attn.hook_z", replace)]):
        expected = model.predict(p.xs, p.ys)
    assert_close(ablate(model, "L0H1", "mean", tokens).predict(p.xs, p.ys), expected)


def test_resampling_takes_whole_activations_from_many_other_prompts(model):
    p, other = (
        model.task.prompts(40),
        model.task.prompts(REFERENCE_PROMPTS, stream=Stream.REFERENCE),
    )
    pool = model.run_with_cache(model.to_tokens(other.xs, other.ys))[1]["mlp_out", 0]
    name = "blocks.0.hook_mlp_out"
    taken = ablate(model, "L0.mlp", "resample").ablator.reference.donors(
        {name}, model.to_tokens(p.xs, p.ys)
    )[name]
    distance, donor = (taken[:, None, 1:] - pool[:, 1:]).abs().amax((2, 3)).min(1)
    assert distance.max() < 1e-4
    assert len(donor.unique()) > 30


@pytest.mark.parametrize("mode", MODES)
def test_a_sweep_equals_one_ablation_at_a_time(mode):
    model = random_model(layers=3)
    swept = probes.head_ablation(model, mode=mode, prompts=20)
    alone = [ablate(model, f"L{layer}H{head}", mode) for layer in range(3) for head in range(2)]
    table = mechicl.evaluate(alone, "in-distribution", prompts=20, by_length=False)
    assert swept["error"].tolist() == pytest.approx(table["error"].tolist(), rel=1e-5)


@pytest.mark.filterwarnings("ignore:Clean and corrupted")
@pytest.mark.parametrize("by", ["head", "layer", "position", "head-position"])
def test_patching_a_run_into_itself_changes_nothing(model, by):
    p = model.task.prompts(3)
    assert (
        probes.activation_patching(model, (p.xs, p.ys), (p.xs, p.ys), by=by)["change"].max() < 1e-6
    )
    assert probes.path_patching(model, (p.xs, p.ys), (p.xs, p.ys))["change"].max() < 1e-6


def test_patching_by_position_covers_every_token(model):
    p = model.task.prompts(3)
    ys = p.ys.clone()
    ys[:, 4] += 1
    table = probes.activation_patching(model, (p.xs, p.ys), (p.xs, ys), by="position").query(
        "layer == 0"
    )
    assert table["recovered"].tolist() == pytest.approx(
        [float(position == 9) for position in range(14)], abs=1e-3
    )


def test_patching_a_head_at_a_position_patches_that_alone(model):
    p, q = model.task.prompts(4), model.task.prompts(4, seed=1)
    clean = model.run_with_cache(model.to_tokens(p.xs, p.ys))[1]["z", 0]

    def patch(z, hook):
        z[:, 5, 1] = clean[:, 5, 1]

    with model.hooks([("blocks.0.attn.hook_z", patch)]):
        patched = model.predict(q.xs, q.ys)
    moved = (patched - model.predict(q.xs, q.ys))[:, -1]
    table = probes.activation_patching(model, (p.xs, p.ys), (q.xs, q.ys), by="head-position")
    change = table.query("layer == 0 and head == 1 and token == 'y2'")["change"].item()
    assert change == pytest.approx(float(moved.square().mean().sqrt()), rel=1e-2)


def test_resampling_does_not_show_the_first_label_to_the_first_prediction(model):
    p, without = model.task.prompts(8), ablate(model, "L0.mlp", "resample")
    assert_close(without.predict(p.xs, 1 + p.ys)[:, 0], without.predict(p.xs, p.ys)[:, 0])


def test_means_come_from_the_task_that_is_named(model):
    p, twin = model.task.prompts(4), copy.deepcopy(model)
    twin.task = model.task.widened(5)
    assert_close(
        ablate(model, "L0H1", task=twin.task).predict(p.xs, p.ys),
        ablate(twin, "L0H1").predict(p.xs, p.ys),
    )


def test_a_studys_row_is_the_mean_error_of_its_ablations(tiny_run):
    model = tiny_run.model()
    plan = probes.Plan(replacements="zero", tokens="y", tests="in-distribution", prompts=8)
    row = probes.ablation_report(model, plan).table.query("site == 'random heads'").iloc[0]
    ablated = [ablate(model, sites, "zero", "y") for sites in row["parts"].split("; ")]
    table = mechicl.evaluate([model, *ablated], "in-distribution", prompts=8, by_length=False)
    intact, error = table["error"][0], table["error"][1:].mean()
    assert len(ablated) > 1
    assert row[["intact", "error", "increase"]].tolist() == pytest.approx(
        [intact, error, error - intact], abs=1e-5
    )


def test_a_path_is_what_the_sender_writes_as_the_receiver_reads_it():
    model = random_model(layers=3)
    p, q = model.task.prompts(6), model.task.prompts(6, seed=1)
    good, clean = model.run_with_cache(model.to_tokens(p.xs, p.ys))
    bad, corrupted = model.run_with_cache(tokens := model.to_tokens(q.xs, q.ys))
    table = probes.path_patching(
        model, (p.xs, p.ys), (q.xs, q.ys), senders="L0H1", receivers="L2H0"
    )
    written = (clean["z", 0] - corrupted["z", 0])[:, :, 1] @ model.W_O[0, 1]
    read, attention = model.blocks[2].ln1(corrupted["resid_pre", 2] + written), model.blocks[2].attn
    for row in table.itertuples():

        def patch(value, hook, kind=row.kind):
            weight, bias = (getattr(attention, f"{name}_{kind}")[0] for name in "Wb")
            value[:, :, 0] = read @ weight + bias

        name = f"blocks.2.attn.hook_{row.kind.lower()}"
        moved = (model.run_with_hooks(tokens, fwd_hooks=[(name, patch)]) - bad)[:, -2].detach()
        gap = (good - bad)[:, -2].detach()
        assert row.recovered == pytest.approx(float((moved * gap).sum() / (gap**2).sum()), abs=1e-5)
        assert row.change == pytest.approx(float(moved.square().mean().sqrt()), rel=1e-3)
    assert table["kind"].tolist() == list("QKV")


def test_with_normalised_labels_the_only_attention_layer_restores_everything():
    model = random_model(layers=1, normalise_labels=True)
    table = probes.activation_patching(model, by="layer", prompts=16)
    assert table.query("part == 'attn'")["recovered"].item() == pytest.approx(1, abs=1e-4)
    p = model.task.prompts(8)
    # Labels of the other sign have the same scale, which therefore restores nothing.
    table = probes.activation_patching(model, (p.xs, p.ys), (p.xs, -p.ys))
    assert table["label_scale"].abs().max() < 1e-6
    table = probes.activation_patching(model, (p.xs, p.ys), (p.xs, -3 * p.ys))
    clean, flipped = (model.predict(p.xs, ys)[:, -1] for ys in (p.ys, -p.ys))
    gap = clean - 3 * flipped
    share = float((-2 * flipped * gap).sum() / gap.square().sum())
    assert table["label_scale"].tolist() == pytest.approx([share] * 2, rel=1e-4)
    for factor in (2, 3):
        with pytest.raises(NotApplicable, match="only in the scale"):
            probes.activation_patching(model, (p.xs, p.ys), (p.xs, factor * p.ys))


def test_labels_reach_no_prediction_without_attention_and_the_label_scale():
    model = random_model(normalise_labels=True)
    p = model.task.prompts(4)
    leaky, blind = (ablate(model, f"L0.attn L1.attn {more}") for more in ("", "label-scale"))
    assert_close(leaky.predict(p.xs, 2 * p.ys), 2 * leaky.predict(p.xs, p.ys))
    assert_close(blind.predict(p.xs, 2 * p.ys), blind.predict(p.xs, p.ys))
    plan = probes.Plan(prompts=4, replacements="zero", tests="in-distribution")
    row = probes.ablation_report(model, plan).table.query("site == 'the label scale'")
    assert row["error"].item() == pytest.approx(row["zero_error"].item())


@pytest.mark.parametrize(
    "name", [n for n, p in probes.PROBES.items() if p.takes(Transformer) and n != "composition"]
)
def test_a_probe_leaves_the_model_and_its_hooks_when_interrupted(tiny_run, tmp_path, name):
    """Composition is left out, since it reads only weights."""
    run = mechicl.train("lines-hole", tmp_path, TINY, device="cpu") if name == "hole" else tiny_run
    rivals = {"rivals": ["least-squares", "zero"]} if name == "class-preference" else {}
    model, calls = run.model(), []

    def interrupt(activation, hook):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt

    model.add_hook("hook_embed", interrupt)
    with pytest.raises(KeyboardInterrupt):
        probes.probe(name, model, rivals, prompts=300, companions=False)
    assert (model.origin.hooks, model.origin.edited) == (("hook_embed",), False)
    assert len(model.hook_embed._forward_hooks) == len(model.hook_embed.fwd_hooks) == 1


@pytest.mark.parametrize(
    ("site", "mode", "message"),
    [
        ("L2H0", "zero", "from L0H0 to L1H1"),
        ("head 3", "zero", "Sites look like"),
        ("L0H0", "zeros", "Did you mean 'zero'"),
    ],
)
def test_unknown_sites_and_modes(model, site, mode, message):
    with pytest.raises(UserError, match=message):
        ablate(model, site, mode)


def test_a_plan_repeats_exactly_and_sets_trained_runs_beside(cli, tiny_run, tmp_path):
    mechicl.train("lines", "attention", TINY | {"model.blocks": "attention-only"}, device="cpu")
    plan = (
        f'runs = ["{tiny_run.folder}"]\nbeside = "attention"\nsites = ["L0.mlp", ["L0H1", '
        '"L1H0"]]\ntests = ["garg"]\nprompts = 4\n'
    )
    (tmp_path / "plan.toml").write_text(plan)
    for name in "ab":
        cli("ablate", "--plan=plan.toml", f"--out={name}.html")
    for suffix in ("html", "table.csv", "table.json"):
        assert (tmp_path / f"a.{suffix}").read_bytes() == (tmp_path / f"b.{suffix}").read_bytes()
    assert set(pd.read_csv("a.table.csv")["site"]) == {
        "L0.mlp",
        "L0H1+L1H0",
        "attention (attention-only)",
    }


def test_the_default_report(cli, tiny_run):
    rows = pd.DataFrame(json.loads(cli("ablate", tiny_run.folder, "--prompts=8", "--json")))
    assert set(rows["group"]) == {"whole", "layer", "head", "induction"}
    assert len(rows.query("group == 'head'")) == 8 * 3 * 3
    low, high = rows["low"].fillna(-torch.inf), rows["high"].fillna(torch.inf)  # null in JSON
    assert rows["increase"].between(low, high).all()


@pytest.mark.parametrize(
    ("with_mean", "sentence"), [(0.01, "disagree on L0H0"), (0.8, "replacements agree")]
)
def test_the_summary_says_when_replacements_disagree(with_mean, sentence):
    table = pd.DataFrame({"replacement": ["zero", "mean"], "increase": [1.0, with_mean]})
    table = table.assign(
        run="r",
        test="t",
        group="head",
        site="L0H0",
        intact=0.05,
        zero_error=1.0,
        error=table["increase"],
    )
    table = table.assign(low=0.9 * table["increase"], high=1.1 * table["increase"])
    assert sentence in list(findings(table))[-1]
