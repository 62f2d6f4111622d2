"""From the scores of edges to a small circuit."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor

from mechicl.evaluation.estimates import Estimate
from mechicl.hooks.wiring import EMBED, Wiring
from mechicl.probes.causal.edge_scores import Circuit

# Edges by their numbers, the first to be kept first.
Order: TypeAlias = Int[Tensor, " edge"]
Faithfulness: TypeAlias = Callable[[Sequence[Circuit]], Estimate]
# Pruning takes a pass for each edge, so larger circuits stay as they are found.
MAX_PRUNED = 40
_LADDER, _FINER, _CLOSE_ENOUGH = 12, 5, 0.05
_ROUNDING = 1e-4


def first(order: Order, count: int) -> Circuit:
    return circuit_of(order[:count].tolist(), len(order))


def circuit_of(edges: list[int], total: int) -> Circuit:
    kept = torch.zeros(total, dtype=torch.bool)
    kept[edges] = True
    return kept


def connected_order(wiring: Wiring, priority: Float[Tensor, " edge"]) -> Order:
    """Highest priority first, each with the best edges that join it to embed and to output.

    It carries nothing without them, and their own scores may be low where effects cancel.
    """
    ranked, ends = priority.argsort(descending=True, stable=True).tolist(), wiring.edges.tolist()
    best_into: dict[int, int] = {}
    best_from: dict[int, int] = {}
    for edge in ranked:
        receiver, sender = ends[edge]
        best_from.setdefault(sender, edge)
        for fed in wiring.feeds[receiver]:
            best_into.setdefault(fed, edge)
    order: dict[int, None] = {}
    reached, leading_on = {wiring.senders.index(EMBED)}, set[int]()
    for edge in ranked:
        path = [edge]
        while (sender := ends[path[0]][1]) not in reached:
            path.insert(0, best_into[sender])
        while (heads := wiring.feeds[ends[path[-1]][0]]) and leading_on.isdisjoint(heads):
            outgoing = (best_from[head] for head in heads)
            path.append(max(outgoing, key=lambda each: float(priority[each])))
        for each in path:
            receiver, sender = ends[each]
            reached.update(wiring.feeds[receiver])
            leading_on.add(sender)
            order[each] = None
    return torch.tensor(list(order))


def random_order(wiring: Wiring, rng: Generator) -> Order:
    """Connected too, since edges that lead nowhere would be a control that cannot but fail."""
    return connected_order(wiring, torch.rand(len(wiring.edges), generator=rng))


def ladder(total: int) -> list[int]:
    """Sizes from 1 to all edges, in equal ratios."""
    return sorted({round(size) for size in np.geomspace(1, total, _LADDER)})


def small_circuit(order: Order, faithfulness: Faithfulness, keep: float) -> list[int]:
    """Few of the first edges that keep enough, less any that the others then do without."""

    def suffice(circuits: Sequence[Circuit]) -> list[bool]:
        return _keeps(faithfulness(circuits), keep)

    too_few, count, sizes = 0, len(order), ladder(len(order))
    while count - too_few > max(1, _CLOSE_ENOUGH * count):
        sizes = [size for size in sizes if too_few < size < count]
        enough = suffice([first(order, size) for size in sizes])
        count = min([count, *compress(sizes, enough)])
        too_few = max([too_few, *(size for size in sizes if size < count)])
        sizes = sorted({round(size) for size in np.linspace(too_few, count, _FINER)})
    edges = order[:count].tolist()

    def without(edge: int) -> Circuit:
        return circuit_of([other for other in edges if other != edge], len(order))

    while len(edges) <= MAX_PRUNED:
        spare = list(compress(edges, suffice([without(edge) for edge in edges])))
        if not spare:
            break
        edges.remove(spare.pop())
        for edge in reversed(spare):
            if suffice([without(edge)])[0]:
                edges.remove(edge)
    return edges


def _keeps(faithfulness: Estimate, keep: float) -> list[bool]:
    """With two standard errors to spare, since a search picks what is lucky on its own prompts."""
    value, left_out = faithfulness.draws[0], faithfulness.draws[1:]
    error = (left_out.var(0, correction=0) * (len(left_out) - 1)).sqrt()
    return (value - 2 * error >= keep * (1 - _ROUNDING)).tolist()
