"""The gradient of a sparse convolution with respect to its weight."""

import numpy as np

from lidar_seg_ros.common.arrays import FeatureArray, FloatArray, IntArray
from lidar_seg_ros.common.jit import jit_inline, jit_tasks
from lidar_seg_ros.sparse.numba_backend import simd
from lidar_seg_ros.sparse.numba_backend.cpu_features import BLOCK_VECTORS, GRADIENT_ROWS, LANES
from lidar_seg_ros.sparse.numba_backend.kernel_map import KernelMap
from lidar_seg_ros.sparse.numba_backend.kernels import align_scratch, allocate_scratch, get_block_vector_count
from lidar_seg_ros.sparse.numba_backend.microkernels import accumulate_gradient
from lidar_seg_ros.sparse.numba_backend.packing import allocate_aligned

_GATHER_ROWS = 32  # rows of words that are gathered at a time, to fit in the L1 cache


def conv_backward_weight(kernel_map: KernelMap, x: FeatureArray, dy: FeatureArray) -> FloatArray:
    """Return the [offset, in, out] weight gradient for input `x` and output gradient `dy`.

    Both channel counts must be multiples of LANES.
    """
    pairs, bounds, tile_partition, tile_rows, source_rows, target_rows = kernel_map
    if (len(x), len(dy)) != (source_rows, target_rows):
        raise ValueError(
            f"x and dy do not fit the grid: expected {source_rows} and {target_rows} rows, got {len(x)} and {len(dy)}"
        )
    # Threads own whole offsets. Each gets the offsets whose midpoints lie in its part of the pairs.
    thread_count = len(tile_partition) - 1
    pair_counts = (bounds[:, :, 1] - bounds[:, :, 0]).sum(axis=0)
    midpoints = (pair_counts.cumsum() - pair_counts / 2) * (thread_count / (pair_counts.sum() + 1))
    offset_partition = midpoints.searchsorted(np.arange(thread_count + 1))
    gradient = allocate_aligned((len(pair_counts), x.shape[1], dy.shape[1]))
    scratch = allocate_scratch(thread_count, _GATHER_ROWS * (x.shape[1] + dy.shape[1]))
    _accumulate_offsets(thread_count, gradient, x, dy, pairs, bounds, tile_rows, offset_partition, scratch)
    return gradient


@jit_tasks
def _accumulate_offsets(
    thread: int,
    gradient: FloatArray,
    x: FeatureArray,
    dy: FeatureArray,
    pairs: IntArray,
    bounds: IntArray,
    tile_rows: int,
    offset_partition: IntArray,
    scratch: FloatArray,
) -> None:
    _, in_channels, out_channels = gradient.shape
    matrix_size = in_channels * out_channels
    chunk_size = _GATHER_ROWS * simd.get_values_per_word(x)
    x_words = align_scratch(scratch[thread])
    dy_words = x_words[_GATHER_ROWS * in_channels :]
    for index in range(offset_partition[thread] * matrix_size, offset_partition[thread + 1] * matrix_size, LANES):
        simd.store(gradient, index, simd.splat(0))
    for tile in range(len(bounds)):
        for offset in range(offset_partition[thread], offset_partition[thread + 1]):
            stop = bounds[tile, offset, 1]
            for start in range(bounds[tile, offset, 0], stop, chunk_size):
                chunk = pairs[start : min(start + chunk_size, stop)]
                row_count = _gather_rows(x_words, x, 0, chunk, 8, 0xFFFFFF)
                _gather_rows(dy_words, dy, tile * tile_rows, chunk, 0, 0xFF)
                column = 0
                while column < out_channels:
                    vector_count = get_block_vector_count((out_channels - column) // LANES, BLOCK_VECTORS)
                    for row in range(0, in_channels, GRADIENT_ROWS):
                        arguments = (
                            simd.get_address(x_words) + 4 * row,
                            simd.get_address(dy_words) + 4 * column,
                            simd.get_address(gradient) + 4 * (offset * matrix_size + row * out_channels + column),
                            in_channels,
                            out_channels,
                            row_count,
                        )
                        accumulate_gradient(x, vector_count, arguments)
                    column += vector_count * LANES


@jit_inline
def _gather_rows(words: FloatArray, x: FeatureArray, start_row: int, pairs: IntArray, shift: int, mask: int) -> int:
    """Copy the rows start_row + (pairs >> shift & mask) of `x` to `words`, and return the number of rows written.

    Two bfloat16 rows are packed into one row of words.
    """
    channels = x.shape[1]
    step = simd.get_values_per_word(x)
    full_row_count = len(pairs) // step
    remainder = len(pairs) % step
    for column in range(0, channels, LANES):
        for i in range(full_row_count):
            vector = simd.load(x, (start_row + (pairs[step * i] >> shift & mask)) * channels + column)
            if step == 2:
                next_vector = simd.load(x, (start_row + (pairs[2 * i + 1] >> shift & mask)) * channels + column)
                vector = simd.pack_bf16(vector, next_vector)
            simd.store(words, i * channels + column, vector)
        if remainder:
            last_vector = simd.load(x, (start_row + (pairs[-1] >> shift & mask)) * channels + column)
            simd.store(words, full_row_count * channels + column, last_vector)
    return int(full_row_count + remainder)
