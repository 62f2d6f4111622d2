"""Greedy continuations of many prefixes of one text, which is computed only once.

Each continuation is a branch that sees its prefix and itself. One pass reads the text, and each
later pass adds a token to every branch that has not ended.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechicl.hardware import full_precision
from mechicl.progress import tracked

if TYPE_CHECKING:
    from mechicl.language.model import LanguageModel

HasEnded: TypeAlias = Callable[[list[int]], bool]
_TRUNK, _PADDING = -1, -2
# Weak, so that a model which is no longer used leaves its memory to the next.
_TAKES_BRANCHES: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


@dataclass
class Branch:
    """It continues the first `prefix` tokens of a text and then its own `stem`."""

    prefix: int
    stem: list[int] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    log_probability: float = 0.0

    @property
    def length(self) -> int:
        return self.prefix + len(self.stem) + len(self.written)


class Tree(NamedTuple):
    trunk: list[int]
    branches: list[Branch]

    @property
    def size(self) -> int:
        return len(self.trunk) + sum(len(branch.stem) for branch in self.branches)


class _Slot(NamedTuple):
    """A token in a pass. It sees its own branch, and the first `prefix` tokens of the trunk."""

    token: int
    position: int
    branch: int
    prefix: int


@torch.no_grad()
@full_precision()
def grow(model: "LanguageModel", trees: Sequence[Tree], has_ended: HasEnded, limit: int) -> None:
    """Fill each branch's `written`, until it has ended or has `limit` tokens."""

    def is_done(written: list[int]) -> bool:
        return len(written) >= limit or has_ended(written)

    model.require_room(max(branch.length for tree in trees for branch in tree.branches) + limit)
    for batch in tracked("Asking", list(_batches(trees, model.tokens_at_once))):
        slots = max(tree.size for tree in batch) + limit * max(len(t.branches) for t in batch)
        if (
            model.needs_whole_prompts
            or model.looks_only_nearby(slots)
            or not _takes_branches(model)
        ):
            _grow_apart(model, batch, is_done)
        else:
            _grow_together(model, batch, is_done)


def _batches(trees: Sequence[Tree], budget: int) -> Iterator[Sequence[Tree]]:
    size = max(1, budget // max(tree.size for tree in trees))
    return (trees[start : start + size] for start in range(0, len(trees), size))


def _write(branches: Sequence[Branch], logits: Tensor) -> None:
    best = logits.max(-1)
    log_probabilities = (best.values - logits.logsumexp(-1)).tolist()
    for branch, token, log_p in zip(
        branches, best.indices.tolist(), log_probabilities, strict=True
    ):
        branch.written.append(token)
        branch.log_probability += log_p


def _grow_together(model: "LanguageModel", trees: Sequence[Tree], is_done: HasEnded) -> None:
    rows, reads = _first_pass(trees)
    seen, cache = torch.zeros(len(trees), 0, len(_Slot._fields), dtype=torch.long), None
    while reads:
        width = max(map(len, rows))
        new = torch.tensor([row + [_Slot(0, 0, _PADDING, 0)] * (width - len(row)) for row in rows])
        seen, dtype = torch.cat([seen, new], dim=1), model.network.dtype
        logits, cache = model.read(
            new[..., 0],
            torch.tensor([row * width + place for row, place, _ in reads]),
            position_ids=new[..., 1].to(model.device),
            attention_mask=_hidden(new, seen).to(model.device, dtype) * torch.finfo(dtype).min,
            past_key_values=cache,
            use_cache=True,
        )
        _write([branch for *_, branch in reads], logits)
        rows, reads = _next_pass(trees, is_done)


# The tokens of each row, and the (row, place) at which each branch reads its next token.
_Pass: TypeAlias = tuple[list[list[_Slot]], list[tuple[int, int, Branch]]]


def _first_pass(trees: Sequence[Tree]) -> _Pass:
    rows, reads = [], []
    for index, (trunk, branches) in enumerate(trees):
        row = [_Slot(token, position, _TRUNK, 0) for position, token in enumerate(trunk)]
        for number, branch in enumerate(branches):
            stem = enumerate(branch.stem, branch.prefix)
            row += [_Slot(token, position, number, branch.prefix) for position, token in stem]
            reads.append((index, len(row) - 1 if branch.stem else branch.prefix - 1, branch))
        rows.append(row)
    return rows, reads


def _next_pass(trees: Sequence[Tree], is_done: HasEnded) -> _Pass:
    rows, reads = [], []
    for index, tree in enumerate(trees):
        row: list[_Slot] = []
        for number, branch in enumerate(tree.branches):
            if not is_done(branch.written):
                reads.append((index, len(row), branch))
                row.append(_Slot(branch.written[-1], branch.length - 1, number, branch.prefix))
        rows.append(row)
    return rows, reads


def _hidden(
    new: Int[Tensor, "batch query field"], seen: Int[Tensor, "batch key field"]
) -> Bool[Tensor, "batch 1 query key"]:
    _, position, branch, prefix = new[:, None, :, None].unbind(-1)
    _, key_position, key_branch, _ = seen[:, None, None].unbind(-1)
    in_branch = (key_branch == branch) & (key_position <= position)
    in_prefix = (key_branch == _TRUNK) & (key_position < prefix)
    return ~(in_branch | in_prefix)


def _grow_apart(model: "LanguageModel", trees: Sequence[Tree], is_done: HasEnded) -> None:
    """One branch at a time, for models that cannot take a mask of branches."""
    for trunk, branches in trees:
        for branch in branches:
            prompt = trunk[: branch.prefix] + branch.stem
            kept: dict[str, Any] = {}
            while not (branch.written and is_done(branch.written)):
                fed = branch.written[-1:] if kept else prompt + branch.written
                logits, cache = model.read(
                    torch.tensor([fed]),
                    torch.tensor([len(fed) - 1]),
                    len(prompt),
                    use_cache=not model.needs_whole_prompts,
                    **kept,
                )
                kept = {} if cache is None else {"past_key_values": cache}
                _write([branch], logits)


def _takes_branches(model: "LanguageModel") -> bool:
    if model not in _TAKES_BRANCHES:
        _TAKES_BRANCHES[model] = _branches_agree(model)
    return _TAKES_BRANCHES[model]


def _branches_agree(model: "LanguageModel") -> bool:
    """Tried, not assumed: models with ALiBi or recurrence ignore or reject the mask."""
    tokens = model.ordinary_tokens[-16:].tolist()
    together, apart = (Tree(tokens[:14], [Branch(3), Branch(9, tokens[14:])]) for _ in range(2))
    try:
        _grow_together(model, [together], lambda written: len(written) == 2)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    _grow_apart(model, [apart], lambda written: len(written) == 2)
    tolerance = 1e-3 if model.network.dtype == torch.float32 else 0.25
    pairs = zip(together.branches, apart.branches, strict=True)
    return all(abs(a.log_probability - b.log_probability) < tolerance for a, b in pairs)
