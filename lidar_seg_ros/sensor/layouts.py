"""Beam layouts: built-in sensors and user-defined tables."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeAlias

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.config import expand_user_path, read_yaml
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.sensor.beam_files import read_beam_table

MAX_BEAMS = 1024
# The calibration tolerance between units of one sensor model is the larger of these two.
_TOLERANCE_SPACING_FRACTION = 0.2  # of the median beam spacing
_MIN_TOLERANCE_DEG = 0.1
# This sensor's lasers are up to 0.2 m above its origin. That raises each beam's apparent elevation by an angle that
# depends on the scene, and most for the lowest beams, whose returns are nearest.
_OFFSET_LASER_SENSOR = "HDL-64E"
_MAX_PARALLAX_DEG = 2.0
_PARALLAX_TOLERANCE_DEG = 0.2  # KITTI's scans reach 0.1


@dataclass(frozen=True, eq=False)
class BeamLayout:
    name: str
    elevations: FloatArray  # (B,) degrees, ascending
    columns: int = 1800  # rays per beam and revolution: 0.2 degrees apart, which is typical at 10 Hz


LayoutSpec: TypeAlias = BeamLayout | str | Path | Sequence[float] | FloatArray


@cache
def load_builtin_layouts() -> dict[str, BeamLayout]:
    """Return the layouts of beam_tables.yaml by full name."""
    tables = read_yaml(Path(__file__).with_name("beam_tables.yaml"), dict[str, list[float]])
    return {name: _create_layout(name, elevations) for name, elevations in tables.items()}


def load_layout(spec: LayoutSpec) -> BeamLayout:
    """Resolve a sensor name, a beam table file or elevations in degrees. Raises InputError if `spec` is invalid."""
    if isinstance(spec, BeamLayout):
        return spec
    if not isinstance(spec, str | Path):
        return _create_layout("custom", spec)
    for name, layout in load_builtin_layouts().items():
        if _normalize_name(str(spec)) in _get_name_aliases(name):
            return layout
    if (path := expand_user_path(spec)).is_file():
        return _create_layout(str(spec), read_beam_table(path))
    sensor_names = "; ".join(_strip_remark(name) for name in load_builtin_layouts())
    raise InputError(f"beam layout {str(spec)!r} is neither a file nor one of these sensors: {sensor_names}")


def identify_sensors(elevations: FloatArray) -> list[str]:
    """Return the built-in sensors that match `elevations` (degrees), best first. Up to 25% of beams may be absent."""
    errors = {}
    for name, layout in load_builtin_layouts().items():
        distances = abs(layout.elevations[:, None] - elevations)
        error = np.maximum(distances.min(axis=0).mean(), np.median(distances.min(axis=1)))
        tolerance = max(_TOLERANCE_SPACING_FRACTION * np.median(np.diff(layout.elevations)), _MIN_TOLERANCE_DEG)
        if _strip_remark(name) == _OFFSET_LASER_SENSOR and len(elevations) == len(layout.elevations):
            error = _compute_error_without_parallax(np.sort(elevations), layout.elevations)
            tolerance = _PARALLAX_TOLERANCE_DEG
        if 0.75 <= len(elevations) / len(layout.elevations) <= 1 and error < tolerance:
            errors[_strip_remark(name)] = error
    return sorted(errors, key=errors.__getitem__)


def _compute_error_without_parallax(elevations: FloatArray, expected: FloatArray) -> float:
    """Return the mean deviation from `expected` that a small bias, linear in the elevation, does not explain."""
    deviations = elevations - expected
    parallax = np.polyval(np.polyfit(expected, deviations, 1), expected).clip(-_MAX_PARALLAX_DEG, _MAX_PARALLAX_DEG)
    return float(abs(deviations - parallax).mean())


def _strip_remark(name: str) -> str:
    return name.partition(" (")[0]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _get_name_aliases(name: str) -> set[str]:
    """Return the normalized forms of `name`, in which the vendor and the parenthesized remark are optional."""
    short_name = _strip_remark(name)
    return {_normalize_name(alias) for alias in (name, short_name, re.sub("^(Hesai|RoboSense|Ouster)", "", short_name))}


def _create_layout(name: str, elevations_deg: Sequence[float] | FloatArray) -> BeamLayout:
    elevations = np.unique(np.asarray(elevations_deg, np.float64))
    if not 2 <= len(elevations) <= MAX_BEAMS:
        raise InputError(f"beam layout {name}: expected 2 to {MAX_BEAMS} distinct elevations, got {len(elevations)}")
    if len(out_of_range := elevations[~(abs(elevations) < 90)]):
        raise InputError(f"beam layout {name}: expected elevations within +-90 degrees, got {out_of_range[0]:g}")
    if np.ptp(elevations) < np.pi / 2:
        raise InputError(f"beam layout {name} spans only {np.ptp(elevations):.2f}: expected degrees, not radians")
    return BeamLayout(name, elevations)
