"""Guards for those of TransformerLens's tools that assume what does not hold here."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformer_lens import ActivationCache

from mechicl.errors import UserError

# For each kind of LayerNorm, the weights and biases that read its output.
_READERS = {
    "ln1": [(f"attn.W_{letter}", f"attn.b_{letter}") for letter in "QKV"],
    "ln2": [("mlp.W_in", "mlp.b_in")],
    "ln_final": [("unembed.W_U", "unembed.b_U")],
}


def fold_norms(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Weights of the same function, with each LayerNorm's gain and bias moved into its readers."""
    folded = dict(weights)
    for norm in (name.removesuffix(".w") for name in weights if name.endswith(".w")):
        kind = norm.rpartition(".")[2]
        gain, bias = weights[f"{norm}.w"], weights[f"{norm}.b"]
        for reader in _READERS[kind]:
            matrix, offset = (norm.removesuffix(kind) + name for name in reader)
            folded[offset] = weights[offset] + bias @ weights[matrix]
            folded[matrix] = gain[:, None] * weights[matrix]
        folded[f"{norm}.w"], folded[f"{norm}.b"] = gain.new_ones(gain.shape), 0 * bias
    return folded


class Cache(ActivationCache):
    """`apply_ln` leaves out LayerNorm's gain and bias, so it needs them folded away."""

    model: Any

    def _get_cached_ln_scale(self, *args: Any, **options: Any) -> Tensor:
        for name, weight in self.model.named_parameters():
            if name.endswith((".w", ".b")) and (weight != float(name.endswith(".w"))).any():
                raise UserError(
                    "apply_ln leaves out LayerNorm's gain and bias, and this model has them. Take "
                    "the cache and the weights from model.with_folded_norms(), which predicts the "
                    "same, or use mechicl.probes.contributions."
                )
        return super()._get_cached_ln_scale(*args, **options)

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> "Cache":
        sliced = super().apply_slice_to_batch_dim(batch_slice)
        return Cache(sliced.cache_dict, self.model, has_batch_dim=sliced.has_batch_dim)


def refuse_patching_by_position() -> None:
    """TransformerLens counts positions on the tokens' last axis, which here is a token's width.

    Its patching tells the model nothing of that, so the caller's own arguments are read.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "generic_activation_patch":
        frame = frame.f_back
    if frame and any("pos" in axis for axis in frame.f_locals.get("index_axis_names") or ()):
        raise UserError(
            "TransformerLens's patching by position miscounts the positions of real-valued "
            'tokens. Use mechicl.probes.activation_patching(model, by="position"), or give '
            "generic_activation_patch an index_df that lists them."
        )
