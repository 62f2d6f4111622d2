"""A model whose induction circuit is wired by hand."""

import torch

from mechicl import Architecture, Transformer
from mechicl.tasks import named_task
from mechicl.tasks.regression.distributions import word_table

TASK = named_task("retrieval", dim=7, points=16)


def planted_model():
    """L0H1 copies each token to the next. L1H2 finds the query there, and copies that label."""
    shape = Architecture(
        layers=2,
        heads=4,
        width=53,
        head_width=32,
        blocks="attention-only",
        layer_norm=False,
        max_points=16,
    )
    model = Transformer(shape, TASK).requires_grad_(False)
    token, previous, output, position = slice(0, 7), slice(7, 14), slice(14, 21), slice(21, 53)
    first, second = (block.attn for block in model.blocks)
    model.embed.W_E[:, token] = model.unembed.W_U[output] = torch.eye(7)
    model.pos_embed.W_pos[:, position] = torch.eye(32)
    first.W_Q[1, position], first.W_K[1, position] = 200 * torch.ones(31).diag(-1), torch.eye(32)
    first.W_V[1, token, :7] = first.W_O[1, :7, previous] = torch.eye(7)
    which_word = torch.linalg.pinv(word_table(7, torch.device("cpu"))[:5])
    second.W_Q[2, token, :5], second.W_K[2, previous, :5] = 200 * which_word, which_word
    second.b_Q[2, 5], second.W_K[2, 22::2, 5] = 8000, 1  # only y tokens are looked at
    second.W_V[2, token, :7] = second.W_O[2, :7, output] = torch.eye(7)
    return model
