"""Points as text, one in each line, as in ASCII PCD and PLY files."""

import warnings
from io import BytesIO

import numpy as np

from lidar_seg_ros.common.arrays import PointCloud
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.point_cloud import get_fields


def decode_ascii_points(data: bytes, dtype: np.dtype[np.void]) -> PointCloud:
    """Return (N,) points of `dtype`. Raises InputError with the first line that does not fit."""
    fields = get_fields(np.empty(0, dtype))
    value_count = sum(field.itemsize // field.base.itemsize for field, _ in fields.values())
    # Some programs print integer fields as 7.0, which only a float parser accepts. 64-bit integers would lose digits.
    text_dtype = np.dtype(
        [(name, "f8" if field.base.itemsize < 8 else field.base, field.shape) for name, (field, _) in fields.items()]
    )
    try:
        with warnings.catch_warnings(), np.errstate(over="ignore", invalid="ignore"):
            warnings.simplefilter("ignore", UserWarning)  # of an empty body, which the caller reports
            return np.loadtxt(BytesIO(data), text_dtype, ndmin=1, encoding="latin-1").astype(dtype)
    except ValueError as error:
        raise InputError(
            f"expected {value_count} numbers for each point, {_describe_bad_row(data, value_count)}"
        ) from error


def _describe_bad_row(data: bytes, value_count: int) -> str:
    rows = (words for line in BytesIO(data) if (words := line.partition(b"#")[0].split()))
    for index, words in enumerate(rows):
        try:
            np.array(words, np.float64).reshape(value_count)
        except ValueError:
            return f"got {b' '.join(words)[:80].decode(errors='replace')!r} for point {index}"
    return "of the types that the header declares"
