"""A user's hooks and edits count exactly once. A hook's oracle is the same edit of weights."""

import copy

import pytest
import torch
from conftest import TINY, random_model
from pandas.testing import assert_frame_equal
from torch import nn
from torch.testing import assert_close
from transformer_lens.hook_points import HookPoint

import mechicl
from mechicl import probes
from mechicl.errors import NotApplicable
from mechicl.hooks import MODES
from mechicl.probes import ablate

STEER = torch.linspace(-1, 1, 16)


class Double(nn.Module):
    def forward(self, value):
        return 2 * value


def double(value, hook):
    return 2 * value


def doubling(*names):
    return lambda model: [model.get_parameter(name).data.mul_(2) for name in names]


# A hook point, what a hook does there, and the edit of weights that does the same.
EQUIVALENTS = {
    "blocks.0.hook_resid_pre": (
        lambda value, hook: value + STEER,
        lambda model: model.embed.b_E.data.add_(STEER),
    ),
    "blocks.1.hook_resid_pre": (
        lambda value, hook: value.add_(STEER),
        lambda model: model.blocks[0].mlp.b_out.data.add_(STEER),
    ),
    "blocks.0.attn.hook_result": (double, doubling("blocks.0.attn.W_O")),
    "blocks.1.attn.hook_k": (double, doubling("blocks.1.attn.W_K", "blocks.1.attn.b_K")),
    "blocks.2.ln1.hook_normalized": (double, doubling("blocks.2.ln1.w")),
    "ln_final.hook_normalized": (double, doubling("ln_final.w")),
}
MEASURES = {
    **{mode: lambda m, mode=mode: probes.head_ablation(m, mode=mode, prompts=8) for mode in MODES},
    "by head": lambda m: probes.activation_patching(m, prompts=4),
    "by position": lambda m: probes.activation_patching(m, by="position", prompts=4),
    "paths": lambda m: probes.path_patching(m, prompts=4),
    "read-out": lambda m: probes.layer_readout(m, prompts=4).query("blocks != 1"),
}


def hooked_and_edited(point):
    hooked, edited = random_model(layers=3), random_model(layers=3)
    hook, edit = EQUIVALENTS[point]
    hooked.add_hook(point, hook)
    edit(edited)
    return hooked, edited


def predictions(predictor, count=5):
    prompts = predictor.task.prompts(count)
    return predictor.predict(prompts.xs, prompts.ys)


def assert_same(table, expected):
    """Intervals are left out, since a resample can turn on the last digit."""
    values = [name for name in expected if not name.endswith(("low", "high"))]
    assert_frame_equal(table[values], expected[values], atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("point", EQUIVALENTS)
def test_a_hook_counts_as_the_same_edit_of_weights(point, measure):
    assert_same(*map(MEASURES[measure], hooked_and_edited(point)))


def test_what_a_hook_adds_is_a_part_of_the_prediction():
    p = random_model().task.prompts(4)
    hooked, edited = hooked_and_edited("blocks.1.hook_resid_pre")
    parts, expected = (probes.contributions(each, p.xs, p.ys) for each in (hooked, edited))
    parts["L0.mlp"] += parts.pop("hooks")
    assert_close(parts, expected)
    hooked, edited = hooked_and_edited("blocks.0.attn.hook_result")
    parts, expected = (probes.contributions(each, p.xs, p.ys) for each in (hooked, edited))
    assert parts.pop("hooks").abs().max() < 1e-5
    assert_close(parts, expected)


def test_a_hook_on_the_read_out_sees_every_token(model):
    p = model.task.prompts(3)
    expected = probes.layer_predictions(model, p.xs, p.ys)
    expected[:, :, 2] = (model.ln_final.b @ model.unembed.W_U + model.unembed.b_U).detach()

    def blank_x2(value, hook):
        value[:, 4] = 0

    model.add_hook("ln_final.hook_normalized", blank_x2)
    assert_close(probes.layer_predictions(model, p.xs, p.ys), expected)


@pytest.mark.parametrize("mode", MODES)
def test_means_and_donors_follow_hooks_and_weights(model, mode):
    def fresh():
        return predictions(ablate(model, "L1H0", mode))

    held, factor = ablate(model, "L1H0", mode), [2]
    with model.hooks([("blocks.1.attn.hook_v", lambda value, hook: factor[0] * value)]):
        predictions(held)
        factor[0] = 3
        assert_close(predictions(held), fresh())
    assert_close(predictions(held), fresh())
    model.blocks[1].attn.b_V.data += 1
    assert_close(predictions(held), fresh())
    model.double()
    assert_close(predictions(held), fresh())


@pytest.mark.parametrize("mode", MODES)
def test_a_hook_made_for_one_length_of_prompt_meets_no_other(model, mode):
    p, edited = model.task.prompts(3), copy.deepcopy(model)
    by_position = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    model.add_hook("hook_pos_embed", lambda value, hook: value + by_position)
    edited.pos_embed.W_pos.data[:8] += by_position
    assert_close(
        *(ablate(m, "L1H0", mode).predict(p.xs[:, :4], p.ys[:, :4]) for m in (model, edited))
    )


def test_a_hook_that_holds_the_whole_batch_meets_it_once(model, monkeypatch):
    monkeypatch.setattr("mechicl.model.base._BATCH_NUMBERS", {"cpu": 1})
    seen = []
    model.add_hook("blocks.1.hook_resid_pre", lambda value, hook: seen.append(value.shape[:2]))
    predictions(model)
    predictions(ablate(model, "L1H0", "zero"))
    assert seen == [(5, 14)] * 2


def test_a_module_in_place_of_any_hook_point_takes_effect():
    for name in random_model().hook_dict:
        hooked, replaced = random_model(), random_model()
        hooked.add_hook(name, double)
        replaced.set_submodule(name, Double())
        assert_close(predictions(replaced), predictions(hooked), msg=name)


@pytest.mark.parametrize("name", ["blocks.0.attn.hook_z", "blocks.1.hook_resid_pre"])
def test_probes_reach_a_replaced_hook_point(name):
    hooked, replaced = random_model(), random_model()
    hooked.add_hook(name, double)
    replaced.set_submodule(name, Double())
    for measure in ("mean", "by position"):
        assert_same(*map(MEASURES[measure], (replaced, hooked)))


def test_hooks_by_name_reach_a_new_hook_point():
    name, tokens = "blocks.0.attn.hook_z", torch.ones(1, 4, 3)
    expected = random_model().run_with_hooks(tokens, fwd_hooks=[(name, double)])
    models = [random_model() for _ in range(3)]
    for model in models:
        model.set_submodule(name, HookPoint())
    models[0].add_hook(name, double)
    assert_close(models[0](tokens), expected)
    assert_close(models[1].run_with_hooks(tokens, fwd_hooks=[(name, double)]), expected)
    assert name in models[2].run_with_cache(tokens)[1]


@torch.no_grad()
def test_hooks_added_after_compiling_take_effect():
    model, tokens = random_model(layers=2), torch.ones(2, 4, 3)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    clean = compiled(tokens)
    with model.hooks([("blocks.0.attn.hook_pattern", double)]):
        assert_close(compiled(tokens), model(tokens))
    for factor in (2, 3):
        point = model.blocks[0].hook_attn_out
        with point.register_forward_hook(lambda _, __, value, factor=factor: factor * value):
            assert_close(compiled(tokens), model(tokens))
    assert compiled(tokens).equal(clean)
    model.blocks[0].mlp.hook_pre = Double()
    assert_close(compiled(tokens), model(tokens))


def test_snapshots_take_the_models_hooks():
    def silence(value, hook):
        value[:, :, 6] = 0

    model = mechicl.load("retrieval")
    with model.hooks([("blocks.0.attn.hook_z", silence)]):
        now = probes.prefix_matching(model, prompts=8)
        probed = probes.probe("prefix-matching", model, snapshots=True, prompts=8)
    last = probed.table.query("step == 2000").reset_index(drop=True)
    assert_same(last, now)
    assert last.query("layer == 1 and head == 3")["score"].item() < 0.2
    # The page is made after the hook came off.
    assert "prefix-matching: retrieval (hooked)" in probed.html()
    assert "hooks = blocks.0.attn.hook_z" in probed.html()


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.blocks[0].attn.W_O.data[1].zero_(),
        lambda model: model.blocks[0].attn.W_O.data.copy_(model.blocks[0].attn.W_O.flip(0)),
        lambda model: model.set_submodule("blocks.0.attn.hook_z", Double()),
        lambda model: setattr(model.blocks[0].mlp, "forward", torch.zeros_like),
    ],
    ids=["zeroed", "swapped", "replaced", "patched"],
)
def test_an_edited_model_says_so_and_has_no_snapshots(tiny_run, edit):
    model = tiny_run.model()
    without = ablate(model, "L1H0")
    edit(model)
    assert model.name == f"{tiny_run.name} (edited)"
    assert without.name.startswith(model.name)
    model.name = "mine"
    assert "<b>mine</b>: edited = " in probes.probe("composition", model).html()
    with pytest.raises(NotApplicable, match="edited after loading"):
        probes.probe("entropy", model, snapshots=True)


def test_moving_copying_or_undoing_is_no_edit(tiny_run):
    model = tiny_run.model()
    weights, origin = copy.deepcopy(model.state_dict()), model.origin
    model.run_with_cache(torch.ones(1, 2, 1))
    model.embed.b_E.data += 1
    model.load_state_dict(weights)
    assert (copy.deepcopy(model).double().origin, model.name) == (origin, tiny_run.name)


def test_a_changed_model_is_no_seed_of_its_run(tiny_run, tmp_path):
    other = mechicl.train("lines", tmp_path, TINY | {"seed": 1}, device="cpu").model()
    options = {"suite": "in-distribution", "prompts": 4, "by_length": False}
    assert set(mechicl.evaluate([tiny_run, other], **options)["seeds"]) == {2}
    other.add_hook("hook_embed", double)
    table = mechicl.evaluate([tiny_run, other], **options)
    assert "seeds" not in table
    assert table["predictor"].tolist() == [tiny_run.name, f"{tmp_path} (hooked)"]
