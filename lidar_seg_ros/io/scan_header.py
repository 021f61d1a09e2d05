"""The data that a scan file holds besides its points."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, PointCloud
from lidar_seg_ros.io.point_cloud import get_precise_positions

IDENTITY_VIEWPOINT = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
_SAMPLE_SIZE = 4000  # points
_DECISIVE_RATIO = 2.0  # between the two candidate origins' median ranges, or their elevation contrasts


@dataclass(frozen=True)
class PlyExtras:
    """A PLY file's comments, and its elements other than the vertices, such as faces."""

    comments: bytes = b""  # header lines
    vertex_count: int = 0
    byte_order: Literal["<", ">"] = "<"  # of `data`
    declarations: bytes = b""  # the elements' header lines
    data: bytes = b""  # the elements' binary rows


@dataclass(frozen=True)
class ScanHeader:
    """What `read_scan_file` returns and `write_scan` writes back. Each format uses only its own attribute."""

    viewpoint: tuple[float, ...] = IDENTITY_VIEWPOINT  # a PCD's sensor pose: x, y, z, qw, qx, qy, qz
    las: Any = None  # laspy.LasHeader: point format, scales, offsets, CRS and other records
    ply: PlyExtras = PlyExtras()

    def find_sensor_origin(self, cloud: PointCloud) -> FloatArray | None:
        """Return the (3,) float64 sensor position in the frame of `cloud`, or None if the header does not give it.

        VIEWPOINT is the sensor's pose in a fixed frame, but some programs store the points in that frame and others
        in the sensor's frame. It locates the sensor among the points only in the first case.
        """
        origin = np.array(self.viewpoint[:3])
        if not origin.any():
            return None
        points = get_precise_positions(cloud)
        points = points[np.random.default_rng(0).integers(len(points), size=min(len(points), _SAMPLE_SIZE))]
        points = points[np.isfinite(points).all(axis=1) & points.any(axis=1)].astype(np.float64)
        if len(points) == 0:
            return None
        frame_range = np.median(np.linalg.norm(points, axis=1))
        viewpoint_range = np.median(np.linalg.norm(points - origin, axis=1))
        if max(frame_range, viewpoint_range) > _DECISIVE_RATIO * min(frame_range, viewpoint_range):
            return origin if viewpoint_range < frame_range else None
        is_sensor_frame = _measure_contrast(points) > _DECISIVE_RATIO * _measure_contrast(points - origin)
        return None if is_sensor_frame else origin


def _measure_contrast(points: FloatArray) -> float:
    """Return how narrow the elevation bands of (N, 3) points are: 0.1 without bands, and up to 1 for exact cones."""
    elevations = np.degrees(np.arctan2(points[:, 2], np.hypot(points[:, 0], points[:, 1])))
    histogram = np.histogram(elevations, 1800, (-90, 90))[0]
    return float((histogram**2).sum() / (histogram.reshape(-1, 10).sum(axis=1) ** 2).sum())
