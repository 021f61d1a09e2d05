"""The voxels and neighbor tables of all levels, from sorted Morton keys, in one kernel launch."""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from lidar_seg_ros.sparse.backend import ConvSpec, ConvType
from lidar_seg_ros.sparse.triton_backend.launch import jit_kernel, launch_kernel
from lidar_seg_ros.sparse.voxels import SPREAD_MASKS

PADDING_KEY = torch.iinfo(torch.int64).max
# A voxel's columns are its 27 neighbors, its 8 children, and its parent in the one of 8 columns that is its octant.
_FIRST_COLUMN = {ConvType.POINT: 13, ConvType.SUBMANIFOLD: 0, ConvType.DOWN: 27, ConvType.UP: 35}
_COLUMN_COUNT = tl.constexpr(43)
_VOXELS_PER_BLOCK = tl.constexpr(32)
_Z_MASK = tl.constexpr(SPREAD_MASKS[-1])
_MAX_PROGRAMS = 1024


@dataclass(frozen=True)
class NeighborTables:
    source_rows: Tensor  # [level, column, voxel] int32: a row index, or -1
    voxel_counts: Tensor  # [level] int32
    row_counts: list[int]  # [level]: the rows of a feature tensor, at least the voxel count
    key_to_voxel: Tensor  # (capacity,) int64

    def get_table(self, spec: ConvSpec) -> tuple[Tensor, int, Tensor]:
        """Return the [offset, target] table of `spec`, its row stride, and a pointer to its target count."""
        first_column = _FIRST_COLUMN[spec.conv_type]
        table = self.source_rows[spec.target_level, first_column : first_column + spec.conv_type.offsets]
        return table, self.source_rows.shape[2], self.voxel_counts[spec.target_level :]


def build_neighbor_tables(keys: Tensor, levels: int) -> NeighborTables:
    """`keys` are ascending int64, may repeat, and are padded with PADDING_KEY to a valid capacity."""
    capacity = len(keys)
    level_keys = keys >> torch.arange(0, 3 * levels, 3, device=keys.device)[:, None]
    starts_voxel = torch.nn.functional.pad(level_keys[:, 1:] != level_keys[:, :-1], (1, 0), value=True)
    # One flat prefix sum is much faster than one for each level.
    voxel_indices = starts_voxel.flatten().cumsum(0).view(levels, capacity)
    voxel_indices = voxel_indices - voxel_indices[:, :1]
    voxel_counts = (voxel_indices[:, -1] + (keys[-1:] != PADDING_KEY)).int()
    unique_keys = torch.empty_like(level_keys).scatter_(1, voxel_indices, level_keys)
    source_rows = keys.new_empty((levels, _COLUMN_COUNT.value, capacity), dtype=torch.int32)
    grid = min(capacity // _VOXELS_PER_BLOCK.value, _MAX_PROGRAMS), levels
    launch_kernel(_search_neighbors, grid, unique_keys, voxel_counts, source_rows, capacity, levels)
    return NeighborTables(source_rows, voxel_counts, [capacity] * levels, voxel_indices[0])


@jit_kernel
def _offset_morton_axis(keys: tl.tensor, offsets: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Return one axis' bits of `keys`, plus -1, 0 or 1. Setting the other axes' bits propagates the carry."""
    mask = tl.full((1, 1), _Z_MASK, tl.int64) << axis
    return ((keys | ~mask) + tl.where(offsets < 0, mask, offsets.to(tl.int64) << axis)) & mask


@jit_kernel
def _search_neighbors(
    keys: tl.tensor, voxel_counts: tl.tensor, source_rows: tl.tensor, capacity: tl.tensor, levels: tl.tensor
) -> None:
    """Fill each table entry by a binary search in the keys of the same, the finer or the coarser level."""
    level = tl.program_id(1)
    column = tl.arange(0, 64)[:, None]
    voxel_count = tl.load(voxel_counts + level)
    search_level = level - (column >= 27).to(tl.int32) + 2 * (column >= 35).to(tl.int32)
    has_level = (column < _COLUMN_COUNT) & (search_level >= 0) & (search_level < levels)
    key_count = tl.load(voxel_counts + search_level, has_level, 0)
    sorted_keys = keys + search_level.to(tl.int64) * capacity
    max_key_count = tl.max(key_count)
    first_step = tl.full((), 1, tl.int32)
    while 2 * first_step < max_key_count:
        first_step *= 2

    start_row = tl.program_id(0) * _VOXELS_PER_BLOCK
    while start_row < voxel_count:
        voxel = start_row + tl.arange(0, _VOXELS_PER_BLOCK)[None, :]
        key = tl.load(keys + level.to(tl.int64) * capacity + voxel, voxel < voxel_count, 0)
        neighbor_key = (
            _offset_morton_axis(key, column // 9 - 1, 2)
            | _offset_morton_axis(key, column // 3 % 3 - 1, 1)
            | _offset_morton_axis(key, column % 3 - 1, 0)
        )
        query = tl.where(column < 27, neighbor_key, tl.where(column < 35, key * 8 + (column - 27), key >> 3))
        is_query = (voxel < voxel_count) & (key_count > 0) & ((column < 35) | ((key & 7) == column - 35))
        index = tl.zeros((64, _VOXELS_PER_BLOCK), tl.int32)
        step = first_step
        while step > 0:
            in_bounds = is_query & (index + step < key_count)
            probe = tl.load(sorted_keys + index + step, in_bounds, 0)
            index = tl.where(in_bounds & (probe <= query), index + step, index)
            step //= 2
        is_found = is_query & (tl.load(sorted_keys + index, is_query, 0) == query)
        entry = source_rows + (level * _COLUMN_COUNT + column).to(tl.int64) * capacity + voxel
        tl.store(entry, tl.where(is_found, index, -1), (column < _COLUMN_COUNT) & (voxel < voxel_count))
        start_row += tl.num_programs(0) * _VOXELS_PER_BLOCK
