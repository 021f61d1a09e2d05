"""The obstacle mask: a return is removed as ground only if its label and the geometry agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray, UInt8Array
from lidar_seg_ros.common.jit import take_rows
from lidar_seg_ros.inference.class_roles import build_custom_class_mask, build_ground_class_mask
from lidar_seg_ros.inference.ground_surface import compute_ground_mask
from lidar_seg_ros.model.classes import PointClass
from lidar_seg_ros.preprocessing.preprocessor import PreprocessedScan

DEFAULT_STEP_HEIGHT_M = 0.09
MAX_STEP_HEIGHT_M = 1.0
_MAX_GROUND_CLASS_HEIGHT_M = 0.5  # median, above the ground plane
_MIN_SENSOR_HEIGHT_M = 0.1
_MIN_GROUND_FRACTION = 0.1  # of the labeled points
_MIN_RETURN_RANGE_M = 0.005  # a driver's (0, 0, 0) for a missing return stays at the sensor when it is transformed


@dataclass(frozen=True)
class ObstacleFilter:
    """Selects obstacles among the N points of one scan, of which U are unlabeled. All work is deferred until then."""

    classes: Sequence[PointClass]
    step_height: float  # meters
    ego_box: FloatArray | None  # (6,) in the input's frame
    scan: PreprocessedScan | None  # None without valid returns
    labels: UInt8Array  # (N,) from this scan alone
    unlabeled_indices: IntArray  # (U,)
    unlabeled_points: FloatArray  # (U, 3) in the input's frame

    @cached_property
    def return_mask(self) -> BoolArray:
        """(N,): all points except missing returns and those inside `ego_box`."""
        points = self.unlabeled_points
        x, y, z = points.T
        is_return = np.isfinite(x) & np.isfinite(y) & np.isfinite(z) & ((x != 0) | (y != 0) | (z != 0))
        indices = np.flatnonzero(is_return)  # few, unlike the missing returns of an organized cloud
        if self.scan is not None:
            is_return[indices] = abs(points[indices] - self.scan.ground.origin).max(axis=1) > _MIN_RETURN_RANGE_M
        if (box := self.ego_box) is not None:
            is_return[indices] &= ((points[indices] < box[:3]) | (points[indices] > box[3:])).any(axis=1)
        return_mask = np.ones(len(self.labels), np.bool_)
        return_mask[self.unlabeled_indices] = is_return
        return return_mask

    def select_obstacles(self, labels: UInt8Array, filter_mask: BoolArray) -> BoolArray:
        """Return the (N,) mask of the returns that remain without the classes of the (class count,) `filter_mask`.

        A point of a ground class is removed only if it is on the ground surface and its label in this scan alone is a
        ground class too; `labels` may be fused over time. Unlabeled ground is removed along with any ground class.
        """
        ground_class_mask = build_ground_class_mask(self.classes)
        custom_ground_labels = [
            label
            for label in np.flatnonzero(filter_mask & ~ground_class_mask & build_custom_class_mask(self.classes))
            if self._is_near_ground_plane(int(label))
        ]
        ground_class_mask[custom_ground_labels] = True
        geometric_class_mask = filter_mask & ground_class_mask
        obstacle_mask = self.return_mask.copy()
        if (filter_mask & ~ground_class_mask).any():
            obstacle_mask &= take_rows(~filter_mask | ground_class_mask, labels)
        if geometric_class_mask.any():
            geometric_class_mask[0] = True
            ground_mask = self._find_ground(ground_class_mask) if custom_ground_labels else self._ground_mask
            obstacle_mask &= ~(ground_mask & take_rows(geometric_class_mask, labels))
        return obstacle_mask

    @cached_property
    def _ground_mask(self) -> BoolArray:
        return self._find_ground(build_ground_class_mask(self.classes))

    def _is_near_ground_plane(self, label: int) -> bool:
        """Return whether a custom class may be a kind of ground, such as "floor", and so needs the geometric test."""
        if self.scan is None:
            return False
        points = self.scan.points[self.labels.take(self.scan.valid_indices) == label]
        heights = self.scan.ground.level_points(points)[:, 2]
        return bool(2 * np.count_nonzero(heights < _MAX_GROUND_CLASS_HEIGHT_M) > len(heights))

    def _find_ground(self, ground_class_mask: BoolArray) -> BoolArray:
        """Return the (N,) mask of the points on the ground surface that have a ground class or no label."""
        ground_mask = take_rows(ground_class_mask, self.labels)
        if (scan := self.scan) is None:
            return ground_mask
        candidate_indices = np.flatnonzero(take_rows(ground_mask, scan.valid_indices))
        candidates = scan.ground.level_points(scan.points.take(candidate_indices, axis=0))
        # Unlabeled returns rely on the plane. One through the sensor is ground in a vehicle's frame, but may also be
        # the sensor's horizontal beams on clutter, so there the labels must confirm it.
        is_plane_reliable = scan.ground.is_measured and (
            scan.ground.height > _MIN_SENSOR_HEIGHT_M or len(candidates) >= _MIN_GROUND_FRACTION * len(scan.points)
        )
        is_tested = self.return_mask[self.unlabeled_indices] & is_plane_reliable
        with np.errstate(over="ignore"):
            unlabeled_returns = scan.ground.level_input_points(self.unlabeled_points[is_tested])
        is_ground = compute_ground_mask(candidates, unlabeled_returns, self.step_height)
        ground_mask[scan.valid_indices[candidate_indices[~is_ground[: len(candidates)]]]] = False
        ground_mask[self.unlabeled_indices[is_tested]] = is_ground[len(candidates) :]
        return ground_mask
