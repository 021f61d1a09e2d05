"""Emulation of a sparser sensor on point clouds with all their fields."""

import numpy as np
from numpy.typing import ArrayLike

from lidar_seg_ros.common.arrays import BoolArray, PointCloud
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.point_cloud import find_ring_field, select_points
from lidar_seg_ros.preprocessing.filtered_scan import FilteredScan
from lidar_seg_ros.preprocessing.mounting import parse_up, parse_vector
from lidar_seg_ros.sensor.layouts import BeamLayout


class Subsampler:
    """Keeps the points on the rays of `layout`, and records which of its beams any scan has supplied."""

    def __init__(self, layout: BeamLayout) -> None:
        self.layout = layout
        self._supplied_mask = np.zeros(len(layout.elevations), np.bool_)

    def __call__(
        self, cloud: PointCloud, up: ArrayLike | None = None, origin: ArrayLike | None = None
    ) -> tuple[PointCloud, BoolArray]:
        """Return the kept points as an unorganized cloud, and their (cloud.size,) mask.

        A ring field is renumbered to the index of the layout's beam, in ascending elevation. `up` and `origin` are (3,)
        vectors in the cloud's frame, and are estimated if they are None.
        """
        unit_up = None if up is None else parse_up(up)
        scan = FilteredScan.from_cloud(cloud, None if origin is None else parse_vector("origin", origin, 3))
        kept_mask = np.zeros(cloud.size, np.bool_)
        if scan.is_empty:
            return select_points(cloud, kept_mask), kept_mask
        scan.fit_ground(unit_up)  # beam matching needs the up direction if the cloud is not upright
        match = scan.match_layout(self.layout)
        supplied_beams = np.flatnonzero(~np.isin(self.layout.elevations, match.missing))
        self._supplied_mask[supplied_beams] = True
        kept_mask[scan.valid_indices.take(match.kept)] = True
        kept_cloud = select_points(cloud, kept_mask)
        if ring_field := find_ring_field(kept_cloud):
            kept_cloud[ring_field] = supplied_beams.take(match.rows.take(match.kept))
        return kept_cloud, kept_mask

    def format_summary(self) -> str:
        """Describe how many of the layout's beams were supplied. Raises InputError if none was."""
        if not self._supplied_mask.any():
            raise InputError(f"no point of any scan lies on a beam of layout {self.layout.name}")
        return f"{self._supplied_mask.sum()} of the {len(self._supplied_mask)} beams of {self.layout.name}"
