"""Memory, precision and output on machines unlike the developer's."""

import os
import subprocess
import sys

import psutil
import pytest
import torch
from conftest import TINY

import mechicl
from mechicl import UserError, hardware
from mechicl.hardware import free_memory, full_precision, pick_device

CPU, GIB = torch.device("cpu"), 2**30
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
RECENT_BUILD = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100"]


def with_card(monkeypatch, capability, build):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: build)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Test Card")


@pytest.mark.parametrize(
    ("capability", "advice"),
    [((7, 0), "cu126"), ((6, 1), "cu126"), ((3, 7), "newer card"), ((12, 0), "newer CUDA")],
)
def test_a_card_without_kernels_is_noticed_before_any_work(
    cli, monkeypatch, tmp_path, capability, advice
):
    with_card(monkeypatch, capability, RECENT_BUILD)
    assert advice in cli("train", "--device=cuda", status=2)
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match=f"no kernels for the Test Card.*{advice}"):
        assert pick_device() == CPU


@pytest.mark.parametrize(
    ("capability", "build"),
    [
        ((8, 9), RECENT_BUILD),
        ((9, 0), RECENT_BUILD),
        ((12, 0), [*RECENT_BUILD, "compute_100"]),
        ((9, 4), ["gfx942"]),
    ],
)
def test_a_card_that_the_build_serves_is_used(monkeypatch, capability, build):
    with_card(monkeypatch, capability, build)
    assert pick_device().type == pick_device("cuda:0").type == "cuda"


def test_a_card_that_is_counted_but_has_no_working_driver_is_refused(monkeypatch):
    with_card(monkeypatch, (8, 0), RECENT_BUILD)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="No device 'cuda'"):
        pick_device("cuda")


def test_a_cards_free_memory_leaves_out_other_processes_and_includes_our_cache(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 5 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 3 * GIB)
    assert free_memory(torch.device("cuda")) == 3 * GIB


VERSION_1 = {
    "own": "5:cpu:/other\n4:memory:/job/step\n0::/",
    "memory/job/memory.limit_in_bytes": 900_000,
    "memory/job/memory.usage_in_bytes": 500_000,
    "memory/job/memory.stat": "inactive_file 7\ntotal_inactive_file 60000\ntotal_active_file 40000",
    "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
    "memory/job/step/memory.usage_in_bytes": 400_000,
    "memory/job/step/memory.stat": "",
}
VERSION_2 = {
    "own": "0::/job/step",
    "job/memory.max": 900_000,
    "job/memory.current": 500_000,
    "job/memory.stat": "anon 400000\ninactive_file 60000\nactive_file 40000",
    "job/step/memory.max": "max",
    "job/step/memory.current": 400_000,
}
# A container sees its own group as the root, under the host's name for it.
CONTAINER = {name.removeprefix("job/"): text for name, text in VERSION_2.items()}


@linux_only
@pytest.mark.parametrize("files", [VERSION_1, VERSION_2, CONTAINER], ids=["1", "2", "container"])
def test_a_cgroups_limit_counts(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    assert free_memory(CPU) == 900_000 - 500_000 + 100_000
    with pytest.raises(UserError, match="is free on the cpu"):
        mechicl.train("lines", tmp_path / "run", device="cpu")


@linux_only
@pytest.mark.parametrize(("limit", "use"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_the_processs_limit_counts(limit, use):
    process, kind = psutil.Process(), getattr(psutil, limit)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), use) + GIB // 4, before[1]))
    try:
        assert free_memory(CPU) == pytest.approx(GIB // 4, rel=0.05)
    finally:
        process.rlimit(kind, before)


def precision_settings():
    matmuls = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    return [matmul.fp32_precision for matmul in matmuls]


@pytest.fixture
def default_precision_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for owner in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        owner.fp32_precision = "none"


@pytest.mark.parametrize(
    "choose",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
    ids=["high", "medium", "allow_tf32", "matmul", "backends"],
)
def test_a_users_reduced_precision_is_suspended_whole(default_precision_afterwards, choose):
    choose()
    before = precision_settings()
    with full_precision():
        # The compiler reads these two, and they raise if PyTorch's settings disagree.
        assert torch.get_float32_matmul_precision() == "highest"
        assert not torch.backends.cuda.matmul.allow_tf32
        assert precision_settings() == ["ieee", "ieee"]
    assert precision_settings() == before


def test_a_users_precision_changes_no_weight(default_precision_afterwards, tiny_run, tmp_path):
    torch.set_float32_matmul_precision("medium")
    run = mechicl.train("lines", tmp_path, TINY, device="cpu")
    assert torch.get_float32_matmul_precision() == "medium"
    assert run.model().W_in.equal(tiny_run.model().W_in)


FREED_ARRAYS = """
import sys, numpy, psutil, mechicl
mechicl.load("lines")
mechicl.train("lines", sys.argv[1], {"model.layers": 1}, steps=1, device="cpu")
before = psutil.Process().memory_info().rss
arrays = [numpy.ones(2**21) for _ in range(16)]
del arrays
print((psutil.Process().memory_info().rss - before) // 2**20)
"""


@linux_only
def test_a_library_call_leaves_the_allocator_alone(tmp_path):
    line = [sys.executable, "-c", FREED_ARRAYS, tmp_path]
    assert int(subprocess.run(line, capture_output=True, check=True).stdout) < 128  # of 256 MiB


def test_output_is_utf_8_whatever_the_code_page():
    windows = os.environ | {"PYTHONIOENCODING": "cp1252"}
    line = [sys.executable, "-m", "mechicl", "list"]
    printed = subprocess.run(line, env=windows, capture_output=True, check=True).stdout
    with pytest.raises(UnicodeEncodeError):
        printed.decode("utf-8").encode("cp1252")


def test_an_error_of_the_card_is_a_message(cli, monkeypatch):
    def busy(*_, **__):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nFor ...")

    monkeypatch.setattr("mechicl.api.fit", busy)
    assert "busy or unavailable. `mechicl check`" in cli("train", status=2)
