"""Flicker: how often a surface changes its label between consecutive scans."""

import numpy as np
from numpy.typing import ArrayLike

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray
from lidar_seg_ros.temporal.poses import apply_pose, parse_pose

_MAX_DISTANCE_M = 0.1


class FlickerMetric:
    """Compares each point's label with that of the nearest point within 10 cm in the previous, pose-aligned scan."""

    def __init__(self) -> None:
        self.pair_count = 0
        self.changed_count = 0
        self._previous: tuple[FloatArray, IntArray] | None = None

    @property
    def percent(self) -> float | None:
        """The percentage of paired points whose label changed; None without any pair."""
        return 100 * self.changed_count / self.pair_count if self.pair_count else None

    def start_sequence(self) -> None:
        """Do not compare the next scan with the previous one. The counts are kept."""
        self._previous = None

    def add_scan(
        self, points: FloatArray, labels: IntArray, pose: ArrayLike | None, static_mask: BoolArray | None = None
    ) -> None:
        """Add the next scan of a sequence.

        Args:
            points: (N, 3), in meters.
            labels: (N,); points with label 0 are skipped.
            pose: (4, 4), from the scan's frame to a fixed frame. A scan without one is compared with no other.
            static_mask: (N,); False for the points of moving objects, which are skipped.
        """
        import small_gicp

        selected_mask = (labels > 0) & np.isfinite(points).all(axis=1)
        if static_mask is not None:
            selected_mask &= static_mask
        if pose is None or not selected_mask.any():
            self.start_sequence()
            return
        positions = apply_pose(parse_pose(pose), points[selected_mask])
        labels = labels[selected_mask]
        if self._previous is not None:
            previous_positions, previous_labels = self._previous
            tree = small_gicp.KdTree(previous_positions)
            indices, squared_distances = map(np.asarray, tree.batch_nearest_neighbor_search(positions))
            paired_mask = squared_distances <= _MAX_DISTANCE_M**2
            self.pair_count += int(paired_mask.sum())
            self.changed_count += int((previous_labels[indices[paired_mask]] != labels[paired_mask]).sum())
        self._previous = positions, labels
