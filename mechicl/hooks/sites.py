"""The parts of a model that can be ablated: L1H2, L1.attn and L1.mlp, counted from 0.

With normalised labels, `label-scale` is the factor by which predictions are scaled back.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from mechicl.errors import UserError
from mechicl.model import Transformer

_SITE = re.compile(r"L(\d+)(?:H(\d+)|\.(attn|mlp))", re.IGNORECASE)
LABEL_SCALE = "label-scale"
OUTPUT_SCALE = "hook_output_scale"


@dataclass(frozen=True)
class Site:
    layer: int
    part: str  # "head", "attn", "mlp" or LABEL_SCALE
    head: int | None = None

    def __str__(self) -> str:
        if self.part == LABEL_SCALE:
            return LABEL_SCALE
        return f"L{self.layer}" + (f".{self.part}" if self.head is None else f"H{self.head}")

    @property
    def hook(self) -> str:
        if self.part == LABEL_SCALE:
            return OUTPUT_SCALE
        name = "attn.hook_z" if self.part == "head" else f"hook_{self.part}_out"
        return f"blocks.{self.layer}.{name}"


Sites: TypeAlias = str | Site | Iterable[str | Site]


def head_site(layer: int, head: int) -> Site:
    return Site(int(layer), "head", int(head))


def all_sites(model: Transformer, part: str) -> list[Site]:
    shape = model.architecture
    if part == LABEL_SCALE:
        return [Site(shape.layers - 1, part)] if shape.normalise_labels else []
    if not (shape.has_mlp if part == "mlp" else shape.has_attention):
        return []
    heads = range(shape.heads) if part == "head" else [None]
    return [Site(layer, part, head) for layer in range(shape.layers) for head in heads]


def parse_sites(model: Transformer, sites: Sites) -> tuple[Site, ...]:
    """One site, several in a list, or several in a string such as "L0H1, L2.mlp"."""
    listed = [sites] if isinstance(sites, str | Site) else sites
    names = [name for item in listed for name in re.split(r"[\s,+]+", str(item)) if name]
    return tuple(dict.fromkeys(_parse(model, name) for name in names))


def _parse(model: Transformer, name: str) -> Site:
    if name == LABEL_SCALE:
        if not model.architecture.normalise_labels:
            raise UserError(f"{model.name} has no {name}: it does not normalise its labels.")
        return all_sites(model, name)[0]
    match = _SITE.fullmatch(name)
    if not match:
        raise UserError(f"Unknown site {name!r}. Sites look like L1H2, L1.attn and L1.mlp.")
    layer, head, part = match.groups()
    site = Site(int(layer), part.lower()) if part else head_site(int(layer), int(head))
    existing = all_sites(model, site.part)
    if site not in existing:
        shape = model.architecture.blocks
        known = f"They run from {existing[0]} to {existing[-1]}." if existing else f"It is {shape}."
        raise UserError(f"{model.name} has no site {site}. {known}")
    return site
