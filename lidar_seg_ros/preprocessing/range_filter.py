"""The range filter, which selects the valid returns of a cloud."""

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.jit import compact_chunks, get_chunk_bounds, get_thread_count, jit_tasks

_MAX_RANGE_M = 1000.0


def filter_valid_points(
    points: FloatArray, min_range: float, origin: FloatArray | None = None, ego_box: FloatArray | None = None
) -> tuple[IntArray, FloatArray]:
    """Return the (V,) indices of the valid returns of (N, 3) or (N, 4) `points`, and their (V, 3) float32 offsets.

    A valid return is finite, nonzero, outside the (6,) `ego_box`, and has `min_range` < range <= 1000 m. Offsets and
    ranges count from the (3,) `origin`. Raises InputError if more points are beyond the maximum range than are valid.
    """
    is_precise = points.dtype != np.float32 and origin is not None and origin.any()
    with np.errstate(over="ignore"):
        # Other array flags would trigger a recompilation.
        points = np.require(points, np.float64 if is_precise else np.float32, ["C", "A", "W"])
    indices = np.empty(len(points), np.int64)
    positions = np.empty((len(points), 3), np.float32)
    counts = np.empty((2, get_thread_count()), np.int64)
    needs_offsets = ego_box is not None or (origin is not None and bool(origin.any()))
    frame = (np.zeros(3) if origin is None else origin, np.full(6, np.nan) if ego_box is None else ego_box)
    _filter_by_range(
        counts.shape[1], points, *frame, needs_offsets, np.float32(min_range**2), indices, positions, counts
    )
    valid_count = compact_chunks(indices, counts[0])
    compact_chunks(positions, counts[0])
    indices, positions, far_count = indices[:valid_count], positions[:valid_count], counts[1].sum()
    if far_count > len(indices):
        raise InputError(
            f"{far_count} of {len(points)} points are over {_MAX_RANGE_M:.0f} m from the origin: "
            "expected coordinates in meters, and the origin at the sensor"
        )
    return indices, positions


@jit_tasks
def _filter_by_range(
    chunk: int,
    points: FloatArray,
    origin: FloatArray,
    ego_box: FloatArray,
    needs_offsets: bool,
    min_squared_range: np.float32,
    indices: IntArray,
    positions: FloatArray,
    counts: IntArray,
) -> None:
    """Write the chunk's valid points to its first rows of `indices` and `positions`.

    `counts[:, chunk]` receives their number, and that of the finite points beyond the maximum range.
    An `ego_box` of NaN contains no point.
    """
    max_squared_range = np.float32(_MAX_RANGE_M**2)
    origin_x, origin_y, origin_z = origin[0], origin[1], origin[2]
    min_x, min_y, min_z, max_x, max_y, max_z = ego_box[0], ego_box[1], ego_box[2], ego_box[3], ego_box[4], ego_box[5]
    start, stop = get_chunk_bounds(len(points), chunk, counts.shape[1])
    offset = np.uint64(start)
    far_count = 0
    for i in range(np.uint64(start), np.uint64(stop)):
        px, py, pz = points[i, 0], points[i, 1], points[i, 2]
        x, y, z = np.float32(px), np.float32(py), np.float32(pz)
        if needs_offsets:
            x, y, z = np.float32(px - origin_x), np.float32(py - origin_y), np.float32(pz - origin_z)
            is_inside = (min_x <= px) & (px <= max_x) & (min_y <= py) & (py <= max_y) & (min_z <= pz) & (pz <= max_z)
            x = np.float32(np.nan) if is_inside | ((px == 0) & (py == 0) & (pz == 0)) else x
        squared_range = x * x + y * y + z * z
        indices[offset] = i
        positions[offset, 0], positions[offset, 1], positions[offset, 2] = x, y, z
        offset += np.uint64((squared_range > min_squared_range) & (squared_range <= max_squared_range))
        far_count += int((squared_range > max_squared_range) & (squared_range < np.float32(np.inf)))
    counts[0, chunk] = np.int64(offset) - start
    counts[1, chunk] = far_count
