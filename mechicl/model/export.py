"""Copies of a model as TransformerLens's own classes."""

from copy import deepcopy
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch
import transformer_lens
from torch import Tensor, nn

from mechicl.errors import UserError
from mechicl.model.architecture import Architecture, LensConfig


def to_transformer_lens(
    architecture: Architecture, cfg: LensConfig, embed: nn.Module, weights: dict[str, Tensor]
) -> nn.Module:
    """The copy takes the same real-valued tokens: the read-in replaces its embedding table."""
    unmatched = {
        "MLP-only blocks": not architecture.has_attention,
        f"{architecture.attention} attention": architecture.attention != "softmax",
        "normalised labels": architecture.normalise_labels,
        "LayerNorm in the blocks alone": architecture.layer_norm and not architecture.final_norm,
    }
    for feature, present in unmatched.items():
        if present:
            raise UserError(f"TransformerLens has no counterpart to {feature}.")
    settings = asdict(cfg)
    weights = {name: weight for name, weight in weights.items() if name != "embed.b_E"}
    if architecture.positions == "rotary":
        settings |= {"positional_embedding_type": "rotary", "rotary_adjacent_pairs": True}
        settings |= {"rotary_dim": cfg.d_head}
    elif architecture.positions == "none":
        weights["pos_embed.W_pos"] = torch.zeros(cfg.n_ctx, cfg.d_model)
    # hasattr(transformer_lens, "HookedTransformer") raises on version 4.
    build = _hooked_transformer if version("transformer-lens").startswith("3.") else _bridge
    return build(settings, deepcopy(embed), weights).eval()


def _hooked_transformer(
    settings: dict[str, Any], embed: nn.Module, weights: dict[str, Tensor]
) -> nn.Module:
    model = transformer_lens.HookedTransformer(settings | {"init_weights": False})
    model.load_state_dict(model.state_dict() | weights)
    model.embed = embed
    if "pos_embed.W_pos" in weights:
        # PosEmbed takes the number of positions from the last axis.
        model.pos_embed.register_forward_pre_hook(lambda _, args: (args[0][..., 0], *args[1:]))
    model.setup()
    return model


def _bridge(settings: dict[str, Any], embed: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

    cfg = transformer_lens.TransformerBridgeConfig(**settings)
    bridge = transformer_lens.TransformerBridge.boot_native(cfg).to(settings["device"])
    # The native read-out has no bias of its own.
    bridge.unembed.original_component.bias = nn.Parameter(weights["unembed.b_U"].clone())
    bridge.load_state_dict(convert_tl_checkpoint(weights, cfg))

    def read_in(_: nn.Module, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        tokens = options["inputs_embeds"]
        return args, options | {"inputs_embeds": embed.to(tokens)(tokens)}

    bridge.original_model.register_forward_pre_hook(read_in, with_kwargs=True)
    return bridge
