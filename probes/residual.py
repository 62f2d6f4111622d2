"""What the residual stream holds, and which parts put it there."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import one_hot, pad

from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.hooks import (
    OUTPUT_SCALE,
    PROMPTS,
    all_sites,
    at_each_layer,
    batches,
    measurement,
    record,
)
from mechicl.model import Transformer
from mechicl.model.edits import is_hooked
from mechicl.model.layers import LayerNorm, Residual
from mechicl.model.tokens import X_TOKENS, Tokens
from mechicl.predictor import Inputs, Labels
from mechicl.seeding import Stream, generator
from mechicl.tasks import GaussianMixture, Mixture, Prompts, Task

# Larger parameters, such as a network's weights, are not determined by a prompt.
_LARGEST_LATENT = 64


class DirectEffect:
    """One pass, with the final LayerNorm's scale held as it was, so that the read-out is linear."""

    def __init__(self, model: Transformer, tokens: Tokens, names: Iterable[str]) -> None:
        scales = [n for n in ("ln_final.hook_scale", OUTPUT_SCALE) if n in model.hook_dict]
        # Where a user edits the heads' results, those are no longer z times W_O.
        results = set(at_each_layer(model, "attn.hook_result"))
        edited = [
            name for name, part in model.named_modules() if name in results and is_hooked(part)
        ]
        self.model = model
        self.output, self.cache = record(model, tokens, [*names, *scales, *edited])
        ones = torch.ones_like(tokens[..., :1])
        self.label_scale = self.cache.get(OUTPUT_SCALE, ones)[:, X_TOKENS]
        self.scale = self.label_scale / self.cache.get("ln_final.hook_scale", ones)[:, X_TOKENS]
        self.weight: Tensor = model.unembed.W_U
        self.bias: Tensor = model.unembed.b_U
        if isinstance(model.ln_final, LayerNorm):
            self.bias = self.bias + model.ln_final.b @ self.weight
            self.weight = model.ln_final.w[:, None] * self.weight
            self.weight = self.weight - self.weight.mean(0)

    def of(self, name: str) -> Labels:
        return self.cache[name][:, X_TOKENS] @ self.weight * self.scale

    def of_heads(self, layer: int) -> Float[Tensor, "batch head point y_dim"]:
        if (name := f"blocks.{layer}.attn.hook_result") in self.cache:
            results = self.cache[name][:, X_TOKENS].transpose(1, 2)
            return results @ self.weight * self.scale[:, None]
        z = self.cache[f"blocks.{layer}.attn.hook_z"][:, X_TOKENS].transpose(1, 2)
        return z @ (self.model.blocks[layer].attn.W_O @ self.weight) * self.scale[:, None]

    def of_biases(self) -> Labels:
        """The read-out's biases and the attention layers'. An MLP's belongs to its own part."""
        biases = self.model.accumulated_bias(self.model.cfg.n_layers, include_mlp_biases=False)
        return biases @ self.weight * self.scale + self.bias * self.label_scale


@measurement
def contributions(model: Transformer, xs: Inputs, ys: Labels) -> dict[str, Labels]:
    """Each part's direct contribution to each prediction. They sum to the prediction.

    On a model with hooks, the part `hooks` is what they add to the stream or to the read-out.
    """
    layers, mlps = all_sites(model, "attn"), all_sites(model, "mlp")
    names = ["blocks.0.hook_resid_pre", *{site.hook for site in all_sites(model, "head") + mlps}]
    effect = DirectEffect(model, model.to_tokens(xs, ys), names)
    heads = [head for site in layers for head in effect.of_heads(site.layer).unbind(1)]
    parts = {"embedding": effect.of(names[0])}
    parts |= {str(site): part for site, part in zip(all_sites(model, "head"), heads, strict=True)}
    parts |= {str(site): effect.of(site.hook) for site in mlps} | {"bias": effect.of_biases()}
    if model.is_hooked:
        parts["hooks"] = effect.output[:, X_TOKENS] - sum(parts.values())
    return parts


def attribution(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Each part's share of the prediction, by projection onto it. The shares sum to 1."""
    overlaps = RunningMean()
    for drawn, _ in batches(model, prompts, seed, task):
        parts = contributions(model, drawn.xs, drawn.ys)
        stacked = torch.stack(list(parts.values()), dim=1)
        overlaps.add((stacked * stacked.sum(1, keepdim=True)).sum((2, 3)))
    draws = overlaps.result().draws
    shares = Estimate(draws / draws.sum(1, keepdim=True))
    return pd.DataFrame({"site": list(parts)} | shares.columns("share"))


def _depths(model: Transformer) -> list[str]:
    return ["blocks.0.hook_resid_pre", *at_each_layer(model, "hook_resid_post")]


@measurement
def streams(
    model: Transformer, tokens: Tokens
) -> tuple[Float[Tensor, "depth batch point d_model"], Tensor]:
    """The stream at x tokens after 0, 1, ... blocks, and the scale that predictions get."""
    names = _depths(model)
    effect = DirectEffect(model, tokens, names)
    return torch.stack([effect.cache[name][:, X_TOKENS] for name in names]), effect.label_scale


@measurement
def layer_predictions(
    model: Transformer, xs: Inputs, ys: Labels
) -> Float[Tensor, "depth batch point y_dim"]:
    """The model's own read-out, applied after 0, 1, ... blocks."""
    *earlier, _ = _depths(model)
    effect = DirectEffect(model, model.to_tokens(xs, ys), earlier)
    # Hooks on the read-out see every token, as they do in a pass.
    read = [model.unembed(model.ln_final(effect.cache[name]))[:, X_TOKENS] for name in earlier]
    return torch.stack([*(each * effect.label_scale for each in read), effect.output[:, X_TOKENS]])


def layer_readout(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """The error of the model's own read-out after each block, by context length."""
    errors = RunningMean()
    for drawn, _ in batches(model, prompts, seed, task):
        squares = (layer_predictions(model, drawn.xs, drawn.ys).cpu() - drawn.ys).square()
        errors.add(squares.mean(-1).transpose(0, 1) / (task or model.task).error_scale)
    result = errors.result()
    axes = pd.MultiIndex.from_product(map(range, result.draws.shape[1:]), names=["blocks", "k"])
    return axes.to_frame(index=False).assign(**result.columns("error"))


class LinearFit:
    """Lightly penalised least squares with an intercept at each depth, on data seen in batches."""

    def __init__(self) -> None:
        self.gram = self.cross = torch.zeros((), dtype=torch.float64)

    @staticmethod
    def _design(residuals: Residual) -> Tensor:
        return pad(residuals.cpu().double(), (0, 1), value=1.0)

    def add(
        self, residuals: Float[Tensor, "depth row d_model"], targets: Float[Tensor, "row n"]
    ) -> None:
        rows = self._design(residuals)
        self.gram, self.cross = (
            self.gram + rows.mT @ rows,
            self.cross + rows.mT @ targets.cpu().double(),
        )

    def __call__(
        self, residuals: Float[Tensor, "depth row d_model"]
    ) -> Float[Tensor, "depth row n"]:
        penalty = 1e-6 * self.gram.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
        ridge = torch.diag_embed(penalty.expand(self.gram.shape[:2]))
        return self._design(residuals) @ torch.linalg.solve(self.gram + ridge, self.cross)


def _latents(task: Task, prompts: Prompts) -> dict[str, Float[Tensor, "batch n"]]:
    function, parameters = task.base_function, prompts.parameters
    latents = {"label": prompts.ys[:, -1]}
    if isinstance(function, Mixture):
        return latents | {"class": one_hot(parameters["class"], len(function.of)).float()}
    if isinstance(function, GaussianMixture):
        latents["component"] = one_hot(parameters["component"], len(function.input_means)).float()
    return latents | {
        name: values.reshape(len(values), -1)
        for name, values in parameters.items()
        if values.is_floating_point() and values[0].numel() <= _LARGEST_LATENT
    }


def linear_probes(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Held-out R² of the task's parameters, read linearly from the stream at the last input.

    The control is the same probe, fitted to targets that were shuffled between prompts.
    """
    task, fit, rng = task or model.task, LinearFit(), generator(Stream.RESAMPLE, seed)
    for block in task.blocks(32 * model.cfg.d_model, seed, Stream.REFERENCE):
        tokens = model.to_tokens(block.xs, block.ys)
        last = [streams(model, tokens[rows])[0][:, :, -1] for rows in model.batches(tokens)]
        targets = torch.cat(list(_latents(task, block).values()), dim=1)
        shuffled = targets[torch.randperm(len(targets), generator=rng)]
        fit.add(torch.cat(last, dim=1), torch.cat([targets, shuffled], dim=1))
    misses, moments = RunningMean(), RunningMean()
    for drawn, tokens in batches(model, prompts, seed, task):
        latents = _latents(task, drawn)
        targets = torch.cat(list(latents.values()), dim=1)
        predicted = fit(streams(model, tokens)[0][:, :, -1]).unflatten(-1, (2, -1))
        misses.add((predicted - targets[:, None]).square().transpose(0, 1))
        moments.add(torch.stack([targets, targets**2], dim=-1))
    mean, square = moments.result().draws.unbind(-1)
    widths = [values.shape[1] for values in latents.values()]
    parts = zip(
        latents,
        misses.result().draws.split(widths, -1),
        (square - mean**2).split(widths, -1),
        strict=True,
    )
    tables = []
    for name, missed, variance in parts:
        r2 = Estimate(1 - missed.sum(-1) / variance.sum(-1)[:, None, None])
        columns = {"target": name, "blocks": np.arange(missed.shape[1])} | r2[:, 0].columns("r2")
        tables.append(pd.DataFrame(columns | {"shuffled": r2.draws[0, :, 1].numpy()}))
    return pd.concat(tables, ignore_index=True)
