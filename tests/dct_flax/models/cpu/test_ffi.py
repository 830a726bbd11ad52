import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from dct_flax.models.cpu import ffi
from input_pipeline.errors import UserError
from tests.colour_task import ROOT

HEADER = "xla/ffi/api/c_api.h"


def offset(struct, path):
    name, _, rest = path.partition(".")
    kind, start = struct.fields[name]
    return start + (offset(kind, rest) if rest else 0)


@pytest.mark.skipif(not shutil.which("cc"), reason="There is no C compiler.")
def test_the_structs_are_laid_out_as_a_c_compiler_reads_the_header():
    fields = {
        "CallFrame, api": offset(ffi.CALL_FRAME, "api"),
        "CallFrame, ctx": offset(ffi.CALL_FRAME, "context"),
        "CallFrame, args.size": offset(ffi.CALL_FRAME, "inputs.count"),
        "CallFrame, rets.rets": offset(ffi.CALL_FRAME, "outputs.buffers"),
        "CallFrame, future": ffi.FUTURE_OFFSET,
        "Buffer, data": offset(ffi.BUFFER, "data"),
        "Metadata_Extension, metadata": offset(ffi.EXTENSION, "metadata"),
        "Metadata, api_version.minor_version": offset(ffi.METADATA, "version.minor"),
        "Metadata, state_type_id": offset(ffi.METADATA, "state_type"),
        "Api, XLA_FFI_Error_Create": offset(ffi.API, "create_error"),
        "Api, XLA_FFI_ThreadPool_Schedule": offset(ffi.API, "schedule"),
        "Api, XLA_FFI_Future_SetAvailable": offset(ffi.API, "finish_future"),
    }
    checks = (f'_Static_assert(offsetof(XLA_FFI_{f}) == {at}, "");' for f, at in fields.items())
    command = ["cc", "-fsyntax-only", "-xc", "-", f"-I{jax.ffi.include_dir()}", "-include", HEADER]
    done = subprocess.run(command, input="\n".join(checks), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_another_version_of_the_interface_is_refused(tmp_path, monkeypatch):
    header = Path(jax.ffi.include_dir(), HEADER).read_text()
    (tmp_path / HEADER).parent.mkdir(parents=True)
    (tmp_path / HEADER).write_text(header.replace("API_MAJOR 0", "API_MAJOR 1"))
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: tmp_path)
    with pytest.raises(UserError, match=r"this jaxlib has \(1, \d\)"):
        ffi.require_known_version()


def test_a_failed_allocation_raises():
    script = """
import ctypes, llvmlite.binding, numpy as np
from dct_flax.models.cpu.packing import pack
failing = ctypes.CFUNCTYPE(ctypes.c_int64)(lambda: 0)
llvmlite.binding.add_symbol("aligned_alloc", ctypes.cast(failing, ctypes.c_void_p).value)
pack(np.ones((1, 1, 8, 32), "f4"), 4).block_until_ready()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "No memory is left" in done.stderr
