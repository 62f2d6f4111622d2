"""The names of the estimators that are made for a function class."""

from mechicl.tasks.regression.functions import (
    Affine,
    FeatureLinear,
    FunctionClass,
    Linear,
    ReluNet,
    SigmoidNet,
    Sparse,
    Tree,
)
from mechicl.tasks.regression.priors import GaussianMixture, Mixture
from mechicl.values import naming


def is_curved(function: FunctionClass) -> bool:
    return isinstance(function, FeatureLinear) and not isinstance(function, Linear | Affine)


def fitted_to(function: FunctionClass, estimator: str) -> str:
    """A linear estimator, on the class's own features where those are not the inputs."""
    return naming(estimator, features=function) if is_curved(function) else estimator


def class_estimators(function: FunctionClass) -> list[str]:
    """The most exact first. Some are too slow to be among a task's baselines."""
    if isinstance(function, Mixture):
        return [name for member in function.of for name in class_estimators(member)]
    if isinstance(function, Tree):
        return [f"decision-tree:depth={function.depth}"]
    names = ["lasso"] if isinstance(function, Sparse) else []
    if isinstance(function, FeatureLinear):
        names.append(fitted_to(function, "least-squares"))
    has_gradients = isinstance(function, FeatureLinear | ReluNet | SigmoidNet)
    if has_gradients and not isinstance(function, GaussianMixture):
        names.append(naming("gradient-descent", function=function))
    return names
