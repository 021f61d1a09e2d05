"""The forward and weight gradient microkernels, emitted as LLVM vector IR whose accumulators stay in registers.

Both operate on 32-bit words: one float32, or two bfloat16 or four int8 values that one dot product instruction
consumes. Strides are in words. Arrays are passed by address, which keeps reference counting out of the inner loop.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lidar_seg_ros.sparse.numba_backend.cpu_features import (
    BLOCK_ROWS,
    BLOCK_VECTORS,
    GRADIENT_ROWS,
    HAS_INT8,
    HAS_INT16_SUMS,
    INT8_BLOCK_VECTORS,
    INT8_INTRINSIC,
    INT8_LANES,
    LANES,
)
from lidar_seg_ros.sparse.numba_backend.simd import F32, F32_VECTOR, I32, I32_VECTOR, I64, emit_call, emit_splat

UNROLL_FACTOR = 2  # the forward microkernel's word count must be a multiple of this, and larger
_PMADDWD_INTRINSICS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


class _Float32Emitter:
    """Emits the operations of both microkernels. Subclasses replace the arithmetic."""

    lane_count = LANES  # of one register; a vector is a list of LANES // lane_count registers
    word_type = F32
    peeled_word_count = 0  # words before the loop, for which LLVM drops the additions to zero

    def __init__(self, builder: Any) -> None:
        self.builder = builder
        self.word_vector = ir.VectorType(self.word_type, self.lane_count)
        self.float_vector = ir.VectorType(F32, self.lane_count)
        self.accumulator_type = self.word_vector

    def get_row_address(self, address: Any, row: Any, stride: Any) -> Any:
        row = I64(row) if isinstance(row, int) else row
        # Integer arithmetic keeps LLVM from computing each address twice, for the loop and after it.
        offset = self.builder.mul(row, self.builder.shl(stride, I64(2)))
        return self.builder.inttoptr(self.builder.add(self.builder.ptrtoint(address, I64), offset), address.type)

    def load_value(self, address: Any, index: Any, ir_type: Any) -> Any:
        return self.builder.load(self._get_pointer(address, index, ir_type), align=4, typ=ir_type)

    def load_registers(self, addresses: list[Any], start: int = 0) -> list[Any]:
        """Load the vector at word `start` of each address."""
        indices = range(start, start + LANES, self.lane_count)
        return [self.load_value(address, index, self.word_vector) for address in addresses for index in indices]

    def allocate_accumulators(self, row_count: int, vector_count: int) -> list[list[Any]]:
        zero = self.accumulator_type(None)
        register_count = vector_count * LANES // self.lane_count
        return [
            [cgutils.alloca_once_value(self.builder, zero) for _ in range(register_count)] for _ in range(row_count)
        ]

    def add_outer_product(self, accumulators: list[list[Any]], left: list[Any], right: list[Any]) -> None:
        """`left` holds an (address, index) per row of `accumulators`, and `right` a register per column."""
        builder = self.builder
        for row, (address, index) in zip(accumulators, left, strict=True):
            factor = emit_splat(builder, self.load_value(address, index, self.word_type), self.lane_count)
            for accumulator, register in zip(row, right, strict=True):
                builder.store(self._multiply_add(builder.load(accumulator), factor, register), accumulator)

    def add_to_row(self, address: Any, accumulators: list[Any], x_scale: Any = None, panel_ends: Any = None) -> None:
        """Add `accumulators` to the float32 row at `address`. Only int8 reads the other two addresses."""
        self._add_values(address, [self.builder.load(accumulator) for accumulator in accumulators])

    def _add_values(self, address: Any, values: list[Any]) -> None:
        for index, value in enumerate(values):
            pointer = self._get_pointer(address, index * self.lane_count, self.float_vector)
            previous = self.builder.load(pointer, align=4, typ=self.float_vector)
            self.builder.store(self.builder.fadd(value, previous, flags=("contract",)), pointer, align=4)

    def _multiply_add(self, addend: Any, left: Any, right: Any) -> Any:
        return emit_call(self.builder, f"llvm.fmuladd.v{LANES}f32", F32_VECTOR, left, right, addend)

    def _get_pointer(self, address: Any, index: Any, ir_type: Any) -> Any:
        index = I64(index) if isinstance(index, int) else index
        return self.builder.bitcast(self.builder.gep(address, [index]), ir_type.as_pointer())

    def _cast_lanes(self, register: Any, bit_width: int) -> Any:
        return self.builder.bitcast(register, ir.VectorType(ir.IntType(bit_width), self.lane_count * 32 // bit_width))


class _Bfloat16Emitter(_Float32Emitter):
    def _multiply_add(self, addend: Any, left: Any, right: Any) -> Any:
        left, right = (self.builder.bitcast(value, I32_VECTOR) for value in (left, right))
        return emit_call(self.builder, "llvm.x86.avx512bf16.dpbf16ps.512", F32_VECTOR, addend, right, left)


class _Int8Emitter(_Float32Emitter):
    """VNNI's vpdpbusd and Arm's sdot, which accumulate in int32."""

    lane_count = INT8_LANES
    word_type = I32

    def add_to_row(self, address: Any, accumulators: list[Any], x_scale: Any = None, panel_ends: Any = None) -> None:
        builder = self.builder
        scale = emit_splat(builder, self.load_value(x_scale, 0, F32), self.lane_count)
        sums = self._convert_to_int32([builder.load(accumulator) for accumulator in accumulators], panel_ends)
        values = [builder.fmul(builder.sitofp(value, self.float_vector), scale, flags=("contract",)) for value in sums]
        self._add_values(address, values)

    def _convert_to_int32(self, sums: list[Any], panel_ends: list[Any]) -> list[Any]:
        return sums

    def _multiply_add(self, addend: Any, left: Any, right: Any) -> Any:
        if "sdot" in INT8_INTRINSIC:
            left, right = self._cast_lanes(right, 8), self._cast_lanes(left, 8)  # the last operand can be indexed
        return emit_call(self.builder, INT8_INTRINSIC, addend.type, addend, left, right)


class _Int16SumEmitter(_Int8Emitter):
    """vpmaddubsw, with int16 accumulators: two instructions per product, where int32 would take three.

    `packing.py` bounds the weights so that no sum overflows. Each int16 lane has its own weight scale, which
    follows its panel as an int16 multiplier.
    """

    peeled_word_count = UNROLL_FACTOR

    def __init__(self, builder: Any) -> None:
        super().__init__(builder)
        self.accumulator_type = ir.VectorType(ir.IntType(16), 2 * self.lane_count)

    def _convert_to_int32(self, sums: list[Any], panel_ends: list[Any]) -> list[Any]:
        name = _PMADDWD_INTRINSICS[self.lane_count]
        return [
            emit_call(self.builder, name, self.word_vector, value, self._cast_lanes(multipliers, 16))
            for value, multipliers in zip(sums, self.load_registers(panel_ends), strict=True)
        ]

    def _multiply_add(self, addend: Any, left: Any, right: Any) -> Any:
        operands = self._cast_lanes(left, 8), self._cast_lanes(right, 8)
        return self.builder.add(addend, emit_call(self.builder, INT8_INTRINSIC, addend.type, *operands))


def _make_intrinsic(emit_ir: Callable[..., None], address_count: int, is_int8: bool = False) -> Any:
    """Wrap `emit_ir` for compiled code as f(array of the input dtype, vector_count, tuple of int64 arguments).

    The first `address_count` arguments are addresses.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emitter_class = _Bfloat16Emitter if signature.args[0].dtype.bitwidth == 16 else _Float32Emitter
        max_vector_count = BLOCK_VECTORS
        if is_int8:
            max_vector_count = INT8_BLOCK_VECTORS if HAS_INT8 else 0
            emitter_class = _Int16SumEmitter if HAS_INT16_SUMS else _Int8Emitter
        arguments = cgutils.unpack_tuple(builder, values[2])
        arguments[:address_count] = [builder.inttoptr(value, F32.as_pointer()) for value in arguments[:address_count]]
        for vector_count in range(1, max_vector_count + 1):
            with builder.if_then(builder.icmp_signed("==", values[1], I64(vector_count))):
                emit_ir(emitter_class(builder), vector_count, *arguments)
        return context.get_dummy_value()

    def resolve_signature(context: Any, like: Any, vector_count: Any, arguments: Any) -> Any:
        return types.void(like, types.int64, types.UniTuple(types.int64, len(arguments))), generate_code

    return intrinsic(resolve_signature)


def _emit_products(emitter: _Float32Emitter, vector_count: int, *arguments: Any) -> None:
    """output[target] += x[source, :word_count] @ panels, for `pair_count` pairs rounded up to BLOCK_ROWS.

    A panel has `panel_rows` vectors. For int8, x[source, scale_index] is the float32 scale of the row.
    """
    x, output, panels, pairs, x_stride, output_stride, panel_rows, word_count, scale_index, pair_count = arguments
    builder = emitter.builder
    panel_starts = [emitter.get_row_address(panels, i * LANES, panel_rows) for i in range(vector_count)]
    panel_ends = [emitter.get_row_address(panel, LANES, word_count) for panel in panel_starts]
    row_count = BLOCK_ROWS if vector_count <= BLOCK_VECTORS else BLOCK_ROWS // 3
    with cgutils.for_range_slice(builder, I64(0), pair_count, I64(row_count)) as (block_start, _):
        block = builder.gep(pairs, [block_start])
        sources = [builder.lshr(emitter.load_value(block, row, I32), I32(8)) for row in range(row_count)]
        x_rows = [emitter.get_row_address(x, builder.zext(source, I64), x_stride) for source in sources]
        accumulators = emitter.allocate_accumulators(row_count, vector_count)

        def add_words(start: Any, count: int) -> None:
            weight_rows = [builder.gep(panel, [builder.mul(start, I64(LANES))]) for panel in panel_starts]
            x_words = [builder.gep(x_row, [start]) for x_row in x_rows]
            for step in range(count):
                weights = emitter.load_registers(weight_rows, step * LANES)
                emitter.add_outer_product(accumulators, [(x_word, step) for x_word in x_words], weights)

        add_words(I64(0), emitter.peeled_word_count)
        builder.assume(builder.icmp_signed(">", word_count, I64(emitter.peeled_word_count)))
        with cgutils.for_range_slice(builder, I64(emitter.peeled_word_count), word_count, I64(UNROLL_FACTOR)) as (
            word,
            _,
        ):
            add_words(word, UNROLL_FACTOR)
        for row, row_accumulators in enumerate(accumulators):
            target = builder.zext(emitter.load_value(block, row, ir.IntType(8)), I64)  # the low byte
            output_row = emitter.get_row_address(output, target, output_stride)
            emitter.add_to_row(output_row, row_accumulators, builder.gep(x_rows[row], [scale_index]), panel_ends)


def _emit_gradient(emitter: _Float32Emitter, vector_count: int, *arguments: Any) -> None:
    """block += x.T @ dy over `row_count` rows. `block` is GRADIENT_ROWS rows of a matrix with the stride of `dy`."""
    x, dy, block, x_stride, dy_stride, row_count = arguments
    accumulators = emitter.allocate_accumulators(GRADIENT_ROWS, vector_count)
    with cgutils.for_range(emitter.builder, row_count) as loop:
        x_row = emitter.get_row_address(x, loop.index, x_stride)
        dy_row = emitter.get_row_address(dy, loop.index, dy_stride)
        gradients = [emitter.load_value(dy_row, i * LANES, F32_VECTOR) for i in range(vector_count)]
        emitter.add_outer_product(accumulators, [(x_row, row) for row in range(GRADIENT_ROWS)], gradients)
    for row, row_accumulators in enumerate(accumulators):
        emitter.add_to_row(emitter.get_row_address(block, row, dy_stride), row_accumulators)


accumulate_products = _make_intrinsic(_emit_products, 4)
accumulate_int8_products = _make_intrinsic(_emit_products, 4, is_int8=True)
accumulate_gradient = _make_intrinsic(_emit_gradient, 3)
