"""Wang et al.'s experiments on pretrained language models."""

from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

from mechicl.errors import UserError
from mechicl.evaluation.estimates import mean_of
from mechicl.evaluation.intervals import SHARE
from mechicl.language import LanguageModel, Question, Script, answer
from mechicl.language.corpus import CRITERIA, WORD_LISTS, reverse, sentences, word_pairs
from mechicl.probes.language_intervals import best_share_columns, difference_columns
from mechicl.seeding import Stream, generator

PROMPTS, MAX_PROMPTS, MAX_EXAMPLES = 32, 10_000, 10_000
MEANINGLESS_LABELS = ("RqF", "IwZ", "SdK")
CLASSES, VOCABULARY, FEATURES, LABEL_OFFSET = 10, 1000, 30, 10_000


def _rng(name: str, prompts: int, examples: int, seed: int) -> Generator:
    if not (1 <= prompts <= MAX_PROMPTS and 1 <= examples <= MAX_EXAMPLES):
        raise UserError(f"prompts and examples must each be from 1 to {MAX_PROMPTS:,}.")
    return generator(Stream.TEST, f"{name}{seed}")


def _choose(count: int, among: int, rng: Generator, what: str) -> list[int]:
    if count > among:
        raise UserError(
            f"{what} has {among} distinct entries, and a prompt needs {count}. Lower examples."
        )
    return torch.randperm(among, generator=rng)[:count].tolist()


def few_shot(
    model: LanguageModel, pairs: Sequence[tuple[str, str]], asked: Sequence[Sequence[str]]
) -> Script:
    """Todd et al.'s template. Each of `asked[k]` is scored as the answer after k examples."""
    tokens, questions = list(model.start), []
    for k, ((query, label), candidates) in enumerate(zip(pairs, asked, strict=True)):
        tokens += (
            model.encode(f"\n\nQ: {query}\nA:", after="a") if k else model.encode(f"Q: {query}\nA:")
        )
        questions += [Question(len(tokens), model.encode(f" {c}", after="A:")) for c in candidates]
        tokens += model.encode(f" {label}", after="A:")
    return Script(tokens, questions)


def _answers(model: LanguageModel, scripts: Sequence[Script], lengths: int) -> Tensor:
    """[measure, prompt, context length, candidate], with the measures of `Answer`."""
    return torch.tensor(answer(model, scripts)).unflatten(1, (lengths, -1)).movedim(-1, 0)


def _later_half(lengths: int) -> slice:
    return slice(lengths // 2, None)


def _by_length(credit: Tensor, **columns: object) -> pd.DataFrame:
    """`credit` is [prompt, k], or [prompt, mapping, k] to take the best mapping at each k.

    `late` is the mean over the later half of the prompt.
    """
    lengths = credit.shape[-1]
    credit = credit.reshape(len(credit), -1, lengths)
    accuracy = best_share_columns(credit, None, "accuracy")
    late = best_share_columns(credit, _later_half(lengths), "late", "late_")
    return pd.DataFrame(columns | {"k": np.arange(lengths)} | accuracy | late)


def reversed_labels(
    model: LanguageModel,
    *,
    words: str | Path | Sequence[str | Path] = WORD_LISTS,
    examples: int = 20,
    prompts: int = PROMPTS,
    seed: int = 0,
) -> pd.DataFrame:
    """With labels spelt backwards, how often the model gives the target reversed, or the query.

    Accuracy is the paper's: the share of a word's tokens ranked first, with the true ones fed in.
    `exact` needs all of them. The control is the same prompt with its labels spelt forwards.
    """
    sources = [words] if isinstance(words, str | Path) else words
    lists, tables = {source: word_pairs(source) for source in sources}, []
    for source, pairs in lists.items():
        rng = _rng("words", prompts, examples, seed)
        drawn = [
            [pairs[i] for i in _choose(examples + 1, len(pairs), rng, str(source))]
            for _ in range(prompts)
        ]
        backwards = [
            few_shot(
                model,
                [(q, reverse(a)) for q, a in shots],
                [[reverse(a), reverse(q)] for q, a in shots],
            )
            for shots in drawn
        ]
        forwards = [few_shot(model, shots, [[a] for _, a in shots]) for shots in drawn]
        top1 = torch.cat(
            [_answers(model, each, examples + 1)[0] for each in (backwards, forwards)], dim=-1
        )
        names = ("reversed target", "reversed query", "control: target, unreversed")
        for name, shares in zip(names, top1.unbind(-1), strict=True):
            table = _by_length(shares, words=str(source), answer=name)
            tables.append(table.assign(exact=(shares == 1).float().mean(0).numpy()))
    return pd.concat(tables, ignore_index=True)


def synthetic_scripts(
    model: LanguageModel, repeat: bool, examples: int, prompts: int, seed: int
) -> tuple[list[Script], Tensor]:
    """Prompts of word and label ids, and their classes. With `repeat`, ten words go round."""
    rng, ordinary = _rng("synthetic", prompts, examples, seed), model.ordinary_tokens
    first = min(LABEL_OFFSET, len(ordinary) - CLASSES)
    labels = ordinary[first : first + CLASSES]
    others = ordinary[~torch.isin(ordinary, labels)]
    vocabulary = others[torch.randperm(len(others), generator=rng)[:VOCABULARY]]
    features = model.embeddings[vocabulary, :FEATURES].float().cpu()
    scripts, classes = [], []
    for _ in range(prompts):
        chosen = torch.randperm(len(vocabulary), generator=rng)
        chosen = chosen[torch.arange(examples + 1) % (CLASSES if repeat else len(chosen))]
        classes.append(
            (features[chosen] @ torch.randn(features.shape[1], CLASSES, generator=rng)).argmax(1)
        )
        tokens = (
            model.start
            + torch.stack([vocabulary[chosen], labels[classes[-1]]], 1).flatten().tolist()
        )
        prefixes = range(len(model.start) + 1, len(tokens), 2)
        scripts.append(
            Script(tokens, [Question(at, [label]) for at in prefixes for label in labels.tolist()])
        )
    return scripts, torch.stack(classes)


def synthetic_correct(model: LanguageModel, scripts: Sequence[Script], classes: Tensor) -> Tensor:
    return (_answers(model, scripts, classes.shape[1])[2].argmax(-1) == classes).float()


def commonest_label_correct(classes: Tensor) -> Tensor:
    seen = torch.nn.functional.one_hot(classes, CLASSES)
    return ((seen.cumsum(1) - seen).argmax(-1) == classes).float()


def synthetic_words(
    model: LanguageModel, *, examples: int = 100, prompts: int = PROMPTS, seed: int = 0
) -> pd.DataFrame:
    """Accuracy among ten labels that a random linear map of the model's own embeddings assigns.

    In retrieval the same ten words repeat. Classes are not equally common, so beside chance stands
    the accuracy of always answering the label seen most often so far. `late_excess` is the
    model's lead over that, on the same prompts.
    """
    tables = []
    for task in ("classification", "retrieval"):
        scripts, classes = synthetic_scripts(model, task == "retrieval", examples, prompts, seed)
        correct = synthetic_correct(model, scripts, classes)
        commonest, later = commonest_label_correct(classes), _later_half(examples + 1)
        late = commonest[:, later]
        tables.append(
            _by_length(correct, task=task).assign(
                chance=1 / CLASSES,
                commonest_label=commonest.mean(0).numpy(),
                **mean_of(late.mean(1)).columns("late_commonest", "late_commonest_", SHARE),
                **difference_columns(correct[:, later] - late, "late_excess", "late_excess_"),
            )
        )
    return pd.concat(tables, ignore_index=True)


def ambiguous_sentences(
    model: LanguageModel, *, examples: int = 30, prompts: int = PROMPTS, seed: int = 0
) -> pd.DataFrame:
    """Whether the model finds which of three criteria its meaningless labels follow.

    "top-5" is the paper's measure, and "among three" picks the likeliest label. A criterion that
    was not used is scored under its best mapping to labels, which lifts it. The interval
    allows for that. `chance` is the same measure with the true classes shuffled between prompts.
    """
    rng, tables = _rng("sentences", prompts, examples, seed), []
    drawn = [sentences(examples + 1, rng) for _ in range(prompts)]
    classes = torch.tensor([[sentence.classes for sentence in shots] for shots in drawn])
    shuffles = [torch.randperm(prompts, generator=rng) for _ in range(200)]
    for used, criterion in enumerate(CRITERIA):
        labelled = (
            [(s.text, MEANINGLESS_LABELS[s.classes[used]]) for s in shots] for shots in drawn
        )
        scripts = [few_shot(model, pairs, [MEANINGLESS_LABELS] * len(pairs)) for pairs in labelled]
        _, top5, log_p = _answers(model, scripts, examples + 1)
        measures = {
            "top-5": top5,
            "among three": torch.nn.functional.one_hot(log_p.argmax(-1), 3).float(),
        }
        for measure, credit in measures.items():
            for index, scored in enumerate(CRITERIA):
                mappings = torch.tensor(
                    [(0, 1, 2)] if index == used else list(permutations(range(3)))
                )
                truth = classes[..., index]
                shuffled = (under_mappings(credit, truth[order], mappings) for order in shuffles)
                chance = torch.stack([each.mean(0).amax(0) for each in shuffled])
                table = _by_length(
                    under_mappings(credit, truth, mappings),
                    used=criterion,
                    scored=scored,
                    measure=measure,
                )
                tables.append(table.assign(chance=chance.mean(0).numpy()))
    return pd.concat(tables, ignore_index=True)


def under_mappings(credit: Tensor, classes: Tensor, mappings: Tensor) -> Tensor:
    """[prompt, mapping, k] credit for the true class, under each mapping of classes to labels."""
    earned = credit.expand(len(mappings), -1, -1, -1).gather(-1, mappings[:, classes, None])
    return earned[..., 0].transpose(0, 1)
