"""Headerless .bin scans, whose layout the user gives or the values reveal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lidar_seg_ros.common.arrays import FloatArray, PointCloud, UInt8Array, check_point_count
from lidar_seg_ros.common.errors import InputError

KITTI_POINT = np.dtype([(name, "<f4") for name in ("x", "y", "z", "intensity")])
NUSCENES_POINT = np.dtype([*KITTI_POINT.descr, ("ring", "<f4")])

_FIELD_TYPES = ("float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_FLOAT_TYPES = ("<f4", "<f8")
_COLUMN_COUNTS = range(3, 9)
_ROW_PERIODS = (2, 3, 5, 7)
_SAMPLE_BLOCK_ROWS = 210  # a multiple of every row period
_SAMPLE_BLOCK_COUNT = 16
_AZIMUTH_BIN_COUNT = 12
_MIN_ROW_COUNT = 200  # to tell layouts apart
_MAX_MIXING = 0.3
_MIXING_MARGIN = 0.12  # over the best layout's mixing, within which a layout is as likely
_MAX_IMPLAUSIBLE_FRACTION = 0.1


def read_bin(path: Path, bin_fields: str | Sequence[str] | None) -> PointCloud:
    """Return the (1, N) cloud. Raises InputError if `bin_fields` does not fit, or is None for an uncertain layout."""
    size = path.stat().st_size
    # The mapping reads only what the detection samples, so an oversized file is rejected quickly.
    data = np.asarray(np.memmap(path, np.uint8, "r")) if size else np.empty(0, np.uint8)
    if bin_fields is None:
        dtype = _detect_point_dtype(data, is_nuscenes=path.name.lower().endswith(".pcd.bin"))
    else:
        dtype = _select_point_dtype(data, bin_fields)
    check_point_count(size // dtype.itemsize)
    return data.copy().view(dtype)[None]


def parse_bin_fields(bin_fields: str | Sequence[str], default_type: str = "<f4") -> np.dtype[np.void]:
    """Return the point dtype of fields such as "x,y,z,ring:uint16". Raises InputError if they are invalid."""
    items = bin_fields.split(",") if isinstance(bin_fields, str) else bin_fields
    dtypes = {}
    for item in items:
        name, _, type_name = (part.strip() for part in item.partition(":"))
        if not name or name in dtypes:
            raise InputError(f"--bin-fields: expected a distinct name for each field, got {','.join(items)!r}")
        if type_name and type_name not in _FIELD_TYPES:
            raise InputError(f"--bin-fields: expected one of {', '.join(_FIELD_TYPES)} for {name}, got {type_name!r}")
        dtypes[name] = np.dtype(type_name or default_type).newbyteorder("<")
    if not dtypes.keys() >= set("xyz"):
        raise InputError(f"--bin-fields: expected x, y and z among the fields, got {','.join(items)!r}")
    return np.dtype(list(dtypes.items()))


def _select_point_dtype(data: UInt8Array, bin_fields: str | Sequence[str]) -> np.dtype[np.void]:
    """Return the dtype of `bin_fields`, in which fields without a type are float32 if that fits, else float64."""
    dtypes = [parse_bin_fields(bin_fields, float_type) for float_type in _FLOAT_TYPES]
    for dtype in dtypes:
        if len(data) % dtype.itemsize == 0:
            sample = _sample_rows(data.view(dtype))
            if _is_plausible(np.column_stack([sample[axis] for axis in "xyz"])):
                return dtype
    raise InputError(
        f"--bin-fields does not fit: the file's {len(data)} bytes are not points of {dtypes[0].itemsize} bytes with "
        "coordinates in x, y and z. List every field, with its type unless it is a float, as in x,y,z,ring:uint16"
    )


def _detect_point_dtype(data: UInt8Array, is_nuscenes: bool) -> np.dtype[np.void]:
    for float_type in _FLOAT_TYPES:
        samples = {
            count: _sample_rows(data.view(float_type).reshape(-1, count))
            for count in _COLUMN_COUNTS
            if len(data) % (count * np.dtype(float_type).itemsize) == 0
        }
        samples = {count: rows for count, rows in samples.items() if _is_plausible(rows[:, :3])}
        if column_count := _find_column_count(samples, is_nuscenes):
            return np.dtype([(name, float_type) for name in _name_columns(samples[column_count], is_nuscenes)])
        if samples:
            break  # pairs of float32 can pass for float64, but not the reverse
    raise InputError(
        f"the layout of its {len(data)} bytes is uncertain: the file is truncated, is not a scan, or needs its fields "
        "listed, as in --bin-fields x,y,z,intensity,time:float64"
    )


def _find_column_count(samples: dict[int, FloatArray], is_nuscenes: bool) -> int | None:
    """Return the column count of KITTI or nuScenes if it is likely, or else the only likely one among `samples`."""
    mixing = {count: _measure_mixing(rows) for count, rows in samples.items()}
    max_mixing = min(_MAX_MIXING, min(mixing.values(), default=0) + _MIXING_MARGIN)
    likely_counts = [count for count in mixing if mixing[count] <= max_mixing]
    if 5 in likely_counts and (is_nuscenes or _is_ring(samples[5][:, 4])):
        return 5
    if 4 in likely_counts and not (is_nuscenes and len(samples[4]) < _MIN_ROW_COUNT):
        return 4
    if not likely_counts or len(samples[likely_counts[0]]) < _MIN_ROW_COUNT:
        return None
    # Two points in a row look like one, so 6 is likely whenever 3 is; but normals or zeros are no points.
    if likely_counts == [3, 6]:
        return 3 if (abs(samples[6][:, 3:]) > 1.001).any() else 6
    return likely_counts[0] if len(likely_counts) == 1 else None


def _sample_rows(rows: NDArray[Any]) -> NDArray[Any]:
    """Return evenly spaced blocks of `rows`. Each row keeps its index modulo the row periods."""
    block_count = len(rows) // _SAMPLE_BLOCK_ROWS
    if block_count <= _SAMPLE_BLOCK_COUNT:
        return rows
    blocks = np.linspace(0, block_count - 1, _SAMPLE_BLOCK_COUNT).astype(np.intp)
    return np.concatenate([rows[start : start + _SAMPLE_BLOCK_ROWS] for start in blocks * _SAMPLE_BLOCK_ROWS])


def _is_plausible(points: FloatArray) -> bool:
    """Return whether (N, 3) values are coordinates or no-return markers. Misread bytes have arbitrary exponents."""
    with np.errstate(invalid="ignore"):
        magnitudes = abs(points)
        is_implausible = ((magnitudes > 0) & (magnitudes < 1e-18)) | ((magnitudes > 1e8) & (magnitudes < 3e38))
    return bool(is_implausible.any(axis=1).sum() <= _MAX_IMPLAUSIBLE_FRACTION * len(points))


def _measure_mixing(rows: FloatArray) -> float:
    """Return how strongly the azimuth of (N, C) rows depends on the row index modulo a small prime, from 0 to 1.

    With the wrong column count, the first two columns cycle through x, y, z and the other fields. With the right one,
    every second, third, ... point has the same azimuth distribution, in any point order. The measure is Cramer's V,
    less what chance explains.
    """
    with np.errstate(invalid="ignore"):
        indices = np.flatnonzero(np.isfinite(rows[:, :3]).all(axis=1) & rows[:, :3].any(axis=1))
    azimuths = np.arctan2(rows[indices, 1], rows[indices, 0])
    bins = np.rint(azimuths * (_AZIMUTH_BIN_COUNT / (2 * np.pi))).astype(np.intp) % _AZIMUTH_BIN_COUNT
    mixing = 0.0
    for period in _ROW_PERIODS if len(indices) else ():
        counts = np.bincount(bins * period + indices % period, minlength=_AZIMUTH_BIN_COUNT * period)
        observed = counts.reshape(-1, period)
        expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / len(indices)
        chi_square = ((observed - expected) ** 2 / np.maximum(expected, 1)).sum()
        chance = observed.size + 4 * np.sqrt(2 * observed.size)
        mixing = max(mixing, (chi_square - chance) / len(indices))
    return float(np.sqrt(mixing))


def _is_ring(column: FloatArray) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(column.any() and (column == column.round().clip(0, 255)).all())


def _name_columns(rows: FloatArray, is_nuscenes: bool) -> list[str]:
    names = ["x", "y", "z", *(f"field_{index}" for index in range(3, rows.shape[1]))]
    if len(names) == 4 or (len(names) > 4 and not (rows[:, 3] < 0).any()):
        names[3] = "intensity"
    if len(names) == 5 and (is_nuscenes or _is_ring(rows[:, 4])):
        names[4] = "ring"
    return names
