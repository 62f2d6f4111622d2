"""In-context tasks, composed of a function class, two distributions and a label map."""

from mechicl.tasks.catalog import TASKS, named_task
from mechicl.tasks.distributions import (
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
from mechicl.tasks.functions import (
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
from mechicl.tasks.labels import Exact, Noisy, WordLabels
from mechicl.tasks.priors import GaussianMixture, Mixture, Pool
from mechicl.tasks.task import Prompts, Task
