import pytest
import torch
import yaml
from torch.testing import assert_close
from transformers import GPT2Config, GPT2Model

import mechicl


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


@pytest.fixture
def theirs(tmp_path):
    torch.manual_seed(0)
    model = Theirs().eval()
    (tmp_path / "garg").mkdir()
    weights = model.state_dict() | {"_backbone.h.0.attn.masked_bias": torch.tensor(-1e4)}
    state = {"model_state_dict": weights, "optimizer_state_dict": {}, "train_step": 4500}
    torch.save(state, tmp_path / "garg/state.pt")
    torch.save(weights, tmp_path / "garg/model_100.pt")
    configure(tmp_path, "sparse_linear_regression", {"sparsity": 2})
    return model


def configure(folder, task, arguments):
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
    (folder / "garg/config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    ("flags", "trained"), [([], 9), (["--step=100"], 5), (["--set=task=retrieval"], 9)]
)
def test_predictions_match_hugging_face(cli, theirs, flags, trained):
    cli("import", "garg", "--out", "run", *flags)
    model = mechicl.load("run")
    p = model.task.prompts(5)
    assert_close(model.predict(p.xs, p.ys), theirs(p.xs, p.ys), atol=1e-5, rtol=1e-5)
    assert model.origin.trained_points == trained
    assert model.task.has_word_labels or model.task.function.active == 2
    assert "already holds" in cli("import", "garg", "--out", "run", status=2)


class Payload:
    def __reduce__(self):
        return open, ("executed", "w")


def test_only_tensors_are_loaded(cli, theirs, tmp_path):
    torch.save({"model_state_dict": Payload()}, "garg/state.pt")
    assert "other than tensors" in cli("import", "garg", "--out", "run", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["garg"]


def test_an_unknown_task_is_not_guessed(cli, theirs, tmp_path):
    configure(tmp_path, "word_mapping", {})
    assert "--set task=" in cli("import", "garg", "--out", "run", status=2)
