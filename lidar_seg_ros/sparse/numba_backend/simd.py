"""A SIMD vector of LANES floats for compiled code, for loops too short for auto-vectorization.

LLVM lowers these generic vectors to AVX-512, AVX2 or NEON. Arrays are contiguous and take flat indices.
They hold float32, or bfloat16 stored as uint16, since numpy has no bfloat16.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from lidar_seg_ros.common.jit import jit_inline
from lidar_seg_ros.sparse.numba_backend.cpu_features import LANES

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
F32_VECTOR = ir.VectorType(F32, LANES)
I32_VECTOR, _I16_VECTOR, _I8_VECTOR = (ir.VectorType(ir.IntType(bit_width), LANES) for bit_width in (32, 16, 8))


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_vector = _VectorType("vector")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, F32_VECTOR))


def emit_call(builder: Any, name: str, return_type: Any, *values: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values, **flags)


def emit_splat(builder: Any, value: Any, lane_count: int = LANES) -> Any:
    first_lane = builder.insert_element(ir.VectorType(value.type, lane_count)(None), value, I32(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(I32, lane_count)(None))


def _splat_int32(value: int) -> Any:
    return I32_VECTOR([value] * LANES)


def _register_operator(function: Callable[..., Any], instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: _vector if a == b == _vector else None)
    lower_builtin(function, _vector, _vector)(
        lambda _context, builder, _signature, values: getattr(builder, instruction)(*values, flags=("contract",))
    )


for _function, _instruction in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")):
    _register_operator(_function, _instruction)


def _make_definition(signature: Any, emit_ir: Callable[..., Any]) -> Any:
    """Return the (signature, codegen) of an intrinsic. `emit_ir` takes the builder and values, arrays as pointers."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        operands = [
            context.make_array(value_type)(context, builder, value).data
            if isinstance(value_type, types.Array)
            else value
            for value_type, value in zip(signature.args, values, strict=True)
        ]
        result = emit_ir(builder, *operands)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return signature, generate_code


def _emit_pointer(builder: Any, data: Any, index: Any, ir_type: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), ir_type.as_pointer())


def _define_load(_: Any, array: Any, index: Any) -> Any:
    def emit_ir(builder: Any, data: Any, offset: Any) -> Any:
        ir_type = F32_VECTOR if array.dtype == types.float32 else _I16_VECTOR
        vector = builder.load(_emit_pointer(builder, data, offset, ir_type), align=2, typ=ir_type)
        if array.dtype == types.float32:
            return vector
        return builder.bitcast(builder.shl(builder.zext(vector, I32_VECTOR), _splat_int32(16)), F32_VECTOR)

    return _make_definition(_vector(array, types.int64), emit_ir)


def _define_store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit_ir(builder: Any, data: Any, offset: Any, vector: Any) -> None:
        if array.dtype != types.float32:  # rounds to nearest, ties to even
            bits = builder.bitcast(vector, I32_VECTOR)
            parity = builder.and_(builder.lshr(bits, _splat_int32(16)), _splat_int32(1))
            rounded = builder.add(bits, builder.add(parity, _splat_int32(0x7FFF)))
            vector = builder.trunc(builder.lshr(rounded, _splat_int32(16)), _I16_VECTOR)
        builder.store(vector, _emit_pointer(builder, data, offset, vector.type), align=2)

    return _make_definition(types.void(array, types.int64, _vector), emit_ir)


def _define_get_values_per_word(_: Any, array: Any) -> Any:
    """The number of elements of `array` per 32-bit word. Unlike `itemsize`, it is a compile-time constant."""
    return _make_definition(types.int64(array), lambda _builder, _data: I64(32 // array.dtype.bitwidth))


def _define_pack_bf16(_: Any, first: Any, second: Any) -> Any:
    """Pack two vectors of bfloat16 values into the 32 bits of each lane: the dot product's operand layout."""

    def emit_ir(builder: Any, low: Any, high: Any) -> Any:
        low, high = builder.bitcast(low, I32_VECTOR), builder.bitcast(high, I32_VECTOR)
        return builder.bitcast(builder.or_(builder.lshr(low, _splat_int32(16)), high), F32_VECTOR)

    return _make_definition(_vector(_vector, _vector), emit_ir)


def _define_get_address(_: Any, array: Any) -> Any:
    return _make_definition(types.int64(array), lambda builder, data: builder.ptrtoint(data, I64))


def _define_load_uint8(_: Any, array: Any, index: Any) -> Any:
    """Convert the LANES bytes at element `index` of `array` to floats."""

    def emit_ir(builder: Any, data: Any, offset: Any) -> Any:
        values = builder.load(_emit_pointer(builder, data, offset, _I8_VECTOR), align=1, typ=_I8_VECTOR)
        return builder.uitofp(values, F32_VECTOR)

    return _make_definition(_vector(array, types.int64), emit_ir)


def _define_store_uint8(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Round lanes in [0, 255] to bytes, and store them at element `index` of `array`."""

    def emit_ir(builder: Any, data: Any, offset: Any, vector: Any) -> None:
        # Adding 2**23 leaves the nearest integer in the low bits of a float32.
        bits = builder.bitcast(builder.fadd(vector, F32_VECTOR([2.0**23] * LANES), flags=("contract",)), I32_VECTOR)
        builder.store(builder.trunc(bits, _I8_VECTOR), _emit_pointer(builder, data, offset, _I8_VECTOR), align=1)

    return _make_definition(types.void(array, types.int64, _vector), emit_ir)


def _define_splat(_: Any, value: Any) -> Any:
    return _make_definition(_vector(types.float32), emit_splat)


def _define_maximum(_: Any, a: Any, b: Any) -> Any:
    return _make_definition(
        _vector(_vector, _vector), lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y)
    )


def _define_keep_where_positive(_: Any, values: Any, mask: Any) -> Any:
    """`values` in the lanes where `mask` is positive, and zero in the others."""

    def emit_ir(builder: Any, x: Any, y: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", y, F32_VECTOR(None)), x, F32_VECTOR(None))

    return _make_definition(_vector(_vector, _vector), emit_ir)


def _define_reduce_max(_: Any, a: Any) -> Any:
    name = f"llvm.vector.reduce.fmax.v{LANES}f32"
    return _make_definition(
        types.float32(_vector), lambda builder, x: emit_call(builder, name, F32, x, fastmath=("nnan", "nsz"))
    )


def _define_reduce_sum(_: Any, a: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return _make_definition(
        types.float32(_vector), lambda builder, x: emit_call(builder, name, F32, F32(0), x, fastmath=("reassoc",))
    )


def _define_find_equal_lane(_: Any, a: Any, b: Any) -> Any:
    """The index of the first lane in which `a` equals `b`, or LANES if there is none."""

    def emit_ir(builder: Any, x: Any, y: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered("==", x, y), ir.IntType(LANES))
        return builder.zext(builder.cttz(mask, ir.IntType(1)(0)), I64)

    return _make_definition(types.int64(_vector, _vector), emit_ir)


def _define_exp2(_: Any, exponents: Any) -> Any:
    """2 ** exponents, for lanes that hold integers from -126 to 127."""

    def emit_ir(builder: Any, x: Any) -> Any:
        biased_exponent = builder.add(builder.fptosi(x, I32_VECTOR), _splat_int32(127))
        return builder.bitcast(builder.shl(biased_exponent, _splat_int32(23)), F32_VECTOR)

    return _make_definition(_vector(_vector), emit_ir)


load: Any = intrinsic(_define_load)
store: Any = intrinsic(_define_store)
get_values_per_word: Any = intrinsic(_define_get_values_per_word)
pack_bf16: Any = intrinsic(_define_pack_bf16)
get_address: Any = intrinsic(_define_get_address)
load_uint8: Any = intrinsic(_define_load_uint8)
store_uint8: Any = intrinsic(_define_store_uint8)
splat: Any = intrinsic(_define_splat)
maximum: Any = intrinsic(_define_maximum)
keep_where_positive: Any = intrinsic(_define_keep_where_positive)
reduce_max: Any = intrinsic(_define_reduce_max)
reduce_sum: Any = intrinsic(_define_reduce_sum)
find_equal_lane: Any = intrinsic(_define_find_equal_lane)
exp2: Any = intrinsic(_define_exp2)


@jit_inline
def approximate_exp(x: Any) -> Any:
    """Return exp(x) for x <= 0, to five digits: a power of two times a Taylor polynomial of the remainder."""
    x = maximum(x, splat(-80))
    # Adding and subtracting 1.5 * 2**23 rounds a float32 to the nearest integer.
    exponent = (x * splat(1 / math.log(2)) + splat(1.5 * 2**23)) - splat(1.5 * 2**23)
    remainder = x - exponent * splat(math.log(2))
    polynomial = splat(1 / 120)
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        polynomial = polynomial * remainder + splat(coefficient)
    return polynomial * exp2(exponent)
