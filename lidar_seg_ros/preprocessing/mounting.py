"""Validation of a given mounting, and warnings about an estimated one."""

import numpy as np
from numpy.typing import ArrayLike

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.preprocessing.ground import GroundPlane
from lidar_seg_ros.preprocessing.origin import sample_points

_MAX_COORDINATE_M = 1e8  # beyond any coordinate on Earth
_MIN_PLAUSIBLE_HEIGHT_M = -1.0  # a vehicle frame's origin is on the ground
_MAX_PLAUSIBLE_HEIGHT_M = 15.0
_MAX_PLAUSIBLE_MEDIAN_RANGE_M = 120.0
_MIN_PLAUSIBLE_MAX_RANGE_M = 1.5
_RANGE_SAMPLE_SIZE = 256


def parse_vector(name: str, values: ArrayLike, size: int) -> FloatArray:
    """Return `values` as a new (size,) float64 array. Raises InputError, naming `name`, unless they are finite."""
    try:
        vector = np.array(values, np.float64)
    except (TypeError, ValueError):
        vector = np.empty(0)
    if vector.shape != (size,) or not (abs(vector) < _MAX_COORDINATE_M).all():
        raise InputError(f"{name}: expected {size} finite numbers of magnitude below 1e8, got {values!r}")
    return vector


def parse_up(values: ArrayLike) -> FloatArray:
    """Return the (3,) float64 unit vector along `values`."""
    up = parse_vector("up", values, 3)
    if (length := np.linalg.norm(up)) < 1e-9:
        raise InputError(f"up: expected a nonzero vector, got {values!r}")
    return up / length


def parse_ego_box(values: ArrayLike) -> FloatArray:
    """Return (xmin, ymin, zmin, xmax, ymax, zmax) as float64."""
    box = parse_vector("ego_box", values, 6)
    if (box[:3] >= box[3:]).any():
        raise InputError(
            f"ego_box: expected xmin, ymin, zmin, xmax, ymax, zmax with each minimum below its maximum, got {values!r}"
        )
    return box


def list_mounting_warnings(points: FloatArray, ground: GroundPlane, is_ambiguous: bool) -> tuple[str, ...]:
    """Return the reasons why leveling (V, 3) `points`, relative to the sensor, on `ground` may be wrong.

    The texts are constant, so that a caller can report each one once for a sequence.
    """
    warnings = []
    sample = sample_points(points, _RANGE_SAMPLE_SIZE)
    ranges = np.sqrt(np.sort(np.einsum("ij,ij->i", sample, sample)))
    if ranges[len(ranges) // 2] > _MAX_PLAUSIBLE_MEDIAN_RANGE_M:
        warnings.append(
            f"most points are over {_MAX_PLAUSIBLE_MEDIAN_RANGE_M:.0f} m from the origin: "
            "expected units of meters, and `origin` at the sensor"
        )
    elif ranges[-1] < _MIN_PLAUSIBLE_MAX_RANGE_M:
        warnings.append(f"the points are within {_MIN_PLAUSIBLE_MAX_RANGE_M} m of the origin: expected units of meters")
    if not ground.is_measured:
        warnings.append("no ground found near the sensor: its height and tilt are assumed, and labels may be wrong")
    elif ground.height > _MAX_PLAUSIBLE_HEIGHT_M:
        warnings.append(
            f"implausible height: the origin is over {_MAX_PLAUSIBLE_HEIGHT_M:.0f} m above the ground; "
            "expected units of meters, and `origin` at the sensor"
        )
    elif ground.height < _MIN_PLAUSIBLE_HEIGHT_M:
        warnings.append("implausible height: the origin is below the ground; check `up` and `origin`")
    if is_ambiguous:
        warnings.append("ambiguous orientation: another up direction fits the scan about as well; set `up`")
    return tuple(warnings)
