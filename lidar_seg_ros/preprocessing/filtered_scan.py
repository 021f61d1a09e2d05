"""The valid returns of a cloud, relative to its sensor, and the stages that operate on them."""

from dataclasses import replace

from lidar_seg_ros.common.arrays import FloatArray, IntArray, PointCloud
from lidar_seg_ros.common.geometry import is_upright, make_leveling_rotation, rotate_points, subtract_origin
from lidar_seg_ros.io.point_cloud import get_precise_positions, get_rings
from lidar_seg_ros.preprocessing.beam_matching import BeamMatch, decimate_layout, match_beams
from lidar_seg_ros.preprocessing.ground import TYPICAL_HEIGHT_M, Z_AXIS, GroundPlane, fit_ground_plane
from lidar_seg_ros.preprocessing.mounting import list_mounting_warnings
from lidar_seg_ros.preprocessing.orientation import Orientation, estimate_orientation
from lidar_seg_ros.preprocessing.origin import OriginEstimate, estimate_origin
from lidar_seg_ros.preprocessing.range_filter import filter_valid_points
from lidar_seg_ros.preprocessing.scan_lines import iter_scan_lines
from lidar_seg_ros.sensor.beams import Beams, find_beams
from lidar_seg_ros.sensor.layouts import BeamLayout

_DEFAULT_MIN_RANGE_M = 1.0  # the shipped model's, for the tools that run without a model


class FilteredScan:
    """The V valid returns of (N, 3) or (N, 4) points; `points` holds their float32 offsets from `origin`.

    The constructor locates the sensor, unless the (3,) `origin` is given, and runs the range filter. Points in
    `ego_box`, in the cloud's frame, are invalid. The other stages run on demand, and require V >= 1.
    """

    def __init__(
        self,
        points: FloatArray,
        ring: IntArray | None,
        min_range: float,
        origin: FloatArray | None = None,
        ego_box: FloatArray | None = None,
    ) -> None:
        self.origin, self.is_origin_approximate = (
            estimate_origin(points, ring) if origin is None else OriginEstimate(origin)
        )
        # A sphere around an approximate origin could contain an obstacle.
        min_range = 0 if self.is_origin_approximate else min_range
        self.valid_indices, self.points = filter_valid_points(points, min_range, self.origin, ego_box)
        self.ring = None if ring is None else ring.take(self.valid_indices)
        self._input = points, ring
        self.ground = GroundPlane(Z_AXIS, 0, is_measured=False)

    @classmethod
    def from_cloud(cls, cloud: PointCloud, origin: FloatArray | None = None) -> "FilteredScan":
        return cls(get_precise_positions(cloud), get_rings(cloud), _DEFAULT_MIN_RANGE_M, origin)

    @property
    def is_empty(self) -> bool:
        return len(self.valid_indices) == 0

    @property
    def is_upright(self) -> bool:
        """Whether the cloud's z axis points roughly up, according to the last `fit_ground`."""
        return is_upright(self.ground.normal)

    def fit_ground(
        self, up: FloatArray | None = None, previous: GroundPlane | None = None
    ) -> tuple[GroundPlane, tuple[str, ...]]:
        """Return the ground and the warnings about it. The (3,) unit vector `up` is estimated if it is None.

        An approximate origin is least certain vertically, so it is moved to the typical height, and `points` with it.
        """
        ground, is_ambiguous = (
            estimate_orientation(self.points, previous, self.is_origin_approximate)
            if up is None
            else Orientation(fit_ground_plane(self.points, up, previous), is_ambiguous=False)
        )
        if self.is_origin_approximate:
            shift = (TYPICAL_HEIGHT_M - ground.height) * ground.normal
            self.origin = self.origin + shift
            self.points = subtract_origin(self.points, shift)
            ground = replace(ground, height=TYPICAL_HEIGHT_M, is_origin_approximate=True)
        self.ground = replace(ground, origin=self.origin)
        return self.ground, list_mounting_warnings(self.points, self.ground, is_ambiguous)

    def find_beams(self) -> Beams | None:
        return self._find_beams_in_sensor_axes()[1]

    def _find_beams_in_sensor_axes(self, min_beam_count: int = 2) -> tuple[FloatArray, Beams | None]:
        """Return the (V, 3) points in the sensor's own axes, as far as they can be recovered, and their beams."""
        beams = find_beams(self.points, self.ring, min_beam_count)
        is_own_frame = self.is_upright and not self.origin.any()
        has_few_rings = self.ring is not None and 0 < self.ring.max() < min_beam_count - 1
        if beams is not None or is_own_frame or has_few_rings or self.is_origin_approximate:
            return self.points, beams
        for scan_lines in iter_scan_lines(*self._input):
            if (axis := scan_lines.find_spin_axis(self.origin, self.ground.normal)) is not None:
                points = rotate_points(self.points, make_leveling_rotation(axis))
                if (beams := find_beams(points, self.ring, min_beam_count)) is not None:
                    return points, beams
        return self.points, None

    def match_layout(self, target: BeamLayout) -> BeamMatch:
        """Match the scan's beams to `target`. The match may be empty."""
        points, beams = self._find_beams_in_sensor_axes()
        if beams is None and not self.is_upright:
            points = rotate_points(points, make_leveling_rotation(self.ground.normal))
        return match_beams(points, beams, target)

    def decimate_beams(self, max_beam_count: int, min_spacing_deg: float) -> BeamMatch | None:
        """Match the scan to a subset of its beams. Returns None unless it has more than `max_beam_count`."""
        points, beams = self._find_beams_in_sensor_axes(max_beam_count + 1)
        target = decimate_layout(beams, max_beam_count, min_spacing_deg)
        return None if target is None else match_beams(points, beams, target)
