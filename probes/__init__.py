"""Measurements of a trained model, and interventions on it. Each returns a table or a Predictor."""

from mechicl.hooks import Intervention, ablate
from mechicl.probes.ablation import head_ablation
from mechicl.probes.algorithms import algorithm, algorithm_steps, class_preference
from mechicl.probes.boundaries import boundary, layer_norm_bounds, response_curve, saturation
from mechicl.probes.catalog import PROBES
from mechicl.probes.circuits import induction_heads, minimal_circuit
from mechicl.probes.heads import (
    composition,
    copying,
    duplicate_token,
    entropy,
    prefix_matching,
    previous_token,
    soft_prefix_matching,
    x_share,
    y_share,
)
from mechicl.probes.neighbour_tests import (
    context_use,
    hole,
    nearest_sequences,
    projection_agreement,
)
from mechicl.probes.patching import activation_patching, path_patching
from mechicl.probes.projection import Projection
from mechicl.probes.residual import (
    attribution,
    contributions,
    layer_predictions,
    layer_readout,
    linear_probes,
)
from mechicl.probes.runner import probe
from mechicl.probes.study import Plan
from mechicl.probes.study_report import ablation_report
