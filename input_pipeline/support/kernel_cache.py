"""Compiled kernels on disk, and their parts. Only this file touches Numba's private API.

Numba's own cache fails for good once a crash has emptied its index, runs damaged code unchecked,
and stops the program when the disk is full. Here losing the cache costs only time.
"""

import functools
import gzip
import hashlib
import logging
import pickle
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llvmlite
import numba
from numba.core import caching, ccallback, codegen, compiler, serialize, sigutils
from numba.core.types.misc import unliteral

from input_pipeline.support.atomic import replacing


class _Cache(caching.NullCache):
    """A file for each signature, so processes that compile at once never spoil each other's."""

    def __init__(self, function: Callable[..., Any], folder: Path) -> None:
        self._function, self._folder = function, folder

    def load_overload(self, signature: Any, context: Any) -> Any:
        # No context.refresh(), which imports SciPy and all that only compiling needs.
        try:
            stored = gzip.decompress(self._file(signature, context.codegen()).read_bytes())
            fields = pickle.loads(stored)
        except (OSError, EOFError, zlib.error):
            return None
        return compiler.CompileResult._rebuild(context, *fields)

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # Addresses that hold in this process alone.
            return
        stored = gzip.compress(serialize.dumps(result._reduce()), 0)  # Just for its checksum.
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._file(signature, result.codegen)) as partial:
                partial.write_bytes(stored)
        except OSError as error:
            _warn_once(self._folder.parent, error.strerror)

    def _file(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        versions = sys.version, numba.__version__, llvmlite.__version__
        place = function.__module__, function.__code__.co_firstlineno
        key = repr((versions, codegen.magic_tuple(), place, signature)).encode()
        closure = serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()])
        return (
            self._folder / f"{function.__name__}-{hashlib.sha256(key + closure).hexdigest()[:16]}"
        )


@functools.cache
def _warn_once(folder: Path, cause: str) -> None:
    logging.getLogger(__name__).warning(
        "%s cannot be written (%s), so every start compiles again. "
        "Make room, or set DCT_FLAX_CACHE to another folder.",
        folder,
        cause,
    )


def cached_njit(function: Callable[..., Any], folder: Path, **options: Any) -> Any:
    dispatcher = numba.njit(**options)(function)
    dispatcher._cache = _Cache(function, folder)
    return dispatcher


def cached_cfunc(function: Callable[..., Any], signature: Any, folder: Path, **options: Any) -> Any:
    callback: Any = ccallback.CFunc(function, sigutils.normalize_signature(signature), {}, options)
    callback._cache = _Cache(function, folder)
    callback.compile()
    return callback


class _LinkedLibrary(codegen.JITCodeLibrary):
    """Code that is only linked into its callers, and optimised there."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, _: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        """Numba's last step would write to a variable of the machine code, which is not there."""
        return SimpleNamespace(set_env=lambda *_: None) if self._finalized else self._codegen


class _LinkingCompiler(compiler.Compiler):
    def __init__(self, typing: Any, target: Any, _: Any, *others: Any) -> None:
        super().__init__(typing, target, _LinkedLibrary(target.codegen(), "part"), *others)


def linked_njit(function: Callable[..., Any], **options: Any) -> Any:
    """Returns a function that only kernels can call, which spares much of their compiling.

    Numba would optimise it and make machine code of it again at each level of its callers, and
    compile it anew for each constant that it is passed.
    """
    options |= {"no_cpython_wrapper": True, "pipeline_class": _LinkingCompiler}
    dispatcher = numba.njit(**options)(function)
    for_types = dispatcher.get_call_template
    dispatcher.get_call_template = lambda given, named: for_types(
        tuple(map(unliteral, given)), named
    )
    return dispatcher
