"""The stage order from a point array to the network input, for inference, scoring and training."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray
from lidar_seg_ros.common.config import StrictModel
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.common.geometry import make_leveling_rotation, rotate_points
from lidar_seg_ros.common.jit import take_rows
from lidar_seg_ros.common.timing import StageTimer
from lidar_seg_ros.io.point_cloud import normalize_intensity
from lidar_seg_ros.preprocessing.beam_matching import BeamMatch, check_beam_match
from lidar_seg_ros.preprocessing.features import FeatureType
from lidar_seg_ros.preprocessing.filtered_scan import FilteredScan
from lidar_seg_ros.preprocessing.ground import GroundPlane
from lidar_seg_ros.preprocessing.mounting import parse_ego_box, parse_up, parse_vector
from lidar_seg_ros.sensor.layouts import BeamLayout, LayoutSpec, load_layout

_MAX_MIN_RANGE_M = 100


class PreprocessingConfig(StrictModel, frozen=True):
    voxel_size: float = Field(ge=0.01, le=2)  # meters
    min_range: float = Field(ge=0, le=_MAX_MIN_RANGE_M)  # meters; closer returns are assumed to be the sensor's mount
    most_beams: int = Field(ge=2)  # beam count of the densest training scans
    closest_beam_gap: float = Field(gt=0)  # their beam spacing, in degrees
    features: FeatureType = "shape"


@dataclass(frozen=True)
class PreprocessedScan:
    """A scan of N input points, of which V >= 1 are valid returns and K >= 1 are kept by beam matching."""

    point_count: int  # N
    valid_indices: IntArray  # (V,) into the input
    points: FloatArray  # (V, 3) float32 offsets from `ground.origin`, in the axes of the input
    ring: IntArray | None  # (V,)
    ground: GroundPlane
    match: BeamMatch | None  # None if all valid returns are kept
    network_points: FloatArray  # (K, 3) float32; leveled, or for raw features only turned upright
    intensity: FloatArray | None  # (K,) in 0..1; None unless the features are raw
    warnings: tuple[str, ...] = ()  # why the leveling may be wrong

    def get_kept_mask(self) -> BoolArray:
        """(N,): the input points that the network receives."""
        kept_mask = np.zeros(self.point_count, np.bool_)
        kept_mask[self.valid_indices if self.match is None else take_rows(self.valid_indices, self.match.kept)] = True
        return kept_mask


class Preprocessor:
    """Locate the sensor, filter returns, fit the ground, match beams and level. Stateless and thread-safe.

    Args:
        beam_layout: the target of beam matching; "none" or None to keep all returns; or "auto", which decimates only
            scans with more than `config.most_beams` beams.
        min_range: in meters; replaces `config.min_range`.
        ego_box: (xmin, ymin, zmin, xmax, ymax, zmax) in the cloud's frame. Points inside are invalid returns.
    """

    def __init__(
        self,
        config: PreprocessingConfig,
        beam_layout: LayoutSpec | None = None,
        min_range: float | None = None,
        ego_box: ArrayLike | None = None,
    ) -> None:
        keyword = beam_layout.lower() if isinstance(beam_layout, str) else None
        self.config = config
        if min_range is not None and not (isinstance(min_range, Real) and 0 <= min_range <= _MAX_MIN_RANGE_M):
            raise InputError(f"min_range: expected 0 to {_MAX_MIN_RANGE_M} meters, got {min_range!r}")
        self.min_range = config.min_range if min_range is None else float(min_range)
        self.ego_box = None if ego_box is None else parse_ego_box(ego_box)
        self._decimates_dense_scans = keyword == "auto"
        with prefix_errors("beam_layout"):
            self.beam_layout = None if beam_layout is None or keyword in ("auto", "none") else load_layout(beam_layout)

    def process_scan(
        self,
        points: FloatArray,
        ring: IntArray | None = None,
        timer: StageTimer | None = None,
        up: ArrayLike | None = None,
        origin: ArrayLike | None = None,
        previous: GroundPlane | None = None,
    ) -> PreprocessedScan | None:
        """Preprocess (N, 3) or (N, 4) points; raw features need the fourth column, intensity.

        Returns None if no point is a valid return.

        Args:
            up: (3,) direction against gravity, in the cloud's frame; None to estimate it.
            origin: (3,) sensor position, in the cloud's frame; None to estimate it.
            previous: the ground of this sensor's previous scan, which keeps the estimates steady. It is a hint that
                the scan can contradict.
        """
        timer = timer or StageTimer()
        unit_up = None if up is None else parse_up(up)
        position = None if origin is None else parse_vector("origin", origin, 3)
        scan = FilteredScan(points, ring, self.min_range, position, self.ego_box)
        if scan.is_empty:
            return None
        timer.end_stage("range filter")

        ground, warnings = scan.fit_ground(unit_up, previous)
        timer.end_stage("ground fit")

        match = self._match_beams(scan)
        network_points = scan.points if match is None else take_rows(scan.points, match.kept)
        timer.end_stage("beam matching")

        intensity = None
        if self.config.features == "raw":
            kept_indices = scan.valid_indices if match is None else take_rows(scan.valid_indices, match.kept)
            intensity = normalize_intensity(points[:, 3]).take(kept_indices)
            if not scan.is_upright:
                network_points = rotate_points(network_points, make_leveling_rotation(ground.normal))
        else:
            network_points = ground.level_points(network_points)
        timer.end_stage("leveling")
        return PreprocessedScan(
            len(points), scan.valid_indices, scan.points, scan.ring, ground, match, network_points, intensity, warnings
        )

    def warm_up(self) -> None:
        """Compile or load the kernels that only clouds in other frames need."""
        _, points, _ = make_warm_up_scan()
        FilteredScan(points + np.array([1e3, 0, 0]), None, 0).fit_ground()

    def _match_beams(self, scan: FilteredScan) -> BeamMatch | None:
        if self._decimates_dense_scans:
            return scan.decimate_beams(self.config.most_beams, self.config.closest_beam_gap)
        if self.beam_layout is None:
            return None
        match = scan.match_layout(self.beam_layout)
        check_beam_match(len(match.kept), self.beam_layout)
        return match


def make_warm_up_scan() -> tuple[BeamLayout, FloatArray, IntArray]:
    """Return the layout, (600, 3) points and rings of a three-beam scan on which no stage exits early."""
    layout = BeamLayout("warm-up", np.array([0.0, 5.0, 10.0]))
    azimuths = np.arange(600)
    ring = azimuths % 3
    rays = np.column_stack([np.cos(azimuths), np.sin(azimuths), np.tan(np.radians(layout.elevations))[ring]])
    return layout, (rays * np.geomspace(2, 200, len(azimuths))[:, None]).astype(np.float32), ring
