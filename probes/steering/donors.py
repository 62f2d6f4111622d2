"""Few-shot prompts with stand-in queries, and the vectors that are taken from them."""

from collections.abc import Sequence
from itertools import groupby

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.hooks import Edit, Site
from mechicl.probes.steering.questions import Questions


def setting(value: Tensor) -> Edit:
    return lambda _: value


def adding(value: Tensor) -> Edit:
    return lambda state: state + value.to(state)


def _mean_states(asked: Sequence[Questions], sites: Sequence[Site]) -> dict[Site, Tensor]:
    totals: dict[Site, Tensor] = {}
    for questions in asked:
        for site, state in questions.states(sites).items():
            totals[site] = totals.get(site, 0) + state
    return {site: total / len(asked) for site, total in totals.items()}


class Donors:
    """`shown` asks the stand-in queries after examples, and `bare` asks them alone.

    `holds_query` says that the last token is the query itself, as it is in small models.
    """

    def __init__(
        self, shown: Sequence[Questions], bare: Sequence[Questions], holds_query: bool
    ) -> None:
        self.shown, self.bare, self.holds_query = shown, bare, holds_query
        self._means: dict[Site, Tensor] = {}
        self._vectors: dict[tuple[Site, ...], Tensor] = {}

    def means(self, sites: Sequence[Site]) -> dict[Site, Float[Tensor, "prompt width"]]:
        if missing := [site for site in sites if site not in self._means]:
            self._means |= _mean_states(self.shown, missing)
        return {site: self._means[site] for site in sites}

    def task_vectors(self, streams: Sequence[Site]) -> dict[Site, Edit]:
        """Each stream's transplant. A query must not be erased, so it is only added to."""
        means = self.means(streams)
        if not self.holds_query:
            return {site: setting(means[site]) for site in streams}
        without = _mean_states(self.bare, streams)
        return {site: adding(means[site] - without[site]) for site in streams}

    def function_vector(
        self, chosen: tuple[Site, ...], heads: Sequence[Site]
    ) -> Float[Tensor, "prompt width"]:
        """The sum of what the `chosen` of all `heads` write to the stream, each at its mean.

        It is read from the attention's output, less that of silent heads, so it needs no weights.
        """
        if chosen not in self._vectors:
            means, parts = self.means(chosen), []
            for layer, in_layer in groupby(heads, lambda site: site.layer):
                silent = dict.fromkeys(in_layer, torch.zeros_like)
                if given := {site: setting(means[site]) for site in silent if site in means}:
                    output = Site(layer, "attn")
                    written, bias = (
                        self.bare[0].states([output], edits)[output]
                        for edits in ({**silent, **given}, silent)
                    )
                    parts.append((written - bias).cpu())  # layers may be on several cards
            self._vectors[chosen] = torch.stack(parts).sum(0)
        return self._vectors[chosen]
