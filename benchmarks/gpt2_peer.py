"""What researchers use today: Hugging Face's GPT-2 between two linear maps, or on symbols."""

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2Model

from mechicl import RunSpec
from mechicl.seeding import Stream, generator


def _backbone(spec: RunSpec, **sizes: int | None) -> GPT2Model:
    shape = spec.model
    config = GPT2Config(
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        use_cache=False,
        **sizes,
    )
    return GPT2Model(config)


class Peer(nn.Module):
    def __init__(self, spec: RunSpec, device: str = "cpu") -> None:
        super().__init__()
        torch.manual_seed(spec.seed)
        self.task, shape = spec.task, spec.model
        self.read_in, self.read_out = (
            nn.Linear(self.task.dim, shape.width),
            nn.Linear(shape.width, 1),
        )
        self.backbone = _backbone(spec, n_positions=202)
        self.to(device)
        self.adam = torch.optim.Adam(self.parameters())
        self.rng = generator(Stream.TRAIN, device=device)

    def _embedded(self, xs: Tensor, ys: Tensor) -> Tensor:
        padded = nn.functional.pad(ys, (0, xs.shape[-1] - 1))
        return self.read_in(torch.stack([xs, padded], 2).flatten(1, 2))

    def forward(self, xs: Tensor, ys: Tensor) -> Tensor:
        output = self.backbone(inputs_embeds=self._embedded(xs, ys))
        return self.read_out(output.last_hidden_state)[:, ::2]

    def streams(self, xs: Tensor, ys: Tensor) -> Tensor:
        """The stream at each input, after each block."""
        output = self.backbone(inputs_embeds=self._embedded(xs, ys), output_hidden_states=True)
        return torch.stack(output.hidden_states[1:])[:, :, ::2]

    @torch.no_grad()
    def predict(self, xs: Tensor, ys: Tensor) -> Tensor:
        return self(xs, ys)

    def step(self, batch_size: int = 64, rate: float = 1e-4, clip: bool = False) -> None:
        """The defaults are the papers' recipe."""
        self.adam.param_groups[0]["lr"] = rate
        prompts = self.task.sample(batch_size, self.rng)
        self.adam.zero_grad()
        nn.functional.mse_loss(self(prompts.xs, prompts.ys).float(), prompts.ys).backward()
        if clip:
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        self.adam.step()


class SymbolPeer(nn.Module):
    """GPT-2 with AdamW on symbols. Like mechicl's model, it reads out at the answers alone."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        torch.manual_seed(spec.seed)
        self.task, self.batch_size = spec.task, spec.batch_size
        sizes = {"n_positions": self.task.points, "vocab_size": self.task.y_dim}
        self.backbone = _backbone(spec, **sizes, bos_token_id=None, eos_token_id=None)
        self.read_out = nn.Linear(spec.model.width, self.task.y_dim, bias=False)
        if spec.model.tie_embeddings:
            self.read_out.weight = self.backbone.wte.weight
        self.adam = torch.optim.AdamW(self.parameters(), betas=(0.9, 0.99), fused=True)
        self.rng = generator(Stream.TRAIN, spec.seed)

    def scored_outputs(self, xs: Tensor) -> Tensor:
        return self.read_out(self.task.objective.at_answers(self.backbone(xs)[0], xs))

    def step(self, rate: float) -> None:
        self.adam.param_groups[0]["lr"] = rate
        prompts, objective = self.task.sample(self.batch_size, self.rng), self.task.objective
        predictions = objective.finish(self.scored_outputs(prompts.xs))
        self.adam.zero_grad()
        objective.loss(predictions, objective.at_answers(prompts.ys, prompts.xs)).mean().backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        self.adam.step()
