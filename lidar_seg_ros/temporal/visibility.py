"""What the rays of one scan show about points from another time."""

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray, UInt8Array
from lidar_seg_ros.common.geometry import transform_points
from lidar_seg_ros.common.jit import jit_serial
from lidar_seg_ros.sensor.angles import compute_azimuth_bins, compute_elevations

UNKNOWN, FREE, OCCUPIED = range(3)

_PIXEL_SIZE_DEG = 0.5
_COLUMN_COUNT = round(360 / _PIXEL_SIZE_DEG)
_SEARCH_ROW_COUNT = 7  # covers beams that are up to 3.5 degrees apart
_ROW_COUNT = _COLUMN_COUNT // 2 + 1 + 2 * _SEARCH_ROW_COUNT  # the padding replaces bounds checks
_OCCUPIED_TOLERANCE_M = 0.3
_FREE_MARGIN_M = 0.5
_GROUND_RANGE_M = 1e6  # a ray that reaches the ground has hit no object, however near it ends


class RangeImage:
    """The minimum range in each direction of (N, 3) leveled `points`, measured from (0, 0, `sensor_height`)."""

    def __init__(self, points: FloatArray, ground_mask: BoolArray, sensor_height: float) -> None:
        self._sensor_height = sensor_height
        self._image = _fill_image(*self._project_points(points, np.eye(4)), ground_mask)

    def classify_space(self, points: FloatArray, pose: FloatArray, max_ray_gap_m: float) -> UInt8Array:
        """Return UNKNOWN, FREE or OCCUPIED for (N, 3) `points`, which the (4, 4) `pose` moves to the image's frame.

        A point is OCCUPIED if an adjacent ray ends at its range. It is FREE if the rays above and below it pass, and
        are at most `max_ray_gap_m` apart: a smaller object may lie between them.
        """
        max_gap_rows_m = max_ray_gap_m / np.radians(_PIXEL_SIZE_DEG)
        return _compare_ranges(self._image, *self._project_points(points, pose), max_gap_rows_m)

    def _project_points(self, points: FloatArray, pose: FloatArray) -> tuple[FloatArray, FloatArray, IntArray]:
        """Return the points' (N, 3) offsets from the sensor, (N,) elevations in degrees and (N,) columns."""
        matrix = pose[:3].astype(np.float32)
        matrix[2, 3] -= self._sensor_height
        offsets = transform_points(points, matrix)
        return offsets, compute_elevations(offsets), compute_azimuth_bins(offsets, _COLUMN_COUNT)


@jit_serial
def _compute_row(elevation_deg: float) -> int:
    return int((elevation_deg + 90) / _PIXEL_SIZE_DEG) + _SEARCH_ROW_COUNT


@jit_serial
def _fill_image(offsets: FloatArray, elevations: FloatArray, columns: IntArray, ground_mask: BoolArray) -> FloatArray:
    """Return (columns, rows) ranges; infinity without a return. Each return also covers the two adjacent columns."""
    image = np.full((_COLUMN_COUNT, _ROW_COUNT), np.inf, np.float32)
    for i in range(len(offsets)):
        row = _compute_row(elevations[i])
        x, y, z = offsets[i, 0], offsets[i, 1], offsets[i, 2]
        point_range = _GROUND_RANGE_M if ground_mask[i] else np.sqrt(x * x + y * y + z * z)
        for column in range(columns[i] - 1, columns[i] + 2):
            wrapped = 0 if column == _COLUMN_COUNT else column  # -1 wraps by itself
            image[wrapped, row] = min(image[wrapped, row], point_range)
    return image


@jit_serial
def _compare_ranges(
    image: FloatArray, offsets: FloatArray, elevations: FloatArray, columns: IntArray, max_gap_rows_m: float
) -> UInt8Array:
    states = np.zeros(len(offsets), np.uint8)
    for i in range(len(offsets)):
        column, row = columns[i], _compute_row(elevations[i])
        x, y, z = offsets[i, 0], offsets[i, 1], offsets[i, 2]
        point_range = np.sqrt(x * x + y * y + z * z)
        lower_row, upper_row = row - 1, row + 1
        while image[column, lower_row] == np.inf and lower_row > row - _SEARCH_ROW_COUNT:
            lower_row -= 1
        while image[column, upper_row] == np.inf and upper_row < row + _SEARCH_ROW_COUNT:
            upper_row += 1
        lower = image[column, lower_row] - point_range
        middle = image[column, row] - point_range
        upper = image[column, upper_row] - point_range
        gap_rows = upper_row - lower_row if middle == np.inf else max(upper_row - row, row - lower_row)
        if min(abs(lower), abs(middle), abs(upper)) < _OCCUPIED_TOLERANCE_M:
            states[i] = OCCUPIED
        elif min(lower, middle, upper) > _FREE_MARGIN_M and max(lower, upper) < np.inf:
            states[i] = FREE if gap_rows * point_range <= max_gap_rows_m else UNKNOWN
    return states
