"""One optimisation step: eager on a CPU, compiled and captured as a graph on CUDA."""

import gc
import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from shutil import which

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.hardware import full_precision, has_bf16_units
from mechicl.model import Transformer
from mechicl.model.tokens import X_TOKENS, to_tokens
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
        self, model: Transformer, spec: RunSpec, weights: dict[str, Tensor] | None = None
    ) -> None:
        self.model, self.head_decay = model, spec.head_decay
        self.recipe = recipe = RECIPES[spec.recipe]
        self.weights: dict[str, Tensor] = weights or dict(model.named_parameters())
        self.members = self.weights["embed.b_E"].shape[:-1]
        device, points = model.device, model.task.points
        self.bf16 = recipe.tuned and has_bf16_units(device)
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
            capturable=device.type == "cuda",
        )
        for weight in self.adam_weights.values():
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            self.adam.state[weight] = moments | {"step": torch.zeros((), device=device)}

    def __call__(self, xs: Inputs, ys: Labels) -> None:
        self.optimise(xs, ys)

    @torch.enable_grad()
    @full_precision()
    def optimise(self, xs: Tensor, ys: Tensor) -> None:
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
        self.adam.step()
        self.muon.step(self.rate)
        if self.head_decay:
            self._shrink_heads()

    def predict(self, tokens: Float[Tensor, "*members batch pos token_dim"]) -> Tensor:
        return self.model(tokens, rows=X_TOKENS, bf16=self.bf16)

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


class PaddedStep(Step):
    """A step on buffers of one shape, so that one CUDA graph serves every stage of a curriculum."""

    def __init__(
        self,
        model: Transformer,
        spec: RunSpec,
        weights: dict[str, Tensor] | None = None,
        eager: bool = False,
    ) -> None:
        super().__init__(model, spec, weights)
        shape = (*self.members, spec.batch_size, spec.task.points)
        self.xs = torch.zeros(*shape, spec.task.dim, device=model.device)
        self.ys = torch.zeros(*shape, spec.task.y_dim, device=model.device)
        self.lengths: list[int] = []
        self.targets: list[Tensor] = []
        self.run: Callable[[], None] = lambda: self.optimise(self.xs, self.ys)
        if model.device.type == "cuda" and not eager:
            self.run = Graph(self.run, model.device)
            # Without Triton, or the C compiler that it needs, the eager kernels are captured.
            if find_spec("triton") and any(map(which, (os.environ.get("CC", "gcc"), "clang"))):
                self.predict = torch.compile(self.predict, dynamic=False)  # type: ignore[method-assign]

    def load(self, batches: Sequence[tuple[Inputs, Labels]]) -> None:
        """A batch for each member. Short prompts leave old points, which the loss masks out."""
        lengths = [xs.shape[1] for xs, _ in batches]
        if lengths != self.lengths:
            self.lengths, self.targets = lengths, []
            xs, ys = (buffer.view(-1, *buffer.shape[-3:]) for buffer in (self.xs, self.ys))
            for index, points in enumerate(lengths):
                self.targets += [xs[index, :, :points], ys[index, :, :points]]
                self.active.view(len(lengths), -1)[index].fill_(0)[:points].fill_(1)
        torch._foreach_copy_(self.targets, [part for batch in batches for part in batch])

    def __call__(self, xs: Inputs, ys: Labels) -> None:
        self.load([(xs, ys)])
        self.run()


class Graph:
    """Calls `work` a few times, so that compilation is over, then replays it as a CUDA graph."""

    EAGER_CALLS = 3

    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        self.work, self.device, self.calls = work, device, 0
        self.stream, self.graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()

    def __call__(self) -> None:
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= self.EAGER_CALLS:
                self.stream.wait_stream(torch.cuda.current_stream())
                # Each shape that this process trains counts as a recompilation.
                with (
                    torch.cuda.stream(self.stream),
                    torch._dynamo.config.patch(recompile_limit=256),
                ):
                    self.work()
                torch.cuda.current_stream().wait_stream(self.stream)
                return
            if self.calls == self.EAGER_CALLS + 1:
                gc.collect()  # freeing an earlier run's graph in mid-capture would be an error
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.work()
            self.graph.replay()


def make_step(model: Transformer, spec: RunSpec, eager: bool = False) -> Step:
    return (PaddedStep if model.device.type == "cuda" and not eager else Step)(model, spec)
