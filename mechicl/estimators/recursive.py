"""Least squares at every context length in one sweep.

Greville's update keeps the minimum-norm solution while rows still add new directions, and Potter's
square-root update takes over for the rows that do not. XᵀX is never formed, so the condition
number is not squared, and no LAPACK driver is involved, so CUDA gives the same answer.
"""

import torch
from jaxtyping import Float
from torch import Tensor


def prefix_predictions(
    rows: Float[Tensor, "batch point feature"],
    labels: Float[Tensor, "batch point y_dim"],
    queries: Float[Tensor, "batch point feature"],
    rounding: float,
    penalty: float = 0.0,
) -> Float[Tensor, "batch point y_dim"]:
    """For each k, the fit to rows before k at query k. `rounding` is the rows' relative error."""
    # With prompts on the last axis, every operation below is one long vector loop.
    rows, labels, queries = (
        t.double().permute(1, 2, 0).contiguous() for t in (rows, labels, queries)
    )
    _, size, batch = rows.shape
    identity = torch.eye(size, dtype=rows.dtype, device=rows.device)[..., None].repeat(1, 1, batch)
    # root @ root.T is the pseudo-inverse of XᵀX + penalty. The non-zero columns of `unseen` are an
    # orthonormal basis of the directions that no row has reached.
    root = identity / penalty**0.5 if penalty else torch.zeros_like(identity)
    unseen = None if penalty else identity
    weights = rows.new_zeros(size, labels.shape[1], batch)
    energy = rows.new_zeros(size, batch)
    predictions = torch.empty_like(labels)
    for k, row in enumerate(rows):
        predictions[k] = _left(queries[k], weights)
        whitened = _left(row, root)
        leverage = whitened.square().sum(0)
        gain = (root * whitened).sum(1) / (1 + leverage)
        shrink = whitened / (1 + (1 + leverage).rsqrt())
        if unseen is not None:
            # A direction is new if it exceeds what rounding could have put there. That is judged
            # coordinate by coordinate, so that a column's units do not matter.
            noise = rounding * (row.abs() + (leverage * energy).sqrt())
            outside = _left(row, unseen)
            novel = outside * (outside.abs() > _left(noise, unseen.abs()))
            is_new = novel.any(0)
            # Other rows refine the basis, which the first few rows may have fixed only roughly.
            unseen.addcmul_(gain[:, None], outside * ~is_new, value=-1)
            if is_new.any():
                new_gain = (unseen * novel).sum(1) / novel.square().sum(0)
                slot = _consume(unseen, novel)
                gain = torch.where(is_new, new_gain, gain)
                shrink = torch.where(is_new, whitened - slot, shrink)
                unseen = unseen if unseen.any() else None
            energy += row.square()
        root.addcmul_(gain[:, None], shrink, value=-1)
        weights.addcmul_(gain[:, None], labels[k] - _left(row, weights))
    return predictions.permute(2, 0, 1)


def _left(
    vector: Float[Tensor, "i batch"], matrix: Float[Tensor, "i j batch"]
) -> Float[Tensor, "j batch"]:
    return (vector[:, None] * matrix).sum(0)


def _consume(
    basis: Float[Tensor, "i j batch"], direction: Float[Tensor, "j batch"]
) -> Float[Tensor, "j batch"]:
    """Reflect `direction` onto its largest column, and drop that column. Returns it, one-hot."""
    largest = direction.abs().max(0, keepdim=True).indices
    slot = torch.zeros_like(direction).scatter_(0, largest, 1.0) * direction.any(0)
    mirror = direction + slot * direction.sign() * direction.square().sum(0).sqrt()
    length = mirror.square().sum(0).clamp(min=torch.finfo(mirror.dtype).tiny)
    basis.addcmul_(((basis * mirror).sum(1) / length)[:, None], mirror, value=-2)
    basis *= 1 - slot
    return slot
