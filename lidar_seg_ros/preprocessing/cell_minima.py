"""The lowest point of each cell of a horizontal grid: the candidates for the ground."""

from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray
from lidar_seg_ros.common.jit import get_chunk_bounds, get_thread_count, jit_tasks

# Cells are 1 m wide within this radius. A second grid has wider cells, for high mounts that see no nearer ground.
_NEAR_RADIUS_M = 30
_FAR_CELL_SIZE_M = 3
_GRID_CELL_COUNT = (2 * _NEAR_RADIUS_M) ** 2
_CELL_COUNT = 2 * _GRID_CELL_COUNT
_HALF_WEIGHT_RANGE_M = 10.0  # nearby ground matters most, but covers fewer cells
_HEIGHT_STEPS_PER_M = 4096  # heights are compared in fixed point
_HEIGHT_BIAS_M = 1024  # makes every valid height positive
_LAYER_SHIFT = 10  # from a fixed-point height to its 0.25 m layer; 64 layers form a cyclic occupancy mask
_CLEARANCE_LAYERS = 0b1111100  # relative to the lowest point's layer: about 0.4 to 1.6 m above it
_BLOCK_SIZE = 1024
_SENTINEL = np.iinfo(np.int64).max


class CellMinima(NamedTuple):
    coordinates: FloatArray  # (3, C) float32 x, y and z
    weights: FloatArray  # (C,) float32; 1 at the origin, and decreasing with the horizontal range
    is_clear: BoolArray  # (C,) whether nothing stands in the cell, as a wall, a trunk or a vehicle does


def find_cell_minima(points: FloatArray) -> CellMinima:
    """Return the minima of the C nonempty cells within 90 m, for (N, 3) float32 valid returns."""
    chunk_count = get_thread_count()
    # An extra cell collects the far points.
    chunk_keys = np.full((chunk_count, _CELL_COUNT + 1), _SENTINEL)
    chunk_masks = np.zeros(chunk_keys.shape, np.uint64)
    scratch = np.empty((chunk_count, 2, _BLOCK_SIZE), np.uint32)
    _reduce_cells(chunk_count, points.reshape(-1), scratch, chunk_keys, chunk_masks)
    min_keys = chunk_keys.min(axis=0)
    cells = np.flatnonzero(min_keys[:-1] != _SENTINEL)
    min_keys, masks = min_keys[cells], np.bitwise_or.reduce(chunk_masks, axis=0)[cells]
    layers = (min_keys >> 32 + _LAYER_SHIFT & 63).astype(np.uint64)
    is_clear = (masks >> layers | masks << (-layers & 63)) & _CLEARANCE_LAYERS == 0
    coordinates = points.take(min_keys & 0xFFFFFFFF, axis=0).T.copy()
    weights = 1 / (1 + (coordinates[0] ** 2 + coordinates[1] ** 2) / _HALF_WEIGHT_RANGE_M**2)
    return CellMinima(coordinates, weights, is_clear)


@jit_tasks
def _reduce_cells(
    chunk: int, all_coordinates: FloatArray, scratch: IntArray, chunk_keys: IntArray, chunk_masks: IntArray
) -> None:
    """Reduce the chunk's points to each cell's minimum of (height << 32) | point_index, and its mask of layers."""
    start, stop = get_chunk_bounds(len(all_coordinates) // 3, chunk, len(scratch))
    keys, masks, cells, heights = chunk_keys[chunk], chunk_masks[chunk], scratch[chunk, 0], scratch[chunk, 1]
    max_squared_range = np.float32((_NEAR_RADIUS_M - 0.01) ** 2)
    for block_start in range(start, stop, _BLOCK_SIZE):
        coordinates = all_coordinates[3 * block_start :]
        point_count = min(_BLOCK_SIZE, stop - block_start)
        for i in range(point_count):
            x, y, z = coordinates[3 * i], coordinates[3 * i + 1], coordinates[3 * i + 2]
            is_far = x * x + y * y >= max_squared_range
            scale = np.float32(1 / _FAR_CELL_SIZE_M) if is_far else np.float32(1)
            x, y = x * scale, y * scale
            row = np.int32(x + np.float32(_NEAR_RADIUS_M))
            point_cell = row * 2 * _NEAR_RADIUS_M + np.int32(y + np.float32(_NEAR_RADIUS_M))
            cells[i] = point_cell + is_far * _GRID_CELL_COUNT if x * x + y * y < max_squared_range else _CELL_COUNT
            heights[i] = np.int32((z + np.float32(_HEIGHT_BIAS_M)) * np.float32(_HEIGHT_STEPS_PER_M))
        for i in range(point_count):
            keys[cells[i]] = min(keys[cells[i]], np.int64(heights[i]) << 32 | block_start + i)
            masks[cells[i]] |= np.uint64(1) << np.uint64(heights[i] >> _LAYER_SHIFT & 63)
