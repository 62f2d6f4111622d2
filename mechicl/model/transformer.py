"""The one transformer that is trained and probed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import ActivationCache, FactoredMatrix, HookedRootModule
from transformer_lens.hook_points import HookPoint

from mechicl.errors import UserError, look_up
from mechicl.hardware import full_precision
from mechicl.model import tokens as layout
from mechicl.model.architecture import Architecture, LensConfig
from mechicl.model.edits import digest, has_hooks, is_hooked
from mechicl.model.export import to_transformer_lens
from mechicl.model.label_scale import causal_scale, normalise
from mechicl.model.layers import Block, Embed, PosEmbed, Residual, Unembed, norm_if
from mechicl.model.lens import Cache, fold_norms, refuse_patching_by_position
from mechicl.model.origin import Origin
from mechicl.model.tokens import ALL_TOKENS, X_TOKENS, Places, Tokens
from mechicl.predictor import Inputs, Labels, as_prompts, at_each_query
from mechicl.tasks import Task

# Activations of one block for one batch of `predict`: the CPU's stay in cache, a GPU's fill it.
_BATCH_NUMBERS = {"cpu": 2**23, "cuda": 2**28}


def _stacked(part: str, weight: str) -> property:
    return property(
        lambda model: torch.stack([getattr(getattr(b, part), weight) for b in model.blocks])
    )


class Transformer(HookedRootModule):
    """A hooked transformer on real-valued tokens, for prompts shaped like `task`'s."""

    W_Q, W_K = _stacked("attn", "W_Q"), _stacked("attn", "W_K")
    W_V, W_O = _stacked("attn", "W_V"), _stacked("attn", "W_O")
    W_in, W_out = _stacked("mlp", "W_in"), _stacked("mlp", "W_out")

    def __init__(self, architecture: Architecture, task: Task) -> None:
        super().__init__()
        self.architecture, self.task = architecture, task
        self._name: str | None = None
        self._origin: Origin | None = None
        self._loaded_digest = 0
        self._cfg = cfg = LensConfig.of(architecture, task)
        if architecture.normalise_labels:
            self.hook_label_scale, self.hook_output_scale = HookPoint(), HookPoint()
        self.embed, self.hook_embed = Embed(cfg), HookPoint()
        if architecture.positions == "learned":
            self.pos_embed, self.hook_pos_embed = PosEmbed(cfg), HookPoint()
        blocks = nn.ModuleList(Block(architecture, cfg) for _ in range(architecture.layers))
        self.blocks = cast(list[Block], blocks)
        self.ln_final = norm_if(architecture.has_final_norm, cfg)
        self.unembed = Unembed(cfg)
        self.setup()
        self.eval()  # nothing here differs in training, and TransformerLens's tools ask for it

    @property
    def origin(self) -> Origin | None:
        """The run that the model was loaded from, and what has been done to it since."""
        if self._origin is None:
            return None
        hooks = tuple(name or "the model" for name, part in self.named_modules() if has_hooks(part))
        edited = digest(self) != self._loaded_digest
        if not (hooks or edited):
            return self._origin
        return replace(self._origin, hooks=hooks, edited=edited, family=f"changed {id(self)}")

    @origin.setter
    def origin(self, origin: Origin | None) -> None:
        self._origin, self._loaded_digest = origin, digest(self)

    @property
    def name(self) -> str:
        """The name that the user gave, or else the run's, marked if the model has been changed."""
        origin = None if self._name else self.origin
        if origin and (origin.edited or origin.hooks):
            return f"{origin.name} ({'edited' if origin.edited else 'hooked'})"
        return self._plain_name

    @name.setter
    def name(self, name: str | None) -> None:
        self._name = name

    @property
    def _plain_name(self) -> str:
        return self._name or (self._origin.name if self._origin else "transformer")

    @property
    def is_hooked(self) -> bool:
        """Whether a user's code runs anywhere in a pass, as a hook or in place of a part."""
        _, *parts = self.modules()
        return has_hooks(self) | is_hooked(*parts)

    @property
    def device(self) -> torch.device:
        return self.embed.W_E.device

    @property
    def cfg(self) -> LensConfig:
        self._cfg.device = str(self.device)
        return self._cfg

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    def forward(
        self,
        tokens: Tokens,
        *,
        rows: slice = ALL_TOKENS,
        resume: tuple[int, Residual] | None = None,
        queries: Inputs | None = None,
        bf16: bool = False,
    ) -> Float[Tensor, "batch row y_dim"]:
        """The read-out at the tokens `rows`. Predictions are those at x tokens.

        `resume` is a layer and the residual stream that enters it, kept from an earlier pass
        over the same tokens. `queries` join as further tokens, each standing in for its x.
        With `bf16`, the blocks multiply in bfloat16 and all else is float32.
        """
        self._check_tokens(tokens)
        scale = places = None
        if self.architecture.normalise_labels:
            scale = self.hook_label_scale(causal_scale(tokens))
            tokens = normalise(tokens, scale)
        if queries is not None:
            tokens, places = layout.with_queries(tokens, queries)
            scale = None if scale is None else scale[:, places]
        first = resume[0] if resume else 0
        residual = resume[1].clone() if resume else self._read_in(tokens, places)
        # Nothing reads the last block's other rows, unless a hook does.
        trim = not is_hooked(*self._tail())
        if torch.compiler.is_compiling():
            # Reading every part's hooks has the code compiled again when any of them changes.
            trim = not self.is_hooked
        with torch.autocast(tokens.device.type, torch.bfloat16, bf16, cache_enabled=False):
            for layer in range(first, len(self.blocks) - 1):
                residual = self.blocks[layer](residual, ALL_TOKENS, places)
            residual = self.blocks[-1](residual, rows if trim else ALL_TOKENS, places)
        output = self.unembed(self.ln_final(residual))[:, ALL_TOKENS if trim else rows]
        return output if scale is None else output * self.hook_output_scale(scale)[:, rows]

    def _tail(self) -> list[nn.Module]:
        parts = (self.blocks[-1], self.ln_final, self.unembed)
        return [module for part in parts for module in part.modules()]

    def _read_in(self, tokens: Tokens, places: Places | None) -> Residual:
        residual = self.hook_embed(self.embed(tokens))
        if self.architecture.positions == "learned":
            residual = residual + self.hook_pos_embed(self.pos_embed(tokens, places))
        return residual

    def _check_tokens(self, tokens: Tokens) -> None:
        if tokens.ndim != 3 or tokens.shape[-1] != self.task.dim:
            raise UserError(
                f"Expected tokens of shape [batch, pos, {self.task.dim}], got "
                f"{list(tokens.shape)}. model.to_tokens(xs, ys) makes them."
            )
        self.require_room(layout.point_count(tokens.shape[1]))

    @property
    def max_points(self) -> int:
        return self.architecture.capacity(self.task)

    def require_room(self, points: int) -> None:
        if points > self.max_points:
            learned = self.architecture.positions == "learned"
            reason = " Its table of learned positions ends there; model.max_points sets that."
            raise UserError(
                f"{self._plain_name} takes prompts of at most {self.max_points} points, and this "
                f"one has {points}.{reason if learned else ''}"
            )

    def to_tokens(self, xs: Inputs, ys: Labels) -> Tokens:
        xs, ys = as_prompts(xs, ys)
        if (xs.shape[-1], ys.shape[-1]) != (self.task.dim, self.task.y_dim):
            raise UserError(
                f"{self.name} takes inputs of dimension {self.task.dim} and labels of dimension "
                f"{self.task.y_dim}, got {xs.shape[-1]} and {ys.shape[-1]}."
            )
        return layout.to_tokens(xs, ys).to(self.embed.W_E)

    def batches(self, tokens: Tokens) -> Iterator[slice]:
        """Row ranges that bound a pass's memory."""
        if self.is_hooked:
            return iter([slice(None)])  # a caller's hooks may hold tensors for the whole batch
        per_prompt = self.architecture.activations(layout.point_count(tokens.shape[1]))
        size = max(1, _BATCH_NUMBERS.get(self.device.type, 2**26) // per_prompt)
        return (slice(start, start + size) for start in range(0, len(tokens), size))

    @torch.no_grad()
    @full_precision()
    def predict(self, xs: Inputs, ys: Labels) -> Labels:
        xs, ys = as_prompts(xs, ys)
        tokens = self.to_tokens(xs, ys)
        return torch.cat([self(tokens[b], rows=X_TOKENS) for b in self.batches(tokens)]).to(ys)

    @torch.no_grad()
    @full_precision()
    def predict_queries(self, xs: Inputs, ys: Labels, queries: Inputs) -> Labels:
        """Prediction i at `queries[:, i]` in place of x_i, all in one pass."""
        xs, ys = as_prompts(xs, ys)
        if self.is_hooked:  # a caller's hooks expect plain prompts
            return at_each_query(self.predict, xs, ys, queries)
        tokens, asked = self.to_tokens(xs, ys), self.to_tokens(queries, ys)[:, X_TOKENS]
        rows = slice(tokens.shape[1], None)
        outputs = [self(tokens[b], rows=rows, queries=asked[b]) for b in self.batches(tokens)]
        return torch.cat(outputs).to(ys)

    @contextmanager
    def hooks(self, *args: Any, **options: Any) -> Iterator[Self]:
        refuse_patching_by_position()
        self.setup()  # a part may have been replaced, whose old hook points no pass reaches
        with super().hooks(*args, **options):
            yield self

    def add_hook(self, *args: Any, **options: Any) -> None:
        self.setup()
        super().add_hook(*args, **options)

    def run_with_cache(  # type: ignore[override]
        self, tokens: Tokens, *, remove_batch_dim: bool = False, **options: Any
    ) -> tuple[Tensor, ActivationCache]:
        output, cache = super().run_with_cache(tokens, remove_batch_dim=remove_batch_dim, **options)
        return output, Cache(cache, self, has_batch_dim=not remove_batch_dim)

    def get_caching_hooks(
        self, names_filter: Any = None, *args: Any, **options: Any
    ) -> tuple[dict[str, Tensor], list[Any], list[Any]]:
        """As TransformerLens's, but a wrong name is an error and the cache holds copies."""
        self.setup()
        if names_filter is not None and not callable(names_filter):
            names_filter = [names_filter] if isinstance(names_filter, str) else list(names_filter)
            for name in names_filter:
                look_up("hook point", name, self.hook_dict)
        cache, forward, backward = super().get_caching_hooks(names_filter, *args, **options)
        if not forward:
            raise UserError("names_filter matches no hook point. See model.hook_dict.")
        return cache, [(name, partial(_save_copy, save)) for name, save in forward], backward

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The output biases that blocks add to the residual stream before `layer`."""
        biases = [torch.zeros_like(self.embed.b_E)]
        if self.architecture.has_attention:
            biases += [block.attn.b_O for block in self.blocks[: layer + mlp_input]]
        if self.architecture.has_mlp and include_mlp_biases:
            biases += [block.mlp.b_out for block in self.blocks[:layer]]
        return torch.stack(biases).sum(0)

    def with_folded_norms(self) -> Self:
        """A copy that predicts the same, with every LayerNorm's gain at 1 and its bias at 0."""
        self._require_unhooked()
        folded = deepcopy(self)
        folded.load_state_dict(fold_norms(self.state_dict()))
        return folded

    def to_transformer_lens(self) -> nn.Module:
        """A copy as a `HookedTransformer` on transformer-lens 3.9, or a bridge on version 4.

        Its LayerNorms are folded, as in the models that TransformerLens loads itself.
        """
        self._require_unhooked()
        weights = fold_norms(self.state_dict())
        return to_transformer_lens(self.architecture, self.cfg, self.embed, weights)

    def _require_unhooked(self) -> None:
        if self.is_hooked:
            raise UserError(
                f"{self._plain_name} has hooks or replaced parts, which would not work the same "
                "in this copy. Make the copy first, and add them to it."
            )


def _save_copy(save: Callable[..., None], activation: Tensor, hook: HookPoint) -> None:
    save(activation.detach().clone(), hook=hook)
