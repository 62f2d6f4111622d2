"""Which part passes information straight to which other?"""

import re
from collections.abc import Iterator
from functools import partial
from math import inf
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go

from mechicl.errors import NotApplicable, UserError
from mechicl.hooks import Edit, Site, hooked, measurement, parse_sites, record, require_heads
from mechicl.hooks.edges import Cache, EdgePasses
from mechicl.hooks.wiring import EMBED, OUTPUT, Wiring, embed_hook
from mechicl.language import LanguageModel, Words
from mechicl.model import Model
from mechicl.probes.causal.contrasts import (
    Contrast,
    Corruption,
    OwnPrompts,
    corruption_words,
    drawn_contrasts,
    given_contrast,
    last_outputs,
    prompt_settings,
)
from mechicl.probes.causal.patch_page import (
    NOTICEABLE,
    READING,
    patch_findings,
    restored_grid,
    strongest_patches,
)
from mechicl.probes.causal.patching import Passes, Patch, apply_patches, copy_over, overwrite
from mechicl.probes.registry import register
from mechicl.probes.tables import edge_names, largest_first
from mechicl.probes.wording import Wording
from mechicl.table_text import cell_text as number

MAX_PATHS = 5000
_HEAD_INPUT = re.compile(r"(L\d+H\d+)(-\d+)?\.([qkv])", re.IGNORECASE)
_TOLD_SENDERS = 3


class End(NamedTuple):
    """One end of a path. A path leads to a greater `depth`. `kind` is a head's Q, K or V.

    Where `sharing` heads have one key and one value, `head` is the first of them.
    """

    name: str
    depth: float
    layer: int
    hook: str
    head: int | None = None
    kind: str = ""
    sharing: int = 1

    @property
    def where(self) -> tuple[Any, ...]:
        return () if self.head is None else (slice(None), self.head // self.sharing)


def _names(given: str | list[str]) -> list[str]:
    listed = [given] if isinstance(given, str) else given
    return [name for item in listed for name in re.split(r"[\s,+]+", str(item)) if name]


def _parts(model: Model | LanguageModel, name: str) -> list[Site]:
    if name == "all":
        return model.sites("head") + model.sites("mlp")
    is_other_end = name in (EMBED, OUTPUT) or _HEAD_INPUT.fullmatch(name)
    sites = [] if is_other_end else list(parse_sites(model, name))
    if is_other_end or sites[0].part not in ("head", "mlp"):
        raise UserError(
            f"{name} cannot be that end of a path. Senders look like embed, L0H1 and L0.mlp, and "
            "receivers like L1H2, L1H2.k, L1.mlp and output. Either may be all."
        )
    return sites


def _senders(model: Model | LanguageModel, names: list[str]) -> Iterator[End]:
    for name in names:
        if name in (EMBED, "all"):
            yield End(EMBED, -1, 0, embed_hook(model))
        for site in [] if name == EMBED else _parts(model, name):
            yield End(str(site), _depth(model, site), site.layer, site.hook, site.head)


def _receivers(model: Model | LanguageModel, names: list[str]) -> Iterator[End]:
    for name in names:
        match = _HEAD_INPUT.fullmatch(name)
        part, kinds = (match[1], match[3].lower()) if match else (name, "qkv")
        for site in [] if name == OUTPUT else _parts(model, part):
            for end in _inputs_of(model, site, kinds):
                if match and match[2] and end.name.lower() != name.lower():
                    raise UserError(f"{name} is no group of heads that share an input.")
                yield end
        if name in (OUTPUT, "all"):
            if not (streams := model.sites("resid")):
                raise NotApplicable(f"{model.name} has no stream, such as L1.resid, to read out.")
            yield End(OUTPUT, inf, streams[-1].layer, streams[-1].hook)


def _inputs_of(model: Model | LanguageModel, site: Site, kinds: str) -> Iterator[End]:
    """An MLP's input, or those of a head's queries, keys and values that `kinds` names."""
    depth, block = _depth(model, site), f"blocks.{site.layer}"
    if site.head is None:
        point = "ln2.hook_in" if isinstance(model, LanguageModel) else "hook_mlp_in"
        yield End(str(site), depth, site.layer, f"{block}.{point}")
        return
    for kind in kinds:
        sharing = 1
        if isinstance(model, LanguageModel) and kind != "q":
            sharing = model.cfg.n_heads // (model.cfg.n_key_value_heads or model.cfg.n_heads)
        first = site.head - site.head % sharing
        heads = f"{first}-{first + sharing - 1}" if sharing > 1 else str(first)
        name, hook = f"L{site.layer}H{heads}.{kind}", f"{block}.attn.hook_{kind}"
        yield End(name, depth, site.layer, hook, first, kind.upper(), sharing)


def _depth(model: Model | LanguageModel, site: Site) -> float:
    """In a parallel block, the MLP reads the stream before the heads have written to it."""
    is_parallel = isinstance(model, LanguageModel) and model.cfg.parallel_attn_mlp
    return site.layer + 0.5 if site.part == "mlp" and not is_parallel else site.layer


@measurement
def _require_edges(model: LanguageModel, batch: Contrast) -> None:
    """Holding a part's output fixed cuts its paths only if the stream is the sum of the outputs."""
    read = partial(last_outputs, model)
    EdgePasses(Wiring(model), read, batch.clean[:1], batch.corrupted[:1]).require_additive()


class _DirectEffects:
    """What the receivers get from a clean sender while all other outputs stay corrupted."""

    def __init__(self, model: Model | LanguageModel, hooks: set[str]) -> None:
        self.model, self.hooks = model, hooks
        self._latest: tuple[Passes, End] | None = None
        self._received: Cache = {}

    def edit(self, sender: End, receiver: End, passes: Passes) -> Edit:
        if self._latest != (passes, sender):
            self._latest, self._received = (passes, sender), self._record(sender, passes)
        return partial(overwrite, receiver.where, self._received[receiver.hook])

    def _record(self, sender: End, passes: Passes) -> Cache:
        edits: dict[str, Edit] = {
            name: partial(overwrite, (), values) for name, values in passes.outputs.items()
        }
        if sender.head is not None:
            edits.pop(Site(sender.layer, "attn").hook, None)
        edits[sender.hook] = partial(overwrite, sender.where, passes.clean[sender.hook])
        with hooked(self.model, edits):
            return record(self.model, passes.batch.corrupted, self.hooks)[1]


def _columns(sender: End, receiver: End) -> dict[str, Any]:
    return {
        "sender": sender.name,
        "receiver": receiver.name,
        "from_layer": None if sender.name == EMBED else sender.layer,
        "from_head": sender.head,
        "layer": None if receiver.name == OUTPUT else receiver.layer,
        "head": receiver.head,
        "kind": receiver.kind,
    }


_WORDING = Wording(
    "Which part passes information straight to which other?",
    "The model reads a corrupted prompt, and one receiver gets what one sender wrote on the clean "
    f"prompt, by the direct path alone. {READING} A grid is drawn for each kind of input that "
    "some path into it moves.",
    {
        "sender": "sender",
        "receiver": "receiver",
        "recovered": "share recovered",
        "median": "median share",
        "total": "the sender, by every route",
        "other_routes": "by routes not in this table",
    },
)
_PANELS = {
    "Q": "Into queries",
    "K": "Into keys",
    "V": "Into values",
    "": "Into MLPs and the output",
}


def _draw(table: pd.DataFrame) -> list[go.Figure]:
    largest = table["recovered"].abs().groupby(table["kind"]).transform("max")
    named = table.assign(kind=table["kind"].map(_PANELS))[largest >= NOTICEABLE]
    named["receiver"] = named["receiver"].str.replace(r"\.[qkv]$", "", regex=True)
    grids = restored_grid(named, "sender", "receiver", "kind")
    return [*strongest_patches(table, edge_names(table)), *grids]


def _findings(table: pd.DataFrame) -> Iterator[str]:
    yield from patch_findings(table, edge_names(table), "direct path")
    senders = table.groupby("sender")["total"].first().dropna().abs().nlargest(_TOLD_SENDERS)
    for sender in senders[senders >= max(NOTICEABLE, 0.1 * senders.max())].index:
        paths = table[table["sender"] == sender]
        best, other = paths.loc[paths["recovered"].abs().idxmax()], paths["other_routes"].iloc[0]
        yield (
            f"{sender} restores {number(best['total'])} in all, and {number(best['recovered'])} by "
            f"its strongest path here, to {best['receiver']}. Its paths here sum to "
            f"{number(paths['recovered'].sum())}. That leaves {number(other)} to other "
            "routes, and to paths that act only together."
        )
    if len(senders) and table["kind"].ne("").all():
        yield (
            "These paths all end at heads. Set receivers=all for those into MLPs and the output, "
            "or run the probe circuit for the whole graph."
        )


@register(
    draw=_draw,
    findings=_findings,
    needs=[require_heads],
    wording=_WORDING,
    lines=edge_names,
    readable=largest_first("recovered", by_size=True),
    labels=("sender", "receiver"),
)
def path_patching(
    model: Model | LanguageModel,
    clean: OwnPrompts = None,
    corrupted: OwnPrompts = None,
    *,
    senders: str | list[str] | None = None,
    receivers: str | list[str] | None = None,
    corrupt: Corruption | None = None,
    words: Words | None = None,
    examples: int | None = None,
    prompts: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Find which part passes information straight to which other.

    Returns a row for each `sender` and later `receiver`. `recovered` is as in
    `activation_patching`, for the direct path alone. `total` is what the sender restores by every
    route, and `other_routes` is the part of it that its paths here miss. Both ends are heads,
    unless MLPs, `embed`, `output` or `all` are named, and the context's inputs are corrupted. For a
    language model, paths lead to the output by default, and the labels are corrupted.
    """
    settings = prompt_settings(model, prompts, words, examples)
    given, heads = given_contrast(model, clean, corrupted), list(map(str, model.sites("head")))
    if isinstance(model, LanguageModel):
        corrupt = corrupt or "labels"
        _require_edges(model, next(drawn_contrasts(model, corrupt, seed, **settings)))
        # Each path takes a pass, and a language model has thousands between its heads.
        receivers = OUTPUT if receivers is None and senders is None else receivers
    else:
        corrupt = corrupt or "inputs"
    starts = dict.fromkeys(_senders(model, heads if senders is None else _names(senders)))
    ends = dict.fromkeys(_receivers(model, heads if receivers is None else _names(receivers)))
    paths = [(start, end) for start in starts for end in ends if start.depth < end.depth]
    if not paths:
        raise NotApplicable(
            "There is no path: a sender must lie in an earlier layer than a receiver. For paths "
            "into MLPs and the output, set receivers=all."
        )
    if len(paths) > MAX_PATHS:
        raise UserError(
            f"{len(paths):,} paths are over the limit of {MAX_PATHS:,}. Name the receivers, or run "
            "the probe circuit."
        )
    direct = _DirectEffects(model, {end.hook for _, end in paths})
    patches = [
        Patch(_columns(start, end), end.layer, end.hook, partial(direct.edit, start, end))
        for start, end in paths
    ]
    sending = dict.fromkeys(start for start, _ in paths)
    # Any columns will do for these, so long as they keep each column's type.
    patches += [
        copy_over(patches[0].columns, each.layer, each.hook, each.where) for each in sending
    ]
    contrasts = [given] if given else drawn_contrasts(model, corrupt, seed, **settings)
    table = apply_patches(model, patches, {start.hook for start in sending}, contrasts)
    totals = table[len(paths) :].set_axis([start.name for start in sending])
    table = table[: len(paths)].copy()
    for name, column in {"total": "recovered", "total_low": "low", "total_high": "high"}.items():
        table[name] = table["sender"].map(totals[column])
    table["other_routes"] = table["total"] - table.groupby("sender")["recovered"].transform("sum")
    used = None if given else corrupt
    table.attrs |= settings | {"corrupt": used, "against": corruption_words(model, used)}
    order = ["Q", "K", "V", ""].index
    return table.sort_values(
        "kind", key=lambda kinds: kinds.map(order), kind="stable", ignore_index=True
    )
