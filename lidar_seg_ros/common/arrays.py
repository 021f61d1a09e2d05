"""Array type aliases, and the limit on a cloud's size."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lidar_seg_ros.common.errors import InputError

FloatArray: TypeAlias = NDArray[np.floating[Any]]
IntArray: TypeAlias = NDArray[np.integer[Any]]
BoolArray: TypeAlias = NDArray[np.bool_]
UInt8Array: TypeAlias = NDArray[np.uint8]
PointCloud: TypeAlias = NDArray[np.void]  # a structured array of shape (height, width)
FeatureArray: TypeAlias = NDArray[Any]  # float32, or bfloat16 stored as uint16

MAX_POINT_COUNT = 1 << 24


def check_point_count(point_count: int) -> None:
    if point_count > MAX_POINT_COUNT:
        raise InputError(f"a cloud may have {MAX_POINT_COUNT:,} points at most, got {point_count:,}")
