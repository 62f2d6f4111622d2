"""Precision, placement, and the models that are refused."""

import gc
import weakref

import pytest
import torch
import transformers
from conftest import save_language_model

from mechicl import LanguageModel, UserError, probes
from mechicl.language import Question, Script, answer, loading, placement
from mechicl.language.placement import Placement, place

GIB = 2**30
SMALL = {"vocab_size": 400, "hidden_size": 32, "num_hidden_layers": 2}
ENCODER = SMALL | {"num_attention_heads": 4, "intermediate_size": 32}


def saved_as(folder, family, **sizes):
    name = save_language_model(folder)
    config = transformers.AutoConfig.for_model(family, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return name


@pytest.mark.parametrize(
    ("free", "device", "dtype", "cards"),
    [
        ([80, 80], "cuda", torch.float32, []),
        ([24, 24], "cuda", torch.float32, [0, 1]),
        ([24, 24], "cuda:1", torch.bfloat16, []),
        ([2, 80], "cuda:1", torch.float32, []),
        ([24], "cuda", torch.bfloat16, []),
        ([12, 12], "cuda", torch.bfloat16, [0, 1]),
        ([12], "cuda", None, None),
    ],
)
def test_where_eight_billion_weights_go(monkeypatch, free, device, dtype, cards):
    monkeypatch.setattr(placement, "free_memory", lambda card: free[card.index] * GIB)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    model = ("hf:large", 8 * 10**9, torch.bfloat16, torch.device(device))
    if dtype is None:
        with pytest.raises(UserError, match=r"needs 14\.9 GiB.*--device cpu"):
            place(*model)
    else:
        placed = place(*model)
        assert (placed.dtype, list(placed.cards)) == (dtype, cards)


def test_a_model_stored_in_half_precision_runs_in_float32_if_it_fits(tmp_path, monkeypatch):
    name = save_language_model(tmp_path)
    network = LanguageModel(name).network.half()
    network.save_pretrained(tmp_path)
    assert LanguageModel(name).precision == "float32"

    def too_large(_, weights, stored, device):
        assert weights == sum(each.numel() for each in network.parameters())
        return Placement(stored, {})

    monkeypatch.setattr(loading, "place", too_large)
    with pytest.warns(UserWarning, match="runs in float16"):
        assert LanguageModel(name).precision == "float16"


def test_a_spread_model_gives_the_same_numbers(monkeypatch, tiny_language_model):
    """Accelerate spreads it over memory and disk here, with the hooks that it uses for cards."""
    whole = LanguageModel(tiny_language_model)
    monkeypatch.setattr(loading, "place", lambda *_: Placement(torch.float32, {"cpu": 135_000}))
    spread = LanguageModel(tiny_language_model)
    assert set(spread.network.hf_device_map.values()) == {"cpu", "disk"}
    script = [Script([1, 2, 3], [Question(1, [5, 6]), Question(2, [3])])]
    assert answer(spread, script) == answer(whole, script)
    ours, expected = (probes.probe("previous-token", m, prompts=2).table for m in (spread, whole))
    assert ours["score"].tolist() == pytest.approx(expected["score"].tolist())


@pytest.mark.parametrize("name", ["synthetic-words", "reversed-labels", "previous-token"])
def test_an_overflow_is_refused_with_its_cause(tiny_language_model, name):
    model = LanguageModel(tiny_language_model)
    attention = model.network.model.layers[0].self_attn
    attention.q_proj.weight.data *= 1000
    attention.k_proj.weight.data *= 1000
    options = {} if name == "previous-token" else {"examples": 2}
    probes.probe(name, model, prompts=2, **options)
    model.network.half()
    with pytest.raises(UserError, match=r"not finite\. Its activations overflow in float16"):
        probes.probe(name, model, prompts=2, **options)


def test_a_weight_that_is_not_finite_is_named(cli, tmp_path):
    name = save_language_model(tmp_path / "model")
    network = LanguageModel(name).network
    network.model.norm.weight.data[0] = torch.nan
    network.save_pretrained(tmp_path / "model")
    assert "weight model.norm.weight is not" in cli("probe", "synthetic-words", name, status=2)


def test_a_model_is_causal_by_what_it_does(cli, tmp_path):
    encoder = saved_as(tmp_path / "encoder", "roberta", **ENCODER)
    assert "depends on later tokens" in cli("probe", "reversed-labels", encoder, status=2)
    LanguageModel(saved_as(tmp_path / "decoder", "roberta", **ENCODER, is_decoder=True))
    for family in ("t5", "bart", "distilbert"):
        transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "decoder")
        with pytest.raises(UserError, match=f"not a causal language model.*{family}"):
            LanguageModel(str(tmp_path / "decoder"))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mamba", SMALL),
        ("lfm2", ENCODER | {"num_key_value_heads": 4, "layer_types": ["conv", "full_attention"]}),
        ("roberta", ENCODER | {"is_decoder": True}),
    ],
)
def test_a_model_without_the_parts_is_told_so_in_a_line(cli, tmp_path, family, sizes):
    name = saved_as(tmp_path / "model", family, **sizes)
    for command in (["probe", "prefix-matching"], ["probe", "induction-ablation"], ["view"]):
        message = cli(*command, name, "--out=page.html", status=2).partition("Error: ")[2]
        assert "TransformerLens" in message
        assert len(message.splitlines()) == 1
        assert len(message.replace(name, "")) < 200
    cli("probe", "reversed-labels", name, "--prompts=2", "--set=examples=1", "--set=words=antonyms")


def test_a_model_that_is_dropped_frees_its_memory(tiny_language_model):
    model = LanguageModel(tiny_language_model)
    answer(model, [Script([1, 2, 3], [Question(1, [5, 6])])])
    network = weakref.ref(model.network)
    del model
    gc.collect()
    assert network() is None


@pytest.mark.download
def test_pythia_is_refused_in_float16_and_roberta_always():
    model = LanguageModel("hf:EleutherAI/pythia-70m")
    assert model.precision == "float32"
    model.network.half()
    with pytest.raises(UserError, match="overflow in float16"):
        probes.probe("synthetic-words", model, prompts=2, examples=12)
    with pytest.raises(UserError, match="depends on later tokens"):
        LanguageModel("hf:FacebookAI/roberta-base")
