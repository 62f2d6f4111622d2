"""The shape of a transformer, as users write it and as TransformerLens reads it."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mechicl.errors import UserError
from mechicl.model.tokens import token_count
from mechicl.tasks.task import MAX_POINTS, Task
from mechicl.values import Value

PAPER_POINTS = 101
MAX_WEIGHTS = 2 * 10**9


class Architecture(Value):
    """GPT-2 blocks: pre-LayerNorm, a 4x MLP with tanh GELU, no dropout."""

    layers: Annotated[int, Field(ge=1, le=256)] = 3
    heads: Annotated[int, Field(ge=1, le=1024)] = 4
    width: Annotated[int, Field(ge=2, le=2**14)] = 64
    head_width: Annotated[int, Field(ge=1)] | None = None
    blocks: Literal["full", "attention-only", "mlp-only"] = "full"
    layer_norm: bool = True
    final_norm: bool = True
    positions: Literal["learned", "rotary", "none"] = "learned"
    max_points: Annotated[int, Field(ge=1, le=MAX_POINTS)] | None = None
    attention: Literal["softmax", "signed-averaging", "linear"] = "softmax"
    normalise_labels: bool = False

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.block_weights() > MAX_WEIGHTS:
            raise UserError(
                f"It would have {self.block_weights():,} weights, and the limit is {MAX_WEIGHTS:,}."
            )
        if self.blocks != "mlp-only" and self.head_width is None and self.width % self.heads:
            raise UserError(
                f"width {self.width} does not divide into {self.heads} heads. "
                "Change either, or set model.head_width."
            )
        if self.positions == "rotary" and self.d_head % 2:
            raise UserError(f"Rotary positions need an even head width, got {self.d_head}.")
        return self

    @property
    def d_head(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def has_attention(self) -> bool:
        return self.blocks != "mlp-only"

    @property
    def has_mlp(self) -> bool:
        return self.blocks != "attention-only"

    @property
    def has_final_norm(self) -> bool:
        return self.layer_norm and self.final_norm

    def capacity(self, task: Task) -> int:
        """The longest prompt, in points. Only a table of learned positions sets a low limit."""
        if self.positions != "learned":
            return MAX_POINTS
        return self.max_points or max(PAPER_POINTS, task.points)

    def block_weights(self) -> int:
        attention = 4 * self.width * self.heads * self.d_head * self.has_attention
        return self.layers * (attention + 8 * self.width**2 * self.has_mlp)

    def activations(self, points: int) -> int:
        """Roughly how many numbers one block computes for one prompt."""
        tokens = token_count(points)
        per_head = 4 * self.d_head + 2 * tokens
        return tokens * (14 * self.width + self.heads * per_head * self.has_attention)


@dataclass
class LensConfig:
    """The fields of HookedTransformerConfig that TransformerLens's tools read from `model.cfg`."""

    n_layers: int
    n_heads: int
    d_model: int
    d_head: int
    d_mlp: int
    d_vocab: int
    d_vocab_out: int
    n_ctx: int
    attn_only: bool
    normalization_type: str | None
    act_fn: str = "gelu_new"
    eps: float = 1e-5
    n_key_value_heads: None = None
    device: str = "cpu"

    @classmethod
    def of(cls, architecture: Architecture, task: Task) -> Self:
        return cls(
            n_layers=architecture.layers,
            n_heads=architecture.heads,
            d_model=architecture.width,
            d_head=architecture.d_head,
            d_mlp=4 * architecture.width,
            d_vocab=task.dim,
            d_vocab_out=task.y_dim,
            n_ctx=token_count(architecture.capacity(task)),
            attn_only=not architecture.has_mlp,
            normalization_type="LN" if architecture.layer_norm else None,
        )
