"""Weights as the matrices that Muon orthogonalises.

Each function gives a view as [..., d_model, a, b], whose last two axes count as one.
"""

from collections.abc import Callable

from torch import Tensor, nn


def into_heads(weight: Tensor) -> Tensor:
    """From [..., head, d_model, d_head], so that all of a layer's heads form one matrix."""
    return weight.movedim(-2, -3)


def out_of_heads(weight: Tensor) -> Tensor:
    """From [..., head, d_head, d_model]."""
    return weight.movedim(-1, -3)


def from_stream(weight: Tensor) -> Tensor:
    """From [..., d_model, other]."""
    return weight.unsqueeze(-2)


def to_stream(weight: Tensor) -> Tensor:
    """From [..., other, d_model]."""
    return weight.mT.unsqueeze(-2)


def hidden_matrices(module: nn.Module) -> dict[str, Callable[[Tensor], Tensor]]:
    """Every weight with two axes, but for embedding tables and single rows or columns."""
    tables = {id(part.weight) for part in module.modules() if isinstance(part, nn.Embedding)}
    return {
        name: from_stream
        for name, weight in module.named_parameters()
        if weight.ndim == 2 and min(weight.shape) > 1 and id(weight) not in tables
    }
