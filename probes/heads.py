"""A score for every head of a trained model, each beside its chance level.

Queries are x tokens, where predictions are made, unless a score says otherwise.
"""

from collections.abc import Callable, Iterator
from math import log

import pandas as pd
import torch
from torch import Tensor

from mechicl.errors import NotApplicable, UserError
from mechicl.estimators.neighbours import nearest_earlier
from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.evaluation.intervals import SHARE, Range
from mechicl.hooks import PROMPTS, at_each_layer, batches, measurement, require_heads
from mechicl.model import Transformer
from mechicl.model.tokens import TOKEN_KINDS, X_TOKENS, Y_TOKENS, TokenKind, token_count
from mechicl.predictor import Inputs, Labels
from mechicl.probes import patterns
from mechicl.probes.patterns import KeyMask, Statistic, attention_to, head_table, score_heads
from mechicl.probes.residual import DirectEffect
from mechicl.tasks import Task, Words

REPEATS = 4


def with_repeats(task: Task, xs: Inputs, ys: Labels) -> tuple[Inputs, Labels]:
    """Prompts in which inputs recur: a retrieval task's own, or a quarter of each, repeated."""
    if isinstance(task.inputs, Words) and task.inputs.count < task.points:
        return xs, ys
    order = torch.arange(task.points) % max(1, task.points // REPEATS)
    return xs[:, order], ys[:, order]


def _from_x(between_points: Tensor, keys: slice) -> KeyMask:
    """Lay a [batch, point, point] mask out over tokens, with x tokens as its queries."""
    length = token_count(between_points.shape[1])
    mask = torch.zeros(len(between_points), length, length, dtype=torch.bool)
    mask[:, X_TOKENS, keys] = between_points
    return mask


def _copies(xs: Inputs) -> KeyMask:
    return patterns.earlier_copies(_from_x((xs[:, :, None] == xs[:, None]).all(-1), X_TOKENS))


def require_patterns(model: Transformer) -> None:
    require_heads(model)
    if model.architecture.attention == "linear":
        raise NotApplicable(f"{model.name} has linear attention, whose weights are not shares.")
    if model.task.points < 2:
        raise NotApplicable("Head scores need prompts of at least two points.")


@measurement
def _score(
    model: Transformer,
    statistic: Callable[[Inputs], Statistic],
    prompts: int,
    seed: int,
    task: Task | None,
    repeat: bool = False,
    within: Range = SHARE,
) -> pd.DataFrame:
    require_patterns(model)

    def passes() -> Iterator[tuple[Tensor, Statistic]]:
        for drawn, _ in batches(model, prompts, seed, task):
            xs, ys = (
                with_repeats(task or model.task, drawn.xs, drawn.ys)
                if repeat
                else (drawn.xs, drawn.ys)
            )
            yield model.to_tokens(xs, ys), statistic(xs)

    return score_heads(model, passes(), within)


def prefix_matching(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Attention to the labels that followed earlier copies of the query."""
    return _score(
        model, lambda xs: attention_to(patterns.successors(_copies(xs))), prompts, seed, task, True
    )


def duplicate_token(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Attention to earlier copies of the query."""
    return _score(model, lambda xs: attention_to(_copies(xs)), prompts, seed, task, True)


def soft_prefix_matching(
    model: Transformer,
    *,
    neighbours: int = 3,
    prompts: int = PROMPTS,
    seed: int = 0,
    task: Task | None = None,
) -> pd.DataFrame:
    """Attention to the labels of the inputs nearest the query."""
    if not 0 < neighbours < (task or model.task).points - 1:
        raise NotApplicable(
            "neighbours must be at least 1, and fewer than the examples in context."
        )

    def statistic(xs: Inputs) -> Statistic:
        nearest = nearest_earlier(xs, xs, neighbours)
        nearest[:, : neighbours + 1] = False  # these queries have no choice to make
        return attention_to(_from_x(nearest, Y_TOKENS))

    return _score(model, statistic, prompts, seed, task)


def previous_token(
    model: Transformer,
    *,
    tokens: TokenKind = "y",
    prompts: int = PROMPTS,
    seed: int = 0,
    task: Task | None = None,
) -> pd.DataFrame:
    """Attention to the token before, by default from labels: that is what ties y to its x."""

    def statistic(xs: Inputs) -> Statistic:
        previous = patterns.previous_token(token_count(xs.shape[1]))
        keys = torch.zeros_like(previous)
        keys[:, TOKEN_KINDS[tokens]] = previous[:, TOKEN_KINDS[tokens]]
        return attention_to(keys)

    return _score(model, statistic, prompts, seed, task)


def _share_on(keys: slice) -> Callable[[Inputs], Statistic]:
    return lambda xs: attention_to(
        _from_x(torch.ones(1, xs.shape[1], xs.shape[1], dtype=torch.bool), keys)
    )


def x_share(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """The share of attention that goes to inputs."""
    return _score(model, _share_on(X_TOKENS), prompts, seed, task)


def y_share(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """The share of attention that goes to labels."""
    return _score(model, _share_on(Y_TOKENS), prompts, seed, task)


def entropy(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """The entropy of a query's attention, in nats, over all tokens."""
    largest = log(token_count((task or model.task).points))
    return _score(model, lambda _: patterns.entropy, prompts, seed, task, within=(0.0, largest))


@measurement
def copying(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """How far a head's direct output raises the prediction, per unit of the label it attends to."""
    require_patterns(model)
    pattern_names, z_names = (at_each_layer(model, f"attn.hook_{n}") for n in ("pattern", "z"))
    sums = RunningMean()
    for drawn, _ in batches(model, prompts, seed, task):
        xs, ys = with_repeats(task or model.task, drawn.xs, drawn.ys)
        effect = DirectEffect(model, model.to_tokens(xs, ys), [*pattern_names, *z_names])
        to_labels = torch.stack(
            [effect.cache[n][:, :, X_TOKENS, Y_TOKENS] for n in pattern_names], 1
        )
        attended = to_labels @ ys.to(to_labels)[:, None, None]
        output = torch.stack([effect.of_heads(layer) for layer in range(len(z_names))], 1)
        terms = torch.stack([attended, output, attended * output, attended**2], dim=-1)
        sums.add(terms.mean(3))
    attended, output, product, square = sums.result().draws.unbind(-1)
    variance = (square - attended**2).sum(-1).clamp(min=1e-12)
    return head_table(Estimate((product - attended * output).sum(-1) / variance)).assign(chance=0.0)


@measurement
def composition(model: Transformer) -> pd.DataFrame:
    """How much of each head's output a later head's queries, keys or values read (Elhage et al.).

    LayerNorm's centring and gain are folded into the reading head. Chance is for random matrices.
    """
    require_heads(model)
    if model.cfg.n_layers < 2:
        raise NotApplicable("Composition needs at least two layers.")
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise UserError(f"{model.name} has weights that are not finite.")

    def folded(weights: Tensor) -> Tensor:
        if not model.architecture.layer_norm:
            return weights.cpu().double()
        gains = torch.stack([block.get_parameter("ln1.w") for block in model.blocks])
        weights = (weights * gains[:, None, :, None]).cpu().double()
        return weights - weights.mean(2, keepdim=True)

    def unit_gram(matrices: Tensor) -> Tensor:
        norms = matrices.square().sum((2, 3), keepdim=True).clamp(min=1e-300)
        return (matrices @ matrices.mT / norms).flatten(2)

    qk, ov = folded(model.W_Q) @ folded(model.W_K).mT, folded(model.W_V) @ model.W_O.cpu().double()
    written, tables = unit_gram(ov.mT), []
    for kind, reader in {"Q": qk, "K": qk.mT, "V": ov}.items():
        # |AB|² is the inner product of AᵀA and BBᵀ.
        scores = torch.einsum("abx,cdx->abcd", written, unit_gram(reader)).clamp(min=0).sqrt()
        names = ["from_layer", "from_head", "layer", "head"]
        pairs = pd.MultiIndex.from_product(map(range, scores.shape), names=names).to_frame(
            index=False
        )
        tables.append(pairs.assign(kind=kind, score=scores.flatten().numpy()))
    table = pd.concat(tables).query("from_layer < layer").reset_index(drop=True)
    return table.assign(chance=model.cfg.d_model**-0.5)
