"""Alternatives to the shipped convolution kernel: skipping empty offsets over mask-sorted rows, and split-K.

They omit the bias, residual and ReLU, so their times are lower bounds for a shipped version.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

BLOCK_ROWS = 64


class RowSchedule(NamedTuple):
    table: torch.Tensor  # [offset, padded row] int32 source rows, in the order of `order`
    order: torch.Tensor  # the output row of each table column
    offsets: torch.Tensor  # [block, offset] int32: first the offsets that any row of the block has
    offset_counts: torch.Tensor  # [block] int32


def schedule_rows(table, row_count, sorts_rows):
    """List the offsets that each block of rows must multiply. Sorting by neighbor mask makes those fewer."""
    table = table[:, :row_count]
    offset_indices = torch.arange(len(table), device=table.device, dtype=torch.int32)
    masks = ((table >= 0).int() << offset_indices[:, None]).sum(dim=0, dtype=torch.int32)
    order = masks.argsort() if sorts_rows else torch.arange(row_count, device=table.device)
    table = torch.nn.functional.pad(table[:, order], (0, -row_count % BLOCK_ROWS), value=-1)
    is_used = (table >= 0).view(len(table), -1, BLOCK_ROWS).any(dim=2).T
    offsets = is_used.int().argsort(dim=1, descending=True, stable=True).int().contiguous()
    return RowSchedule(table, order, offsets, is_used.sum(dim=1, dtype=torch.int32))


def convolve_scheduled(schedule, x, weight, split_count):
    """With `split_count` > 1, that many programs each sum a part of a block's offsets."""
    offset_count, in_channels, out_channels = weight.shape
    row_count = len(schedule.order)
    dtype = x.dtype if split_count == 1 else torch.float32
    output = x.new_empty((split_count, row_count, out_channels), dtype=dtype)
    block_columns = min(max(triton.next_power_of_2(out_channels), 16), 128)
    block_channels = next((size for size in (64, 32) if in_channels % size == 0), 16)
    grid = len(schedule.offsets), triton.cdiv(out_channels, block_columns), split_count
    sizes = offset_count, in_channels, out_channels, BLOCK_ROWS, block_columns, block_channels
    _convolve_scheduled[grid](output, *schedule, x, weight, row_count, schedule.table.shape[1], *sizes)
    return output[0] if split_count == 1 else output.sum(dim=0)


@triton.jit(do_not_specialize=["row_count"])
def _convolve_scheduled(
    output, table, order, offsets, offset_counts, x, weight, row_count, table_stride,
    offset_count: tl.constexpr, in_channels: tl.constexpr, out_channels: tl.constexpr,
    block_rows: tl.constexpr, block_columns: tl.constexpr, block_channels: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    split = tl.program_id(2)
    row = block * block_rows + tl.arange(0, block_rows)
    column = tl.program_id(1) * block_columns + tl.arange(0, block_columns)[None, :]
    blocks_per_offset: tl.constexpr = (in_channels + block_channels - 1) // block_channels
    iteration_count = tl.load(offset_counts + block) * blocks_per_offset
    sums = tl.zeros((block_rows, block_columns), tl.float32)
    for iteration in range(split, iteration_count, tl.num_programs(2)):
        offset = tl.load(offsets + block * offset_count + iteration // blocks_per_offset)
        channel = iteration % blocks_per_offset * block_channels + tl.arange(0, block_channels)
        source = tl.load(table + offset * table_stride + row).to(tl.int64)[:, None]
        x_block = tl.load(
            x + source * in_channels + channel[None, :], (source >= 0) & (channel[None, :] < in_channels), 0.0
        )
        weight_index = (offset * in_channels + channel[:, None]) * out_channels + column
        weight_block = tl.load(weight + weight_index, (channel[:, None] < in_channels) & (column < out_channels), 0.0)
        sums = tl.dot(x_block, weight_block, sums)
    target = split * row_count + tl.load(order + row, row < row_count, 0)
    mask = (row[:, None] < row_count) & (column < out_channels)
    tl.store(output + target[:, None] * out_channels + column, sums.to(output.dtype.element_ty), mask)
