"""The structs of XLA's foreign function interface, as xla/ffi/api/c_api.h declares them."""

import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from input_pipeline.errors import UserError

VERSION = (0, 3)
_NEWEST_TESTED = (0, 6)  # Up to here, later versions have only appended to these structs.
ASKS_FOR_METADATA, RESOURCE_EXHAUSTED = 1, 8  # An extension's type, and an error's code.


def _struct(fields: str, **types: Any) -> np.dtype:
    """Every struct begins with its size. A field has the 8 bytes of a pointer, unless named."""
    return np.dtype([(name, types.get(name, "i8")) for name in f"size {fields}".split()], True)


_VERSION = _struct("extension major minor", major="i4", minor="i4")
_BUFFERS = _struct("extension count types buffers")
EXTENSION = _struct("type next metadata", type="i4")
METADATA = _struct("version traits state_type", version=_VERSION, traits="i4")
BUFFER = _struct("extension dtype data rank dims", dtype="i4")
CALL_FRAME = _struct(
    "extension api context stage inputs outputs attributes future",
    inputs=_BUFFERS,
    outputs=_BUFFERS,
    attributes=_struct("extension count types names values"),
)
API = _struct(
    "extension version internal create_error error_message destroy_error register_handler stream "
    "register_type execution_context set_state get_state allocate free schedule count_threads "
    "create_future finish_future",
    version=_VERSION,
)
FUTURE_OFFSET = dict(CALL_FRAME.fields or {})["future"][1]


def require_known_version() -> None:
    """jaxlib ships the header that it was built with."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    found = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    if not VERSION <= found <= _NEWEST_TESTED:
        raise UserError(
            f"The CPU kernels call version {VERSION} of XLA's foreign function interface, but this "
            f"jaxlib has {found}. Install a jaxlib that dct-flax's requirements allow."
        )
