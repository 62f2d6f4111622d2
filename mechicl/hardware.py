"""Devices, their memory, and their floating-point settings."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch

from mechicl.errors import UserError


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """CUDA when there is one, else the CPU. MPS is used only when named."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    available = ["cpu"] + ["mps"] * torch.backends.mps.is_available()
    if count := torch.cuda.device_count():
        available += ["cuda", *(f"cuda:{index}" for index in range(count))]
    if str(name) not in available:
        raise UserError(f"No device {str(name)!r} here. Available: {', '.join(available)}.")
    return torch.device(name)


def has_bf16_units(device: torch.device) -> bool:
    """Emulated bf16 is slower than float32, so only native support counts."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors. By default it hands them back to the system, and mapping
    them again takes a fifth of a small model's step.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def require_memory(needed: float, device: torch.device, what: str, advice: str) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = psutil.virtual_memory().total
    if needed > total:
        raise UserError(
            f"{what} needs about {needed / 2**30:,.0f} GiB of memory, and the {device.type} "
            f"device has {total / 2**30:,.0f} GiB. {advice}"
        )


@contextmanager
def full_precision() -> Iterator[None]:
    """Suspend the caller's autocast and TF32, either of which would spoil labels and metrics."""
    with ExitStack() as stack:
        for kind in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        for matmul in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            if matmul.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                matmul.fp32_precision = "ieee"
        yield
