"""Separate random streams, so that test prompts never come from the training stream."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import torch

# The CPU generator reads 32 bits of its seed. The top three name the stream, which keeps streams
# apart by construction, and clear of the small seeds that Naim et al.'s protocol uses.
_INDEX_BITS = 29


class Stream(IntEnum):
    TRAIN = 1
    TEST = 2
    REFERENCE = 3  # means, donors and fits: prompts that are never scored
    FIXED = 4  # initial weights, word tables and pools
    RESAMPLE = 5  # bootstrap weights, shuffles and random controls


def generator(
    stream: Stream, key: int | str = 0, index: int = 0, device: torch.device | str = "cpu"
) -> torch.Generator:
    """Draw `index` of the sequence that `key` names. No two indices of one key share a seed."""
    # The odd multiplier scatters keys, so that run seeds 0 and 1 are not one step apart.
    offset = (zlib.crc32(str(key).encode()) * 2654435761 + index) % 2**_INDEX_BITS
    return torch.Generator(device).manual_seed(stream << _INDEX_BITS | offset)


@contextmanager
def seeded_globally(key: str, index: int = 0, device: torch.device | str = "cpu") -> Iterator[None]:
    """Seed PyTorch's global generators, which layers draw from, and restore them afterwards."""
    device = torch.device(device)
    cards = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(cards, device_type=device.type):
        torch.set_rng_state(generator(Stream.FIXED, key, index).get_state())
        for card in cards:
            state = generator(Stream.FIXED, key, index, card).get_state()
            torch.get_device_module(card.type).set_rng_state(state, card)
        yield
