"""Height maps around the sensor, and their morphology.

A map is a flattened MAP_SIZE x MAP_SIZE int16 array in units of HEIGHT_UNIT_M, centered on the origin.
"""

from functools import cache

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.jit import jit_serial

MAP_SIZE = 192
BORDER_SIZE = 4  # cells that are always empty, so that a search of this radius needs no bounds checks
MAP_RADIUS = MAP_SIZE // 2 - BORDER_SIZE - 1  # cells
HEIGHT_UNIT_M = 0.005  # int16 heights vectorize twice as wide as float32
EMPTY = np.iinfo(np.int16).max
_MAX_HEIGHT = 16_000  # the difference of two heights fits int16
_RAY_COUNT = 400
_RAY_LENGTH = 120  # cells
_TREND_LENGTH = 10  # cells


def erode_map(heights: IntArray, radius: int) -> IntArray:
    """Return the minimum over a square of 2 * `radius` + 1 cells."""
    for _ in range(radius):
        heights = _filter_minimum(heights, False)
    return heights


def dilate_map(heights: IntArray, radius: int) -> IntArray:
    """Return the maximum over a square of 2 * `radius` + 1 cells."""
    return -erode_map(-heights, radius)


def fill_empty_cells(heights: IntArray, radius: int) -> IntArray:
    """Give each empty cell within `radius` cells of nonempty ones the height of the nearest; the lowest of several."""
    for _ in range(radius):
        heights = _filter_minimum(heights, True)
    return heights


@jit_serial
def _filter_minimum(heights: IntArray, empty_only: bool) -> IntArray:
    """Return the 3 x 3 minimum; with `empty_only`, nonempty cells keep their value.

    It wraps around between rows, which affects only the border.
    """
    column_minima = np.empty_like(heights)
    filtered = np.empty_like(heights)
    for i in range(MAP_SIZE):
        column_minima[i], column_minima[-1 - i] = heights[i], heights[-1 - i]
    centers, below, target = heights[MAP_SIZE:], heights[2 * MAP_SIZE :], column_minima[MAP_SIZE:]
    for i in range(len(below)):
        target[i] = min(heights[i], centers[i], below[i])
    filtered[0], filtered[-1] = heights[0], heights[-1]
    centers, target = heights[1:], filtered[1:]
    for i in range(len(heights) - 2):
        minimum = min(column_minima[i], column_minima[i + 1], column_minima[i + 2])
        target[i] = centers[i] if empty_only & (centers[i] != EMPTY) else minimum
    return filtered


@jit_serial
def _get_cell(x: float, y: float) -> int:
    """Return the index of the cell at (`x`, `y`), in cells from the origin."""
    center = np.float32(MAP_SIZE // 2)
    return np.int32(np.int32(x + center) * MAP_SIZE + np.int32(y + center))  # type: ignore[return-value]


@jit_serial
def quantize_points(points: FloatArray, cell_size: float) -> tuple[IntArray, IntArray, IntArray]:
    """Return the uint16 cell, int16 height and uint8 distance of (N, 3) C-contiguous float32 `points`.

    The distance is max(|x|, |y|) in cells. A point in the border or outside the map has cell 0 and distance MAP_RADIUS.
    """
    cells = np.empty(len(points), np.uint16)
    heights = np.empty(len(points), np.int16)
    distances = np.empty(len(points), np.uint8)
    coordinates = points.reshape(-1)
    scale = np.float32(1 / cell_size)
    radius = np.float32(MAP_RADIUS)
    for i in range(len(points)):
        x, y = coordinates[3 * i] * scale, coordinates[3 * i + 1] * scale
        z = coordinates[3 * i + 2] * np.float32(1 / HEIGHT_UNIT_M)
        is_inside = (abs(x) < radius) & (abs(y) < radius) & (abs(z) < np.float32(_MAX_HEIGHT))
        cells[i] = _get_cell(x, y) if is_inside else np.int32(0)
        heights[i] = np.int32(np.floor(z)) if is_inside else np.int32(0)
        distances[i] = np.int32(max(abs(x), abs(y)) if is_inside else radius)
    return cells, heights, distances


@jit_serial
def rasterize_points(
    cells: IntArray, heights: IntArray, surface_count: int, max_surface_height: int
) -> tuple[IntArray, IntArray, IntArray]:
    """Return three maps of quantized points: the minimum height, its point's index and the maximum height.

    The first two use only the first `surface_count` points and those below `max_surface_height`.
    An empty cell has EMPTY, a negative index and -EMPTY.
    """
    # Pack (height << 32) | point_index, so that a branchless min() also yields the argmin.
    empty_key = np.int64(EMPTY) << 32 | 0xFFFFFFFF
    min_keys = np.empty(MAP_SIZE**2, np.int64)
    max_heights = np.empty(MAP_SIZE**2, np.int16)
    for cell in range(MAP_SIZE**2):
        min_keys[cell], max_heights[cell] = empty_key, -EMPTY
    for i in range(len(cells)):
        key = np.int64(heights[i]) << 32 | i if (i < surface_count) | (heights[i] < max_surface_height) else empty_key
        min_keys[cells[i]] = min(min_keys[cells[i]], key)
        max_heights[cells[i]] = max(max_heights[cells[i]], heights[i])
    min_keys[0], max_heights[0] = empty_key, -EMPTY
    min_heights = np.empty(MAP_SIZE**2, np.int16)
    lowest_indices = np.empty(MAP_SIZE**2, np.int32)
    for cell in range(MAP_SIZE**2):
        min_heights[cell], lowest_indices[cell] = min_keys[cell] >> 32, min_keys[cell]
    return min_heights, lowest_indices, max_heights


def interpolate_along_rays(heights: IntArray, outward_rise: float) -> IntArray:
    """Fill empty cells by linear interpolation along rays from the origin; the lowest of several rays.

    Before a ray's first nonempty cell the height is constant. After its last one, it follows the ray's trend,
    if that is upward, plus `outward_rise` per cell.
    """
    return _interpolate_along_paths(heights, outward_rise, _trace_rays())


@cache
def _trace_rays() -> IntArray:
    """Return the (_RAY_COUNT, _RAY_LENGTH) cells of each ray: 4-connected, so that none crosses a line of returns."""
    azimuths = (np.arange(_RAY_COUNT)[:, None] + 0.5) * (2 * np.pi / _RAY_COUNT)
    x, y = np.cos(azimuths), np.sin(azimuths)
    steps = np.arange(_RAY_LENGTH)
    x_steps = np.rint(steps * abs(x) / (abs(x) + abs(y)))
    rows = MAP_SIZE // 2 + np.where(x > 0, x_steps, -1 - x_steps)
    columns = MAP_SIZE // 2 + np.where(y > 0, steps - x_steps, x_steps - steps - 1)
    cells: IntArray = (rows.clip(0, MAP_SIZE - 1) * MAP_SIZE + columns.clip(0, MAP_SIZE - 1)).astype(np.uint16)
    return cells


@jit_serial
def _interpolate_along_paths(heights: IntArray, outward_rise: float, paths: IntArray) -> IntArray:
    filled = heights.copy()
    for cells in paths:
        start = -1  # the index of the previous nonempty cell
        for stop in range(_RAY_LENGTH + 1):
            if stop < _RAY_LENGTH and heights[cells[stop]] == EMPTY:
                continue
            if stop > start + 1 and (start >= 0 or stop < _RAY_LENGTH):
                height = float(heights[cells[start if start >= 0 else stop]])
                if stop < _RAY_LENGTH:
                    rise = (heights[cells[stop]] - height) / (stop - start)
                else:
                    rise = (
                        max((height - filled[cells[max(start - _TREND_LENGTH, 0)]]) / _TREND_LENGTH, 0) + outward_rise
                    )
                for cell in cells[start + 1 : stop]:
                    height += rise
                    filled[cell] = min(filled[cell], np.int16(min(height, _MAX_HEIGHT)))
            start = stop
    return filled
