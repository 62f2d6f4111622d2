"""Many questions about one prompt, answered in one pass.

A question asks how likely some tokens are after a prefix of the prompt. Tokens that the prompt
does not itself contain there are appended as a branch, masked so that it sees only its prefix.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from mechicl.hardware import full_precision
from mechicl.language.model import LanguageModel
from mechicl.progress import Progress

TOP = 5
# Weak, so that a model which is no longer used leaves its memory to the next.
_TAKES_BRANCHES: WeakKeyDictionary[LanguageModel, bool] = WeakKeyDictionary()


class Question(NamedTuple):
    prefix: int
    tokens: Sequence[int]


class Script(NamedTuple):
    tokens: Sequence[int]
    questions: Sequence[Question]


class Answer(NamedTuple):
    """With the true tokens fed in: the shares ranked first and in the top five, and their log p."""

    top1: float
    top5: float
    log_probability: float


@dataclass
class _Row:
    """A branch is (start, end, prefix). `reads` has each question's (position, token) pairs.

    `prompt_length` is set where the model needs whole prompts.
    """

    tokens: list[int]
    positions: list[int]
    prompt_length: int | None = None
    branches: list[tuple[int, int, int]] = field(default_factory=list)
    reads: list[list[tuple[int, int]]] = field(default_factory=list)


def _pack(script: Script) -> _Row:
    row = _Row(list(script.tokens), list(range(len(script.tokens))))
    for prefix, tokens in script.questions:
        fed, start = list(tokens[:-1]), prefix
        if list(script.tokens[prefix : prefix + len(fed)]) != fed:
            start = len(row.tokens)
            row.branches.append((start, start + len(fed), prefix))
            row.tokens += fed
            row.positions += range(prefix, prefix + len(fed))
        row.reads.append(
            list(zip([prefix - 1, *range(start, start + len(fed))], tokens, strict=True))
        )
    return row


def _unbranched(script: Script) -> list[_Row]:
    """A sequence for each question, for models that cannot take a mask of branches."""
    return [
        _pack(Script([*script.tokens[: q.prefix], *q.tokens[:-1]], [q])) for q in script.questions
    ]


def answer(model: LanguageModel, scripts: Sequence[Script]) -> list[list[Answer]]:
    """For each script, the answers to its questions."""
    rows = []
    for script in scripts:
        packed = _pack(script)
        length = max(packed.positions) + 1
        model.require_room(length)
        local = model.looks_only_nearby(len(packed.tokens))
        if model.needs_whole_prompts:
            alone = zip(_unbranched(script), script.questions, strict=True)
            rows += [replace(row, prompt_length=question.prefix) for row, question in alone]
        elif packed.branches and (local or not takes_branches(model)):
            rows += _unbranched(script)
        else:
            rows.append(packed)
    batches = list(_batches(rows, model.tokens_at_once))
    with Progress(f"Asking {model.name}", len(batches)) as progress:
        flat = iter([each for batch in progress.over(batches) for each in _run(model, batch)])
    return [[next(flat) for _ in script.questions] for script in scripts]


def takes_branches(model: LanguageModel) -> bool:
    if model not in _TAKES_BRANCHES:
        _TAKES_BRANCHES[model] = _branches_agree(model)
    return _TAKES_BRANCHES[model]


def _branches_agree(model: LanguageModel) -> bool:
    """Tried, not assumed: models with ALiBi or recurrence ignore or reject the mask."""
    tokens = model.ordinary_tokens[-24:].tolist()
    script = Script(tokens[:16], [Question(3, tokens[16:20]), Question(9, tokens[20:])])
    try:
        together = _run(model, [_pack(script)])
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    tolerance = 1e-3 if model.network.dtype == torch.float32 else 0.25
    pairs = zip(together, _run(model, _unbranched(script)), strict=True)
    return all(abs(a.log_probability - b.log_probability) < tolerance for a, b in pairs)


def _batches(rows: Iterable[_Row], budget: int) -> Iterator[list[_Row]]:
    batch: list[_Row] = []
    for row in rows:
        is_full = (len(batch) + 1) * max(len(each.tokens) for each in (row, *batch)) > budget
        if batch and (is_full or row.prompt_length != batch[0].prompt_length):
            yield batch
            batch = []
        batch.append(row)
    yield batch


@torch.no_grad()
@full_precision()
def _run(model: LanguageModel, rows: list[_Row]) -> list[Answer]:
    # Padding goes on the right, where causal attention hides it from every real token.
    length = max(len(row.tokens) for row in rows)

    def padded(lists: Iterable[list[int]]) -> torch.Tensor:
        return torch.tensor(
            [each + [0] * (length - len(each)) for each in lists], device=model.device
        )

    inputs = {}
    if any(row.branches for row in rows):
        hidden = torch.ones(len(rows), 1, length, length, dtype=torch.bool).triu(1)
        for index, row in enumerate(rows):
            for start, end, prefix in row.branches:
                hidden[index, 0, start:end, prefix:start] = True
        dtype = model.network.dtype
        inputs["attention_mask"] = hidden.to(model.device, dtype) * torch.finfo(dtype).min
        inputs["position_ids"] = padded(row.positions for row in rows)
    reads = [
        (i * length + at, token)
        for i, row in enumerate(rows)
        for read in row.reads
        for at, token in read
    ]
    places, targets = torch.tensor(reads, device=model.device).T
    wanted, slots = places.unique(return_inverse=True)
    tokens = padded(row.tokens for row in rows)
    logits, _ = model.read(tokens, wanted, rows[0].prompt_length, **inputs)
    hits = logits.topk(TOP).indices[slots] == targets[:, None]
    log_p = logits[slots, targets] - logits.logsumexp(-1)[slots]
    model.require_finite(log_p, "log-probabilities")
    measures = torch.stack([hits[:, 0], hits.any(1), log_p], dim=1).cpu()
    parts = measures.split([len(read) for row in rows for read in row.reads])
    return [
        Answer(float(top1.mean()), float(top5.mean()), float(log_p.sum()))
        for top1, top5, log_p in (part.T for part in parts)
    ]
