"""Estimation of the sensor's position in the frame of a cloud."""

from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.geometry import subtract_origin
from lidar_seg_ros.preprocessing.point_density import PointDensity
from lidar_seg_ros.preprocessing.range_filter import filter_valid_points
from lidar_seg_ros.preprocessing.scan_lines import iter_scan_lines

_CONCLUSIVE_FRACTION = 0.45  # of the rays; with fewer inliers, the costlier scan lines can be more precise
_SENSOR_FRAME_RADIUS_M = 1.2  # deskewing moves the apparent origin by up to half a scan's travel
_VEHICLE_FRAME_RADIUS_M = 3.0
_CLEARANCE_M = 1.0  # the usual min_range
_SAMPLE_POSITIONS = np.random.default_rng(0).random(2048)  # fixed, for a deterministic estimate
_MIN_SAMPLE_SIZE = 256
_MIN_APPROXIMATE_OFFSET_M = 8.0  # above the error of the estimate from the point density
_MAX_CENTER_RANGE_M = 45.0
_MIN_CLOUD_RADIUS_M = 0.1
_MAX_NEAR_RANGE_M = 20.0  # of the nearest 5% of a sensor's returns
_RELIABLE_CORRELATION = 0.65
_CORRELATION_MARGIN = 0.2


class OriginEstimate(NamedTuple):
    position: FloatArray  # (3,) float64, in the cloud's frame
    is_approximate: bool = False  # it is then only known to be within several meters of the sensor


def estimate_origin(points: FloatArray, ring: IntArray | None) -> OriginEstimate:
    """Locate the sensor of (N, 3) or (N, 4) points, which may include invalid returns.

    The frame's own origin is returned for a cloud in the frame of the sensor or the vehicle, and whenever the cloud
    does not contradict it.
    """
    frame_origin = OriginEstimate(np.zeros(3))
    intersections = []
    for scan_lines in iter_scan_lines(points, ring):
        nearby = scan_lines.find_intersection(frame_origin.position)
        if nearby is not None and np.linalg.norm(nearby.position) < _SENSOR_FRAME_RADIUS_M:
            return frame_origin
        if (intersection := scan_lines.find_intersection()) is not None:
            intersections.append(intersection)
            if intersection.inlier_fraction > _CONCLUSIVE_FRACTION:
                break
    if intersections:
        sensor = max(intersections, key=lambda intersection: intersection.inlier_fraction).position
        return frame_origin if _is_vehicle_frame(points, sensor) else OriginEstimate(sensor)
    position = _find_origin_by_density(points)
    return frame_origin if position is None else OriginEstimate(position, is_approximate=True)


def _is_vehicle_frame(points: FloatArray, sensor: FloatArray) -> bool:
    """Whether the frame's origin can stand in for the (3,) `sensor`: it is close, and no point is close to either."""
    distance = np.linalg.norm(sensor)
    if not _SENSOR_FRAME_RADIUS_M <= distance < _VEHICLE_FRAME_RADIUS_M:
        return bool(distance < _SENSOR_FRAME_RADIUS_M)
    return not any(
        len(filter_valid_points(points, 0, origin)[0]) > len(filter_valid_points(points, _CLEARANCE_M, origin)[0])
        for origin in (None, sensor)
    )


def sample_points(points: FloatArray, count: int = len(_SAMPLE_POSITIONS)) -> FloatArray:
    """Return `count` <= 2,048 pseudorandom rows of `points`, with replacement; or all rows, shuffled, if fewer."""
    if len(points) <= count:
        return points.take(_SAMPLE_POSITIONS[: len(points)].argsort(), axis=0)
    return points.take((_SAMPLE_POSITIONS[:count] * len(points)).astype(np.intp), axis=0)


def _find_origin_by_density(points: FloatArray) -> FloatArray | None:
    """Return an approximate (3,) sensor position, or None if the point spacing does not contradict the frame's."""
    sample = _select_returns(sample_points(points))
    if len(sample) < min(_MIN_SAMPLE_SIZE, len(points) // 2):
        sample = sample_points(_select_returns(points))
    if len(sample) < _MIN_SAMPLE_SIZE // 8:
        return None
    center: FloatArray = np.median(sample.astype(np.float64), axis=0)
    distance = np.linalg.norm(center)
    if distance < _MIN_APPROXIMATE_OFFSET_M:
        return None
    density = PointDensity(subtract_origin(sample, center))
    if density.radius < _MIN_CLOUD_RADIUS_M:
        return None
    frame_correlation = density.compute_correlations(-center[None])[0]
    if frame_correlation > _RELIABLE_CORRELATION and distance < 3 * density.radius:
        return None
    offset = density.estimate_origin()
    correlation = density.compute_correlations(offset[None])[0]
    if correlation > max(_RELIABLE_CORRELATION, frame_correlation + _CORRELATION_MARGIN):
        return center + offset
    # A voxel filter equalizes the spacing. An off-center cloud is then plausible if it is a sector that starts nearby.
    is_sector = np.mean(sample @ center < 0) < 0.02
    near_range = np.percentile(np.linalg.norm(sample, axis=1), 5)
    is_near = near_range < _MAX_NEAR_RANGE_M and distance < max(_MAX_CENTER_RANGE_M, 1.5 * density.radius)
    is_plausible = is_near and (is_sector or frame_correlation > _CORRELATION_MARGIN)
    return None if is_plausible else center


def _select_returns(points: FloatArray) -> FloatArray:
    """Return the (V, 3) positions that are nonzero, finite and small enough for a coordinate on Earth."""
    positions = points[:, :3]
    return positions[(abs(positions) < 1e8).all(axis=1) & positions.any(axis=1)]
