"""A user's own module, and a user's own mixer."""

import runpy
from pathlib import Path

import pytest
import torch
from symbol_tasks import Counting
from torch import nn
from torch.testing import assert_close
from transformer_lens.hook_points import HookPoint

import mechicl
from mechicl import UserError
from mechicl.hooks import ablate, intervene
from mechicl.model import Architecture, Blueprint, Mixer, Origin
from mechicl.model.mixers.attention import Attention
from mechicl.predictor import at_each_query
from mechicl.tasks import named_task

EXAMPLE = Path(__file__).parent.parent / "examples/own_model.py"
TASK = named_task("linear", dim=3, points=7)
PROMPTS = TASK.prompts(5)


@pytest.fixture
def lstm():
    return runpy.run_path(EXAMPLE)["Lstm"](width=8)


def predictions(model):
    return model.predict(PROMPTS.xs, PROMPTS.ys)


def blueprint_of(module):
    class Given(Blueprint):
        def build(self, task):
            return module

    return Given()


def test_weights_follow_the_seed_and_leave_the_global_generator_alone(lstm):
    before = torch.get_rng_state()
    first, again, other = (predictions(lstm.make(TASK, seed)) for seed in (0, 0, 1))
    assert first.equal(again) and not first.equal(other)
    assert lstm.weight_count(TASK) == 32 + 2 * (8 * 64 + 64) + 9
    assert lstm.activations(TASK.replace(points=70)) > 5 * lstm.activations(TASK) > 0
    assert torch.get_rng_state().equal(before)


def test_its_sites_come_from_its_hook_points(lstm):
    model = lstm.make(TASK)
    assert list(model.hook_dict) == ["blocks.0.hook_resid_post", "blocks.1.hook_resid_post"]
    assert list(map(str, model.sites("resid"))) == ["L0.resid", "L1.resid"]
    bias = model.part("unembed").bias.detach()
    assert_close(predictions(ablate(model, "L1.resid", "zero")), bias.expand(5, 7, 1))
    assert not predictions(ablate(model, "L0.resid")).equal(predictions(model))
    with pytest.raises(UserError, match=r"no hook point blocks\.0\.attn\.hook_z"):
        ablate(model, "L0H0")


def test_a_hook_point_that_is_not_by_prompt_and_position_is_no_site():
    class Turned(nn.Linear):
        def __init__(self, name):
            super().__init__(3, 1)
            self.blocks = nn.ModuleList([nn.ModuleDict({name: HookPoint()})])
            self.hook_unused = HookPoint()

        def forward(self, tokens):
            (point,) = self.blocks[0].values()
            return super().forward(point(tokens.transpose(0, 1)).transpose(0, 1))

    with pytest.raises(UserError, match=r"must be shaped \[batch, pos, width\]"):
        blueprint_of(Turned("hook_resid_post")).make(TASK)
    model = blueprint_of(Turned("hook_state")).make(TASK)
    for name in model.hook_dict:
        with pytest.raises(UserError, match="is no site"):
            intervene(model, name, add=1, tokens="x")


def test_muon_gets_its_hidden_matrices(lstm):
    names = [name.removeprefix("module.blocks.") for name in lstm.make(TASK).matrices()]
    assert names == [f"{n}.lstm.weight_{kind}_l0" for n in (0, 1) for kind in ("ih", "hh")]


def test_it_predicts_in_eval_mode_and_keeps_its_own():
    module = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    model = blueprint_of(module).make(TASK)
    expected = predictions(model)
    assert predictions(model.train()).equal(expected)
    assert module[1].training


def test_it_takes_symbols():
    task = Counting(symbols=5, points=6)
    model, p = blueprint_of(nn.Embedding(5, 5)).make(task), task.prompts(3)
    assert_close(model.predict(p.xs, p.ys), model.module.weight[p.xs].log_softmax(-1))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(3, 2), r"here \[3, 14, 1\], and it returned \[3, 14, 2\]"),
        (nn.LSTM(3, 1), "it returned a tuple"),
        (nn.Identity(), "a module with weights"),
    ],
)
def test_a_wrong_module_gets_a_message(module, message):
    with pytest.raises(UserError, match=message):
        blueprint_of(module).make(TASK)


def test_hooks_and_edits_are_noticed_and_its_own_parts_are_neither(lstm):
    model = lstm.make(TASK)
    model.origin = Origin("mine", Path(), 1, 7, 3, "", 0, bundled=False)
    assert (model.name, model.is_hooked) == ("mine", False)
    with model.hooks([("blocks.0.hook_resid_post", lambda value, hook: 2 * value)]):
        assert (model.name, model.origin.hooks) == ("mine (hooked)", ("blocks.0.hook_resid_post",))
        assert predictions(model.same_changes_on(lstm.make(TASK))).equal(predictions(model))
    model.module.blocks[0].hook_resid_post = nn.Tanh()
    assert (model.name, model.is_hooked) == ("mine (edited)", True)


def test_a_module_or_a_function_that_looks_ahead_is_refused(lstm):
    class Peek(nn.Linear):
        def forward(self, tokens):
            return tokens.roll(-1, 1)[..., :1]

    honest, options = lstm.make(TASK), {"prompts": 4, "by_length": False}
    assert len(mechicl.evaluate(honest, "in-distribution", **options)) == 1
    rolled = intervene(honest, "L1.resid", function=lambda stream: stream.roll(-1, 1))
    for model in (blueprint_of(Peek(1, 1)).make(TASK), rolled):
        with pytest.raises(UserError, match="looks ahead"):
            mechicl.evaluate(model, "in-distribution", **options)


class MeanByHead(Mixer):
    def __init__(self, architecture):
        super().__init__(architecture)
        self.heads = architecture.heads
        self.out, self.hook_z = nn.Linear(architecture.width, architecture.width), HookPoint()

    def forward(self, normed):
        means = normed.cumsum(1) / torch.arange(1, normed.shape[1] + 1)[:, None]
        return self.out(self.hook_z(means.unflatten(-1, (self.heads, -1))).flatten(-2))


class LoudAttention(Attention):
    def forward(self, normed):
        return 30 * super().forward(normed)


@pytest.mark.parametrize("mixer", ["mean-by-head", "loud-attention"])
def test_a_mixer_is_one_class_and_no_shortcut_passes_over_it(mixer):
    shape = Architecture(layers=2, heads=2, width=8, mixer=mixer)
    model, queries = shape.make(TASK, init="large"), PROMPTS.xs.flip(0)
    assert Blueprint.parse(shape.dump()) == shape
    assert model.has_users_code and not model.is_hooked
    assert predictions(shape.make(TASK, init="large")).equal(predictions(model))
    assert_close(predictions(model), model(model.to_tokens(PROMPTS.xs, PROMPTS.ys))[:, ::2])
    assert_close(
        model.predict_queries(PROMPTS.xs, PROMPTS.ys, queries),
        at_each_query(model.predict, PROMPTS.xs, PROMPTS.ys, queries),
    )
    assert not predictions(ablate(model, "L1H1", "zero")).equal(predictions(model))


def test_the_default_mixer_is_never_written_and_others_are_checked():
    assert "mixer" not in Architecture(mixer="attention").dump()
    with pytest.raises(UserError, match="--plugin"):
        Architecture.parse({"mixer": "missing"})
    with pytest.raises(UserError, match="does not attend"):
        Architecture.parse({"mixer": "mean-by-head", "positions": "rotary"})


def test_the_example_trains_and_evaluates_from_the_command_line(cli, monkeypatch):
    monkeypatch.setattr("mechicl.plugins.LOADED", {})
    plugin, keys = f"--plugin={EXAMPLE}", ["model=lstm", "model.width=32", "steps=4"]
    cli("train", plugin, *(f"--set={key}" for key in keys), "--out=run", "--no-report")
    assert mechicl.load("run").part("embed").out_features == 32
    assert "run" in cli("eval", "run", plugin, "--suite=in-distribution", "--prompts=8")
