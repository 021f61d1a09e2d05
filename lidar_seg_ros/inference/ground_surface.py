"""The geometric ground test: a top-hat filter and a slope limit on a height map of the ground candidates."""

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray
from lidar_seg_ros.common.jit import jit_serial, take_rows
from lidar_seg_ros.inference.height_map import (
    BORDER_SIZE,
    EMPTY,
    HEIGHT_UNIT_M,
    MAP_RADIUS,
    MAP_SIZE,
    dilate_map,
    erode_map,
    fill_empty_cells,
    interpolate_along_rays,
    quantize_points,
    rasterize_points,
)

# (cell size in meters, radius of the opening in cells). A point is tested on the finest height map that covers it.
_LEVELS = ((0.25, 3), (1.0, 1), (10.0, 1))
_MAX_DISTANCE = MAP_RADIUS - 3  # cells; the points beyond only supply neighbors
_LEVEL_OVERLAP = 16  # cells of the finer level, which supply neighbors to the coarser one
_MAX_SLOPE = 0.4  # 22 degrees
_EXTRAPOLATION_SLOPE = 0.025  # of the unobserved ground beyond the last return
_CURB_ALLOWANCE_M = 0.15  # by which a step up to an extended surface may exceed the step height
_MIN_LOWER_CELL_COUNT = 3  # fewer may be reflections below the ground
_MAX_PIT_FRACTION = 0.3  # of the nonempty cells around it
# Hysteresis, in step heights: next to a point above the high threshold, the low threshold applies.
_HIGH_THRESHOLD = 1.2
_LOW_THRESHOLD = 0.7
# Beside a gap between beams, a single beam hits an object below its top. On flat ground a lower threshold applies.
_SPARSE_THRESHOLD = 0.8
_MAX_FLAT_RISE = 3  # map units per cell


def compute_ground_mask(candidates: FloatArray, other_points: FloatArray, step_height: float) -> BoolArray:
    """Return the (N + M,) mask of the points that are at most `step_height` meters above traversable ground.

    Both arrays are float32 and leveled: the sensor is above the origin and the ground plane is z = 0.

    Args:
        candidates: (N, 3) points with a ground label, which define the surface.
        other_points: (M, 3) unlabeled points, which define it only if they are at most a curb above the plane.
    """
    return _classify_points(np.concatenate([candidates, other_points]), len(candidates), step_height, 0)


def _classify_points(points: FloatArray, candidate_count: int, step_height: float, level: int) -> BoolArray:
    """Return the ground mask of `points`, using the height map of `level` and, for distant points, coarser ones."""
    cells, heights, distances = quantize_points(points, _LEVELS[level][0])
    maps = rasterize_points(cells, heights, candidate_count, _get_max_step(step_height))
    limits = _compute_height_limits(points, *maps, level, step_height)
    limits[0] = -EMPTY
    ground_mask: BoolArray = heights < take_rows(limits, cells)
    if level + 1 < len(_LEVELS) and distances.max(initial=0) >= _MAX_DISTANCE:
        indices = np.flatnonzero(distances >= _MAX_DISTANCE - _LEVEL_OVERLAP)
        outer_candidate_count = int(np.searchsorted(indices, candidate_count))
        outer_mask = _classify_points(take_rows(points, indices), outer_candidate_count, step_height, level + 1)
        is_distant = distances[indices] >= _MAX_DISTANCE
        ground_mask[indices[is_distant]] = outer_mask[is_distant]
    return ground_mask


def _get_max_step(step_height: float) -> int:
    """Return the height of the highest curb, in map units."""
    return round((step_height + _CURB_ALLOWANCE_M) / HEIGHT_UNIT_M)


def _compute_height_limits(
    points: FloatArray,
    min_heights: IntArray,
    lowest_indices: IntArray,
    max_heights: IntArray,
    level: int,
    step_height: float,
) -> IntArray:
    """Return the map of the height below which a point is ground, given the maps of `rasterize_points`."""
    cell_size, opening_radius = _LEVELS[level]
    max_step = _get_max_step(step_height)
    step = step_height / HEIGHT_UNIT_M
    # Only a cell below the ground plane can be a pit, so that the ground beside a wide object is never one.
    is_low = (min_heights < -round(step)) & (min_heights + round(step) < dilate_map(max_heights, 2))
    _remove_pits(min_heights, lowest_indices, np.flatnonzero(is_low), round(step))

    # Without interpolation, the opening's window would fit on an object together with the unobserved area around it.
    if level == 0:
        filled = interpolate_along_rays(min_heights, _EXTRAPOLATION_SLOPE * cell_size / HEIGHT_UNIT_M)
        filled = fill_empty_cells(filled, 1)
    else:
        filled = fill_empty_cells(min_heights, 2 * opening_radius + 1)

    # The closing removes grooves, as at the seam of a sweep. The opening removes objects, but not slopes or steps.
    surface = dilate_map(erode_map(dilate_map(filled, 1), 1 + opening_radius), opening_radius)
    surface *= surface != EMPTY  # far from every candidate, the surface is the ground plane
    # A cell on a curb contains both levels, and gets the upper one.
    rise = dilate_map(surface, 1) - surface
    surface += rise * (rise <= max_step)
    is_object = max_heights > surface + round(_HIGH_THRESHOLD * step)
    is_sparse = (dilate_map(erode_map(min_heights, 1), 2) == EMPTY) & (rise <= _MAX_FLAT_RISE)
    object_reduction = dilate_map(is_object * np.int16(round((1 - _LOW_THRESHOLD) * step)), 1)
    sparse_reduction = is_sparse * np.int16(round((1 - _SPARSE_THRESHOLD) * step))
    limits: IntArray = surface + round(step) - np.maximum(object_reduction, sparse_reduction)

    is_raised = (min_heights != EMPTY) & (min_heights - max_step > erode_map(min_heights, BORDER_SIZE))
    _reject_steep_cells(limits, np.flatnonzero(is_raised), min_heights, lowest_indices, points, max_step)
    return limits


@jit_serial
def _remove_pits(heights: IntArray, lowest_indices: IntArray, cells: IntArray, depth: int) -> None:
    """Empty those `cells` that are over `depth` below most of their neighbors, as reflections are."""
    is_pit = np.empty(len(cells), np.bool_)
    for i, cell in enumerate(cells):
        max_level_height = heights[cell] + depth
        level_count = nonempty_count = 0
        for row in range(-BORDER_SIZE, BORDER_SIZE + 1):
            start = cell + row * MAP_SIZE - BORDER_SIZE
            for column in range(2 * BORDER_SIZE + 1):
                height = heights[np.uint32(start + column)]
                level_count += height <= max_level_height
                nonempty_count += height != EMPTY
        is_pit[i] = level_count < _MAX_PIT_FRACTION * nonempty_count
    for i, cell in enumerate(cells):
        if is_pit[i]:
            heights[cell], lowest_indices[cell] = EMPTY, -1


@jit_serial
def _reject_steep_cells(
    limits: IntArray, cells: IntArray, heights: IntArray, lowest_indices: IntArray, points: FloatArray, max_step: int
) -> None:
    """Set `limits` to the minimum for the `cells` that rise over neighbors by more than `max_step` and _MAX_SLOPE."""
    for cell in cells:
        i = lowest_indices[cell]
        max_lower_height = heights[cell] - max_step
        lower_cell_count = 0
        for row in range(-BORDER_SIZE, BORDER_SIZE + 1):
            for column in range(-BORDER_SIZE, BORDER_SIZE + 1):
                neighbor = np.uint32(cell + row * MAP_SIZE + column)
                if heights[neighbor] < max_lower_height:
                    j = lowest_indices[neighbor]
                    rise = points[i, 2] - points[j, 2]
                    squared_run = (points[i, 0] - points[j, 0]) ** 2 + (points[i, 1] - points[j, 1]) ** 2
                    lower_cell_count += rise * rise > _MAX_SLOPE**2 * squared_run
            if lower_cell_count >= _MIN_LOWER_CELL_COUNT:
                limits[cell] = -EMPTY
                break
