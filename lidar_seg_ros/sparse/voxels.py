"""Voxelization in Morton order.

A voxel's key interleaves the bits of its x, y and z cell coordinates, with x most significant. In key order
the children of a coarser voxel are contiguous at every level, and spatial neighbors are close in memory.
"""

from dataclasses import dataclass

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.jit import get_chunk_bounds, get_thread_count, jit_inline, jit_serial, jit_tasks

MAX_LEVELS = 9
# The grid origin is a multiple of this many cells, so that an outlier cannot shift the coarse levels.
ALIGNMENT = 1 << (MAX_LEVELS - 1)
# Shift-and-mask steps that insert two zero bits after each bit of a coordinate.
SPREAD_SHIFTS = (32, 16, 8, 4, 2)
SPREAD_MASKS = (0x1F00000000FFFF, 0x1F0000FF0000FF, 0x100F00F00F00F00F, 0x10C30C30C30C30C3, 0x1249249249249249)
_AXIS_BITS = 21
_RADIX_BITS = 11
_CACHE_BITS = 12


@dataclass(frozen=True)
class Voxels:
    keys: IntArray  # (V,) int64 Morton keys, unique and ascending
    point_to_voxel: IntArray  # (N,) uint32 indices into `keys`


def voxelize(points: FloatArray, size: float) -> Voxels:
    """Voxelize contiguous (N, 3) float32 `points`, N > 0, that span fewer than 2**20 voxels on each axis.

    Voxels are centered on multiples of `size` (meters), so level ground at z = 0 occupies one layer, not two.
    """
    scale = np.float32(1 / size)
    chunk_count = get_thread_count()
    coordinates = points.reshape(-1)
    min_cells = np.empty((chunk_count, 3), np.int32)
    _find_min_cells(chunk_count, coordinates, scale, min_cells)
    origin = min_cells.min(axis=0) // ALIGNMENT * ALIGNMENT

    keys = np.empty(len(points), np.int64)
    point_to_voxel = np.empty(len(points), np.uint32)
    entry_bounds = np.empty((chunk_count, 2), np.int64)
    cache = np.full((chunk_count, 2, 1 << _CACHE_BITS), -1, np.int64)
    _deduplicate_keys(chunk_count, coordinates, scale, origin, cache, keys, point_to_voxel, entry_bounds)
    entries = np.concatenate([keys[start:stop] for start, stop in entry_bounds.tolist()])
    unique_keys, entry_to_voxel = _sort_unique_keys(entries, int(entries.max()))
    _resolve_entries(chunk_count, entry_bounds, entry_to_voxel, point_to_voxel)
    return Voxels(unique_keys, point_to_voxel)


def collate_keys(scans: list[IntArray]) -> IntArray:
    """Concatenate the keys of `scans`, offset so that they ascend and no two scans are adjacent at any level.

    Raises InputError if the batch does not fit in the key space.
    """
    extent_bits = max(MAX_LEVELS, *(-(-int(keys[-1]).bit_length() // 3) for keys in scans))
    slot_bits = extent_bits + 1  # the upper half of a scan's slot stays empty
    slots_per_axis = 1 << max(_AXIS_BITS - slot_bits, 0)
    if len(scans) > slots_per_axis**3:
        raise InputError(
            f"a batch holds at most {slots_per_axis**3:,} scans that span up to {1 << extent_bits:,} voxels, "
            f"got {len(scans):,}: reduce scans_per_step or increase voxel_size"
        )
    # Filling x, then y, then z minimizes the bounding volume, in which spconv computes linear indices.
    slots = np.column_stack(np.unravel_index(np.arange(len(scans)), (slots_per_axis,) * 3, order="F"))
    offsets = sorted(_encode_morton_key(x, y, z) for x, y, z in (slots << slot_bits).tolist())
    return np.concatenate([keys | offset for keys, offset in zip(scans, offsets, strict=True)])


@jit_serial
def decode_morton_keys(keys: IntArray) -> IntArray:
    """Return the (V, 3) int32 cell coordinates of (V,) `keys`."""
    cells = np.empty((len(keys), 3), np.int32)
    for i in range(len(keys)):
        for axis in range(3):
            value = keys[i] >> (2 - axis)
            for step in range(4, -1, -1):
                value &= SPREAD_MASKS[step]
                value |= value >> SPREAD_SHIFTS[step]
            cells[i, axis] = value & ((1 << _AXIS_BITS) - 1)
    return cells


@jit_inline
def _encode_morton_key(x: int, y: int, z: int) -> int:
    return _spread_bits(x) << 2 | _spread_bits(y) << 1 | _spread_bits(z)


@jit_inline
def _spread_bits(value: int) -> int:
    for step in range(5):
        value = (value | value << SPREAD_SHIFTS[step]) & SPREAD_MASKS[step]
    return value


@jit_inline
def _quantize_coordinate(coordinate: np.float32, scale: np.float32) -> np.int32:
    return np.int32(np.floor(coordinate * scale + np.float32(0.5)))


@jit_tasks
def _find_min_cells(chunk: int, all_coordinates: FloatArray, scale: np.float32, min_cells: IntArray) -> None:
    start, stop = get_chunk_bounds(len(all_coordinates) // 3, chunk, len(min_cells))
    coordinates = all_coordinates[3 * start :]
    x = y = z = np.int32(1 << 30)
    for i in range(stop - start):
        x = min(x, _quantize_coordinate(coordinates[3 * i], scale))
        y = min(y, _quantize_coordinate(coordinates[3 * i + 1], scale))
        z = min(z, _quantize_coordinate(coordinates[3 * i + 2], scale))
    min_cells[chunk, 0], min_cells[chunk, 1], min_cells[chunk, 2] = x, y, z


@jit_tasks
def _deduplicate_keys(
    chunk: int,
    all_coordinates: FloatArray,
    scale: np.float32,
    origin: IntArray,
    cache: IntArray,
    all_keys: IntArray,
    all_entries: IntArray,
    entry_bounds: IntArray,
) -> None:
    """Write the chunk's keys, without most duplicates, to its `entry_bounds` in `all_keys`, and each point's entry.

    The points of a voxel are close in firing order, so a direct-mapped cache removes most of the sort's input.
    """
    start, stop = get_chunk_bounds(len(all_keys), chunk, len(entry_bounds))
    coordinates = all_coordinates[3 * start :]
    keys = all_keys[start:]
    point_to_entry = all_entries[start:]
    x0, y0, z0 = origin[0], origin[1], origin[2]
    for i in range(stop - start):
        x = _quantize_coordinate(coordinates[3 * i], scale)
        y = _quantize_coordinate(coordinates[3 * i + 1], scale)
        z = _quantize_coordinate(coordinates[3 * i + 2], scale)
        keys[i] = _encode_morton_key(x - x0, y - y0, z - z0)
    cached_keys = cache[chunk, 0]
    cached_entries = cache[chunk, 1]
    entry_count = np.uint32(0)
    for i in range(stop - start):
        key = keys[i]
        slot = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - _CACHE_BITS)
        is_miss = np.uint32(cached_keys[slot] != key)
        # Branchless, because a branch on `is_miss` would be mispredicted.
        entry = np.uint32(cached_entries[slot] + (entry_count - cached_entries[slot]) * is_miss)
        keys[entry_count] = key
        cached_keys[slot] = key
        cached_entries[slot] = entry
        point_to_entry[i] = entry
        entry_count = np.uint32(entry_count + is_miss)
    entry_bounds[chunk, 0] = start
    entry_bounds[chunk, 1] = start + entry_count


@jit_serial
def _sort_unique_keys(keys: IntArray, max_key: int) -> tuple[IntArray, IntArray]:
    """Compute np.unique(keys, return_inverse=True) with a radix sort. Overwrites `keys`."""
    key_buffer = np.empty(len(keys), np.int64)
    order = np.empty(len(keys), np.uint32)
    order_buffer = np.empty(len(keys), np.uint32)
    starts = np.empty((1 << _RADIX_BITS) + 1, np.uint32)
    for i in range(len(keys)):
        order[i] = i
    digit_mask = np.uint64((1 << _RADIX_BITS) - 1)
    shift = 0
    while shift < 63 and max_key >> shift:
        for i in range(len(starts)):
            starts[i] = 0
        counts = starts[1:]
        for i in range(len(keys)):
            counts[np.uint64(keys[i] >> shift) & digit_mask] += 1
        for i in range(len(counts)):
            counts[i] += starts[i]
        for i in range(len(keys)):
            key, source_index = keys[i], order[i]
            digit = np.uint64(key >> shift) & digit_mask
            index = starts[digit]
            starts[digit] = index + 1
            key_buffer[index], order_buffer[index] = key, source_index
        keys, key_buffer = key_buffer, keys
        order, order_buffer = order_buffer, order
        shift += _RADIX_BITS
    rank = np.uint32(0)
    previous_key = keys[0]
    for i in range(len(keys)):
        rank = np.uint32(rank + (keys[i] != previous_key))
        previous_key = keys[i]
        key_buffer[rank] = previous_key
        order_buffer[order[i]] = rank
    return key_buffer[: rank + 1], order_buffer


@jit_tasks
def _resolve_entries(chunk: int, entry_bounds: IntArray, entry_to_voxel: IntArray, point_to_entry: IntArray) -> None:
    """Replace each point's entry, which is counted within its chunk, with its voxel."""
    first_entry = 0
    for previous_chunk in range(chunk):
        first_entry += entry_bounds[previous_chunk, 1] - entry_bounds[previous_chunk, 0]
    start, stop = get_chunk_bounds(len(point_to_entry), chunk, len(entry_bounds))
    entries = point_to_entry[start:]
    chunk_entry_to_voxel = entry_to_voxel[first_entry:]
    for i in range(stop - start):
        entries[i] = chunk_entry_to_voxel[entries[i]]
