"""Voxelization and shape features on the device. `preprocessing/features.py` defines them and holds the constants."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from lidar_seg_ros.preprocessing.features import FEATURE_COUNT, FLOOR_CELL_SIZES_M, FLOOR_HALF_HEIGHTS_M, FLOOR_RADIUS_M
from lidar_seg_ros.sparse.triton_backend.kernel_map import PADDING_KEY, NeighborTables, build_neighbor_tables
from lidar_seg_ros.sparse.triton_backend.launch import get_block_offsets, jit_kernel, launch_elementwise
from lidar_seg_ros.sparse.voxels import SPREAD_MASKS, SPREAD_SHIFTS

_PADDING_KEY = tl.constexpr(PADDING_KEY)
_SPREAD_SHIFTS = tl.constexpr(SPREAD_SHIFTS)
_SPREAD_MASKS = tl.constexpr(SPREAD_MASKS)
_ORIGIN_CELL = tl.constexpr(1 << 20)  # the middle of a key's range, and a multiple of the CPU's grid alignment
# Fixed-point atomic adds are associative, so the sums are deterministic.
_UNITS_PER_VOXEL = tl.constexpr(1 << 16)
_HEIGHT_BIAS = tl.constexpr(1 << 40)  # makes every height positive, so that atomic_max can start from 0
_FEATURE_COUNT = tl.constexpr(FEATURE_COUNT)
_FLOOR_CELL_SIZES_M = tl.constexpr(FLOOR_CELL_SIZES_M)
_FLOOR_HALF_HEIGHTS_M = tl.constexpr(FLOOR_HALF_HEIGHTS_M)
_FLOOR_RADII = tl.constexpr(tuple(int(FLOOR_RADIUS_M / cell_size) for cell_size in FLOOR_CELL_SIZES_M))
_FLOOR_WIDTH = tl.constexpr(2 * max(_FLOOR_RADII.value) + 3)


class VoxelFeatures(NamedTuple):
    tables: NeighborTables
    features: Tensor  # (capacity, FEATURE_COUNT) float16
    point_to_voxel: Tensor  # (capacity,) int32


def compute_voxel_features(points: Tensor, point_count: Tensor, voxel_size: float, levels: int) -> VoxelFeatures:
    """Voxelize the first `point_count[0]` of the leveled (capacity, 3) float32 `points`."""
    capacity = len(points)
    keys = points.new_empty(capacity, dtype=torch.int64)
    launch_elementwise(_encode_keys, capacity, points, point_count, 1 / voxel_size, keys)
    keys, order = keys.sort()
    tables = build_neighbor_tables(keys, levels)

    moments = keys.new_zeros((6, capacity))
    point_to_voxel = keys.new_empty(capacity, dtype=torch.int32)
    sorted_points = points, point_count, 1 / voxel_size, order, tables.key_to_voxel
    launch_elementwise(_accumulate_voxels, capacity, *sorted_points, moments, capacity, point_to_voxel)
    floors = points.new_full((len(FLOOR_CELL_SIZES_M), _FLOOR_WIDTH.value**2), torch.inf)
    launch_elementwise(_scatter_min_height, capacity, moments, capacity, tables.voxel_counts, voxel_size, floors)
    features = points.new_empty((capacity, FEATURE_COUNT), dtype=torch.float16)
    launch_elementwise(_write_features, capacity, moments, capacity, tables.voxel_counts, voxel_size, floors, features)
    return VoxelFeatures(tables, features, point_to_voxel)


@jit_kernel
def _load_scaled_points(points: tl.tensor, index: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> tl.tensor:
    row = points + 3 * index
    return tl.load(row, mask, 0.0) * scale, tl.load(row + 1, mask, 0.0) * scale, tl.load(row + 2, mask, 0.0) * scale


@jit_kernel
def _encode_axis(coordinate: tl.tensor) -> tl.tensor:
    bits = tl.floor(coordinate + 0.5).to(tl.int64) + _ORIGIN_CELL
    for step in tl.static_range(5):
        bits = (bits | bits << _SPREAD_SHIFTS[step]) & _SPREAD_MASKS[step]
    return bits


@jit_kernel
def _encode_keys(points: tl.tensor, point_count: tl.tensor, scale: tl.tensor, keys: tl.tensor) -> None:
    index = get_block_offsets()
    is_valid = index < tl.load(point_count)
    x, y, z = _load_scaled_points(points, index, is_valid, scale)
    key = _encode_axis(x) << 2 | _encode_axis(y) << 1 | _encode_axis(z)
    tl.store(keys + index, tl.where(is_valid, key, _PADDING_KEY))


@jit_kernel
def _accumulate_voxels(
    points: tl.tensor,
    point_count: tl.tensor,
    scale: tl.tensor,
    order: tl.tensor,
    key_to_voxel: tl.tensor,
    moments: tl.tensor,
    capacity: tl.tensor,
    point_to_voxel: tl.tensor,
) -> None:
    """The rows of `moments` are each voxel's sums of x, y and z, its point count, max(z) and max(-z)."""
    sorted_index = get_block_offsets()
    is_valid = sorted_index < tl.load(point_count)
    index = tl.load(order + sorted_index)
    voxel = tl.load(key_to_voxel + sorted_index)
    tl.store(point_to_voxel + index, voxel.to(tl.int32))
    x, y, z = _load_scaled_points(points, index, is_valid, scale)
    height = tl.floor(z * _UNITS_PER_VOXEL).to(tl.int64)
    tl.atomic_add(moments + voxel, tl.floor(x * _UNITS_PER_VOXEL).to(tl.int64), is_valid, sem="relaxed")
    tl.atomic_add(moments + capacity + voxel, tl.floor(y * _UNITS_PER_VOXEL).to(tl.int64), is_valid, sem="relaxed")
    tl.atomic_add(moments + 2 * capacity + voxel, height, is_valid, sem="relaxed")
    tl.atomic_add(moments + 3 * capacity + voxel, is_valid.to(tl.int64), is_valid, sem="relaxed")
    tl.atomic_max(moments + 4 * capacity + voxel, height + _HEIGHT_BIAS, is_valid, sem="relaxed")
    tl.atomic_max(moments + 5 * capacity + voxel, -height + _HEIGHT_BIAS, is_valid, sem="relaxed")


@jit_kernel
def _load_centroids(moments: tl.tensor, capacity: tl.tensor, voxel: tl.tensor) -> tl.tensor:
    """Return x, y and z in voxel units."""
    divisor = tl.maximum(tl.load(moments + 3 * capacity + voxel), 1).to(tl.float32) * _UNITS_PER_VOXEL
    return (
        tl.div_rn(tl.load(moments + voxel).to(tl.float32), divisor),
        tl.div_rn(tl.load(moments + capacity + voxel).to(tl.float32), divisor),
        tl.div_rn(tl.load(moments + 2 * capacity + voxel).to(tl.float32), divisor),
    )


@jit_kernel
def _get_floor_pointer(floors: tl.tensor, x: tl.tensor, y: tl.tensor, map_index: tl.constexpr) -> tl.tensor:
    radius: tl.constexpr = _FLOOR_RADII[map_index]
    scale: tl.constexpr = 1 / _FLOOR_CELL_SIZES_M[map_index]
    row = tl.minimum(tl.maximum(tl.floor(x * scale).to(tl.int32), -radius), radius) + radius + 1
    column = tl.minimum(tl.maximum(tl.floor(y * scale).to(tl.int32), -radius), radius) + radius + 1
    return floors + (row + map_index * _FLOOR_WIDTH) * _FLOOR_WIDTH + column


@jit_kernel
def _scatter_min_height(
    moments: tl.tensor, capacity: tl.tensor, voxel_count: tl.tensor, voxel_size: tl.tensor, floors: tl.tensor
) -> None:
    voxel = get_block_offsets()
    is_valid = voxel < tl.load(voxel_count)
    x, y, z = _load_centroids(moments, capacity, voxel)
    for map_index in tl.static_range(2):
        cell = _get_floor_pointer(floors, x * voxel_size, y * voxel_size, map_index)
        tl.atomic_min(cell, z * voxel_size, is_valid, sem="relaxed")


@jit_kernel
def _write_features(
    moments: tl.tensor,
    capacity: tl.tensor,
    voxel_count: tl.tensor,
    voxel_size: tl.tensor,
    floors: tl.tensor,
    features: tl.tensor,
) -> None:
    voxel = get_block_offsets()
    is_valid = voxel < tl.load(voxel_count)
    row = features + voxel * _FEATURE_COUNT
    x, y, z = _load_centroids(moments, capacity, voxel)
    z_extent = tl.load(moments + 4 * capacity + voxel) + tl.load(moments + 5 * capacity + voxel) - 2 * _HEIGHT_BIAS
    height = z * voxel_size
    tl.store(row, 1.0, is_valid)
    tl.store(row + 1, 2 * (x - tl.floor(x + 0.5)), is_valid)
    tl.store(row + 2, 2 * (y - tl.floor(y + 0.5)), is_valid)
    tl.store(row + 3, 2 * (z - tl.floor(z + 0.5)), is_valid)
    tl.store(row + 4, 3 * height / (tl.abs(height) + 2), is_valid)
    tl.store(row + 5, 2 * tl.sqrt(tl.maximum(z_extent, 0).to(tl.float32) / _UNITS_PER_VOXEL), is_valid)
    for map_index in tl.static_range(2):
        cell = _get_floor_pointer(floors, x * voxel_size, y * voxel_size, map_index)
        floor = height
        for neighbor in tl.static_range(9):
            neighbor_cell = cell + ((neighbor // 3 - 1) * _FLOOR_WIDTH + neighbor % 3 - 1)
            floor = tl.minimum(floor, tl.load(neighbor_cell, is_valid, 0.0))
        local_height = height - floor
        tl.store(
            row + 6 + map_index, 4 * local_height / (local_height + _FLOOR_HALF_HEIGHTS_M[map_index]) - 2, is_valid
        )
