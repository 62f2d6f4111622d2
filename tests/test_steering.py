"""Task and function vectors, against a planted model and against plain loops."""

import pytest
import torch
from conftest import random_model, save_language_model
from torch import nn
from torch.testing import assert_close
from transformer_lens.hook_points import HookPoint

from mechicl import LanguageModel, load, probes
from mechicl.errors import UserError
from mechicl.hooks import head_site, intervene
from mechicl.language.corpus import word_pairs
from mechicl.model import Blueprint
from mechicl.probes.steering.trials import make_trials
from mechicl.tasks import named_task

FEW = {"examples": 3, "selection": 3}


class Block(nn.Module):
    """Its two heads each give one number, and `writes` says which coordinate that goes to."""

    def __init__(self, heads, writes):
        super().__init__()
        self.heads, self.writes = heads, nn.Parameter(torch.eye(4)[writes])
        self.attn = nn.Module()
        self.attn.hook_z, self.hook_attn_out, self.hook_resid_post = (HookPoint() for _ in "abc")

    def forward(self, stream):
        z = self.attn.hook_z(torch.stack(self.heads(stream), -1)[..., None])
        return self.hook_resid_post(stream + self.hook_attn_out(z[..., 0] @ self.writes))


def fit_slope(stream):
    xs, ys = stream[:, ::2, 0], stream[:, 1::2, 0]
    products, squares = (nn.functional.pad(each.cumsum(1), (1, -1)) for each in (xs * ys, xs * xs))
    return stream[..., 0].sin(), (products / (squares + 1e-9)).repeat_interleave(2, 1)


class SlopeThenProduct(nn.Module):
    """The stream is (token, slope, prediction, unread). L0H1 fits the slope, and L1H0 uses it."""

    def __init__(self):
        super().__init__()
        product = Block(lambda s: (s[..., 0] * s[..., 1], s[..., 0].cos()), [2, 3])
        self.blocks = nn.Sequential(Block(fit_slope, [3, 1]), product)

    def forward(self, tokens):
        return self.blocks(nn.functional.pad(tokens, (0, 3)))[..., 2:3]


@pytest.fixture
def planted(monkeypatch):
    monkeypatch.setattr(Blueprint, "kinds", dict(Blueprint.kinds))

    class Planted(Blueprint):
        def build(self, task):
            return SlopeThenProduct()

    return Planted().make(named_task("linear", dim=1, points=12))


@pytest.mark.parametrize("name", ["task-vector", "function-vector"])
def test_the_planted_slope_is_transplanted_where_it_is_still_read(planted, name):
    result = probes.probe(name, planted)
    table, drawn = result.table, planted.task.prompts(256)
    assert table["chosen"].tolist() == [True, False]
    assert table["error"][0] < 1e-8 > table["few_shot"][0] and table["error"][1] > 0.5
    assert table["zero_shot"][0] == pytest.approx(float(drawn.ys[:, -1].square().mean()), 1e-5)
    assert table["other_task"][0] > table["zero_shot"][0] == pytest.approx(table["lift"][0])
    assert "vector. It gains 100% of" in result.findings[1]


def test_the_planted_head_ranks_first_and_is_needed(planted):
    heads = probes.function_heads(planted)
    assert heads["in_vector"].tolist() == [False, True, False, False]
    assert heads["score"][[0, 3]].tolist() == [0, 0]
    (row,) = probes.function_head_ablation(planted).itertuples()
    assert row.heads == "L0H1" and row.random == row.intact < 1e-8 and row.excess_low > 0
    assert "function heads matter more" in probes.probe("function-vector", planted).findings[-1]


def test_a_transformers_task_vector_is_that_of_a_plain_loop(model):
    table, drawn = probes.task_vector(model, examples=4, prompts=5), model.task.prompts(5)

    def state(points, hook):
        tokens = model.to_tokens(drawn.xs[:, points], drawn.ys[:, points])
        return model.run_with_cache(tokens)[1][hook][:, -2]

    for layer in range(2):
        hook = f"blocks.{layer}.hook_resid_post"
        vector = sum(state([0, 1, 2, 3, n], hook) - state([n], hook) for n in (4, 5)) / 2
        steered = intervene(model, hook, add=vector, tokens=0)
        errors = (steered.predict(drawn.xs[:, 6:], drawn.ys[:, 6:]) - drawn.ys[:, 6:]).square()
        expected = float(errors.mean()) / model.task.error_scale
        assert table["error"][layer] == pytest.approx(expected, 1e-4)


def test_zero_shot_prompts_are_given_the_scale_of_normalised_labels():
    model = random_model(normalise_labels=True)
    drawn, hook = model.task.prompts(5), "hook_output_scale"
    scale = model.run_with_cache(model.to_tokens(drawn.xs, drawn.ys))[1][hook][:, 8]
    alone = intervene(model, hook, set=scale, tokens=0).predict(drawn.xs[:, 6:], drawn.ys[:, 6:])
    expected = float((alone - drawn.ys[:, 6:]).square().mean()) / model.task.error_scale
    table = probes.task_vector(model, examples=4, prompts=5)
    assert table["zero_shot"][0] == pytest.approx(expected, 1e-4)


def test_retrievals_induction_head_is_found_and_is_needed():
    model = load("retrieval")
    table = probes.function_head_ablation(model, prompts=32, selection=16).set_index("without")
    assert table.loc["induction heads", "heads"] == "L1H3"
    assert table.loc["induction heads", "excess_low"] > 0


def text_trials(model, **options):
    given = dict.fromkeys(["words", "other", "prompts", "task"]) | FEW | {"seed": 0} | options
    return make_trials(model, **given)


def last_pass(network, question, part=None, edit=None, before=False):
    """The answer's probability on the plain network, and the last token's state at a part."""
    seen = []

    def hook(_, inputs, output=None):
        state = (inputs[0] if before else output).clone()
        seen.append(state[0, -1].clone())
        if edit:
            state[0, -1] = edit(state[0, -1])
        return state

    part = part or network.get_input_embeddings()
    register = part.register_forward_pre_hook if before else part.register_forward_hook
    with register(hook), torch.no_grad():
        logits = network(torch.tensor([question.tokens])).logits[0, -1]
    return float(logits.softmax(-1)[question.answer]), seen[0]


# The first three share the context. The window, and bloom's ALiBi, need a row for each head.
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mistral", "bloom"])
def test_head_effects_and_vectors_on_text_are_those_of_plain_loops(tmp_path, family):
    name = save_language_model(tmp_path, family)
    model, plain = LanguageModel(name), LanguageModel(name).network
    ends = ("o_proj", "attn.c_proj", "attention.dense")
    outputs = [part for name, part in plain.named_modules() if name.endswith(ends)]
    trials = list(text_trials(model).for_choosing())
    donors = trials[0].own
    table, vector = probes.function_heads(model, **FEW), 0
    for layer, head in ((0, 3), (1, 2)):
        part, own = outputs[layer], torch.arange(32) // 8 == head
        mean = sum(last_pass(plain, each, part, before=True)[1] for each in donors.shown) / 16

        def given(z, mean=mean, own=own):
            return mean.where(own, z)

        rises = [
            last_pass(plain, each.shuffled, part, given, True)[0]
            - last_pass(plain, each.shuffled)[0]
            for each in trials
        ]
        assert table["score"][4 * layer + head] == pytest.approx(sum(rises) / 3, 1e-3, 1e-8)
        vector = vector + part(mean * own) - part(0 * mean)
    with torch.no_grad():
        found = donors.function_vector((head_site(0, 3), head_site(1, 2)), model.sites("head"))
    assert_close(found[0], vector, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_task_vector_on_text_is_that_of_a_plain_loop(tiny_language_model):
    model, plain = LanguageModel(tiny_language_model), LanguageModel(tiny_language_model).network
    trial, streams = next(text_trials(model).for_scoring()), model.sites("resid")
    variants = [{site: edit} for site, edit in trial.own.task_vectors(streams).items()]
    found = trial.zero_shot.scores(variants).merit[0]
    for layer, block in enumerate(plain.model.layers):
        mean = sum(last_pass(plain, each, block)[1] for each in trial.own.shown) / 16
        expected, _ = last_pass(plain, trial.zero_shot, block, lambda _, mean=mean: mean)
        assert float(found[layer]) == pytest.approx(expected, rel=1e-3)


@torch.no_grad()
def test_an_intervention_at_the_last_token_reaches_every_variant(tiny_language_model):
    model = intervene(LanguageModel(tiny_language_model), "L0H1", add=3.0, tokens=-1)
    question = next(text_trials(model).for_scoring()).few_shot
    expected = model.logits(torch.tensor([question.tokens])).softmax(-1)[0, question.answer]
    assert_close(question.scores([{}] * 3).merit[0], expected.expand(3))


def test_scored_queries_occur_in_no_other_prompt(tiny_language_model):
    model = LanguageModel(tiny_language_model)
    trials, decode = text_trials(model, words="antonyms"), model.tokenizer.decode
    scored, choosing = list(trials.for_scoring()), list(trials.for_choosing())
    queries = {decode(each.zero_shot.tokens[1:]).partition("A:")[0] for each in scored}
    assert len(queries) == len(scored) == 52
    others = [each.few_shot for each in choosing] + scored[0].own.shown
    texts = [decode(each.tokens) for each in others]
    texts += [decode(each.few_shot.tokens).rpartition("Q:")[0] for each in scored]
    assert not any(query in text for query in queries for text in texts)
    assert all(decode([each.zero_shot.answer]).strip() for each in scored)


def test_a_users_opposites_are_set_beside_another_task(tiny_language_model, tmp_path):
    rows = [",".join(pair) for pair in word_pairs("antonyms")[:20]]
    (path := tmp_path / "mine.csv").write_text("\n".join(["input,output", *rows]))
    trials = text_trials(LanguageModel(tiny_language_model), words=path)
    assert trials.options["other"] == "country-capital"


def test_what_cannot_be_steered_is_refused(tiny_language_model, model):
    text = LanguageModel(tiny_language_model)
    for subject, options, message in [
        (text, {"prompts": 500}, "at most 53"),
        (text, {"examples": 80}, "too few"),
        (text, {"words": "antonyms", "other": "antonyms"}, "another task"),
        (model, {"words": "antonyms"}, "for language models"),
        (model, {"examples": 6}, "need 8 points"),
        (model, {"examples": 0}, "at least 2"),
        (model, {"heads": 5}, "from 1 to 4"),
        (random_model(blocks="mlp-only"), {}, "no attention heads"),
    ]:
        with pytest.raises(UserError, match=message):
            probes.function_vector(subject, **options)


@pytest.mark.download
def test_a_task_vector_teaches_smollm2_capitals():
    table = probes.task_vector(LanguageModel("hf:HuggingFaceTB/SmolLM2-135M"))
    (row,) = table[table["chosen"]].itertuples()
    assert row.zero_shot < 0.1 and row.accuracy > 0.6 and row.other_task < 0.1
