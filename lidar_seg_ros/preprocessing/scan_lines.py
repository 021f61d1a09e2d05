"""The sensor's position and spin axis, recovered from points that are consecutive on a scan line.

Three such points are on evenly spaced, almost identical rays. Their second difference, which is caused by range noise
or by a depth discontinuity, is therefore directed along the ray, in any frame and for any continuous scan pattern.
For a spinning sensor, they also have the same elevation.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.jit import jit_serial

_BLOCK_COUNT = 16  # runs of consecutive points that are sampled
_BLOCK_SIZE = 384
_MAX_LAG = 128  # in firing order, the next point of a scan line follows one point of each other beam
_RING_TABLE_SIZE = 1024
_MAX_LINK_M = 0.5  # between the points of a scan line on one surface
_MIN_DIFFERENCE_M = 0.025  # a smaller second difference is dominated by rounding
_MIN_DIFFERENCE_RATIO = 0.3  # to the step; a smaller one can be the curvature of the scan line
_MAX_RAY_COUNT = 1024
_MAX_STEP_SINE = 0.06  # between consecutive rays of a sensor
_INLIER_SINE = 0.06  # between a recovered ray and the direction to the sensor
_MIN_INLIER_COUNT = 24
_MIN_INLIER_FRACTION = 0.12
_COPLANAR_SINE = 0.008
_SEARCH_CAUCHY_SCALES = np.geomspace(1, 0.03, 12)  # sines, like _INLIER_SINE
_REFINEMENT_CAUCHY_SCALES = (0.05, 0.03, 0.03)
_MIN_CONE_FRACTION = 0.2  # of the pairs of points
_AXIS_TRIAL_COUNT = 48
_AXIS_CAUCHY_SCALES = (0.05, 0.03, 0.02, 0.01, 0.005)  # sines of the angle between a scan line and its cone


class Intersection(NamedTuple):
    inlier_fraction: float  # of the rays
    position: FloatArray  # (3,) float64


def iter_scan_lines(points: FloatArray, ring: IntArray | None) -> Iterator["ScanLines"]:
    """Yield the possible scan lines of a sample of (N, 3) or (N, 4) `points`, in ascending order of cost.

    The points may include invalid returns.
    """
    block_count = min(max(len(points) // _BLOCK_SIZE, 1), _BLOCK_COUNT)
    stride = len(points) // block_count
    indices = (np.arange(block_count)[:, None] * stride + np.arange(min(stride, _BLOCK_SIZE))).reshape(-1)
    with np.errstate(invalid="ignore", over="ignore"):
        sample = points.take(indices, axis=0).astype(np.float64, "C", copy=False)
        sample_ring = None if ring is None else ring.take(indices).astype(np.int64)
    yield ScanLines(sample, _link_by_ring(np.zeros(len(sample), np.int64) if sample_ring is None else sample_ring))
    yield ScanLines(sample, _link_by_distance(sample))


class ScanLines:
    """(S, 3) or (S, 4) float64 `points`, and the (S,) index of each one's predecessor on its scan line, or -1."""

    def __init__(self, points: FloatArray, predecessors: IntArray) -> None:
        self._points = points
        self._predecessors = predecessors
        self._rays = _find_rays(points, predecessors)

    def find_intersection(self, initial: FloatArray | None = None) -> Intersection | None:
        """Return the point at which the rays meet, or None if they do not.

        With a (3,) `initial` position, only its surroundings are searched, which is faster.
        """
        rays = np.ascontiguousarray(self._rays[:: len(self._rays) // _MAX_RAY_COUNT + 1])
        if len(rays) < _MIN_INLIER_COUNT:
            return None
        origin: FloatArray = np.median(rays[:, :3], axis=0) if initial is None else initial
        for scale in (*(_SEARCH_CAUCHY_SCALES if initial is None else ()), *_REFINEMENT_CAUCHY_SCALES):
            origin = origin + np.linalg.solve(*_build_normal_equations(rays, origin, scale))
        directions = _select_inlier_directions(rays, origin)
        if len(directions) < max(_MIN_INLIER_COUNT, _MIN_INLIER_FRACTION * len(rays)):
            return None
        # Coplanar lines lie in a surface. Those on the ground meet too, but below the sensor.
        normal = np.linalg.eigh(directions.T @ directions)[1][:, 0]
        is_coplanar = np.count_nonzero(abs(directions @ normal) < _COPLANAR_SINE) > len(directions) / 2
        return None if is_coplanar else Intersection(len(directions) / len(rays), origin)

    def find_spin_axis(self, origin: FloatArray, up: FloatArray) -> FloatArray | None:
        """Return the (3,) unit vector, on the side of `up`, about which the scan lines have constant elevations."""
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            rays = self._points[:, :3] - origin
            rays /= np.linalg.norm(rays, axis=1, keepdims=True)
            tangents = rays - rays[self._predecessors]
            tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
        tangents = tangents[(self._predecessors >= 0) & np.isfinite(tangents[:, 0])]
        # Two tangents of the same cone family span the plane that is perpendicular to the axis.
        first, second = np.random.default_rng(0).integers(max(len(tangents), 1), size=(2, _AXIS_TRIAL_COUNT))
        if len(tangents) < _MIN_INLIER_COUNT:
            return None
        axes = np.cross(tangents[first], tangents[second])
        axes = np.vstack([up, axes[np.linalg.norm(axes, axis=1) > 0.1]])
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        axis: FloatArray = axes[(abs(axes @ tangents[::4].T) < _AXIS_CAUCHY_SCALES[0]).sum(axis=1).argmax()]
        for scale in _AXIS_CAUCHY_SCALES:
            weights = 1 / (1 + (tangents @ axis / scale) ** 2) ** 2
            axis = np.linalg.eigh(tangents.T * weights @ tangents)[1][:, 0]
        if np.mean(abs(tangents @ axis) < _AXIS_CAUCHY_SCALES[0]) < _MIN_CONE_FRACTION:
            return None
        return axis if axis @ up >= 0 else -axis


@jit_serial
def _link_by_ring(ring: IntArray) -> IntArray:
    """Return for each point the index of the preceding one of its ring and block, or -1."""
    predecessors = np.empty(len(ring), np.int64)
    last_indices = np.full(_RING_TABLE_SIZE, -1)
    for i in range(len(ring)):
        slot = ring[i] & (_RING_TABLE_SIZE - 1)
        predecessors[i] = last_indices[slot] if last_indices[slot] >= i - i % _BLOCK_SIZE else -1
        last_indices[slot] = i
    return predecessors


@jit_serial
def _link_by_distance(points: FloatArray) -> IntArray:
    """Return for each point the index of the nearest of the preceding `_MAX_LAG` points of its block, or -1.

    A point behind a discontinuity has no near one. It gets the lag of the points around it, if they agree.
    """
    predecessors = np.full(len(points), -1)
    block = np.empty((3, _BLOCK_SIZE), np.float32)
    xs, ys, zs = block[0], block[1], block[2]
    keys = np.empty(_MAX_LAG, np.int32)
    squared_gaps = keys.view(np.float32)
    max_key = np.float32(_MAX_LINK_M**2).view(np.int32)
    reference = -1  # a finite point of the block, which keeps float32 offsets precise
    last_index = last_lag = 0
    for i in range(len(points)):
        position = i % _BLOCK_SIZE
        if reference < i - position or not 0 < abs(points[reference, 0]) < np.inf:
            reference = i
        x = xs[position] = np.float32(points[i, 0] - points[reference, 0])
        y = ys[position] = np.float32(points[i, 1] - points[reference, 1])
        z = zs[position] = np.float32(points[i, 2] - points[reference, 2])
        if position < _MAX_LAG:
            last_lag = 0
            continue
        for k in range(_MAX_LAG):
            other = np.uint64(position - _MAX_LAG + k)
            dx, dy, dz = xs[other] - x, ys[other] - y, zs[other] - z
            squared_gaps[k] = dx * dx + dy * dy + dz * dz
        # Positive floats are ordered like their bits. With the index in the low byte, min() vectorizes an argmin.
        min_key = max_key
        for k in range(_MAX_LAG):
            min_key = min(min_key, np.int32(keys[k] & ~0xFF | k) if keys[k] > 0 else max_key)
        if min_key < max_key:
            predecessors[i] = i - _MAX_LAG + (min_key & 0xFF)
            if i - predecessors[i] == last_lag:
                for j in range(last_index + 1, i):
                    predecessors[j] = j - last_lag
            last_index, last_lag = i, i - predecessors[i]
    return predecessors


@jit_serial
def _find_rays(points: FloatArray, predecessors: IntArray) -> FloatArray:
    """Return (R, 7) estimated rays: a point, the unit direction of its second difference, and its shorter step."""
    rays = np.empty((len(points), 7))
    ray_count = 0
    for i in range(len(points)):
        j = predecessors[i]
        k = predecessors[max(j, 0)]
        # Drivers fill missing returns with zeros, also after a transform.
        if j < 0 or k < 0 or points[i, 0] == 0 or points[j, 0] == 0 or points[k, 0] == 0:
            continue
        squared_difference = squared_step = squared_previous_step = 0.0
        for axis in range(3):
            step, previous_step = points[i, axis] - points[j, axis], points[j, axis] - points[k, axis]
            rays[ray_count, axis], rays[ray_count, 3 + axis] = points[j, axis], step - previous_step
            squared_difference += (step - previous_step) ** 2
            squared_step += step**2
            squared_previous_step += previous_step**2
        squared_step = min(squared_step, squared_previous_step)
        if max(_MIN_DIFFERENCE_M**2, _MIN_DIFFERENCE_RATIO**2 * squared_step) < squared_difference < 1e12:
            scale = 1 / np.sqrt(squared_difference)
            for axis in range(3, 6):
                rays[ray_count, axis] *= scale
            rays[ray_count, 6] = np.sqrt(squared_step)
            ray_count += 1
    return rays[:ray_count]


@jit_serial
def _compute_ray_offset(rays: FloatArray, i: int, origin: FloatArray) -> tuple[float, float, float, float]:
    """Return the shortest vector from `origin` to the line of ray `i`, and the squared range of the ray's point."""
    x, y, z = rays[i, 0] - origin[0], rays[i, 1] - origin[1], rays[i, 2] - origin[2]
    along = x * rays[i, 3] + y * rays[i, 4] + z * rays[i, 5]
    return x - along * rays[i, 3], y - along * rays[i, 4], z - along * rays[i, 5], x * x + y * y + z * z


@jit_serial
def _select_inlier_directions(rays: FloatArray, origin: FloatArray) -> FloatArray:
    """Return the (I, 3) directions of the `rays` that pass `origin` and have a small angular step."""
    directions = np.empty((len(rays), 3))
    count = 0
    for i in range(len(rays)):
        x, y, z, squared_range = _compute_ray_offset(rays, i, origin)
        directions[count, 0], directions[count, 1], directions[count, 2] = rays[i, 3], rays[i, 4], rays[i, 5]
        is_continuous = rays[i, 6] ** 2 < _MAX_STEP_SINE**2 * squared_range
        count += is_continuous and x * x + y * y + z * z < _INLIER_SINE**2 * squared_range
    return directions[:count]


@jit_serial
def _build_normal_equations(rays: FloatArray, origin: FloatArray, scale: float) -> tuple[FloatArray, FloatArray]:
    """Return the (3, 3) and (3,) sides of the robust least-squares step from `origin` to the rays' intersection."""
    matrix = np.zeros((3, 3))
    vector = np.zeros(3)
    for i in range(len(rays)):
        x, y, z, squared_range = _compute_ray_offset(rays, i, origin)
        squared_range += 4  # limits the weight of the nearest points
        weight = 1 / (squared_range * (1 + (x * x + y * y + z * z) / (scale**2 * squared_range)) ** 2)
        for row, offset in enumerate((x, y, z)):
            vector[row] += weight * offset
            matrix[row, row] += weight * 1.0001  # the excess keeps the matrix regular for parallel rays
            for column in range(3):
                matrix[row, column] -= weight * rays[i, 3 + row] * rays[i, 3 + column]
    return matrix, vector
