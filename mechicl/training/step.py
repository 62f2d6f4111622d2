"""One optimisation step: eager on a CPU, compiled and captured as a graph on CUDA."""

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.hardware import has_bf16_units
from mechicl.model import Transformer
from mechicl.model.tokens import X_TOKENS, to_tokens
from mechicl.predictor import Inputs, Labels
from mechicl.training.muon import Muon
from mechicl.training.recipes import RECIPES
from mechicl.training.spec import RunSpec


class Step:
    """All that changes between steps lives in tensors, so a step never waits for the device."""

    def __init__(self, model: Transformer, spec: RunSpec) -> None:
        self.model, self.head_decay = model, spec.head_decay
        self.recipe = recipe = RECIPES[spec.recipe]
        device, points = model.device, model.task.points
        self.bf16 = recipe.tuned and has_bf16_units(device)
        self.rate = torch.zeros((), device=device)
        self.position_weights = torch.ones(points, device=device)
        self.active = torch.ones(points, device=device)
        # For each position since the last log line: squared error, squared label, step count.
        self.totals = torch.zeros(3, points, device=device)
        named = dict(model.named_parameters())
        self.weights = list(named.values())
        matrices: dict[str, Tensor] = {
            name: weight
            for name, weight in named.items()
            if recipe.muon and name.startswith("blocks") and ".W_" in name
        }
        self.muon = Muon(matrices, torch.bfloat16 if self.bf16 else torch.float32)
        self.adam = torch.optim.Adam(
            [weight for name, weight in named.items() if name not in matrices],
            lr=self.rate,
            betas=(0.9, 0.99 if recipe.tuned else 0.999),
            fused=True,
            capturable=device.type == "cuda",
        )

    def __call__(self, xs: Inputs, ys: Labels) -> None:
        self.model.zero_grad()
        loss, measures = self.loss(xs, ys)
        loss.backward()
        self.totals[:, : xs.shape[1]] += measures
        if self.recipe.tuned:
            torch.nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        self.update()

    def loss(self, xs: Inputs, ys: Labels) -> tuple[Tensor, Float[Tensor, "3 point"]]:
        predictions = self.model(to_tokens(xs, ys), rows=X_TOKENS, bf16=self.bf16)
        errors = (predictions - ys).square().mean((0, 2))
        active = self.active[: len(errors)]
        weights = self.position_weights[: len(errors)] * active
        measures = torch.stack([errors.detach(), ys.square().mean((0, 2)), active]) * active
        return (errors * weights).sum() / weights.sum(), measures

    def update(self) -> None:
        self.adam.step()
        self.muon.step(self.rate)
        if self.head_decay:
            self._shrink_heads()

    @torch.no_grad()
    def _shrink_heads(self) -> None:
        """A group-lasso step on each head's W_O, which silences the heads that add little."""
        for block in self.model.blocks:
            size = block.attn.W_O.square().mean((-2, -1), keepdim=True).sqrt().clamp(min=1e-12)
            factor = (1 - self.head_decay * self.rate / size).clamp(min=0)
            # Queries shrink along, so that a silent head keeps no pattern to mislead a probe.
            for weight in (block.attn.W_O, block.attn.W_Q, block.attn.b_Q[..., None]):
                weight.mul_(factor)

    def _buffers(self) -> dict[str, Tensor]:
        momenta = {f"muon.{shape}": momentum for shape, momentum in self.muon.momenta.items()}
        return momenta | {"position_weights": self.position_weights, "totals": self.totals}

    def state(self) -> dict[str, Tensor]:
        moments = self.adam.state_dict()["state"].items()
        adam = {f"adam.{i}.{key}": value for i, entry in moments for key, value in entry.items()}
        return self._buffers() | adam

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, buffer in self._buffers().items():
            buffer.copy_(state[name])
        for name, value in state.items():
            if name.startswith("adam."):
                _, index, key = name.split(".")
                weight = self.adam.param_groups[0]["params"][int(index)]
                self.adam.state[weight][key] = value.to(weight.device, copy=True)


class PaddedStep(Step):
    """A step on buffers of one shape. Short prompts are padded, and the padding is masked."""

    def __init__(self, model: Transformer, spec: RunSpec) -> None:
        super().__init__(model, spec)
        task = model.task
        self.xs = torch.zeros(spec.batch_size, task.points, task.dim, device=model.device)
        self.ys = torch.zeros(spec.batch_size, task.points, task.y_dim, device=model.device)

    def __call__(self, xs: Inputs, ys: Labels) -> None:
        points = xs.shape[1]
        self.xs[:, :points], self.ys[:, :points] = xs, ys
        self.active[:points].fill_(1)
        self.active[points:].fill_(0)
        self.run()

    def run(self) -> None:
        super().__call__(self.xs, self.ys)


class CapturedStep(PaddedStep):
    """Forward, backward and update replay as one CUDA graph, at every stage of a curriculum."""

    # Compilation and Adam's lazy state must be done with before capture. These are real steps.
    EAGER_STEPS = 3

    def __init__(self, model: Transformer, spec: RunSpec) -> None:
        super().__init__(model, spec)
        self.loss = torch.compile(self.loss, dynamic=False)  # type: ignore[method-assign]
        self.stream = torch.cuda.Stream(model.device)
        self.graph = torch.cuda.CUDAGraph()
        self.calls = 0

    def run(self) -> None:
        self.calls += 1
        with torch.cuda.device(self.model.device):
            if self.calls <= self.EAGER_STEPS:
                self.stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self.stream):
                    super().run()
                torch.cuda.current_stream().wait_stream(self.stream)
                return
            if self.calls == self.EAGER_STEPS + 1:
                self.model.zero_grad()
                with torch.cuda.graph(self.graph, stream=self.stream):
                    super().run()
            self.graph.replay()


def make_step(model: Transformer, spec: RunSpec) -> Step:
    if model.device.type == "cuda":
        return CapturedStep(model, spec)
    return Step(model, spec)
