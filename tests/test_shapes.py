import pytest
import torch
from shape_checks import FalseShape

from mechicl.probes.representation.streams import LinearFit


def test_the_tests_hold_calls_to_their_annotated_shapes():
    LinearFit().add(torch.ones(2, 5, 3), torch.ones(5, 1))
    with pytest.raises(FalseShape, match="targets"):
        LinearFit().add(torch.ones(2, 5, 3), torch.ones(4, 1))
