"""A vector of 16 floats for Numba, with its arithmetic. LLVM splits it to fit the CPU's registers.

Memory is given by address, as a plain integer.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from handler_core.engine.kernels.inner import inner

WIDTH = 16
BYTES = 4 * WIDTH
I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_VECTOR = ir.VectorType(F32, WIDTH)


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


vector = _VectorType("float32x16")


def instruction(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function that emits LLVM IR, given a builder and its arguments, callable in a kernel."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            unpacked = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], arguments, strict=True)
            return emit(builder, *(context.cast(builder, *argument) for argument in unpacked))

        def typed(context: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), generate

        typed.__name__ = emit.__name__
        return intrinsic(typed)

    return define


def emit_load(builder: Any, kind: Any, address: Any, offset: int = 0) -> Any:
    return builder.load(builder.inttoptr(builder.add(address, I64(offset)), kind.as_pointer()), align=1)


def emit_store(builder: Any, value: Any, address: Any, offset: int = 0) -> None:
    builder.store(value, builder.inttoptr(builder.add(address, I64(offset)), value.type.as_pointer()), align=1)


def emit_splat(builder: Any, value: Any, lanes: int = WIDTH) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, I32(0))
    return emit_shuffle(builder, one, one, [0] * lanes)


def emit_fma(builder: Any, one: Any, other: Any, total: Any) -> Any:
    kind = ir.FunctionType(one.type, [one.type] * 3)
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.v{one.type.count}f32"), [one, other, total]
    )


def constant(value: float, kind: Any = _VECTOR) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def emit_shuffle(builder: Any, one: Any, other: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(one, other, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def _larger(builder: Any, one: Any, other: Any) -> Any:
    """`other` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", one, other), one, other)


def _reduce(builder: Any, values: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for half in (8, 4, 2, 1):
        values = combine(values, emit_shuffle(builder, values, values, [lane ^ half for lane in range(WIDTH)]))
    return builder.extract_element(values, I32(0))


@inner
def address_of(array: Any) -> Any:
    """The caller must still hold the array while it uses this."""
    return np.int64(array.ctypes.data)


load = instruction(vector, types.int64)(lambda builder, address: emit_load(builder, _VECTOR, address))
store = instruction(types.void, vector, types.int64)(emit_store)
splat = instruction(vector, types.float32)(emit_splat)
add = instruction(vector, vector, vector)(ir.IRBuilder.fadd)
subtract = instruction(vector, vector, vector)(ir.IRBuilder.fsub)
multiply = instruction(vector, vector, vector)(ir.IRBuilder.fmul)
divide = instruction(vector, vector, vector)(ir.IRBuilder.fdiv)
fma = instruction(vector, vector, vector, vector)(emit_fma)
maximum = instruction(vector, vector, vector)(_larger)
sum_of = instruction(types.float32, vector)(lambda builder, values: _reduce(builder, values, builder.fadd))
max_of = instruction(types.float32, vector)(
    lambda builder, values: _reduce(builder, values, lambda one, other: _larger(builder, one, other))
)


@instruction(vector, vector)
def exp(builder: Any, x: Any) -> Any:
    """2^n times a series in the remainder. The C library's does not vectorise, and differs between systems."""
    underflows = builder.fcmp_ordered("<", x, constant(-87.0))
    x = builder.select(builder.fcmp_ordered(">", x, constant(88.0)), constant(88.0), x)
    rounder = constant(1.5 * 2**23)  # adding it leaves the nearest whole number in the lowest bits
    shifted = emit_fma(builder, x, constant(1 / math.log(2)), rounder)
    whole = builder.fsub(shifted, rounder)
    for part in (0.693359375, math.log(2) - 0.693359375):
        x = emit_fma(builder, whole, constant(-part), x)
    series = constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = emit_fma(builder, series, x, constant(1 / math.factorial(power)))
    integers = ir.VectorType(I32, WIDTH)
    exponent = builder.shl(
        builder.add(builder.bitcast(shifted, integers), constant(127, integers)), constant(23, integers)
    )
    return builder.select(underflows, constant(0.0), builder.fmul(series, builder.bitcast(exponent, _VECTOR)))


@instruction(types.void, vector, types.int64)
def store_bfloat16(builder: Any, values: Any, address: Any) -> None:
    """Rounds to the nearest, and a tie to the even one."""
    integers = ir.VectorType(I32, WIDTH)
    bits = builder.bitcast(values, integers)
    odd = builder.and_(builder.lshr(bits, constant(16, integers)), constant(1, integers))
    rounded = builder.lshr(builder.add(builder.add(bits, constant(0x7FFF, integers)), odd), constant(16, integers))
    emit_store(builder, builder.trunc(rounded, ir.VectorType(ir.IntType(16), WIDTH)), address)
