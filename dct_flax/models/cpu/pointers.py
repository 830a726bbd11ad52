"""What C has and Numba lacks: raw pointers, an atomic counter and calls through addresses.

Addresses are int64. Nothing here is checked, so each kernel's caller must get the shapes right.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from input_pipeline.support.jit import kernel_part
from input_pipeline.support.simd import Lowering, prefetch_to_read

_INT64 = ir.IntType(64)


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Lowering:
    """Returns the memory at an address: numbers to index, or a struct if `dtype` has fields."""
    is_struct = isinstance(dtype.dtype, types.Record)
    result = dtype.dtype if is_struct else types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, dtype), emit


@kernel_part
def prefetch_bytes(address: int, count: int) -> None:
    for line in range(address, address + count, 64):
        prefetch_to_read(line)


@intrinsic
def fetch_and_add(_: Any, address: Any, amount: Any) -> Lowering:
    """Adds to an int64 that threads share, and returns what it held before."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        counter = builder.inttoptr(values[0], _INT64.as_pointer())
        return builder.atomic_rmw("add", counter, values[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def address_of(_: Any, symbol: Any) -> Lowering:
    """Finds a symbol when the code is loaded, so that compiled code can be kept on disk."""
    if not isinstance(symbol, types.StringLiteral):
        return None

    def emit(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [])
        found = cgutils.get_or_insert_function(builder.module, kind, symbol.literal_value)
        return builder.ptrtoint(found, _INT64)

    return types.int64(symbol), emit


@intrinsic(prefer_literal=True)
def call(_: Any, function: Any, arguments: Any, count: Any) -> Lowering:
    """Calls the C function at an address with the `count` (a constant) int64s at another."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        kind = ir.FunctionType(_INT64, [_INT64] * count.literal_value)
        first = builder.inttoptr(values[1], _INT64.as_pointer())
        given = [builder.load(builder.gep(first, [_INT64(at)])) for at in range(len(kind.args))]
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)

    return types.int64(types.int64, types.int64, count), emit


@intrinsic
def call_with(_: Any, function: Any, fields: Any) -> Lowering:
    """Calls a function of XLA's with a struct of its own size, no extension and these int64s.

    Returns the function's result and the struct's last field.
    """
    results = types.UniTuple(types.int64, 2)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        members = zip(cgutils.unpack_tuple(builder, values[1]), fields, strict=True)
        words = [_INT64(8 * (2 + len(fields))), _INT64(0)]
        words += (context.cast(builder, value, kind, types.int64) for value, kind in members)
        struct = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words))
        kind = ir.FunctionType(_INT64, [struct.type])
        result = builder.call(builder.inttoptr(values[0], kind.as_pointer()), [struct])
        last = builder.extract_value(builder.load(struct), len(words) - 1)
        return context.make_tuple(builder, results, [result, last])

    return results(types.int64, fields), emit
