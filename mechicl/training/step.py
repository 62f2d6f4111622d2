"""One plain optimisation step."""

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.hardware import full_precision, has_bf16_units
from mechicl.model import Transformer
from mechicl.model.tokens import to_tokens
from mechicl.predictor import Inputs, Labels
from mechicl.training.muon import Muon
from mechicl.training.recipes import RECIPES
from mechicl.training.spec import RunSpec

GRADIENT_LIMIT = 1.0


class Step:
    """All that changes between steps lives in tensors, so a step never waits for the device.

    A stack of models passes `weights` with a first axis that counts them. Its buffers get one too.
    """

    def __init__(
        self,
        model: Transformer,
        spec: RunSpec,
        weights: dict[str, Tensor] | None = None,
        float32: bool = False,
    ) -> None:
        self.model, self.head_decay = model, spec.head_decay
        self.recipe = recipe = RECIPES[spec.recipe]
        self.weights: dict[str, Tensor] = weights or dict(model.named_parameters())
        self.members = self.weights["embed.b_E"].shape[:-1]
        device, points = model.device, model.task.points
        self.bf16 = recipe.tuned and has_bf16_units(device) and not float32
        self.rate = torch.zeros((), device=device)
        self.position_weights = torch.ones(*self.members, points, device=device)
        self.active = torch.ones(*self.members, points, device=device)
        # For each position since the last log line: squared error, squared label, step count.
        self.totals = torch.zeros(*self.members, 3, points, device=device)
        matrices = {
            name: weight
            for name, weight in self.weights.items()
            if recipe.muon and name.startswith("blocks") and ".W_" in name
        }
        self.muon = Muon(matrices, torch.bfloat16 if self.bf16 else torch.float32)
        self.adam_weights = {name: w for name, w in self.weights.items() if name not in matrices}
        self.adam = torch.optim.Adam(
            self.adam_weights.values(),
            lr=self.rate,
            betas=(0.9, 0.99 if recipe.tuned else 0.999),
            fused=True,
        )
        for weight in self.adam_weights.values():
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            self.adam.state[weight] = moments | {"step": torch.zeros((), device=device)}

    def __call__(self, xs: Inputs, ys: Labels) -> None:
        self.differentiate(xs, ys)
        self.descend()

    @torch.enable_grad()
    @full_precision()
    def differentiate(self, xs: Inputs, ys: Labels) -> None:
        """Add the batch's errors to the totals, and leave each weight its clipped gradient."""
        for weight in self.weights.values():
            weight.grad = None
        points = xs.shape[-2]
        errors = (self.predict(to_tokens(xs, ys)) - ys).square().mean((-3, -1))
        active = self.active[..., :points]
        weights = self.position_weights[..., :points] * active
        (errors * weights / weights.sum(-1, keepdim=True)).sum().backward()
        measures = torch.stack([errors.detach(), ys.square().mean((-3, -1)), active], dim=-2)
        self.totals[..., :points] += measures * active[..., None, :]
        if self.recipe.tuned:
            self.clip()

    @full_precision()
    def descend(self) -> None:
        self.adam.step()
        self.muon.step(self.rate)
        if self.head_decay:
            self._shrink_heads()

    def predict(self, tokens: Float[Tensor, "*members batch pos token_dim"]) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            return self.model.outputs(tokens)

    def clip(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.weights.values(), GRADIENT_LIMIT, foreach=True)

    @torch.no_grad()
    def _shrink_heads(self) -> None:
        """A group-lasso step on each head's W_O, which silences the heads that add little."""
        for layer in range(len(self.model.blocks)):
            w_o, w_q, b_q = (
                self.weights[f"blocks.{layer}.attn.{n}"] for n in ("W_O", "W_Q", "b_Q")
            )
            size = w_o.square().mean((-2, -1), keepdim=True).sqrt().clamp(min=1e-12)
            factor = (1 - self.head_decay * self.rate / size).clamp(min=0)
            # Queries shrink along, so that a silent head keeps no pattern to mislead a probe.
            for weight in (w_o, w_q, b_q[..., None]):
                weight.mul_(factor)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves and restores."""
        state = {f"model.{name}": weight.detach() for name, weight in self.weights.items()}
        state |= {f"muon.{shape}": momentum for shape, momentum in self.muon.momenta.items()}
        for name, weight in self.adam_weights.items():
            state |= {f"adam.{name}.{key}": value for key, value in self.adam.state[weight].items()}
        return state | {"position_weights": self.position_weights, "totals": self.totals}
