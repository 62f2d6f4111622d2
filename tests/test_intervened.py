"""A model with an intervention. Its oracle is the same edit, made by a hook or in the weights."""

import copy

import pytest
import torch
from conftest import random_model
from pandas.testing import assert_frame_equal
from symbol_tasks import Counting
from torch.testing import assert_close

import mechicl
from mechicl import UserError, probes
from mechicl.hooks import MODES, REFERENCE_PROMPTS
from mechicl.probes import ablate, intervene
from mechicl.seeding import Stream

STEER = torch.linspace(-1, 1, 16)


def predictions(model, count=5):
    prompts = model.task.prompts(count)
    return model.predict(prompts.xs, prompts.ys)


def tokens_for(model, count=5, **options):
    prompts = model.task.prompts(count, **options)
    return model.to_tokens(prompts.xs, prompts.ys)


@pytest.mark.parametrize(
    ("tokens", "rows"), [("y", slice(1, None, 2)), (4, 4), (-2, 12), ([0, 5], [0, 5])], ids=str
)
@pytest.mark.parametrize(
    ("site", "hook", "heads"),
    [
        ("L0.resid", "blocks.0.hook_resid_post", [...]),
        ("L0H1", "blocks.0.attn.hook_z", [1]),
        ("L0H1 L0H0", "blocks.0.attn.hook_z", [0, 1]),
        ("blocks.1.hook_k_input", "blocks.1.hook_k_input", [...]),
    ],
)
def test_each_edit_acts_as_a_hook_would(model, site, hook, heads, tokens, rows):
    vector, clean = STEER[:8] if site.startswith("L0H") else STEER, predictions(model)
    edits = {"add": lambda old: old + vector, "set": lambda old: vector, "function": torch.tanh}
    for key, edit in edits.items():

        def by_hand(value, hook, edit=edit):
            for head in heads:
                value[:, rows, head] = edit(value[:, rows, head])

        with model.hooks([(hook, by_hand)]):
            expected = predictions(model)
        given = {key: torch.tanh if key == "function" else vector}
        assert_close(predictions(intervene(model, site, tokens=tokens, **given)), expected)
    assert predictions(model).equal(clean) and not model.is_hooked


def test_a_cached_stream_transplants_its_prompts(model, monkeypatch):
    monkeypatch.setattr("mechicl.model.base._BATCH_NUMBERS", {"cpu": 1})
    output, cache = model.run_with_cache(tokens_for(model, seed=1))
    transplanted = intervene(model, "L1.resid", set=cache["resid_post", 1], tokens="x")
    assert_close(predictions(transplanted), output[:, ::2])
    with pytest.raises(UserError, match="does not broadcast"):
        predictions(transplanted, 4)


def test_batches_stay_bounded(model, monkeypatch):
    monkeypatch.setattr("mechicl.model.base._BATCH_NUMBERS", {"cpu": 2 * model.activations(7)})
    sizes = []
    watched = intervene(model, "L0.mlp", function=lambda value: sizes.append(len(value)) or value)
    predictions(ablate(watched, "L1H0"))
    assert sizes == [2] * (REFERENCE_PROMPTS // 2) + [2, 2, 1]


@pytest.mark.parametrize("task", [None, Counting(symbols=3, points=10)], ids=["numbers", "symbols"])
@pytest.mark.parametrize("mode", MODES)
def test_no_ablation_of_any_hook_point_looks_ahead(task, mode):
    model = random_model(task, layers=1)
    tokens, other = tokens_for(model), tokens_for(model, seed=1)
    for name in model.all_hook_points:
        if name.endswith("hook_scale") and mode == "zero":
            continue  # it is a divisor
        without = ablate(model, name, mode)
        whole = without(tokens)
        for cut in (1, 3, 8):
            swapped = torch.cat([tokens[:, :cut], other[:, cut:]], dim=1)
            assert_close(without(swapped)[:, :cut], whole[:, :cut], msg=name)


def test_a_patterns_mean_is_by_query_and_key(model):
    name = "blocks.0.attn.hook_pattern"
    reference = tokens_for(model, REFERENCE_PROMPTS, stream=Stream.REFERENCE)
    mean, tokens = model.run_with_cache(reference)[1][name].mean(0), tokens_for(model)[:, :6]
    _, cache = ablate(model, name).run_with_cache(tokens)
    assert_close(cache[name], mean[:, :6, :6].expand(5, -1, -1, -1))


@pytest.mark.parametrize(
    "measure",
    [
        *(lambda m, mode=mode: probes.head_ablation(m, mode=mode, prompts=8) for mode in MODES),
        lambda m: probes.activation_patching(m, by="position", prompts=4),
        lambda m: probes.path_patching(m, prompts=4),
        lambda m: probes.previous_token(m, prompts=4),
        lambda m: probes.layer_readout(m, prompts=4),
        lambda m: mechicl.evaluate({"m": m}, "garg", prompts=4),
    ],
)
def test_probes_and_suites_see_what_the_same_edit_of_weights_does(model, measure):
    edited = copy.deepcopy(model).requires_grad_(False)
    edited.blocks[0].mlp.b_out += STEER
    edited.blocks[0].attn.W_O[1] = 0
    changed = intervene(ablate(model, "L0H1", "zero"), "L0.resid", add=STEER)
    table, expected = measure(changed), measure(edited)
    values = [name for name in expected if not name.endswith(("low", "high"))]
    assert_frame_equal(table[values], expected[values], atol=2e-4, rtol=1e-3)


def test_its_hooks_are_its_own_and_come_after_the_edit(model):
    tokens, steered = tokens_for(model), intervene(model, "L0.resid", set=STEER)
    _, cache = steered.run_with_cache(tokens, incl_bwd=True)
    assert cache["resid_post", 0].equal(STEER.expand(5, 14, 16))
    assert not cache["blocks.0.hook_mlp_out_grad"].any()
    before = predictions(steered)
    steered.add_hook("blocks.1.hook_resid_post", lambda value, hook: 0 * value)
    assert not predictions(steered).equal(before) and not model.is_hooked
    assert steered.W_U is model.W_U
    assert steered.is_hooked_at("blocks.0") and not steered.is_hooked_at("ln_final")


def test_name_and_origin_say_what_was_done_and_it_carries_over(tiny_run):
    def change(model):
        changed = intervene(ablate(model, "L0H1", seed=3), "L1.resid", add=STEER, tokens=[2, 4])
        changed.add_hook("hook_embed", lambda value, hook: 2 * value)
        return changed

    model, step = tiny_run.model(), tiny_run.snapshots[2]
    changed = change(model)
    assert changed.name == f"{model.name} without L0H1 (mean) with L1.resid (add at 2,4) (hooked)"
    assert changed.origin.interventions == ("L0H1 (mean)", "L1.resid (add at 2,4)")
    assert changed.origin.family != model.origin.family
    carried = changed.same_changes_on(tiny_run.model(step))
    assert predictions(carried).equal(predictions(change(tiny_run.model(step))))
    assert predictions(copy.deepcopy(changed)).equal(predictions(changed))


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        ("L0.resid", {}, "exactly one"),
        ("L0.resid", {"add": 1, "set": 0}, "exactly one"),
        ("L0.resid", {"add": torch.tanh}, "function= takes"),
        ("L0.resid", {"add": torch.nan}, "NaN"),
        ("L0.resid", {"add": torch.ones(3)}, r"\[3\], which does not broadcast to \[5, 14, 16\]"),
        ("L0.resid", {"function": torch.sum}, "shaped like its argument"),
        ("L0.resid", {"add": 1, "tokens": 500}, "202 tokens at most"),
        ("L0.resid", {"add": 1, "tokens": 0.5}, "a position or a list"),
        ("blocks.0.hook_resid_pots", {"add": 1}, "Did you mean 'blocks.0.hook_resid_post'"),
    ],
)
def test_bad_interventions_are_named(model, site, options, message):
    with pytest.raises(UserError, match=message):
        predictions(intervene(model, site, **options))
