"""Convolution as an implicit GEMM with gathered rows, its weight gradient, and the classifier's softmax.

Tile sizes follow from the channel counts alone, because an autotuner would stall a running node.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lidar_seg_ros.sparse.backend import ConvInputs, ConvSpec
from lidar_seg_ros.sparse.triton_backend.kernel_map import NeighborTables
from lidar_seg_ros.sparse.triton_backend.launch import jit_kernel, launch_kernel

_BLOCK_ROWS = tl.constexpr(64)
# The weight gradient splits the rows into chunks, whose partial sums fill about this many programs.
_GRADIENT_PROGRAMS = 1024
_CHUNK_ROWS = tl.constexpr(512)


class TileConfig(NamedTuple):
    rows: int
    max_columns: int
    warp_count: int


_DEFAULT_TILE = TileConfig(rows=64, max_columns=128, warp_count=4)


def convolve(
    tables: NeighborTables,
    spec: ConvSpec,
    inputs: ConvInputs,
    weights: tuple[Tensor, ...],
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    dtype: torch.dtype | None = None,
    tile: TileConfig | None = None,
) -> Tensor:
    """Return bias + residual + the convolution of one or two inputs. All tensors are contiguous."""
    for features, weight in zip(inputs, weights, strict=True):
        if features.shape != (expected := (tables.row_counts[spec.source_level], weight.shape[1])):
            raise ValueError(
                f"the features do not fit the grid: expected shape {expected}, got {tuple(features.shape)}"
            )
    row_count = tables.row_counts[spec.target_level]
    out_channels = weights[0].shape[2]
    tile = tile or _DEFAULT_TILE
    output: Tensor = inputs[0].new_empty((row_count, out_channels), dtype=dtype)
    in_channels = [features.shape[1] for features in inputs]
    block_columns = _round_tile_size(out_channels, tile.max_columns)
    block_channels = _select_block_channels(in_channels, 128 // inputs[0].element_size())
    grid = -(-row_count // tile.rows), -(-out_channels // block_columns)
    operands = *(*inputs, None)[:2], *(*weights, None)[:2], bias, residual
    sizes = spec.conv_type.offsets, *(*in_channels, 0)[:2], out_channels, tile.rows, block_columns, block_channels
    launch_kernel(_convolve, grid, output, *tables.get_table(spec), *operands, relu, *sizes, num_warps=tile.warp_count)
    return output


def compute_weight_gradient(tables: NeighborTables, spec: ConvSpec, x: Tensor, dy: Tensor) -> Tensor:
    """Return the float32 gradient of `convolve` with respect to the [offset, in, out] weight of input `x`."""
    offset_count = spec.conv_type.offsets
    channels = x.shape[1], dy.shape[1]
    block_shape = _round_tile_size(channels[0], 64), _round_tile_size(channels[1], 64)
    block_count = -(-channels[0] // block_shape[0]) * -(-channels[1] // block_shape[1])
    split_count = min(-(-len(dy) // _CHUNK_ROWS.value), -(-_GRADIENT_PROGRAMS // (offset_count * block_count)))
    partial_sums = x.new_empty((split_count, offset_count, *channels), dtype=torch.float32)
    grid = split_count, offset_count, block_count
    launch_kernel(_sum_weight_gradient, grid, partial_sums, *tables.get_table(spec), x, dy, *channels, *block_shape)
    return partial_sums.sum(dim=0)


def compute_top_class(logits: Tensor, voxel_count: Tensor) -> tuple[Tensor, Tensor]:
    """Return the argmax, counted from 1, and its softmax probability, for the first `voxel_count[0]` rows."""
    row_count, class_count = logits.shape
    labels = logits.new_empty(row_count, dtype=torch.uint8)
    confidence = logits.new_empty(row_count)
    grid = (-(-row_count // _BLOCK_ROWS.value),)
    block_columns = triton.next_power_of_2(class_count)
    launch_kernel(_compute_top_class, grid, logits, voxel_count, labels, confidence, class_count, block_columns)
    return labels, confidence


def _round_tile_size(channels: int, max_size: int) -> int:
    return min(max(1 << (channels - 1).bit_length(), 16), max_size)


def _select_block_channels(in_channels: list[int], max_size: int) -> int:
    """Return the largest reduction block that pads no more than a block of 16 channels would."""
    return next(size for size in (64, 32, 16) if size <= max_size and all(-count % size < 16 for count in in_channels))


@jit_kernel
def _accumulate_products(
    sums: tl.tensor,
    table: tl.tensor,
    capacity: tl.tensor,
    is_valid: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    column: tl.tensor,
    offset_count: tl.constexpr,
    in_channels: tl.constexpr,
    out_channels: tl.constexpr,
    block_channels: tl.constexpr,
) -> tl.tensor:
    # One loop without branches, so that Triton can pipeline the loads.
    blocks_per_offset: tl.constexpr = (in_channels + block_channels - 1) // block_channels
    for iteration in range(offset_count * blocks_per_offset):
        offset = iteration // blocks_per_offset
        channel = iteration % blocks_per_offset * block_channels + tl.arange(0, block_channels)
        source = tl.load(table + offset * capacity, is_valid, -1).to(tl.int64)[:, None]
        x_mask = (source >= 0) & (channel[None, :] < in_channels)
        x_block = tl.load(x + source * in_channels + channel[None, :], x_mask, 0.0)
        weight_index = (offset * in_channels + channel[:, None]) * out_channels + column
        weight_block = tl.load(weight + weight_index, (channel[:, None] < in_channels) & (column < out_channels), 0.0)
        sums = tl.dot(x_block, weight_block, sums)
    return sums


@jit_kernel
def _convolve(
    output: tl.tensor,
    table: tl.tensor,
    capacity: tl.tensor,
    target_count: tl.tensor,
    x: tl.tensor,
    skip_x: tl.tensor,
    weight: tl.tensor,
    skip_weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    relu: tl.constexpr,
    offset_count: tl.constexpr,
    in_channels: tl.constexpr,
    skip_channels: tl.constexpr,
    out_channels: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    block_channels: tl.constexpr,
) -> None:
    row_count = tl.load(target_count)
    if tl.program_id(0) * block_rows < row_count:
        row = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
        column = tl.program_id(1) * block_columns + tl.arange(0, block_columns)[None, :]
        entries = table + row
        is_valid = row < row_count
        sums = tl.zeros((block_rows, block_columns), tl.float32)
        sums = _accumulate_products(
            sums,
            entries,
            capacity,
            is_valid,
            x,
            weight,
            column,
            offset_count,
            in_channels,
            out_channels,
            block_channels,
        )
        if skip_channels > 0:
            sums = _accumulate_products(
                sums, entries, capacity, is_valid, skip_x, skip_weight, column,
                offset_count, skip_channels, out_channels, block_channels,
            )  # fmt: skip
        index = row.to(tl.int64)[:, None] * out_channels + column
        mask = is_valid[:, None] & (column < out_channels)
        if bias is not None:
            sums += tl.load(bias + column, column < out_channels, 0.0)
        if residual is not None:
            sums += tl.load(residual + index, mask, 0.0).to(tl.float32)
        if relu:
            sums = tl.maximum(sums, 0.0)
        tl.store(output + index, sums.to(output.dtype.element_ty), mask)


@jit_kernel
def _sum_weight_gradient(
    partial_sums: tl.tensor,
    table: tl.tensor,
    capacity: tl.tensor,
    target_count: tl.tensor,
    x: tl.tensor,
    dy: tl.tensor,
    in_channels: tl.constexpr,
    out_channels: tl.constexpr,
    block_channels: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    split = tl.program_id(0)
    offset = tl.program_id(1)
    row_count = tl.load(target_count)
    column_blocks: tl.constexpr = (out_channels + block_columns - 1) // block_columns
    channel = tl.program_id(2) // column_blocks * block_channels + tl.arange(0, block_channels)
    column = tl.program_id(2) % column_blocks * block_columns + tl.arange(0, block_columns)[None, :]
    sums = tl.zeros((block_channels, block_columns), tl.float32)
    start_row = split * _CHUNK_ROWS
    while start_row < row_count:
        for block_start in range(0, _CHUNK_ROWS, _BLOCK_ROWS):
            row = start_row + block_start + tl.arange(0, _BLOCK_ROWS)
            source = tl.load(table + offset * capacity + row, row < row_count, -1).to(tl.int64)[:, None]
            x_mask = (source >= 0) & (channel[None, :] < in_channels)
            x_block = tl.load(x + source * in_channels + channel[None, :], x_mask, 0.0)
            dy_mask = (source >= 0) & (column < out_channels)
            dy_block = tl.load(dy + row.to(tl.int64)[:, None] * out_channels + column, dy_mask, 0.0)
            sums = tl.dot(tl.trans(x_block), dy_block, sums)
        start_row += tl.num_programs(0) * _CHUNK_ROWS
    matrix = partial_sums + (split * tl.num_programs(1) + offset).to(tl.int64) * (in_channels * out_channels)
    mask = (channel[:, None] < in_channels) & (column < out_channels)
    tl.store(matrix + channel[:, None] * out_channels + column, sums, mask)


@jit_kernel
def _compute_top_class(
    logits: tl.tensor,
    voxel_count: tl.tensor,
    labels: tl.tensor,
    confidence: tl.tensor,
    class_count: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    row_count = tl.load(voxel_count)
    if tl.program_id(0) * _BLOCK_ROWS < row_count:
        row = tl.program_id(0) * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS)
        column = tl.arange(0, block_columns)[None, :]
        mask = (row[:, None] < row_count) & (column < class_count)
        values = tl.load(logits + row.to(tl.int64)[:, None] * class_count + column, mask, -1e30)
        max_value = tl.max(values, axis=1)[:, None]
        argmax = tl.min(tl.where(values == max_value, column, class_count - 1), axis=1)
        tl.store(labels + row, (argmax + 1).to(tl.uint8), row < row_count)
        tl.store(confidence + row, 1 / tl.sum(tl.exp(values - max_value), axis=1), row < row_count)
