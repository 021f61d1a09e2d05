"""Instruction set flags and microkernel block sizes for the CPU that Numba compiles for."""

from lidar_seg_ros.common.jit import get_target_features

_FEATURES = get_target_features()
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_BF16 = "+avx512bf16" in _FEATURES

# The LLVM intrinsic that multiplies bytes on this CPU, and the number of 32-bit lanes of its operands.
INT8_INTRINSIC, INT8_LANES = next(
    (
        (intrinsic, lane_count)
        for feature, intrinsic, lane_count in (
            ("+avx512vnni", "llvm.x86.avx512.vpdpbusd.512", 16),
            ("+avx512bw", "llvm.x86.avx512.pmaddubs.w.512", 16),
            ("+avxvnni", "llvm.x86.avx512.vpdpbusd.256", 8),
            ("+avx2", "llvm.x86.avx2.pmadd.ub.sw", 8),
            ("+dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8", 4),
        )
        if feature in _FEATURES
    ),
    ("", 0),
)
HAS_INT8 = bool(INT8_INTRINSIC)
# vpmaddubsw sums two products into an int16. The other instructions sum four into an int32.
HAS_INT16_SUMS = "pmadd" in INT8_INTRINSIC
# With int16 sums, features and weights divide 15 bits between them. sdot reads its features as signed bytes.
MAX_QUANTIZED_FEATURE = 90 if HAS_INT16_SUMS else 127 if "sdot" in INT8_INTRINSIC else 255

LANES = 16  # float32 values per vector; output channels are padded to a multiple of this
IN_CHANNEL_MULTIPLE = 8  # input channels are padded to a multiple of this

# A block must fill the register file without spilling: 32 x 16 floats with AVX-512,
# 16 x 8 with AVX2 and 32 x 4 with NEON.
BLOCK_ROWS, BLOCK_VECTORS, GRADIENT_ROWS = (8, 3, 8) if HAS_AVX512 else (6, 1, 4)
# AVX2's integer blocks are fastest with two vectors and a third of the rows.
INT8_BLOCK_VECTORS = 2 if HAS_INT16_SUMS and not HAS_AVX512 else BLOCK_VECTORS
