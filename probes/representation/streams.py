"""Reading the residual stream: through the model's own read-out, or by a fitted map."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from mechicl.hooks import OUTPUT_SCALE, at_each_layer, measurement, record
from mechicl.model import Transformer
from mechicl.model.edits import is_hooked
from mechicl.model.layers import LayerNorm, Residual
from mechicl.model.tokens import X_TOKENS, Tokens
from mechicl.predictor import Labels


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


def depths(model: Transformer) -> list[str]:
    return ["blocks.0.hook_resid_pre", *at_each_layer(model, "hook_resid_post")]


@measurement
def streams(
    model: Transformer, tokens: Tokens
) -> tuple[Float[Tensor, "depth batch point d_model"], Tensor]:
    """The stream at x tokens after 0, 1, ... blocks, and the scale that predictions get."""
    names = depths(model)
    effect = DirectEffect(model, tokens, names)
    return torch.stack([effect.cache[name][:, X_TOKENS] for name in names]), effect.label_scale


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
