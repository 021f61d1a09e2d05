"""The network's input features for each voxel.

`shape` features omit intensity, range and point count, which all depend on the sensor. `raw` features are the
conventional mean position and intensity, and the baseline of the study.
"""

from typing import Literal

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.jit import get_chunk_bounds, get_thread_count, jit_tasks
from lidar_seg_ros.sparse.voxels import Voxels, voxelize

FeatureType = Literal["shape", "raw"]
FEATURE_COUNT = 8
# A curb is lower than a voxel and streets are not planar, so two features encode the height above the local floor:
# the minimum z in 3 x 3 cells of a 2-D grid, at a fine and a coarse scale.
FLOOR_CELL_SIZES_M = (0.4, 1.2)
FLOOR_HALF_HEIGHTS_M = (0.1, 0.5)  # the heights that map to 0, the middle of the feature range
FLOOR_RADIUS_M = 80.0  # more distant voxels are clamped to the grid's border cells
_MAX_FLOOR_WIDTH = 2 * int(FLOOR_RADIUS_M / min(FLOOR_CELL_SIZES_M)) + 3


def compute_shape_features(points: FloatArray, voxel_size: float) -> tuple[Voxels, FloatArray]:
    """Voxelize (N, 3) float32 leveled points. Returns the V voxels and (V, FEATURE_COUNT) float32 features."""
    voxels = voxelize(points, voxel_size)
    voxel_count = len(voxels.keys)
    chunk_count = get_thread_count()
    accumulators = np.empty((2, voxel_count, 3), np.float32)
    _accumulate_points(2, points, voxels.point_to_voxel, accumulators)
    statistics = np.empty((6, voxel_count), np.float32)  # mean x, y and z; z extent; fine and coarse local height
    _compute_centroids(chunk_count, chunk_count, accumulators.reshape(2, -1), statistics)
    floors = np.empty((2, _MAX_FLOOR_WIDTH**2), np.float32)
    _compute_local_heights(2, statistics, floors, np.empty((2, voxel_count), np.uint32))
    features = np.empty((voxel_count, FEATURE_COUNT), np.float32)
    _encode_features(chunk_count, chunk_count, statistics, np.float32(1 / voxel_size), features.reshape(-1))
    return voxels, features


def compute_raw_features(points: FloatArray, intensity: FloatArray, voxel_size: float) -> tuple[Voxels, FloatArray]:
    """Voxelize (N, 3) points in the sensor's frame. The features are 1, the mean x, y, z and intensity, and zeros."""
    voxels = voxelize(points, voxel_size)
    point_counts = np.bincount(voxels.point_to_voxel)
    features = np.zeros((len(voxels.keys), FEATURE_COUNT), np.float32)
    features[:, 0] = 1
    for column, values in enumerate((*points.T, intensity), 1):
        features[:, column] = np.bincount(voxels.point_to_voxel, values) / point_counts
    return voxels, features


@jit_tasks
def _compute_local_heights(scale: int, statistics: FloatArray, floors: FloatArray, all_window_starts: IntArray) -> None:
    """Write to `statistics[4 + scale]` each voxel's height above the lowest voxel in the surrounding 3 x 3 cells."""
    xs, ys, zs = statistics[0], statistics[1], statistics[2]
    heights = statistics[4 + scale]
    cell_size = FLOOR_CELL_SIZES_M[scale]
    radius_cells = np.float32(int(FLOOR_RADIUS_M / cell_size))
    inverse_cell_size = np.float32(1 / cell_size)
    grid_width = np.uint32(2 * radius_cells + 3)
    floor = floors[scale]
    for cell_index in range(grid_width * grid_width):
        floor[cell_index] = np.inf
    window_starts = all_window_starts[scale]
    for v in range(len(xs)):
        x = min(max(np.floor(xs[v] * inverse_cell_size), -radius_cells), radius_cells)
        y = min(max(np.floor(ys[v] * inverse_cell_size), -radius_cells), radius_cells)
        window_starts[v] = np.int32((x + radius_cells) * np.float32(grid_width) + y + radius_cells)
    window_centers = floor[grid_width + 1 :]
    for v in range(len(xs)):
        window_centers[window_starts[v]] = min(window_centers[window_starts[v]], zs[v])
    for v in range(len(xs)):
        min_z = zs[v]
        for row in range(3):
            cell = np.uint32(window_starts[v] + row * grid_width)
            min_z = min(min(min_z, floor[cell]), min(floor[np.uint32(cell + 1)], floor[np.uint32(cell + 2)]))
        heights[v] = zs[v] - min_z


@jit_tasks
def _accumulate_points(task: int, points: FloatArray, point_to_voxel: IntArray, all_accumulators: FloatArray) -> None:
    """Task 0 accumulates the sums of x and y and the point count, and task 1 the sum, minimum and maximum of z.

    The tasks split the accumulators, not the points, so the summation order is deterministic.
    """
    accumulators = all_accumulators[task]
    initial_minimum = np.inf if task else 0.0
    for v in range(len(accumulators)):
        accumulators[v, 0], accumulators[v, 1], accumulators[v, 2] = 0, initial_minimum, -initial_minimum
    if task == 0:
        for i in range(len(points)):
            voxel_index = point_to_voxel[i]
            accumulators[voxel_index, 0] += points[i, 0]
            accumulators[voxel_index, 1] += points[i, 1]
            accumulators[voxel_index, 2] += np.float32(1)
    else:
        for i in range(len(points)):
            voxel_index = point_to_voxel[i]
            z = points[i, 2]
            accumulators[voxel_index, 0] += z
            accumulators[voxel_index, 1] = min(accumulators[voxel_index, 1], z)
            accumulators[voxel_index, 2] = max(accumulators[voxel_index, 2], z)


@jit_tasks
def _compute_centroids(chunk: int, chunk_count: int, accumulators: FloatArray, statistics: FloatArray) -> None:
    """Write the mean x, y and z and the z extent to `statistics[:4]`, from the two flattened `accumulators`."""
    start, stop = get_chunk_bounds(statistics.shape[1], chunk, chunk_count)
    xy_accumulators = accumulators[0, 3 * start :]
    z_accumulators = accumulators[1, 3 * start :]
    xs, ys, zs = statistics[0, start:stop], statistics[1, start:stop], statistics[2, start:stop]
    z_extents = statistics[3, start:stop]
    for v in range(stop - start):
        point_count = xy_accumulators[3 * v + 2]
        xs[v] = xy_accumulators[3 * v] / point_count
        ys[v] = xy_accumulators[3 * v + 1] / point_count
        zs[v] = z_accumulators[3 * v] / point_count
        z_extents[v] = z_accumulators[3 * v + 2] - z_accumulators[3 * v + 1]


@jit_tasks
def _encode_features(
    chunk: int, chunk_count: int, statistics: FloatArray, inverse_voxel_size: np.float32, all_features: FloatArray
) -> None:
    """Map `statistics` to bounded values in the flattened `all_features`."""
    start, stop = get_chunk_bounds(statistics.shape[1], chunk, chunk_count)
    features = all_features[FEATURE_COUNT * start :]
    xs, ys, zs = statistics[0, start:stop], statistics[1, start:stop], statistics[2, start:stop]
    z_extents = statistics[3, start:stop]
    fine_heights, coarse_heights = statistics[4, start:stop], statistics[5, start:stop]
    half, two, three, four = np.float32(0.5), np.float32(2), np.float32(3), np.float32(4)
    fine_half_height, coarse_half_height = np.float32(FLOOR_HALF_HEIGHTS_M[0]), np.float32(FLOOR_HALF_HEIGHTS_M[1])
    for v in range(stop - start):
        x, y, z = xs[v] * inverse_voxel_size, ys[v] * inverse_voxel_size, zs[v] * inverse_voxel_size
        offset = FEATURE_COUNT * v
        features[offset] = 1
        features[offset + 1] = two * (x - np.floor(x + half))
        features[offset + 2] = two * (y - np.floor(y + half))
        features[offset + 3] = two * (z - np.floor(z + half))
        features[offset + 4] = three * zs[v] / (abs(zs[v]) + two)
        features[offset + 5] = two * np.sqrt(z_extents[v] * inverse_voxel_size)
        features[offset + 6] = four * fine_heights[v] / (fine_heights[v] + fine_half_height) - two
        features[offset + 7] = four * coarse_heights[v] / (coarse_heights[v] + coarse_half_height) - two
