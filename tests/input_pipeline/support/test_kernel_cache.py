import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from numba import types

from input_pipeline.support.kernel_cache import cached_cfunc, cached_njit


def multiplier(factor):
    return lambda value: factor * value


def run(folder, value=7, factor=3):
    """Returns the result of a fresh kernel, and whether it came from the cache."""
    kernel = cached_njit(multiplier(factor), folder)
    return kernel(value), bool(kernel.stats.cache_hits)


def test_a_kernel_is_compiled_once_for_each_signature_and_closure(tmp_path):
    for is_cached in (False, True):
        assert run(tmp_path) == (21, is_cached)
        assert run(tmp_path, value=0.5) == (1.5, is_cached)
        assert run(tmp_path, factor=4) == (28, is_cached)
        callback = cached_cfunc(multiplier(3), types.int64(types.int64), tmp_path)
        assert (callback.ctypes(7), callback.cache_hits) == (21, is_cached)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data[:512] + bytes(512) + data[1024:],
    ],
)
def test_a_damaged_file_is_compiled_again_and_mended(damage, tmp_path):
    run(tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [run(tmp_path), run(tmp_path)] == [(21, False), (21, True)]


def test_a_full_disk_is_named_once_and_stops_nothing(tmp_path, monkeypatch, caplog):
    def write_bytes(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert [run(tmp_path / "kernels") for _ in range(2)] == [(21, False)] * 2
    assert caplog.text.count(f"{tmp_path} cannot be written (No space left on device)") == 1
    assert not list((tmp_path / "kernels").iterdir())


def test_turning_numba_off_gives_one_message(tmp_path):
    root = Path(__file__).parents[3]
    command = [sys.executable, "-c", "from dct_flax.cli import main; main()", "show", "a.jpg"]
    command.append(f"--out={tmp_path}/a.png")
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    errors = subprocess.run(
        command, cwd=root, env=environment, capture_output=True, text=True
    ).stderr
    assert "NUMBA_DISABLE_JIT is set" in errors and "Traceback" not in errors
