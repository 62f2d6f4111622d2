"""Estimators that average the labels of nearby inputs."""

import torch
from jaxtyping import Float
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from mechicl.estimators.base import Estimator, Queries, earlier
from mechicl.predictor import Inputs, Labels


def distances_to_earlier(xs: Inputs, queries: Queries) -> Float[Tensor, "batch query key"]:
    """Euclidean distances, infinite to the inputs that a query may not see."""
    exact = "donot_use_mm_for_euclid_dist"
    distances = torch.cdist(queries.double(), xs.double(), compute_mode=exact)
    return distances.masked_fill(~earlier(xs), torch.inf)


def nearest_earlier(xs: Inputs, queries: Queries, count: int) -> Tensor:
    """A mask [batch, query, key] of the nearest inputs. Those tied with the last one count too."""
    distances = distances_to_earlier(xs, queries)
    radius = distances.topk(min(count, xs.shape[1]), largest=False).values[..., -1:]
    return (distances <= radius) & earlier(xs)


class NearestNeighbours(Estimator):
    """The mean label of the `k` nearest inputs, and of any tied with the k-th."""

    k: PositiveInt = 3

    def estimate(self, xs: Inputs, ys: Labels, queries: Queries) -> Labels:
        chosen = nearest_earlier(xs, queries, self.k).double()
        return chosen @ ys.double() / chosen.sum(-1, keepdim=True).clamp(min=1)


class KernelSmoothing(Estimator):
    """Nadaraya-Watson regression with a Gaussian kernel."""

    bandwidth: PositiveFloat = 1.0

    def estimate(self, xs: Inputs, ys: Labels, queries: Queries) -> Labels:
        closeness = -0.5 * (distances_to_earlier(xs, queries) / self.bandwidth) ** 2
        return closeness.softmax(-1).nan_to_num(0.0) @ ys.double()
