"""Sites, recording and interventions."""

from mechicl.hooks.ablator import Ablator
from mechicl.hooks.intervened import Intervened, ablate, intervene, intervened
from mechicl.hooks.interventions import MODES, Intervention, Mode, edits_for
from mechicl.hooks.language import IntervenedLanguageModel, TextAblator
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
from mechicl.hooks.reference import REFERENCE_PROMPTS
from mechicl.hooks.sites import (
    Sites,
    head_site,
    parse_sites,
)
from mechicl.model.sites import LABEL_SCALE, OUTPUT_SCALE, Site
