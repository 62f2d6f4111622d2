"""Which precision a language model runs in, and on which cards.

Float32 comes first, even over several cards. In float16 Pythia's attention overflows, and in
bfloat16 its retrieval accuracy halves.
"""

import gc
from typing import NamedTuple

import torch

from mechicl.errors import UserError
from mechicl.hardware import free_memory, require_memory

# Attention patterns and logits get this many bytes of each card, or a quarter of a small one.
_WORKING_MEMORY = 6 * 2**30


class Placement(NamedTuple):
    """`cards` has the bytes that each card may hold of a spread model. Otherwise it is empty."""

    dtype: torch.dtype
    cards: dict[int, int]


def place(name: str, weights: int, stored: torch.dtype, device: torch.device) -> Placement:
    """`cuda` stands for all the cards, and `cuda:N` for that one alone."""
    if device.type != "cuda":
        require_memory(4 * weights, device, f"{name} in float32", "Choose a smaller model.")
        return Placement(torch.float32, {})
    gc.collect()  # a hooked model that is no longer used holds its memory until it is collected
    first = torch.cuda.current_device() if device.index is None else device.index
    room = {first: _room_on(first)}
    if device.index is None and 4 * weights > room[first]:
        room = {card: _room_on(card) for card in range(torch.cuda.device_count())}
    for dtype in (torch.float32, stored):
        needed = dtype.itemsize * weights
        if needed <= room[first]:
            return Placement(dtype, {})
        if needed <= sum(room.values()):
            return Placement(dtype, room)
    raise UserError(
        f"{name} needs {needed / 2**30:,.1f} GiB as it is stored, and {device} has room for "
        f"{sum(room.values()) / 2**30:,.1f} GiB. Use more cards, or --device cpu."
    )


def _room_on(card: int) -> int:
    free = free_memory(torch.device("cuda", card))
    return free - min(_WORKING_MEMORY, free // 4)
