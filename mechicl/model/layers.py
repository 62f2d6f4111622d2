"""The transformer's parts, with HookedTransformer's hook names, weight names and shapes.

A part takes a fused kernel while nothing hooks the points that the kernel would skip.
"""

from typing import TypeAlias

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional
from transformer_lens import FactoredMatrix
from transformer_lens.hook_points import HookPoint

from mechicl.model.architecture import Architecture, LensConfig
from mechicl.model.edits import is_hooked
from mechicl.model.kernels import affine, as_autocast, gelu
from mechicl.model.tokens import ALL_TOKENS, Places, Tokens, visible

Residual: TypeAlias = Float[Tensor, "batch pos d_model"]
PerHead: TypeAlias = Float[Tensor, "batch pos head d_head"]

SIGNED_AVERAGING_POWER = 1.5
_BF16_LANES = 32


def _zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


class Embed(nn.Module):
    def __init__(self, cfg: LensConfig) -> None:
        super().__init__()
        self.W_E, self.b_E = _zeros(cfg.d_vocab, cfg.d_model), _zeros(cfg.d_model)

    def forward(self, tokens: Tokens) -> Residual:
        return affine(tokens, self.W_E, self.b_E)


class PosEmbed(nn.Module):
    def __init__(self, cfg: LensConfig) -> None:
        super().__init__()
        self.W_pos = _zeros(cfg.n_ctx, cfg.d_model)

    def forward(self, tokens: Tokens, places: Places | None = None) -> Residual:
        # A copy, so that a hook which edits in place cannot reach the weights.
        rows = slice(tokens.shape[1]) if places is None else places
        return self.W_pos[rows].repeat(len(tokens), 1, 1)


class Unembed(nn.Module):
    def __init__(self, cfg: LensConfig) -> None:
        super().__init__()
        self.W_U, self.b_U = _zeros(cfg.d_model, cfg.d_vocab_out), _zeros(cfg.d_vocab_out)

    def forward(self, residual: Residual) -> Float[Tensor, "batch pos y_dim"]:
        return affine(residual, self.W_U, self.b_U)


class LayerNorm(nn.Module):
    def __init__(self, cfg: LensConfig) -> None:
        super().__init__()
        self.eps = cfg.eps
        self.w, self.b = nn.Parameter(torch.ones(cfg.d_model)), _zeros(cfg.d_model)
        self.hook_scale, self.hook_normalized = HookPoint(), HookPoint()

    def forward(self, residual: Residual) -> Residual:
        if not is_hooked(self.hook_scale, self.hook_normalized):
            return functional.layer_norm(residual, self.w.shape, self.w, self.b, self.eps)
        centred = residual - residual.mean(-1, keepdim=True)
        scale = self.hook_scale((centred.square().mean(-1, keepdim=True) + self.eps).sqrt())
        return self.hook_normalized(centred / scale) * self.w + self.b


def norm_if(wanted: bool, cfg: LensConfig) -> LayerNorm | nn.Identity:
    return LayerNorm(cfg) if wanted else nn.Identity()


def _rotate(vectors: PerHead, places: Places) -> PerHead:
    """Rotary positions on adjacent pairs of coordinates, with base 10,000."""
    width, device = vectors.shape[-1], vectors.device
    rates = 10_000 ** (-torch.arange(0, width, 2, device=device) / width)
    angles = places[:, None, None] * rates
    cos, sin, even, odd = angles.cos(), angles.sin(), vectors[..., ::2], vectors[..., 1::2]
    rotated = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return rotated.flatten(-2).to(vectors.dtype)


class Attention(nn.Module):
    def __init__(self, architecture: Architecture, cfg: LensConfig) -> None:
        super().__init__()
        self.kind, self.rotary = architecture.attention, architecture.positions == "rotary"
        heads, width, d_head = cfg.n_heads, cfg.d_model, cfg.d_head
        self.W_Q, self.W_K, self.W_V = (_zeros(heads, width, d_head) for _ in range(3))
        self.b_Q, self.b_K, self.b_V = (_zeros(heads, d_head) for _ in range(3))
        self.W_O, self.b_O = _zeros(heads, d_head, width), _zeros(width)
        if self.kind == "signed-averaging":
            self.log_slope = _zeros(heads)
        self.hook_q, self.hook_k, self.hook_v = HookPoint(), HookPoint(), HookPoint()
        if self.rotary:
            self.hook_rot_q, self.hook_rot_k = HookPoint(), HookPoint()
        self.hook_attn_scores, self.hook_pattern = HookPoint(), HookPoint()
        self.hook_z, self.hook_result = HookPoint(), HookPoint()

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    def forward(
        self, normed: Residual, rows: slice = ALL_TOKENS, places: Places | None = None
    ) -> Residual:
        """The layer's output at the tokens `rows`."""
        if normed.is_cuda and places is None and rows != ALL_TOKENS:
            # Fewer rows need an explicit mask, with which cuDNN can give NaN gradients
            # (pytorch#196678).
            return self.forward(normed)[:, rows]
        causal = places is None and rows == ALL_TOKENS
        places = torch.arange(normed.shape[1], device=normed.device) if places is None else places
        normed = as_autocast(normed)  # once, and not for each of three projections
        q = self.hook_q(self.project(normed[:, rows], self.W_Q, self.b_Q))
        k = self.hook_k(self.project(normed, self.W_K, self.b_K))
        v = self.hook_v(self.project(normed, self.W_V, self.b_V))
        if self.rotary:
            q = self.hook_rot_q(_rotate(q, places[rows]))
            k = self.hook_rot_k(_rotate(k, places))
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        z = self._mix(q, k, v, visible(places)[rows], causal)
        z = self.hook_z(z.transpose(1, 2))
        if is_hooked(self.hook_result):
            return self.hook_result(torch.einsum("bphe,hed->bphd", z, self.W_O)).sum(2) + self.b_O
        return affine(z.flatten(2), self.W_O.flatten(0, 1), self.b_O)

    @staticmethod
    def project(normed: Residual, weight: Tensor, bias: Tensor) -> PerHead:
        flat = affine(normed, weight.transpose(0, 1).flatten(1), bias.flatten())
        return flat.unflatten(-1, bias.shape)

    def _mix(
        self,
        q: Float[Tensor, "batch head query d_head"],
        k: Float[Tensor, "batch head key d_head"],
        v: Float[Tensor, "batch head key d_head"],
        seen: Bool[Tensor, "query key"],
        causal: bool,
    ) -> Float[Tensor, "batch head query d_head"]:
        """`causal` says that `seen` is the usual triangle, for which kernels need no mask."""
        if self.kind == "softmax" and not is_hooked(self.hook_attn_scores, self.hook_pattern):
            if not (q.is_cpu and q.dtype == torch.bfloat16):
                return functional.scaled_dot_product_attention(
                    q, k, v, attn_mask=None if causal else seen.contiguous(), is_causal=causal
                )
            # Here two matmuls beat the fused kernel, and softmax is twice as fast on whole vectors.
            filler = -k.shape[2] % _BF16_LANES
            k, v = (functional.pad(part, (0, 0, 0, filler)) for part in (k, v))
            seen = functional.pad(seen, (0, filler))
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        if self.kind == "linear":
            pattern = self.hook_attn_scores(scores * seen) / seen.sum(-1, keepdim=True)
        else:
            if self.kind == "signed-averaging":
                growth = (self.log_slope.exp()[:, None, None] * scores.abs()).log1p()
                scores = SIGNED_AVERAGING_POWER * scores.sign() * growth
            mask = torch.where(seen, 0, -torch.inf).to(scores.dtype)
            pattern = self.hook_attn_scores(scores.add_(mask)).softmax(-1)
        return self.hook_pattern(pattern) @ v


class MLP(nn.Module):
    def __init__(self, cfg: LensConfig) -> None:
        super().__init__()
        self.W_in, self.b_in = _zeros(cfg.d_model, cfg.d_mlp), _zeros(cfg.d_mlp)
        self.W_out, self.b_out = _zeros(cfg.d_mlp, cfg.d_model), _zeros(cfg.d_model)
        self.hook_pre, self.hook_post = HookPoint(), HookPoint()

    def forward(self, normed: Residual) -> Residual:
        if is_hooked(self.hook_pre):
            post = gelu(self.hook_pre(affine(normed, self.W_in, self.b_in)))
        else:
            post = affine(normed, self.W_in, self.b_in, then_gelu=True)
        return affine(self.hook_post(post), self.W_out, self.b_out)


class Block(nn.Module):
    def __init__(self, architecture: Architecture, cfg: LensConfig) -> None:
        super().__init__()
        self.has_attention, self.has_mlp = architecture.has_attention, architecture.has_mlp
        self.hook_resid_pre = HookPoint()
        if self.has_attention:
            self.ln1 = norm_if(architecture.layer_norm, cfg)
            self.attn, self.hook_attn_out = Attention(architecture, cfg), HookPoint()
        if self.has_mlp:
            self.hook_resid_mid = HookPoint()
            self.ln2 = norm_if(architecture.layer_norm, cfg)
            self.mlp, self.hook_mlp_out = MLP(cfg), HookPoint()
        self.hook_resid_post = HookPoint()

    def forward(
        self, residual: Residual, rows: slice = ALL_TOKENS, places: Places | None = None
    ) -> Residual:
        """The residual stream after this block, at the tokens `rows`."""
        before = self.hook_resid_pre(residual)
        residual = before[:, rows]
        if self.has_attention:
            residual = residual + self.hook_attn_out(self.attn(self.ln1(before), rows, places))
        if self.has_mlp:
            residual = self.hook_resid_mid(residual)
            residual = residual + self.hook_mlp_out(self.mlp(self.ln2(residual)))
        return self.hook_resid_post(residual)
