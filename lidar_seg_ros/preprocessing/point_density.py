"""The approximate sensor position of an unordered cloud, from the growth of the point spacing with the range."""

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.jit import jit_serial

_QUERY_COUNT = 512
_NEIGHBOR_RANK = 3  # the distance to the third neighbor is less noisy than that to the first
_SEARCH_STEP_COUNT = 16


class PointDensity:
    """The local spacing of (S, 3) float32 `sample` points in random order, S > 3, centered on their median."""

    def __init__(self, sample: FloatArray) -> None:
        self._queries = sample[:_QUERY_COUNT].astype(np.float64)
        spacings = _measure_spacings(np.ascontiguousarray(sample.T), len(self._queries))
        self.radius = float(np.median(np.linalg.norm(self._queries, axis=1)))
        log_spacings = np.log(spacings + 0.005 * self.radius + 1e-6)
        self._scores = (log_spacings - log_spacings.mean()) / (log_spacings.std() + 1e-6)

    def compute_correlations(self, origins: FloatArray) -> FloatArray:
        """Return the (T,) correlations of the log spacing with the log range from each of the (T, 3) `origins`."""
        squared_ranges = (self._queries**2).sum(axis=1) - 2 * origins @ self._queries.T
        log_ranges = np.log(squared_ranges + (origins**2).sum(axis=1)[:, None] + (0.1 * self.radius) ** 2 + 1e-3)
        correlations: FloatArray = log_ranges @ self._scores / (len(self._scores) * (log_ranges.std(axis=1) + 1e-9))
        return correlations

    def estimate_origin(self) -> FloatArray:
        """Return the (3,) position with the highest correlation, by compass search from the densest region."""
        origin: FloatArray = np.median(self._queries[self._scores <= np.percentile(self._scores, 25)], axis=0)
        directions = np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])
        step = 0.25 * self.radius
        for _ in range(_SEARCH_STEP_COUNT):
            candidates = origin + step * directions
            best = self.compute_correlations(candidates).argmax()
            origin = candidates[best]
            step *= 0.5 if best == 0 else 0.9
        return origin


@jit_serial
def _measure_spacings(coordinates: FloatArray, query_count: int) -> FloatArray:
    """Return the distance from each of the first `query_count` of (3, S) points to its neighbor of `_NEIGHBOR_RANK`."""
    xs, ys, zs = coordinates[0], coordinates[1], coordinates[2]
    spacings = np.empty(query_count)
    squared_distances = np.empty(len(xs), np.float32)
    keys = squared_distances.view(np.int32)  # ordered like the floats, and their minimum vectorizes
    for query in range(query_count):
        x, y, z = xs[query], ys[query], zs[query]
        for i in range(len(xs)):
            squared_distances[i] = (xs[i] - x) * (xs[i] - x) + (ys[i] - y) * (ys[i] - y) + (zs[i] - z) * (zs[i] - z)
        last_key = np.int32(0)
        for _ in range(_NEIGHBOR_RANK):
            min_key = np.int32(0x7E000000)
            for i in range(len(keys)):
                min_key = min(min_key, keys[i] if keys[i] > last_key else np.int32(0x7E000000))
            last_key = min_key
        spacings[query] = np.sqrt(np.int32(last_key).view(np.float32))
    return spacings
