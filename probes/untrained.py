"""Marking results whose prompts go beyond what a model was trained on."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from mechicl.probes.catalog import Probe


def run_marked(chosen: Probe, model: Any, options: Mapping[str, Any]) -> pd.DataFrame:
    """The probe's table, with a column `untrained` that names what was not trained on, if any."""
    table = chosen.run(model, options)
    untrained = untrained_in(chosen, model, options)
    return table.assign(untrained=untrained) if untrained else table


def untrained_in(chosen: Probe, model: Any, options: Mapping[str, Any]) -> str:
    origin = getattr(model, "origin", None)
    if origin is None or "prompts" not in chosen.options:
        return ""
    return origin.untrained(options.get("task") or model.task)
