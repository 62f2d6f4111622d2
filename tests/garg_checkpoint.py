"""A checkpoint in the format of Garg et al.'s code, and the model that it holds."""

import torch
import yaml
from transformers import GPT2Config, GPT2Model


class Theirs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = GPT2Config(
            n_positions=24, n_embd=16, n_layer=2, n_head=4, vocab_size=3, initializer_range=0.3
        )
        self._read_in, self._backbone = torch.nn.Linear(3, 16), GPT2Model(config)
        self._read_out, self._read_out_keep_dim = torch.nn.Linear(16, 1), torch.nn.Linear(16, 3)
        for weight in self.parameters():
            weight.data += 0.1 * torch.randn_like(weight)

    def forward(self, xs, ys):
        tokens = torch.zeros(len(xs), 2 * xs.shape[1], 3)
        tokens[:, ::2], tokens[:, 1::2, : ys.shape[-1]] = xs, ys
        hidden = self._backbone(inputs_embeds=self._read_in(tokens)).last_hidden_state
        return (self._read_out if ys.shape[-1] == 1 else self._read_out_keep_dim)(hidden)[:, ::2]


def configure(folder, task, arguments, dims=None, **training):
    points = {"start": 5, "end": 11, "inc": 2, "interval": 2000}
    config = {
        "model": {
            "family": "gpt2",
            "n_dims": 3,
            "n_positions": 12,
            "n_embd": 16,
            "n_layer": 2,
            "n_head": 4,
        },
        "training": {"task": task, "task_kwargs": arguments, "curriculum": {"points": points}},
    }
    config["training"] |= training
    if dims:
        config["training"]["curriculum"]["dims"] = dict(zip(points, dims, strict=True))
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def save_checkpoint(folder, step=100):
    torch.manual_seed(0)
    model = Theirs().eval()
    folder.mkdir()
    weights = model.state_dict() | {"_backbone.h.0.attn.masked_bias": torch.tensor(-1e4)}
    state = {"model_state_dict": weights, "optimizer_state_dict": {}, "train_step": 4500}
    torch.save(state, folder / "state.pt")
    torch.save(weights, folder / f"model_{step}.pt")
    configure(folder, "sparse_linear_regression", {"sparsity": 2})
    return model
