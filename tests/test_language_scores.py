"""The language probes' numbers, on planted answers whose true accuracy is known."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch

from mechicl import LanguageModel
from mechicl.hooks import head_site
from mechicl.language import Answer
from mechicl.language.corpus import _phrases
from mechicl.probes.behaviour.accuracies import by_length, difference_columns
from mechicl.probes.behaviour.ambiguous_sentences import (
    MEANINGLESS_LABELS,
    ambiguous_sentences,
    under_mappings,
)
from mechicl.probes.behaviour.reversed_labels import reversed_findings, reversed_labels
from mechicl.probes.behaviour.synthetic_words import synthetic_words
from mechicl.probes.causal.induction_ablation import induction_ablation

MAPPINGS = torch.tensor(list(permutations(range(3))))
TRIALS, PROMPTS, LENGTHS = 100, 16, 20


def coverage(tables, truth, prefix=""):
    low, high = (np.hstack([t[prefix + end] for t in tables]) for end in ("low", "high"))
    return ((low <= truth) & (truth <= high)).mean()


@pytest.mark.parametrize("truth", [0.002, 0.03, 0.4, 0.97])
def test_accuracies_cover_the_truth_near_the_ends_too(truth):
    rng = torch.Generator().manual_seed(0)
    correct = (torch.rand(TRIALS, PROMPTS, LENGTHS, generator=rng) < truth).float()
    tables = [by_length(each) for each in correct]
    assert min(coverage(tables, truth), coverage(tables, truth, "late_")) >= 0.9
    assert np.median([t["late_high"] - t["late_low"] for t in tables]) < 0.25


@pytest.mark.parametrize("skill", [0, 0.3, 1])
def test_the_best_mapping_is_found_and_its_interval_allows_for_the_choice(skill):
    rng = torch.Generator().manual_seed(0)
    classes, guesses = torch.randint(3, (2, TRIALS, PROMPTS, LENGTHS), generator=rng)
    knows = torch.rand(classes.shape, generator=rng) < skill
    credit = torch.eye(3)[torch.where(knows, (classes + 1) % 3, guesses)]
    tables = [
        by_length(under_mappings(*each, MAPPINGS)) for each in zip(credit, classes, strict=True)
    ]
    truth = skill + (1 - skill) / 3
    assert min(coverage(tables, truth), coverage(tables, truth, "late_")) >= 0.9
    assert truth <= np.mean([t["late"] for t in tables]) < truth + 0.2


@pytest.mark.parametrize("truth", [0.004, 0.3])
def test_a_paired_difference_covers_the_truth(truth):
    rng = torch.Generator().manual_seed(0)
    changes = (torch.rand(TRIALS, PROMPTS, 10, generator=rng) < truth).float()
    assert coverage([difference_columns(each, "change") for each in changes], truth) >= 0.9


def plant(monkeypatch, likes):
    """A model that gives whichever answer `likes(tokens before, answer)` rates highest."""

    def answer(_, scripts):
        rated = [[likes(s.tokens[: q.prefix], q.tokens) for q in s.questions] for s in scripts]
        return [[Answer(each, each, each) for each in script] for script in rated]

    monkeypatch.setattr("mechicl.probes.behaviour.few_shot.answer", answer)


def test_a_model_that_gives_the_commonest_label_has_no_excess(monkeypatch, tiny_language_model):
    plant(monkeypatch, lambda before, label: float(before[2::2].count(label[0])))
    table = synthetic_words(LanguageModel(tiny_language_model), examples=30)
    assert table["accuracy"].tolist() == pytest.approx(table["commonest_label"].tolist())
    assert table["late"].tolist() == pytest.approx(table["late_commonest"].tolist())
    assert table["late_excess"].eq(0).all()
    assert table["late_excess_high"].between(0.001, 0.02).all()


def test_a_model_that_looks_words_up_exceeds_it_on_retrieval(monkeypatch, tiny_language_model):
    def recalls(before, label):
        return float((before[-1], label[0]) in zip(before[1::2], before[2::2], strict=False))

    plant(monkeypatch, recalls)
    table = synthetic_words(LanguageModel(tiny_language_model), examples=19)
    last = table[table["k"] == 19].set_index("task")
    assert last.loc["retrieval", "late"] == 1
    assert last["late_excess"].tolist() == pytest.approx(last["late"] - last["late_commonest"])
    assert last.loc["retrieval", "late_excess_low"] > 0.5
    assert last.loc["classification", "late_excess_low"] < 0


def test_a_model_that_reverses_the_query_is_credited_with_that(monkeypatch, tiny_language_model):
    model = LanguageModel(tiny_language_model)

    def reverses_query(before, tokens):
        query = model.tokenizer.decode(before).rpartition("Q: ")[2].removesuffix("\nA:")
        return float(model.tokenizer.decode(tokens).strip() == query[::-1])

    plant(monkeypatch, reverses_query)
    table = reversed_labels(model, words="antonyms", examples=3, prompts=4)
    assert table.groupby("answer", sort=False)["exact"].mean().to_dict() == {
        "reversed target": 0,
        "reversed query": 1,
        "control: target, unreversed": 0,
    }


def test_only_the_prompt_with_reversed_labels_shows_them(monkeypatch, tiny_language_model):
    model, shown = LanguageModel(tiny_language_model), []
    monkeypatch.setattr(
        "mechicl.probes.behaviour.reversed_labels.word_pairs",
        lambda _: [("hot", "cold"), ("up", "down")],
    )
    plant(monkeypatch, lambda before, _: shown.append(model.tokenizer.decode(before)) or 0.5)
    table = reversed_labels(model, words="two", examples=1, prompts=8)
    assert {text.split("\n")[1] for text in shown[:32]} == {"A:", "A: dloc", "A: nwod"}
    assert {text.split("\n")[1] for text in shown[32:]} == {"A:", "A: cold", "A: down"}
    assert (set(table["accuracy"]), set(table["exact"])) == ({0.5}, {0})


def test_late_is_the_later_half_in_the_table_and_in_words():
    table = by_length(torch.tensor([[0, 0, 0.3, 0.6, 0.9]] * 2), words="list", answer="target")
    assert table["late"][0] == pytest.approx(0.6)
    assert next(reversed_findings(table)).endswith("target 0.60.")


def test_a_model_that_always_goes_by_sentiment(monkeypatch, tiny_language_model):
    model = LanguageModel(tiny_language_model)

    def by_sentiment(before, tokens):
        query = model.tokenizer.decode(before).rpartition("Q: ")[2]
        own = [any(p + "." in query for p in each) for each in _phrases()["sentiment"].values()]
        return float(own[MEANINGLESS_LABELS.index(model.tokenizer.decode(tokens).strip())])

    plant(monkeypatch, by_sentiment)
    table = ambiguous_sentences(model, examples=3, prompts=40)
    right = table["scored"] == "sentiment"
    assert table["accuracy"][right].eq(1).all()
    assert table["late_low"][~right].lt(0.4).all()
    mapped = table["used"] != table["scored"]
    assert table["chance"][~mapped].mean() == pytest.approx(1 / 3, abs=0.02)
    assert 0.4 < table["chance"][mapped].mean() < 0.5


def test_ablation_names_its_rows_and_counts_only_words_seen_before(
    monkeypatch, tiny_language_model
):
    model, needed = LanguageModel(tiny_language_model), head_site(1, 2)
    scores = pd.DataFrame({"layer": [1], "head": [2], "score": [0.9], "chance": [0.01]})
    monkeypatch.setattr(
        "mechicl.probes.causal.induction_ablation.prefix_matching", lambda *_, **__: scores
    )

    def correct(model, scripts, classes):
        outputs = model.hook_dict[needed.hook](torch.ones(1, 1, 32)).reshape(4, 8)
        return (torch.arange(classes.shape[1]) >= 10).expand_as(classes) * outputs[2, 0]

    monkeypatch.setattr("mechicl.probes.causal.induction_ablation.synthetic_correct", correct)
    table = induction_ablation(model).set_index("without")
    assert table["accuracy"].to_dict() == {"nothing": 1, "induction heads": 0, "random heads": 1}
    assert table["change"].tolist() == [0, -1, 0]
    assert table.loc["induction heads", "heads"] == "L1H2"
