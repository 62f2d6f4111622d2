import pytest
import torch
from conftest import random_model
from torch.nn import functional
from torch.testing import assert_close

import mechicl
from mechicl import UserError
from mechicl.predictor import at_each_query

SHAPES = [
    {},
    {"positions": "rotary"},
    {"positions": "none"},
    {"blocks": "attention-only"},
    {"layer_norm": False},
    {"heads": 3, "head_width": 6},
]
OWN_SHAPES = [
    {"blocks": "mlp-only"},
    {"final_norm": False},
    {"attention": "linear"},
    {"attention": "signed-averaging"},
    {"normalise_labels": True},
]


def tokens_for(model, count=3, seed=0):
    prompts = model.task.prompts(count, seed)
    return model.to_tokens(prompts.xs, prompts.ys)


@pytest.mark.parametrize("shape", SHAPES + OWN_SHAPES, ids=str)
def test_every_hook_takes_effect_and_fused_paths_agree(shape):
    model = random_model(**shape)
    prompts = model.task.prompts(3)
    hooked, _ = model.run_with_cache(model.to_tokens(prompts.xs, prompts.ys))
    clean = model.predict(prompts.xs, prompts.ys)
    assert_close(clean, hooked[:, model.layout.queries], atol=1e-5, rtol=1e-4)

    def disturb(activation, hook):
        activation.mul_(1 + torch.rand_like(activation))

    for name in model.hook_dict:
        with model.hooks([(name, disturb)]):
            assert (model.predict(prompts.xs, prompts.ys) - clean).abs().max() > 1e-4, name
    assert model.predict(prompts.xs, prompts.ys).equal(clean)


def test_an_edit_of_resid_mid_reaches_the_residual_stream(model):
    with model.hooks([("blocks.0.hook_resid_mid", lambda value, hook: 0 * value)]):
        _, cache = model.run_with_cache(tokens_for(model))
    assert_close(cache["resid_post", 0], cache["mlp_out", 0])


def test_on_cuda_the_last_block_needs_no_mask(model, monkeypatch):
    tokens, calls = tokens_for(model), []
    expected, attend = model.outputs(tokens), functional.scaled_dot_product_attention

    def watched(*parts, attn_mask, is_causal):
        calls.append((attn_mask, is_causal))
        return attend(*parts, attn_mask=attn_mask, is_causal=is_causal)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    output = model.outputs(tokens)
    monkeypatch.undo()
    assert calls == [(None, True)] * 2
    assert_close(output, expected)


@pytest.mark.parametrize("kind", ["linear", "signed-averaging"])
def test_other_kinds_of_attention_follow_their_formulas(kind):
    model = random_model(attention=kind)
    _, cache = model.run_with_cache(tokens_for(model))
    scores = torch.einsum("bqhe,bkhe->bhqk", cache["q", 0], cache["k", 0]) / 8**0.5
    if kind == "linear":
        expected = scores.tril() / torch.arange(1, 15)[:, None]
    else:
        slopes = model.blocks[0].attn.log_slope.exp()[:, None, None]
        weights = ((1 + slopes * scores.abs()) ** (1.5 * scores.sign())).tril()
        expected = weights / weights.sum(-1, keepdim=True)
    assert_close(cache["pattern", 0], expected)


def test_the_label_scale_is_the_root_mean_square_so_far():
    model = random_model(normalise_labels=True)
    tokens = model.to_tokens(torch.ones(1, 3, 3), torch.tensor([[[1.0], [-7.0], [5.0]]]))
    scale = model.run_with_cache(tokens)[1]["hook_label_scale"]
    assert scale.flatten().tolist() == pytest.approx([0, 1, 1, 5, 5, 5])


def test_an_edit_in_place_leaves_earlier_cached_values(model):
    _, clean = model.run_with_cache(tokens_for(model))
    with model.hooks([("blocks.1.hook_resid_pre", lambda value, hook: value.zero_())]):
        _, cache = model.run_with_cache(tokens_for(model))
    assert cache["resid_post", 0].equal(clean["resid_post", 0])


def test_inference_kernels_agree_with_float64():
    model = random_model(width=128)
    prompts = model.task.prompts(64)
    fast = model.predict(prompts.xs, prompts.ys)
    assert_close(fast, model.double().predict(prompts.xs, prompts.ys), atol=5e-4, rtol=0)


@pytest.mark.parametrize("shape", SHAPES + OWN_SHAPES, ids=str)
def test_queries_in_one_pass_equal_a_pass_for_each(shape):
    model = random_model(**shape)
    p = model.task.replace(query="quadrant").prompts(5)
    expected = at_each_query(model.predict, p.xs, p.ys, p.queries)
    assert_close(model.predict_queries(p.xs, p.ys, p.queries), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("shape", SHAPES + OWN_SHAPES, ids=str)
def test_the_bf16_path_follows_float32_in_outputs_and_gradients(shape):
    model, results = random_model(**shape), []
    for bf16 in (False, True):
        with torch.autocast("cpu", torch.bfloat16, bf16):
            output = model.outputs(tokens_for(model, 32))
        gradients = torch.autograd.grad(output.square().mean(), list(model.parameters()))
        results.append((output, torch.cat([gradient.flatten() for gradient in gradients])))
    for exact, quick in zip(*results, strict=True):
        assert 0 < (quick - exact).norm() < 0.03 * exact.norm()


def test_predict_ignores_autocast(model):
    prompts = model.task.prompts(3)
    with torch.autocast("cpu", torch.bfloat16):
        inside = model.predict(prompts.xs, prompts.ys)
    assert inside.equal(model.predict(prompts.xs, prompts.ys))


def test_normalised_labels_scale_the_predictions():
    model = random_model(normalise_labels=True)
    prompts = model.task.prompts(5)
    for factor in (0.0, 1e-4, 1e6):
        scaled = model.predict(prompts.xs, factor * prompts.ys)
        assert_close(
            scaled, factor * model.predict(prompts.xs, prompts.ys), rtol=1e-4, atol=1e-5 * factor
        )


@pytest.mark.parametrize(
    ("xs", "ys", "message"),
    [
        (torch.ones(2, 4, 3), torch.ones(2, 4), "y_dim"),
        (torch.ones(2, 4, 2), torch.ones(2, 4, 1), "dimension 3"),
        (torch.ones(1, 102, 3), torch.ones(1, 102, 1), "at most 101 points"),
        (torch.ones(1, 2, 3), torch.tensor([[[0.0], [torch.nan]]]), r"ys\[0, 1, 0\] is not finite"),
    ],
)
def test_bad_prompts_are_named(model, xs, ys, message):
    with pytest.raises(UserError, match=message):
        model.predict(xs, ys)


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("lines", [-0.5456838, -1.8396105, -1.2162077, -0.7137384, -1.7529132, 0.2030551]),
        ("retrieval", [-0.0306617, -0.0227763, 1.3178816, -0.1091689, 0.4520808, -1.8124458]),
    ],
)
def test_bundled_models_predict_what_they_did_when_released(name, released):
    model = mechicl.load(name)
    p = model.task.prompts(64)
    found = model.predict(p.xs, p.ys)[:2, [1, 10, -1], 0].flatten()
    # Other processors round float32 differently.
    assert found.tolist() == pytest.approx(released, abs=2e-5)


def test_the_loss_is_the_tasks_own(model):
    p, tokens = model.task.prompts(3), tokens_for(model)
    output, loss = model(tokens, return_type="both")
    assert_close(loss, (model.predict(p.xs, p.ys) - p.ys).square().mean())
    assert output.equal(model(tokens))
    assert model(tokens, return_type=None) is None
    assert model(tokens[:, :-1], return_type="loss", loss_per_token=True).shape == (3, 6)
    with pytest.raises(UserError, match="Did you mean 'loss'"):
        model(tokens, return_type="los")
