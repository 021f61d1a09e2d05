"""Kernels that select points. Selection touches whole scans, so it dominates the cost of a real scene."""

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray
from lidar_seg_ros.common.jit import jit_serial


@jit_serial
def compute_sector_mask(points: FloatArray, center_x: float, center_y: float, min_cosine: float) -> BoolArray:
    """Return the (N,) mask of contiguous (N, 3) float32 points whose azimuth is near a unit vector's."""
    coordinates = points.reshape(-1)
    a, b, cosine = np.float32(center_x), np.float32(center_y), np.float32(min_cosine)
    mask = np.empty(len(points), np.bool_)
    for i in range(len(points)):
        x, y = coordinates[3 * i], coordinates[3 * i + 1]
        mask[i] = a * x + b * y >= cosine * np.sqrt(x * x + y * y)
    return mask


@jit_serial
def take_labeled_points(points: FloatArray, class_ids: IntArray, indices: IntArray) -> tuple[FloatArray, IntArray]:
    """Return `points[indices]` and `class_ids[indices]` for contiguous (N, 3) points. No bounds are checked."""
    coordinates = points.reshape(-1)
    selected_points = np.empty((len(indices), 3), points.dtype)
    selected_class_ids = np.empty(len(indices), class_ids.dtype)
    for i in range(len(indices)):
        index = np.uint64(indices[i])
        for axis in range(3):
            selected_points[i, axis] = coordinates[np.uint64(3) * index + np.uint64(axis)]
        selected_class_ids[i] = class_ids[index]
    return selected_points, selected_class_ids


@jit_serial
def find_points_by_elevation(points: FloatArray, up: FloatArray, origin: FloatArray, sine_mask: BoolArray) -> IntArray:
    """Return the indices of the contiguous (N, 3) float32 points whose elevation is in a set bin of `sine_mask`.

    The bins divide the sines from -1 to 1 evenly. `up` and `origin` are the sensor's (3,) float32 axis and position.
    """
    coordinates = points.reshape(-1)
    ux, uy, uz, ox, oy, oz = up[0], up[1], up[2], origin[0], origin[1], origin[2]
    half_count = np.float32(len(sine_mask) / 2)
    bins = np.empty(len(points), np.int32)
    for i in range(len(points)):
        x, y, z = coordinates[3 * i] - ox, coordinates[3 * i + 1] - oy, coordinates[3 * i + 2] - oz
        sine = (x * ux + y * uy + z * uz) / np.sqrt(x * x + y * y + z * z + np.float32(1e-6))
        bins[i] = np.int32(sine * half_count + half_count)
    indices = np.empty(len(points), np.int64)
    count = np.uint64(0)
    for i in range(len(points)):
        indices[count] = i
        count += np.uint64(sine_mask[min(np.uint64(bins[i]), np.uint64(len(sine_mask) - 1))])
    return indices[:count]
