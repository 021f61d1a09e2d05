"""Sparse convolution over the tiles of a kernel map.

Each tile of output rows is accumulated in float32 by one thread, so there are no write conflicts and results do
not depend on the thread count. Features are contiguous (rows, channels) arrays of float32 or bfloat16, or quantized:
(rows, channels / 4 + 1) uint32 words, which hold a byte per channel and then the row's float32 scale.

Formats are run-time arguments, so that one compiled kernel serves every layer.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from lidar_seg_ros.common.arrays import FeatureArray, FloatArray
from lidar_seg_ros.common.jit import fetch_and_increment, get_thread_count, jit_inline, jit_tasks
from lidar_seg_ros.sparse.numba_backend import simd
from lidar_seg_ros.sparse.numba_backend.cpu_features import (
    BLOCK_VECTORS,
    HAS_INT16_SUMS,
    INT8_BLOCK_VECTORS,
    LANES,
    MAX_QUANTIZED_FEATURE,
)
from lidar_seg_ros.sparse.numba_backend.kernel_map import KernelMap
from lidar_seg_ros.sparse.numba_backend.microkernels import accumulate_int8_products, accumulate_products
from lidar_seg_ros.sparse.numba_backend.packing import PackedWeights, allocate_aligned

QUANTIZED = np.dtype(np.uint32)
_NO_RESIDUAL = np.empty((0, 0), np.float32)
_MIN_ROW_MAXIMUM = 1e-20  # keeps the scale of a row of zeros invertible


class Activation(IntEnum):
    """What a convolution makes of its sums."""

    NONE = 0
    TOP_CLASS = 1  # (rows, 2): the argmax and its softmax probability
    RELU = 2
    QUANTIZED_RELU = 3


_RELU = Activation.RELU.value
_QUANTIZED_RELU = Activation.QUANTIZED_RELU.value
_TOP_CLASS = Activation.TOP_CLASS.value


def conv_forward(
    kernel_map: KernelMap,
    inputs: Sequence[FeatureArray],
    weights: PackedWeights,
    bias: FloatArray,
    residual: FeatureArray | None = None,
    activation: Activation = Activation.NONE,
) -> FeatureArray:
    """Return activation(bias + residual + the sum over pairs of inputs[source] @ weights[offset]).

    One or two `inputs` are treated as concatenated along the channels. Raises ValueError on a shape mismatch.
    """
    pairs, bounds, tile_partition, tile_rows, source_rows, target_rows = kernel_map
    panels, scales, is_quantized = weights
    out_channels = len(bias)
    # The microkernels use raw addresses and check no bounds.
    for x, panel in zip(inputs, panels, strict=True):
        offset_count, chunk_count, panel_count, panel_rows, _ = panel.shape
        word_count = chunk_count * (panel_rows - (is_quantized and HAS_INT16_SUMS)) + is_quantized
        if len(x) != source_rows:
            raise ValueError(f"the features do not fit the grid: expected {source_rows} rows, got {len(x)}")
        expected = bounds.shape[1], out_channels, x.dtype == QUANTIZED
        if (offset_count, panel_count * LANES, is_quantized) != expected or x.shape[1] * x.itemsize < 4 * word_count:
            raise ValueError(f"weights packed as {panel.shape} do not fit {x.dtype} features of shape {x.shape}")
    is_residual_quantized = residual is not None and residual.dtype == QUANTIZED
    residual_shape = target_rows, out_channels // 4 + 1 if is_residual_quantized else out_channels
    if residual is not None and residual.shape != residual_shape:
        raise ValueError(f"expected a residual of shape {residual_shape}, got {residual.shape}")

    words = [x.view(np.float32) for x in inputs] if is_quantized else inputs
    if activation is Activation.QUANTIZED_RELU:
        output = np.empty((target_rows, out_channels // 4 + 1), np.float32)
    else:
        column_count = 2 if activation is Activation.TOP_CLASS else out_channels
        output = allocate_aligned((target_rows, column_count), words[0].dtype)
    # The row after the tile absorbs the padding pairs.
    scratch = allocate_scratch(min(len(tile_partition) - 1, get_thread_count()), (tile_rows + 1) * out_channels)
    _convolve_tiles(
        len(scratch),
        (pairs, bounds, tile_partition, tile_partition.copy(), tile_rows, scratch),
        (words[0], words[-1], panels[0], panels[-1], len(inputs), is_quantized),
        (scales, bias, _NO_RESIDUAL if residual is None else residual.view(np.float32), is_residual_quantized),
        output,
        activation.value,
    )
    return output.view(QUANTIZED) if activation is Activation.QUANTIZED_RELU else output


@jit_tasks
def _convolve_tiles(
    thread: int, tiles: Any, operands: Any, addends: Any, output: FeatureArray, activation: int
) -> None:
    pairs, bounds, tile_partition, next_tiles, tile_rows, scratch = tiles
    first_x, last_x, first_panels, last_panels, input_count, is_quantized = operands
    scales, bias, residual, is_residual_quantized = addends
    sums = align_scratch(scratch[thread])
    for index in range(0, (tile_rows + 1) * len(bias), LANES):
        simd.store(sums, index, simd.splat(0))
    # After its partition, a thread steals tiles from the others, whose cores may be slower or busy.
    partition_count = len(tile_partition) - 1
    finished_count = 0
    while finished_count < partition_count:
        partition = (thread + finished_count) % partition_count
        tile = fetch_and_increment(next_tiles, partition)
        if tile >= tile_partition[partition + 1]:
            finished_count += 1
            continue
        for input_index in range(input_count):
            x = last_x if input_index else first_x
            panels = last_panels if input_index else first_panels
            _accumulate_tile(sums, x, panels, is_quantized, pairs, bounds[tile])
        start_row = tile * tile_rows
        for row in range(start_row, min(start_row + tile_rows, len(output))):
            start = (row - start_row) * len(bias)
            row_max = _activate_row(sums, start, scales, bias, residual, is_residual_quantized, row, activation)
            _store_row(sums, start, len(bias), row_max, output, row, activation)


def allocate_scratch(thread_count: int, size: int) -> FloatArray:
    """Return a row for each thread, of which `align_scratch` leaves at least `size` floats."""
    return np.empty((thread_count, size + LANES), np.float32)


@jit_inline
def align_scratch(row: FloatArray) -> FloatArray:
    """Skip to the first cache line of `row`."""
    return row[-simd.get_address(row) % (4 * LANES) // 4 :]


@jit_inline
def get_block_vector_count(remaining_count: int, max_count: int) -> int:
    """Return the width of the next block, when `remaining_count` vectors remain. A 2 + 2 split is faster than 3 + 1."""
    return 2 if remaining_count == 4 and max_count == 3 else min(remaining_count, max_count)


@jit_inline
def _accumulate_tile(
    sums: FloatArray, x: FeatureArray, panels: FloatArray, is_quantized: bool, pairs: Any, bounds: Any
) -> None:
    offset_count, chunk_count, panel_count, panel_rows, _ = panels.shape
    word_count = panel_rows - (is_quantized & HAS_INT16_SUMS)
    x_stride = x.shape[1] // simd.get_values_per_word(x)
    max_vector_count = INT8_BLOCK_VECTORS if is_quantized else BLOCK_VECTORS
    panel_address = simd.get_address(panels)
    for offset in range(offset_count):
        for chunk in range(chunk_count):
            panel = 0
            while panel < panel_count:
                vector_count = get_block_vector_count(panel_count - panel, max_vector_count)
                arguments = (
                    simd.get_address(x) + 4 * chunk * word_count,
                    simd.get_address(sums) + 4 * LANES * panel,
                    panel_address,
                    simd.get_address(pairs) + 4 * bounds[offset, 0],
                    x_stride,
                    panel_count * LANES,
                    panel_rows,
                    word_count,
                    x_stride - 1 - chunk * word_count,
                    bounds[offset, 1] - bounds[offset, 0],
                )
                if is_quantized:
                    accumulate_int8_products(x, vector_count, arguments)
                else:
                    accumulate_products(x, vector_count, arguments)
                panel += vector_count
                panel_address += 4 * LANES * vector_count * panel_rows


@jit_inline
def _activate_row(
    sums: FloatArray,
    start: int,
    scales: FloatArray,
    bias: FloatArray,
    residual: FloatArray,
    is_residual_quantized: bool,
    row: int,
    activation: int,
) -> np.float32:
    """Apply the scales, bias, residual and ReLU to the row of `sums` at `start`, and return its maximum."""
    lower_bound = simd.splat(0 if activation >= _RELU else -np.inf)
    maxima = simd.splat(_MIN_ROW_MAXIMUM if activation == _QUANTIZED_RELU else -np.inf)
    residual_start = row * residual.shape[1]
    for column in range(0, len(bias), LANES):
        values = simd.load(sums, start + column) * simd.load(scales, column) + simd.load(bias, column)
        if is_residual_quantized:
            residual_scale = simd.splat(residual[np.uint64(row), -1])
            values = values + simd.load_uint8(residual, residual_start + (column >> 2)) * residual_scale
        elif len(residual):
            values = values + simd.load(residual, residual_start + column)
        values = simd.maximum(lower_bound, values)
        maxima = simd.maximum(maxima, values)
        simd.store(sums, start + column, values)
    return simd.reduce_max(maxima)  # type: ignore[no-any-return]


@jit_inline
def _store_row(
    sums: FloatArray,
    start: int,
    out_channels: int,
    row_max: np.float32,
    output: FeatureArray,
    row: int,
    activation: int,
) -> None:
    """Move the row of `sums` at `start` to `output`, in the format of `activation`, and leave zeros."""
    output_start = row * output.shape[1]
    if activation == _QUANTIZED_RELU:
        inverse_scale = simd.splat(np.float32(MAX_QUANTIZED_FEATURE) / row_max)
        output[np.uint64(row), -1] = row_max * np.float32(1 / MAX_QUANTIZED_FEATURE)
        for column in range(0, out_channels, LANES):
            simd.store_uint8(output, output_start + (column >> 2), _take_vector(sums, start + column) * inverse_scale)
    elif activation == _TOP_CLASS:
        exp_sum = simd.splat(0)
        argmax = 0
        for column in range(out_channels - LANES, -1, -LANES):
            logits = _take_vector(sums, start + column)
            exp_sum = exp_sum + simd.approximate_exp(logits - simd.splat(row_max))
            lane = simd.find_equal_lane(logits, simd.splat(row_max))
            argmax = column + lane if lane < LANES else argmax
        output[np.uint64(row), 0] = argmax
        output[np.uint64(row), 1] = np.float32(1) / simd.reduce_sum(exp_sum)
    else:
        for column in range(0, out_channels, LANES):
            simd.store(output, output_start + column, _take_vector(sums, start + column))


@jit_inline
def _take_vector(sums: FloatArray, index: int) -> Any:
    values = simd.load(sums, index)
    simd.store(sums, index, simd.splat(0))
    return values
