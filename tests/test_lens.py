"""TransformerLens's habits on our model, held against its own."""

from importlib.metadata import version

import pandas as pd
import pytest
import torch
from conftest import random_model
from symbol_tasks import Counting
from test_model import OWN_SHAPES, SHAPES, tokens_for
from torch.testing import assert_close
from transformer_lens import patching

from mechicl import UserError
from mechicl.errors import NotApplicable
from mechicl.tasks import named_task


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("task", ["linear", "retrieval"])
def test_agrees_with_transformer_lens(shape, task):
    model = random_model(named_task(task, dim=3, points=7), **shape)
    tokens, exported = tokens_for(model), model.to_transformer_lens()
    output, cache = model.run_with_cache(tokens)
    their_output, their_cache = exported.run_with_cache(tokens)
    assert_close(output, their_output, atol=1e-5, rtol=1e-5)
    assert_close(model(tokens), their_output, atol=1e-5, rtol=1e-5)
    if type(exported).__name__ == "HookedTransformer":
        names = set(their_cache) & set(cache)
        assert set(their_cache) - names <= {"hook_pos_embed", "unembed.hook_in", "unembed.hook_out"}
    else:
        names = [name for name in cache if name.endswith(("resid_pre", "resid_post", "pattern"))]
    for name in names:
        assert_close(cache[name], their_cache[name], atol=1e-5, rtol=1e-5, msg=name)


@pytest.mark.parametrize("shape", OWN_SHAPES, ids=str)
def test_export_refuses_what_it_cannot_match(shape):
    with pytest.raises(UserError, match="no counterpart"):
        random_model(**shape).to_transformer_lens()


def test_cache_decompositions_sum_to_the_residual_stream(model):
    _, cache = model.run_with_cache(tokens_for(model))
    final = cache["resid_post", -1]
    assert_close(cache.decompose_resid().sum(0), final)
    assert_close(cache.accumulated_resid()[-1], final)
    assert_close(cache.get_full_resid_decomposition().sum(0), final, atol=1e-5, rtol=1e-5)
    assert_close(
        cache.stack_head_results(1).sum(0) + model.blocks[0].attn.b_O, cache["attn_out", 0]
    )


def test_apply_ln_is_refused_until_the_norms_are_folded(model):
    tokens = tokens_for(model)
    output, cache = model.run_with_cache(tokens)
    for own in (cache, cache.apply_slice_to_batch_dim((0, 2))):
        for decompose in (own.decompose_resid, own.stack_head_results):
            with pytest.raises(UserError, match="with_folded_norms"):
                decompose(apply_ln=True)
    with pytest.raises(UserError, match="with_folded_norms"):
        cache.stack_neuron_results(2, apply_ln=True, project_output_onto=model.unembed.W_U)
    for folded in (model.with_folded_norms(), model.to_transformer_lens()):
        parts = folded.run_with_cache(tokens)[1].decompose_resid(apply_ln=True)
        read = parts.sum(0) @ folded.unembed.W_U + folded.unembed.b_U
        assert_close(read, output, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@torch.no_grad()
def test_an_edit_of_the_copy_acts_as_on_the_model_or_is_refused(shape, in_place):
    model = random_model(**shape)
    tokens, exported, refused = tokens_for(model), model.to_transformer_lens(), set()
    if type(exported).__name__ == "HookedTransformer":
        exported.set_use_attn_result(True)

    def disturb(value, hook):
        factor = 1 + 0.3 * torch.arange(value.numel()).reshape(value.shape).sin()
        return value.mul_(factor) if in_place else value * factor

    for name in model.hook_dict:
        hooks = [(name, disturb)]
        try:
            theirs = exported.run_with_hooks(tokens, fwd_hooks=hooks)
        except (UserError, KeyError, ValueError):
            refused.add(name.rpartition(".")[2])
        else:
            ours = model.run_with_hooks(tokens, fwd_hooks=hooks)
            assert_close(theirs, ours, atol=1e-4, rtol=1e-4, msg=name)
    assert refused <= {"hook_attn_scores", "hook_result", "hook_rot_q", "hook_rot_k"}


def test_a_copy_is_refused_while_it_would_lose_hooks(model):
    model.add_hook("blocks.0.attn.hook_z", lambda value, hook: 0 * value)
    for copy in (model.to_transformer_lens, model.with_folded_norms):
        with pytest.raises(UserError, match="Make the copy first"):
            copy()


@torch.no_grad()
def test_transformer_lens_patching_by_position_needs_the_positions_listed(model):
    tokens = tokens_for(model)
    for subject in (model, model.to_transformer_lens()):
        _, clean = subject.run_with_cache(tokens)
        for by_position in (
            patching.get_act_patch_resid_pre,
            patching.get_act_patch_attn_head_pattern_dest_src_pos,
        ):
            with pytest.raises(UserError, match="by position"):
                by_position(subject, tokens, clean, torch.sum)
    listed = pd.DataFrame({"layer": 0, "pos": range(14)})
    scores = patching.generic_activation_patch(
        model, tokens, clean, torch.sum, patching.layer_pos_patch_setter, "resid_pre", None, listed
    )
    assert scores.shape == (14,)


def test_the_decomposition_before_an_mlp_includes_its_attention_layer(model):
    _, cache = model.run_with_cache(tokens_for(model))
    parts = cache.get_full_resid_decomposition(1, mlp_input=True)
    assert_close(parts.sum(0), cache["resid_mid", 1], atol=1e-5, rtol=1e-5)


def test_factored_circuits(model):
    attention = model.blocks[1].attn
    assert_close(model.QK.AB[1, 0], attention.W_Q[0] @ attention.W_K[0].T)
    assert_close(attention.OV.AB[1], attention.W_V[1] @ attention.W_O[1])


def test_transformer_lens_head_patching(model):
    _, clean = model.run_with_cache(tokens_for(model))
    corrupted = tokens_for(model, seed=1)
    with torch.no_grad():
        grid = patching.get_act_patch_attn_head_out_all_pos(model, corrupted, clean, torch.sum)

    def patch(z, hook):
        z[:, :, 1] = clean[hook.name][:, :, 1]

    by_hand = model.run_with_hooks(corrupted, fwd_hooks=[("blocks.0.attn.hook_z", patch)])
    assert grid.shape == (2, 2)
    assert_close(grid[0, 1], by_hand.sum())


def test_a_misspelt_filter_is_an_error(model):
    with pytest.raises(UserError, match=r"Did you mean 'blocks\.0\.attn\.hook_pattern'"):
        model.run_with_cache(tokens_for(model), names_filter="blocks.0.attn.hook_patern")
    with pytest.raises(UserError, match="matches no hook"):
        model.run_with_cache(tokens_for(model), names_filter=lambda name: False)


def test_on_symbols_it_is_transformer_lenss_language_model():
    model = random_model(Counting(symbols=5, points=9))
    p, exported = model.task.prompts(4), model.to_transformer_lens()
    assert_close(model.predict(p.xs, p.ys), exported(p.xs).log_softmax(-1), atol=1e-5, rtol=1e-5)
    for per_token in (False, True):
        ours, theirs = (
            each(p.xs, return_type="loss", loss_per_token=per_token) for each in (model, exported)
        )
        assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    with pytest.raises(UserError, match="integer tokens"):
        model(p.xs.float())
    with pytest.raises(UserError, match="these are symbols"):
        random_model(model.task, normalise_labels=True)


@pytest.mark.parametrize("shape", [{}, {"normalise_labels": True}], ids=str)
def test_a_pass_stops_and_starts_at_any_layer(shape):
    model = random_model(**shape)
    tokens = tokens_for(model)
    output, cache = model.run_with_cache(tokens)
    for layer, name in [(0, ("resid_pre", 0)), (-1, ("resid_pre", 1)), (2, ("resid_post", 1))]:
        stream = model(tokens, stop_at_layer=layer)
        assert_close(stream, cache[name])
        assert_close(model(stream, start_at_layer=layer, tokens=tokens), output)
    if shape:
        with pytest.raises(UserError, match="pass tokens= too"):
            model(stream, start_at_layer=1)


def test_a_plain_cache_has_the_inputs_only_once_they_are_switched_on(model):
    tokens, inputs = tokens_for(model), ("_input", "hook_attn_in", "hook_mlp_in")
    for names_filter in (None, lambda name: "blocks.0" in name):
        _, cache = model.run_with_cache(tokens, names_filter=names_filter)
        assert not any(name.endswith(inputs) for name in cache)
    _, named = model.run_with_cache(tokens, names_filter="blocks.0.hook_q_input")
    assert named["q_input", 0].equal(cache["resid_pre", 0][:, :, None].expand(-1, -1, 2, -1))
    model.add_hook("blocks.0.hook_mlp_in", lambda value, hook: 0 * value)
    model.reset_hooks()
    assert not model.is_hooked
    model.cfg.use_split_qkv_input = True
    model.set_use_attn_result(False)
    _, cache = model.run_with_cache(tokens)
    assert "blocks.1.hook_v_input" in cache
    assert "blocks.1.attn.hook_result" not in cache


def test_a_weight_or_switch_that_the_model_lacks_is_named():
    model = random_model(blocks="attention-only", positions="rotary")
    for ask in (lambda: model.b_in, lambda: model.W_pos, lambda: model.set_use_hook_mlp_in(True)):
        with pytest.raises(NotApplicable, match="has no"):
            ask()
    assert (model.cfg.dtype, model.double().cfg.dtype) == (torch.float32, torch.float64)


needs_hooked_transformer = pytest.mark.skipif(
    not version("transformer-lens").startswith("3."), reason="version 4 has no HookedTransformer"
)


def switched_on(task=None, **shape):
    """A model and the real HookedTransformer, with the same weights and every switch on."""
    model = random_model(task, **shape).with_folded_norms()
    pair = model, model.to_transformer_lens()
    for each in pair:
        for switch in ("attn_result", "attn_in", "split_qkv_input", "hook_mlp_in"):
            getattr(each, f"set_use_{switch}")(True)
    return pair


@needs_hooked_transformer
def test_weights_and_layer_ranges_are_hooked_transformers():
    model, theirs = switched_on(Counting(symbols=5, points=9))
    weights = "W_E W_U b_U W_pos W_Q W_K W_V W_O b_Q b_K b_V b_O W_in W_out b_in b_out"
    for name in weights.split():
        assert getattr(model, name).equal(getattr(theirs, name)), name
    assert model.cfg.dtype == theirs.cfg.dtype
    tokens = tokens_for(model)
    for layer in (0, 1, -1, 2):
        stream = theirs(tokens, stop_at_layer=layer)
        assert_close(model(tokens, stop_at_layer=layer), stream)
        assert_close(*(each(stream, start_at_layer=layer) for each in (model, theirs)))


@needs_hooked_transformer
@pytest.mark.parametrize("shape", [{}, {"positions": "rotary"}], ids=str)
def test_activations_and_gradients_are_hooked_transformers(shape):
    pair = switched_on(Counting(symbols=5, points=9), **shape)
    for each in pair:
        each.set_use_attn_in(False)  # beside split inputs, HookedTransformer gives it no gradient
    ours, theirs = (
        each.run_with_cache(tokens_for(pair[0]), return_type="loss", incl_bwd=True)[1]
        for each in pair
    )
    assert set(ours) == {name for name in theirs if not name.startswith("unembed")}
    for name in ours:
        # Queries, keys and values each pass ln1, and which of its three gradients stays is open.
        if not ("ln1" in name and name.endswith("_grad")):
            assert_close(ours[name], theirs[name], atol=1e-5, rtol=1e-4, msg=name)


@needs_hooked_transformer
@pytest.mark.parametrize("point", ["q_input", "k_input", "v_input", "attn_in", "mlp_in"])
@torch.no_grad()
def test_an_edit_of_an_input_acts_as_in_hooked_transformer(point):
    pair = switched_on()
    tokens = tokens_for(pair[0])
    # With split inputs, HookedTransformer discards what hook_attn_in gives.
    pair[1].set_use_split_qkv_input(point != "attn_in")

    def disturb(value, hook):
        value[:, :, 1] += torch.arange(value.shape[-1]).sin()[: value[0, 0, 1].numel()] + 1

    ours, theirs = (
        each.run_with_hooks(tokens, fwd_hooks=[(f"blocks.0.hook_{point}", disturb)])
        for each in pair
    )
    assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    assert (ours - pair[0](tokens)).abs().max() > 1e-3


def test_cached_gradients_are_autograds(model):
    tokens = tokens_for(model)
    _, cache = model.run_with_cache(tokens, incl_bwd=True)
    stream = model(tokens, stop_at_layer=1)
    loss = model(stream, return_type="loss", start_at_layer=1, tokens=tokens)
    assert_close(cache["blocks.1.hook_resid_pre_grad"], torch.autograd.grad(loss, stream)[0])
