"""Runs a Numba kernel as one operation of a JAX program, on XLA's own threads.

This is a handler for XLA's foreign function interface. No Python runs in a call, and programs can
be cached on disk.
"""

import ctypes
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import jax
import llvmlite.binding
import numpy as np
from numba import types
from numba.extending import register_jitable

from dct_flax.models.cpu import ffi
from dct_flax.models.cpu.pointers import address_of, call, call_with, fetch_and_add, pointer
from input_pipeline.support.jit import c_function, kernel_part

SCRATCH_BYTES = 576 * 1024  # Of each thread. The first ZERO_BYTES are zeros, and must stay so.
ZERO_BYTES = 1024

_DTYPES = ("float32", "bfloat16", "int32")
_TARGET = "dct_flax_kernel"
_MAX_ARGUMENTS = 24  # Every call passes this many. In C, a function may ignore the surplus.

# A job is these int64s and the kernel's arguments, and then a space for each thread.
_KERNEL, _TASKS, _THREADS, _DONE, _STARTED, _WORKING, _FINISH, _JOB_FUTURE, _ARGUMENTS = range(9)
# A space is a copy of the arguments, the next task of one queue of tasks, and scratch space.
_NEXT_TASK = 32
_HEADER_BYTES = 8 * 64
_THREAD_BYTES = _HEADER_BYTES + SCRATCH_BYTES

_allocate = types.ExternalFunction("aligned_alloc", types.int64(types.int64, types.int64))
_work_here = types.ExternalFunction("dct_flax_work", types.void(types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))

_addresses = (ctypes.c_int64 * 16)()  # Of these three, and then of each kernel once compiled.
_WORK, _WHICH_CORE, _MESSAGE = range(3)
_numbers = iter(range(3, len(_addresses)))
_compiling = threading.Lock()
_NO_MEMORY = ctypes.create_string_buffer(b"No memory is left for the CPU kernels' scratch space.")


@register_jitable
def divide_up(total: int, size: int) -> int:
    """Returns how many pieces of `size` cover `total`, in Python and in kernels."""
    return -(-total // size)


@kernel_part
def _int64s(address: int) -> Any:
    return pointer(address, np.int64)


@kernel_part
def _thread_space(address: int, number: int) -> int:
    return address + _HEADER_BYTES + number * _THREAD_BYTES


def _work(address: int) -> None:
    """Takes tasks until none is left. XLA need not wait for a thread that starts too late."""
    job = _int64s(address)
    tasks, threads = job[_TASKS], job[_THREADS]
    own = _thread_space(address, fetch_and_add(address + 8 * _STARTED, 1))
    arguments, scratch = _int64s(own), own + _HEADER_BYTES
    for at in range(_MAX_ARGUMENTS):
        arguments[at] = job[_ARGUMENTS + at]
    for at in range(ZERO_BYTES // 8):
        _int64s(scratch)[at] = 0
    arguments[1] = scratch
    # Each core starts on the same queue in every call, and so finds its images in its own cache.
    home = np.int32(call(_int64s(address_of("dct_flax_functions"))[_WHICH_CORE], own, 0))
    for offset in range(threads):
        queue = (home + offset) % threads
        while True:
            arguments[0] = fetch_and_add(_thread_space(address, queue) + 8 * _NEXT_TASK, 1)
            if arguments[0] >= (queue + 1) * tasks // threads:
                break
            call(job[_KERNEL], own, _MAX_ARGUMENTS)
            if fetch_and_add(address + 8 * _DONE, 1) == tasks - 1:
                call_with(job[_FINISH], (job[_JOB_FUTURE],))
    if fetch_and_add(address + 8 * _WORKING, -1) == 1:
        _free(address)


def _handle(frame_address: int) -> int:
    """Starts a job. Returns 0, or an error that XLA then raises.

    Input 0 holds the kernel's number, the count of tasks, and then each argument. One of -n stands
    for the address of buffer n, counting the inputs and then the outputs.
    """
    frame = pointer(frame_address, ffi.CALL_FRAME)
    if frame.extension and pointer(frame.extension, ffi.EXTENSION).type == ffi.ASKS_FOR_METADATA:
        metadata = pointer(pointer(frame.extension, ffi.EXTENSION).metadata, ffi.METADATA)
        metadata.version.major, metadata.version.minor = ffi.VERSION
        metadata.traits = metadata.state_type = 0
        return 0
    api, table = pointer(frame.api, ffi.API), _int64s(address_of("dct_flax_functions"))
    inputs, outputs = _int64s(frame.inputs.buffers), _int64s(frame.outputs.buffers)
    integers = pointer(pointer(inputs[0], ffi.BUFFER).data, np.int32)
    kernel, tasks = integers[0], integers[1]

    # The future's field is free for now, so XLA can put the size of its pool there.
    frame.future = 1
    call_with(api.count_threads, (frame.context, frame_address + ffi.FUTURE_OFFSET))
    threads, frame.future = max(1, min(tasks, frame.future)), 0
    address = _allocate(64, _HEADER_BYTES + threads * _THREAD_BYTES)
    if not address:
        return call_with(api.create_error, (table[_MESSAGE], ffi.RESOURCE_EXHAUSTED))[0]
    job = _int64s(address)
    job[_KERNEL] = table[kernel]
    job[_TASKS], job[_THREADS], job[_WORKING] = tasks, threads, threads
    job[_DONE] = job[_STARTED] = 0
    for queue in range(threads):
        _int64s(_thread_space(address, queue))[_NEXT_TASK] = queue * tasks // threads
    for at in range(2, _MAX_ARGUMENTS):
        value = np.int64(integers[at])
        if value < 0:
            buffer, count = -value, frame.inputs.count
            buffer = inputs[buffer] if buffer < count else outputs[buffer - count]
            value = pointer(buffer, ffi.BUFFER).data
        job[_ARGUMENTS + at] = value
    job[_FINISH] = api.finish_future
    job[_JOB_FUTURE] = frame.future = call_with(api.create_future, (0,))[1]
    for _ in range(threads - 1):
        call_with(api.schedule, (frame.context, table[_WORK], address))
    _work_here(address)
    return 0


@functools.cache
def _register_handler() -> tuple[Any, ...]:
    """Returns the compiled functions, so that the cache keeps them alive."""
    ffi.require_known_version()
    llvmlite.binding.add_symbol("dct_flax_functions", ctypes.addressof(_addresses))
    work = c_function(_work, types.void(types.int64))
    libc = ctypes.CDLL(None)
    which_core = getattr(libc, "sched_getcpu", libc.getpid)  # macOS has none; any number does.
    _addresses[_WORK], _addresses[_MESSAGE] = work.address, ctypes.addressof(_NO_MEMORY)
    _addresses[_WHICH_CORE] = ctypes.c_int64.from_buffer(which_core).value
    llvmlite.binding.add_symbol("dct_flax_work", work.address)
    handle = c_function(_handle, types.int64(types.int64))
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handle.ctypes), platform="cpu")
    return work, handle


def require(condition: bool, what: str) -> None:
    """Stops, while JAX traces it, a call that would take a kernel outside its arrays."""
    if not condition:
        raise ValueError(f"The CPU's layers cannot compute with {what}.")


class Kernel:
    """Decorates `function(task, scratch, ...)`, of int64s, which does one of a call's tasks.

    Tasks run in any order and on any threads, so each must write a part of its own. Results then
    do not depend on the number of cores.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function, self._number = function, next(_numbers)
        self._parameters = list(inspect.signature(function).parameters)[2:]

    @functools.cached_property
    def _compiled(self) -> Any:
        _register_handler()
        return c_function(self._function, types.void(*[types.int64] * (2 + len(self._parameters))))

    def __call__(self, tasks: int, **arguments: Any) -> list[jax.Array]:
        """Returns an array for each argument that is a ShapeDtypeStruct.

        The kernel gets the address of those and of each array, 0 for None, and integers as they
        are, which must not be negative.
        """
        with _compiling:
            _addresses[self._number] = self._compiled.address
        given = {name: arguments[name] for name in self._parameters}
        outputs = [name for name in given if isinstance(given[name], jax.ShapeDtypeStruct)]
        inputs = [name for name in given if hasattr(given[name], "shape") and name not in outputs]
        for name in inputs + outputs:
            require(given[name].dtype.name in _DTYPES, f"arrays of {given[name].dtype}")
        require(tasks > 0, "an empty array")  # No task would ever report the end.
        buffers = {name: -place for place, name in enumerate(inputs + outputs, start=1)}
        values = [value or 0 for value in (given | buffers).values()]
        integers = np.zeros(_MAX_ARGUMENTS, np.int32)
        integers[: 2 + len(values)] = self._number, tasks, *values
        operation = jax.ffi.ffi_call(
            _TARGET, [given[name] for name in outputs], vmap_method="sequential"
        )
        return list(operation(integers, *(given[name] for name in inputs)))
