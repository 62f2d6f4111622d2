from math import sqrt
from pathlib import Path

import pytest
import torch
import yaml
from garg_checkpoint import configure, save_checkpoint
from torch.testing import assert_close

import mechicl
from mechicl.store import import_checkpoint
from mechicl.tasks import Noisy
from mechicl.training import Curriculum

GARG = Path("garg")


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_checkpoint(GARG)


@pytest.mark.parametrize(
    ("flags", "trained"), [([], 9), (["--step=100"], 5), (["--set=task=retrieval"], 9)]
)
def test_predictions_match_hugging_face(cli, theirs, flags, trained):
    cli("import", "garg", "--out", "run", *flags)
    model = mechicl.load("run")
    p = model.task.prompts(5)
    assert_close(model.predict(p.xs, p.ys), theirs(p.xs, p.ys), atol=1e-5, rtol=1e-5)
    assert model.origin.trained_points == trained
    assert model.task.has_word_labels or model.task.function.active == 2
    assert "already holds" in cli("import", "garg", "--out", "run", status=2)


class Payload:
    def __reduce__(self):
        return open, ("executed", "w")


def test_only_tensors_are_loaded(cli, theirs, tmp_path):
    torch.save({"model_state_dict": Payload()}, "garg/state.pt")
    assert "other than tensors" in cli("import", "garg", "--out", "run", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["garg"]


@pytest.mark.parametrize(
    ("task", "arguments", "keys", "named"),
    [
        ("word_mapping", {}, {}, "word_mapping"),
        ("linear_classification", {}, {}, "linear_classification"),
        ("linear_regression", {"sparsity": 2}, {}, "sparsity"),
        ("linear_regression", {}, {"num_tasks": 16}, "num_tasks"),
        ("linear_regression", {}, {"num_training_examples": 1000}, "num_training_examples"),
        ("linear_regression", {}, {"data": "pos_gaussian"}, "pos_gaussian"),
        ("linear_regression", {}, {"multi_tasks": ["quadratic_regression"]}, "multi_tasks"),
        ("decision_tree", {}, {"dims": (1, 2, 1, 2000)}, "curriculum.dims"),
    ],
)
def test_a_task_that_cannot_be_drawn_is_not_guessed(cli, theirs, task, arguments, keys, named):
    configure(GARG, task, arguments, **keys)
    message = cli("import", "garg", "--out=run", status=2)
    assert named in message and "--set task=" in message
    assert not Path("run").exists()
    with pytest.warns(UserWarning, match=named):
        cli("import", "garg", "--out=run", "--set=task=quadratic")
    assert mechicl.load("run").task.function.kind == "quadratic"


# The labels' mean square, and that of their noise, by the formulas of their tasks in 3 dimensions.
@pytest.mark.parametrize(
    ("task", "arguments", "end", "labels", "noise"),
    [
        ("linear_regression", {"scale": 3}, 3, 27, 0),
        ("linear_regression", {}, 2, 2, 0),
        ("sparse_linear_regression", {"scale": 2, "sparsity": 1}, 3, 4, 0),
        ("quadratic_regression", {"scale": 2}, 3, 12, 0),
        ("relu_2nn_regression", {"scale": 3, "hidden_layer_size": 7}, 3, 27, 0),
        ("decision_tree", {"depth": 2}, 3, 1, 0),
        ("noisy_linear_regression", {}, 3, 3, 0),
        ("noisy_linear_regression", {"noise_std": 2}, 3, 7, 4),
        ("noisy_linear_regression", {"noise_std": 2, "renormalize_ys": True}, 3, 3, 12 / 7),
        ("noisy_linear_regression", {"noise_std": 2, "renormalize_ys": True}, 2, 3, 2),
        (
            "noisy_linear_regression",
            {"scale": 2, "noise_std": 2, "renormalize_ys": True},
            3,
            3,
            0.75,
        ),
        ("noisy_linear_regression", {"scale": 2, "renormalize_ys": True}, 3, 3, 0),
    ],
)
def test_the_task_is_the_one_that_was_trained_on(theirs, task, arguments, end, labels, noise):
    configure(GARG, task, arguments, dims=(1, end, 1, 2000))
    ours = import_checkpoint(GARG, "run").spec.task
    assert ours.prompts(20_000).ys.square().mean() == pytest.approx(labels, rel=0.04)
    std = ours.labels.std * ours.labels.factor(ours.dim) if isinstance(ours.labels, Noisy) else 0
    assert std == pytest.approx(sqrt(noise))
    for their_key, key in (("depth", "depth"), ("hidden_layer_size", "hidden")):
        assert getattr(ours.function, key, None) == arguments.get(their_key)


def test_dimensions_that_were_always_zero_are_left_out(cli, theirs):
    configure(GARG, "linear_regression", {}, dims=(1, 2, 1, 2000))
    model = import_checkpoint(GARG, "run").model()
    p = model.task.prompts(5)
    padded = torch.nn.functional.pad(p.xs, (0, 1))
    assert_close(model.predict(p.xs, p.ys), theirs(padded, p.ys), atol=1e-5, rtol=1e-5)
    assert "word labels" in cli("import", "garg", "--out=b", "--set=task=retrieval", status=2)


@pytest.mark.parametrize(
    ("dims", "dim", "reached"),
    [
        ((1, 3, 1, 2000), 3, 3),
        ((1, 3, 1, 3000), 3, 2),
        ((1, 3, 1, 4500), 3, 1),
        ((1, 3, 2, 4000), 3, 3),
        ((2, 3, 0, 2000), 2, 2),
        ((1, 9, 1, 10), 3, 3),
    ],
)
def test_the_stage_is_the_one_that_their_curriculum_had_reached(theirs, dims, dim, reached):
    configure(GARG, "linear_regression", {}, dims=dims)
    model = import_checkpoint(GARG, "run", settings={"task.points": 12}).model()
    assert (model.task.dim, model.origin.trained_dim) == (dim, reached)
    assert model.origin.trained_points == 9


@pytest.mark.parametrize(("step", "stage"), [(2000, (1, 5)), (2001, (3, 7))])
def test_a_stage_counts_only_after_the_step_that_opens_it(theirs, step, stage):
    configure(GARG, "linear_regression", {}, dims=(1, 3, 2, 2000))
    (GARG / "model_100.pt").rename(GARG / f"model_{step}.pt")
    origin = import_checkpoint(GARG, "run", step).model().origin
    assert (origin.trained_dim, origin.trained_points) == stage


@pytest.mark.parametrize(
    ("task", "key", "default"),
    [
        ("sparse_linear_regression", "active", 3),
        ("relu_2nn_regression", "hidden", 100),
        ("decision_tree", "depth", 4),
    ],
)
def test_arguments_that_are_left_out_take_their_defaults(theirs, task, key, default):
    configure(GARG, task, {})
    assert getattr(import_checkpoint(GARG, "run").spec.task.function, key) == default


def test_their_defaults_apply_and_keys_without_effect_pass(theirs):
    configure(GARG, "linear_regression", None, device="cuda:3", multi_tasks=[], resume_id=None)
    spec = import_checkpoint(GARG, "run").spec
    assert (spec.batch_size, spec.learning_rate, spec.task.points) == (64, 3e-4, 11)
    assert spec.curriculum == Curriculum(dim=3, points=5, points_step=2, every=2000)


def test_a_table_of_settings_changes_the_task_and_does_not_replace_it(cli, theirs):
    cli("import", "garg", "--out=run", "--set=task={points=7}")
    task = mechicl.load("run").task
    assert (task.function.active, task.points) == (2, 7)


def test_inherited_keys_count_and_a_missing_parent_is_named(cli, theirs):
    configure(GARG, "linear_regression", {"scale": 2}, batch_size=8, learning_rate=0.1)
    (GARG / "conf").mkdir()
    (GARG / "config.yaml").rename("garg/conf/root.yaml")
    (GARG / "config.yaml").write_text(
        "inherit: [conf/base.yaml, conf/late.yaml]\ntest_run: false\n"
        "training: {learning_rate: 1e-3, task_kwargs: {}}"
    )
    (GARG / "conf/late.yaml").write_text("training: {batch_size: 32}")
    assert "inherit: conf/base.yaml" in cli("import", "garg", "--out=run", status=2)
    (GARG / "conf/base.yaml").write_text("inherit: ../config.yaml")
    assert "inherits from itself" in cli("import", "garg", "--out=run", status=2)
    (GARG / "conf/base.yaml").write_text("inherit: root.yaml\ntraining: {batch_size: 16}")
    spec = import_checkpoint(GARG, "run").spec
    assert (spec.task.coefficients.std, spec.batch_size, spec.learning_rate) == (2, 32, 1e-3)


def test_a_config_that_training_saved_needs_no_parent(theirs):
    filled = {"data": "gaussian", "batch_size": 64, "learning_rate": 1e-4, "train_steps": 5001}
    configure(GARG, "linear_regression", {}, num_tasks=None, **filled)
    with (GARG / "config.yaml").open("a") as file:
        file.write("config: conf/a.yaml\ninherit: [base.yaml]\ntest_run: false\nwandb: {name: a}\n")
    assert import_checkpoint(GARG, "run").spec.learning_rate == 1e-4


@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        ("model", "attention", "relu", "Unknown key 'attention'"),
        ("training", "num_task", 16, "Did you mean 'num_tasks'"),
        ("model", "family", "lstm", "gpt2 family"),
        ("model", "n_layer", 1, "weight _backbone.h.1"),
        ("model", "n_layer", 3, "lacks '_backbone.h.2"),
        ("model", "n_dims", 2, "n_dims"),
    ],
)
def test_a_config_of_another_model_is_refused(cli, theirs, section, key, value, message):
    config = yaml.safe_load((GARG / "config.yaml").read_text())
    config[section][key] = value
    (GARG / "config.yaml").write_text(yaml.safe_dump(config))
    assert message in cli("import", "garg", "--out=run", status=2)


@pytest.mark.parametrize(
    ("old", "new"), [("", "_orig_mod."), ("", "module."), ("_backbone.", "_backbone._orig_mod.")]
)
def test_weights_of_a_compiled_model_are_found(theirs, old, new):
    weights = {name.replace(old, new, 1): weight for name, weight in theirs.state_dict().items()}
    torch.save(weights, "garg/model_100.pt")
    model = import_checkpoint(GARG, "run", step=100).model()
    p = model.task.prompts(5)
    assert_close(model.predict(p.xs, p.ys), theirs(p.xs, p.ys), atol=1e-5, rtol=1e-5)


def test_weights_that_are_not_finite_are_refused(cli, theirs):
    weights = theirs.state_dict() | {"_read_out.bias": torch.tensor([torch.nan])}
    torch.save(weights, "garg/model_100.pt")
    assert "not finite" in cli("import", "garg", "--out=run", "--step=100", status=2)
