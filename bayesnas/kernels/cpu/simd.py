"""Explicit float32 vectors for Numba, whose auto-vectoriser does not block for registers.

Memory is named by a raw address and an index in floats, because wrapping a tensor as an
array costs more than a small kernel does. Nothing here checks bounds.

Numba's disk cache watches only a kernel's own file: delete `__pycache__` after editing this one.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
if _FEATURES is None:
    _FEATURES = llvmlite.binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _FEATURES else 8

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)
_ZERO = ir.Constant(_FLOATS, None)


class VectorType(types.Type):
    """`LANES` floats in one register."""


_VECTOR = VectorType("float32_vector")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def compiled(function: Callable[..., Any]) -> Any:
        jitted = numba.njit(nogil=True, error_model="numpy", **options)(function)
        # Where no cache folder is writable, each process compiles for itself.
        with suppress(RuntimeError):
            jitted.enable_caching()
        return jitted

    return compiled


serial: Any = _kernel()
inlined: Any = numba.njit(inline="always", error_model="numpy")
parallel: Any = _kernel(parallel=True)


def _instruction(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that kernels can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(builder, *values)

        typed = (result(*arguments), generate)
        # Numba reads the argument count from the Python signature.
        typers: list[Any] = [
            lambda context: typed,
            lambda context, a: typed,
            lambda context, a, b: typed,
            lambda context, a, b, c: typed,
            lambda context, a, b, c, d: typed,
        ]
        return intrinsic(typers[len(arguments)])

    return define


def _pointer(builder: Any, address: Any, index: Any, kind: Any = _FLOATS) -> Any:
    element = builder.gep(builder.inttoptr(address, _FLOAT.as_pointer()), [index])
    return builder.bitcast(element, kind.as_pointer())


def _splat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT(0))
    return builder.shuffle_vector(first, empty, ir.Constant(_INTS, None))


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _first_lanes(builder: Any, count: Any) -> Any:
    limit = _splat(builder, builder.trunc(count, _INT))
    return builder.icmp_signed("<", ir.Constant(_INTS, list(range(LANES))), limit)


def _load(builder: Any, address: Any, index: Any) -> Any:
    return builder.load(_pointer(builder, address, index), align=4)


def _load_scalar(builder: Any, address: Any, index: Any) -> Any:
    return _splat(builder, builder.load(_pointer(builder, address, index, _FLOAT)))


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)


_I = types.int64
zero = _instruction(_VECTOR)(lambda builder: _ZERO)
splat = _instruction(_VECTOR, types.float32)(_splat)
load = _instruction(_VECTOR, _I, _I)(_load)
fma = _instruction(_VECTOR, _VECTOR, _VECTOR, _VECTOR)(_fma)


@_instruction(types.void, _I, _I, _VECTOR)
def store(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, address, index), align=4)


@_instruction(_VECTOR, _I, _I, _I)
def load_first(builder: Any, address: Any, index: Any, count: Any) -> Any:
    """Load at most `count` lanes; the rest are zero."""
    slot = cgutils.alloca_once(builder, _FLOATS)
    # Some processors emulate masks, so full vectors avoid them.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (full, partial):
        with full:
            builder.store(_load(builder, address, index), slot)
        with partial:
            values = _pointer(builder, address, index), _INT(4), _first_lanes(builder, count), _ZERO
            builder.store(
                _call(builder, f"llvm.masked.load.v{LANES}f32.p0", _FLOATS, *values), slot
            )
    return builder.load(slot)


@_instruction(types.void, _I, _I, _I, _VECTOR)
def store_first(builder: Any, address: Any, index: Any, count: Any, value: Any) -> None:
    """Store at most `count` lanes."""
    pointer = _pointer(builder, address, index)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (full, partial):
        with full:
            builder.store(value, pointer, align=4)
        with partial:
            values = value, pointer, _INT(4), _first_lanes(builder, count)
            _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *values)


@_instruction(_VECTOR, _VECTOR, _VECTOR, _VECTOR, _VECTOR)
def if_greater(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, `then if a > b else otherwise`. A NaN in `a` counts as greater."""
    return builder.select(builder.fcmp_unordered(">", a, b), then, otherwise)


@_instruction(_VECTOR, _VECTOR, _VECTOR)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """Lane by lane; NaN if either is."""
    wins = builder.or_(builder.fcmp_ordered(">", a, b), builder.fcmp_unordered("uno", a, a))
    return builder.select(wins, a, b)


def _overload_operator(symbol: Any, name: str) -> None:
    apply = _instruction(_VECTOR, _VECTOR, _VECTOR)(
        lambda builder, a, b: getattr(builder, name)(a, b)
    )

    @overload(symbol, inline="always")
    def resolve(a, b):  # type: ignore[no-untyped-def]
        return (lambda a, b: apply(a, b)) if a == b == _VECTOR else None


for _symbol, _name in [(operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")]:
    _overload_operator(_symbol, _name)


def _tile(size: int, read: Callable[..., Any]) -> tuple[Any, Any]:
    """A tuple of `size` accumulators, and `tile[i] += read(address, offsets[i]) * vector`."""
    tile = types.UniTuple(_VECTOR, size)

    def accumulate(builder: Any, sums: Any, address: Any, offsets: Any, vector: Any) -> Any:
        terms = [read(builder, address, i) for i in cgutils.unpack_tuple(builder, offsets)]
        pairs = zip(terms, cgutils.unpack_tuple(builder, sums), strict=True)
        return cgutils.pack_array(builder, [_fma(builder, a, vector, c) for a, c in pairs])

    return (
        _instruction(tile)(lambda builder: cgutils.pack_array(builder, [_ZERO] * size)),
        _instruction(tile, tile, _I, types.UniTuple(_I, size), _VECTOR)(accumulate),
    )


ROWS = 8  # enough accumulators to hide the latency of two multiply-add units
TILE_VECTORS = 2 if LANES == 16 else 1  # for each row; AVX-512 has twice the registers
TAPS = 9  # a 3x3 kernel in one pass, a 5x5 kernel in three
zero_rows, add_rows = _tile(ROWS, _load)
_, add_scalar_rows = _tile(ROWS, _load_scalar)
zero_taps, add_taps = _tile(TAPS, _load)


@_instruction(types.UniTuple(_I, ROWS), _I)
def multiples(builder: Any, step: Any) -> Any:
    """`(0, step, 2 * step, ...)`, one for each row of a tile."""
    return cgutils.pack_array(builder, [builder.mul(step, step.type(i)) for i in range(ROWS)])


@_instruction(_I, _I, _I)
def at(builder: Any, address: Any, index: Any) -> Any:
    """The address of a float."""
    return builder.add(address, builder.mul(index, index.type(4)))


@_instruction(types.CPointer(types.float32), _I)
def floats(builder: Any, address: Any) -> Any:
    """A pointer that can be indexed one float at a time."""
    return builder.inttoptr(address, _FLOAT.as_pointer())
