"""In-context tasks, composed of a function class, two distributions and a label map."""

from mechicl.tasks.catalog import TASKS, named_task
from mechicl.tasks.regression.distributions import (
    Bimodal,
    Distribution,
    Folded,
    HalfNormal,
    HalfSubspace,
    Holed,
    Normal,
    Scaled,
    Skewed,
    Stretched,
    Uniform,
    Words,
)
from mechicl.tasks.regression.functions import (
    Affine,
    Classifier,
    Cubic,
    FeatureLinear,
    FunctionClass,
    Linear,
    LinearQuadratic,
    Polynomial,
    Quadratic,
    ReluNet,
    SigmoidNet,
    Sparse,
    SquareRoot,
    Tree,
    WordIndex,
)
from mechicl.tasks.regression.labels import Exact, Noisy, WordLabels
from mechicl.tasks.regression.priors import GaussianMixture, Mixture, Pool
from mechicl.tasks.regression.task import Prompts, Task
