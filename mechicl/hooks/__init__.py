"""Sites, recording and interventions."""

from mechicl.hooks.interventions import (
    MODES,
    REFERENCE_PROMPTS,
    Ablated,
    Ablator,
    Intervention,
    Mode,
    ablate,
    edits_for,
)
from mechicl.hooks.recording import (
    PROMPTS,
    Edit,
    Replay,
    at_each_layer,
    batches,
    hooked,
    measurement,
    record,
    require_heads,
)
from mechicl.hooks.sites import (
    Sites,
    all_sites,
    head_site,
    parse_sites,
)
from mechicl.model.sites import LABEL_SCALE, OUTPUT_SCALE, Site
