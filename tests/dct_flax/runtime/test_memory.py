import ctypes
import platform
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from dct_flax.runtime import memory
from input_pipeline.support import cgroups
from tests.colour_task import ROOT

GIB = 2**30


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is managed")
@pytest.mark.parametrize(("free", "trims"), [(2**50, []), (100, [0])])
def test_memory_goes_back_only_when_it_is_scarce(free, trims, monkeypatch):
    calls = []
    monkeypatch.setattr(memory, "free_bytes", lambda: free)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(malloc_trim=calls.append))
    memory.release_memory_if_scarce()
    assert calls == trims


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/job/step", {"job/memory.max": 4 * GIB, "job/step/memory.max": "max"}, 3),
        ("4:memory:/docker/1a", {"memory/memory.limit_in_bytes": 6 * GIB}, 5),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 10),
    ],
)
def test_free_memory_is_what_the_container_and_other_programs_leave(
    membership, files, free, tmp_path, monkeypatch
):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(memory, "memory_limit", memory.memory_limit.__wrapped__)
    machine = SimpleNamespace(total=16 * GIB, available=10 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GIB))
    assert memory.free_bytes() == free * GIB


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is managed")
@pytest.mark.parametrize(("room", "is_kept"), [(GIB, True), (GIB // 2, False)])
def test_a_freed_block_is_kept_only_with_room_for_three(room, is_kept):
    script = f"""
import psutil
from dct_flax.runtime import memory
memory.keep_freed_memory()
memory.stop_keeping_unless_room(2**28, {room})
block = b"1" * 2**28
del block
print(psutil.Process().memory_info().rss > 2**28)
"""
    kept = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert kept == f"{is_kept}\n"
