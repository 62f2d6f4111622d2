"""Noticing what a user has done to a model: hooks, replaced parts and changed weights."""

from copy import copy
from zlib import crc32

import torch
from torch import nn
from transformer_lens.hook_points import HookPoint

_PLAIN_PARTS = (HookPoint, nn.Identity, nn.ModuleList)
_OWN = "_is_own_part"


def has_hooks(module: nn.Module) -> bool:
    """It reads PyTorch's own tables, so that hooks added without TransformerLens count too."""
    # torch.compile overlooks later changes to these tables, unless they are read through vars().
    tables = vars(module)
    forward = len(tables["_forward_hooks"]) + len(tables["_forward_pre_hooks"])
    return forward + len(tables["_backward_hooks"]) + len(tables["_backward_pre_hooks"]) > 0


def mark_as_own(module: nn.Module) -> None:
    """Record that a blueprint made these parts, so that only later replacements are foreign."""
    for part in module.modules():
        vars(part)[_OWN] = type(part)


def is_foreign(module: nn.Module) -> bool:
    """Whether a user's own code stands in for a part or a hook point."""
    kind, fields = type(module), vars(module)
    ours = kind in _PLAIN_PARTS or kind.__module__.startswith("mechicl.")
    return not (ours or fields.get(_OWN) is kind) or "forward" in fields


def is_hooked(*modules: nn.Module) -> bool:
    """Whether a user's code runs in any of these, which rules out every shortcut around them."""
    # Each one is read, so that compiled code is rebuilt whichever of them gains a hook.
    return sum(has_hooks(module) | is_foreign(module) for module in modules) > 0


def digest(model: nn.Module) -> int:
    """A checksum of the parts and the weights, whatever their device, and in float32 or wider.

    It reads the values, since an edit through `.data` leaves no other trace.
    """
    parts = [(name, type(part), is_foreign(part)) for name, part in model.named_modules() if name]
    total = crc32(repr(parts).encode())
    for weight in (*model.parameters(), *model.buffers()):
        total = crc32(weight.detach().to("cpu", torch.float32).contiguous().numpy().data, total)
    return total


def copy_hooks(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the forward hooks of a model with the same parts."""
    for name, part in source.named_modules():
        tables = {
            key: copy(table) for key, table in vars(part).items() if key.startswith("_forward")
        }
        vars(target.get_submodule(name)).update(tables)
