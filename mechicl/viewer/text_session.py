"""What the live explorer computes for a language model. It knows nothing of Dash."""

import threading
from functools import cache
from typing import Any

import torch

from mechicl.errors import UserError
from mechicl.hooks import Intervention, Mode, TextAblator, measurement, parse_sites
from mechicl.language import LanguageModel
from mechicl.viewer.pages import FINE_WEIGHTS, LANGUAGE_SCORES, head_scores
from mechicl.viewer.scenes import token_scene
from mechicl.viewer.session import Choice, plan_text

# Every edit sends all the attention to the browser again, which bounds the length of a text.
MAX_LIVE_WEIGHTS = 20_000_000
NEXT_TOKENS = 10


class TextSession:
    """One model. Requests take turns, since hooks belong to the network that they share."""

    def __init__(self, model: LanguageModel, seed: int = 0) -> None:
        self.model, self.lock = model, threading.Lock()
        self.ablator = TextAblator(model, seed=seed)
        self.score = cache(lambda name: head_scores(model, [name]))
        self.longest = int((2 * MAX_LIVE_WEIGHTS / (model.cfg.n_layers * model.cfg.n_heads)) ** 0.5)

    def _tokens(self, text: str) -> list[int]:
        if not (own := self.model.encode(text)):
            raise UserError("Type or paste a text.")
        tokens = self.model.start + own
        self.model.require_room(len(tokens))
        if len(tokens) > self.longest:
            raise UserError(
                f"The text has {len(tokens):,} tokens, and for this model the explorer shows at "
                f"most {self.longest:,}."
            )
        return tokens

    @measurement
    def frame(
        self, text: str, choice: Choice, mode: Mode
    ) -> tuple[dict[str, Any], str, list[dict[str, str]]]:
        """The packed attention, a line of results, and the likeliest tokens after the query."""
        with self.lock:
            tokens, shown = self._tokens(text), self.model
            if sites := parse_sites(self.model, choice.ablated):
                shown = self.ablator.apply(Intervention(sites, mode))
            scene = token_scene(shown, tokens)
            last = len(tokens) - 1
            query = last if choice.query is None else min(choice.query, last)
            scores = self.score(choice.sort) if choice.sort in LANGUAGE_SCORES else {}
            next_tokens = self._next_tokens(shown, tokens[: query + 1])
        packed = scene.packed(scores, compact=scene.size > FINE_WEIGHTS)
        parts = [str(site) for part in ("mlp", "attn") for site in self.model.sites(part)]
        packed |= {"sorts": list(LANGUAGE_SCORES), "query": query, "parts": parts}
        return packed, f"{shown.name}, after token {query}, “{scene.tokens[query]}”:", next_tokens

    def _next_tokens(self, shown: LanguageModel, tokens: list[int]) -> list[dict[str, str]]:
        """With an ablation, the intact model's favourites are listed too."""
        models = {"probability": shown}
        if shown is not self.model:
            models["intact"] = self.model
        prompt = torch.tensor([tokens])
        columns = {name: each.logits(prompt)[0].softmax(-1).cpu() for name, each in models.items()}
        listed = (each.topk(NEXT_TOKENS // len(models)).indices for each in columns.values())
        return [
            {"next token": f"“{self.model.tokenizer.decode([token])}”".replace("\n", "↵")}
            | {name: f"{each[token]:.3f}" for name, each in columns.items()}
            for token in dict.fromkeys(torch.cat(list(listed)).tolist())
        ]

    def plan(self, choice: Choice, mode: Mode) -> str:
        return plan_text(self.model.name, parse_sites(self.model, choice.ablated), mode)
