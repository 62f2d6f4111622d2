"""The attention on one prompt, packed for the browser (see assets/heads.js)."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.errors import NotApplicable
from mechicl.hooks import head_site, hooked, measurement
from mechicl.language import LanguageModel
from mechicl.model import Model
from mechicl.predictor import Inputs, Labels
from mechicl.probes.attention.patterns import pattern_hooks
from mechicl.tasks import Symbols

CAPTION = (
    "Each row is a query, and each column a key that it attends to. Darker is more attention, on a "
    "square-root scale, and grey keys lie in the query's future. Click a head to open it. "
    "Scores to sort by are taken in distribution, whatever the prompt."
)
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


@dataclass(frozen=True)
class Scene:
    """`xs` is the input that each token belongs to, where tokens are (x, y) pairs."""

    patterns: Float[Tensor, "layer head query key"]
    tokens: list[str]
    xs: list[float] | None = None

    @property
    def names(self) -> list[str]:
        layers, heads = self.patterns.shape[:2]
        return [str(head_site(layer, head)) for layer in range(layers) for head in range(heads)]

    @property
    def size(self) -> int:
        return len(self.names) * len(self.tokens) * (len(self.tokens) + 1) // 2

    def packed(self, scores: dict[str, list[float]], compact: bool = False) -> dict[str, Any]:
        """A weight takes two bytes, or with `compact` one, which is good to two decimals."""
        weights = self.patterns[
            :, :, *torch.tril_indices(len(self.tokens), len(self.tokens))
        ].flatten()
        peak = float(torch.cat([weights.abs(), torch.ones(1)]).max())
        low, top = -1 if (weights < 0).any() else 0, 255 if compact else 65535
        codes = ((weights.sign() * (weights.abs() / peak).sqrt() - low) / (1 - low) * top).round()
        return {
            "weights": b64encode(
                codes.numpy().astype("u1" if compact else "<u2").tobytes()
            ).decode(),
            **{"peak": peak, "low": low, "top": top, "perLayer": self.patterns.shape[1]},
            **{"names": self.names, "tokens": self.tokens, "xs": self.xs, "parts": []},
            "kinds": [token[0] for token in self.tokens] if self.xs else None,
            "scores": scores,
            "sorts": list(scores),
        }


@measurement
def _patterns(model: Model | LanguageModel, tokens: Tensor) -> Tensor:
    names = pattern_hooks(model)
    # A scene numbers its layers from 0, so a gap would give heads the wrong names.
    if list(names) != list(range(len(names))):
        raise NotApplicable(f"Attention maps need a pattern in every layer of {model.name}.")
    found: list[Tensor] = []
    with hooked(model, dict.fromkeys(names.values(), found.append)):
        model(tokens)
    length = tokens.shape[1]
    return torch.cat([each.float().cpu() for each in found] or [torch.zeros(0, 0, length, length)])


def _value(numbers: Sequence[float]) -> str:
    return f"{numbers[0]:.2f}" if len(numbers) == 1 else f"({numbers[0]:.2f}, …)"


def prompt_scene(model: Model, xs: Inputs, ys: Labels) -> Scene:
    """The first prompt of the batch."""
    xs, ys = torch.as_tensor(xs)[:1], torch.as_tensor(ys)[:1]
    patterns = _patterns(model, model.to_tokens(xs, ys))
    names = [name.translate(_SUBSCRIPTS) for name in model.layout.token_names(xs.shape[1])]
    if isinstance(model.layout, Symbols):
        return Scene(
            patterns, [f"{name} = {x}" for name, x in zip(names, xs[0].tolist(), strict=True)]
        )
    values = [value for pair in zip(xs[0].tolist(), ys[0].tolist(), strict=True) for value in pair]
    tokens = [f"{name} = {_value(value)}" for name, value in zip(names, values, strict=True)]
    return Scene(patterns, tokens, xs[0, :, 0].repeat_interleave(2).tolist())


def token_scene(model: LanguageModel, tokens: list[int]) -> Scene:
    words = [model.tokenizer.decode([token]).replace("\n", "↵") for token in tokens]
    return Scene(_patterns(model, torch.tensor([tokens])), words)
