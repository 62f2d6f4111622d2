"""Each key of a recipe, changed alone, against plain PyTorch."""

from math import cos, pi

import pytest
import torch
from conftest import TINY, advance
from torch import optim
from torch.testing import assert_close

from mechicl import RunSpec, UserError, make_spec
from mechicl.training import Trainer
from mechicl.training.recipes import RECIPE_KEYS

CPU = torch.device("cpu")
STEPS, RATE = 6, 3e-3
SMALL = TINY | {"model.layers": 1, "steps": STEPS, "learning_rate": RATE}


def trained(changes, recipe="paper"):
    trainer = Trainer(make_spec("lines", SMALL | {"recipe": recipe} | changes), CPU)
    batches = []
    for _ in range(STEPS):
        batches.append(trainer.batch())
        advance(trainer)
    return trainer, batches


def adam(**options):
    return lambda model: [optim.AdamW(model.parameters(), RATE, **{"weight_decay": 0} | options)]


def sgd(**options):
    return lambda model: [optim.SGD(model.parameters(), RATE, **options)]


def balanced(losses, step, first):
    """With a row of the log after the first step, and no other before the last."""
    weights = first.rsqrt() if step else torch.ones_like(first)
    return (losses * weights).sum() / weights.sum()


CASES = [
    ({"optimizer.beta1": 0.5, "optimizer.beta2": 0.8}, {"optimizers": adam(betas=(0.5, 0.8))}),
    ({"optimizer": "sgd"}, {"optimizers": sgd()}),
    ({"optimizer": {"kind": "sgd", "momentum": 0.9}}, {"optimizers": sgd(momentum=0.9)}),
    (
        {"optimizer": {"kind": "rms-prop", "alpha": 0.9}, "schedule.warm_up": 3},
        {
            "optimizers": lambda model: [optim.RMSprop(model.parameters(), RATE, alpha=0.9)],
            "factor": lambda step: min(1, (step + 1) / 3),
        },
    ),
    ({"weight_decay": 2}, {"optimizers": adam(weight_decay=2)}),
    (
        {"schedule": {"kind": "cosine", "warm_up": 0}},
        {"factor": lambda step: (1 + cos(pi * step / STEPS)) / 2},
    ),
    (
        {"schedule": {"kind": "linear", "warm_up": 2, "share": 0.5}},
        {"factor": lambda step: [1 / 2, 1, 1, 1, 2 / 3, 1 / 3, 0][step]},
    ),
    ({"clip": 0.1}, {"clip": 0.1}),
    ({"loss_weights": "last"}, {"reduce": lambda losses, *_: losses[-1]}),
    ({"loss_weights": "balanced"}, {"reduce": balanced}),
    ({"init": "large"}, {"init": "large"}),
]


def plain_pytorch(
    spec,
    batches,
    optimizers=None,
    factor=lambda step: 1,
    clip=torch.inf,
    reduce=lambda losses, *_: losses.mean(),
    init="gpt2",
):
    model = spec.model.make(spec.task, spec.seed, init)
    (optimizer,) = (optimizers or adam())(model)
    schedule, first = optim.lr_scheduler.LambdaLR(optimizer, factor), None
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        outputs = model(model.to_tokens(batch.xs, batch.ys))[:, ::2]
        losses = (outputs - batch.ys).square().mean((0, 2))
        first = losses.detach() if first is None else first
        reduce(losses, step, first).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        schedule.step()
    return model


def weights(model):
    # The keys' bias has no true gradient, so Adam moves it by rounding alone.
    kept = [weight for name, weight in model.named_parameters() if "b_K" not in name]
    return torch.nn.utils.parameters_to_vector(kept).detach()


@pytest.mark.parametrize(("changes", "oracle"), CASES, ids=[str(keys) for keys, _ in CASES])
def test_a_key_does_what_pytorch_does(users_classes, changes, oracle):
    trainer, batches = trained(changes)
    expected = weights(plain_pytorch(trainer.spec, batches, **oracle))
    without = weights(plain_pytorch(trainer.spec, batches))
    assert (weights(trainer.model) - expected).norm() < 1e-2 * (without - expected).norm()


def test_muon_takes_its_momentum_and_weight_decay_as_pytorchs_does():
    changes = {"optimizer": {"kind": "muon", "momentum": 0.3}, "weight_decay": 2}
    trainer = Trainer(make_spec("lines", SMALL | {"recipe": "paper"} | changes), CPU)
    ours = trainer.model.blocks[0].mlp.W_in
    start, theirs = ours.detach().clone(), ours.detach().clone()
    muon = optim.Muon([theirs], RATE, 2, 0.3, adjust_lr_fn="match_rms_adamw")
    rng = torch.Generator().manual_seed(0)
    trainer.optimise.rate.fill_(RATE)
    for _ in range(STEPS):
        # A true gradient has a low rank, and Muon would enlarge the rounding in its null space.
        ours.grad = torch.randn(ours.shape, generator=rng)
        theirs.grad = ours.grad.clone()
        trainer.optimise.descend()
        muon.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # PyTorch's works in bf16


@pytest.mark.parametrize("has_units", [True, False])
@pytest.mark.parametrize("precision", ["auto", "bf16", "float32"])
def test_precision_is_that_of_the_blocks(monkeypatch, precision, has_units):
    monkeypatch.setattr("mechicl.training.step.has_bf16_units", lambda _: has_units)
    trainer, seen = Trainer(make_spec("lines", SMALL | {"precision": precision}), CPU), []
    trainer.model.add_hook("blocks.0.mlp.hook_pre", lambda value, hook: seen.append(value.dtype))
    advance(trainer)
    in_bf16 = precision == "bf16" or (precision == "auto" and has_units)
    assert seen == [torch.bfloat16 if in_bf16 else torch.float32]


def test_a_recipe_is_nothing_but_its_keys():
    fast, _ = trained({}, "fast")
    spelt_out, _ = trained({key: getattr(fast.spec, key) for key in RECIPE_KEYS}, "paper")
    assert_close(spelt_out.model.state_dict(), fast.model.state_dict(), atol=0, rtol=0)


def test_log_every():
    assert [row["step"] for row in trained({"log_every": 4})[0].log] == [1, 4, 6]


def test_a_change_of_optimiser_keeps_the_recipes_betas():
    assert RunSpec(optimizer="adam").optimizer == RunSpec(recipe="adam").optimizer
    assert RunSpec(recipe="paper", optimizer="adam") == RunSpec(recipe="paper")
    assert RunSpec(recipe="paper", optimizer="muon").optimizer.beta2 == 0.999
    assert RunSpec(clip="none").clip == 0
    assert RunSpec(clip=5).replace(recipe="paper") == RunSpec(recipe="paper")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "adan"}, "Did you mean 'adam'"),
        ({"optimizer": "adam", "optimizer.momentum": 0.5}, "Unknown key 'momentum'"),
        ({"optimizer.beta2": 1}, "optimizer.beta2"),
        ({"schedule": "cosine", "schedule.share": 0.5}, "Unknown key 'share'"),
        ({"clip": -1}, "clip"),
        ({"precision": "fp16"}, "'auto', 'bf16' or 'float32'"),
    ],
)
def test_bad_keys_are_explained(changes, message):
    with pytest.raises(UserError, match=message):
        make_spec("lines", changes)
