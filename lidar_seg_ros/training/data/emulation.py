"""Sensor emulation: resample a scan to other beam layouts and mountings, with the beam matching of inference."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.geometry import make_z_rotation, transform_points
from lidar_seg_ros.preprocessing.beam_matching import BEAM_HALF_WIDTH_DEG, match_beams
from lidar_seg_ros.sensor.beams import Beams
from lidar_seg_ros.sensor.layouts import BeamLayout, load_builtin_layouts, load_layout
from lidar_seg_ros.training.data.scene import VEHICLE_ROLES, Scene, concatenate_scenes
from lidar_seg_ros.training.data.selection import find_points_by_elevation

RESAMPLING_MODES = "rig", "scan_pattern", "sweeps", "low_mount"  # the sensor modes of `resample_scene`
_COLUMN_COUNTS = (1024, 1800, 2048)
_SINE_BIN_COUNT = 4096
# Adjacent beams have no gap, so beam matching keeps the nearest point in every direction.
_SOLID_STATE_LAYOUT = BeamLayout("solid state", np.arange(-25, 20, 2 * BEAM_HALF_WIDTH_DEG), 1200)


def assign_sequence_layouts(
    sequences: Sequence[str], layout_fractions: dict[str, float], seed: int
) -> dict[str, BeamLayout | None]:
    """Assign a layout to each sequence by stratified sampling of `layout_fractions`. "none" maps to None."""
    layouts = [None if name.lower() == "none" else load_layout(name) for name in layout_fractions] or [None]
    quantiles = (np.random.default_rng(seed).permutation(len(sequences)) + 0.5) / len(sequences)
    layout_indices = np.searchsorted(np.cumsum(list(layout_fractions.values()))[:-1], quantiles)
    return {sequence: layouts[index] for sequence, index in zip(sequences, layout_indices, strict=True)}


def subsample_points(
    points: FloatArray, beams: Beams | None, sensor_mode: str, layout: BeamLayout | None, rng: Generator
) -> IntArray | None:
    """Emulate a sparser sensor at the same origin. Return indices into the (N, 3) `points`, or None to keep all.

    The modes "point_drop", "row_drop" and "other_layout" sample a pattern. Any other `sensor_mode` uses `layout`.
    """
    if sensor_mode == "point_drop":
        return np.flatnonzero(rng.random(len(points), np.float32) < rng.uniform(0.2, 0.8))
    if beams is None or (layout is None and sensor_mode not in ("row_drop", "other_layout")):
        return None
    if sensor_mode == "row_drop":
        beam_count = max(2, round(len(beams.elevations) * rng.uniform(0.35, 0.9)))
        elevations = np.sort(rng.choice(beams.elevations, beam_count, replace=False))
        layout = BeamLayout(sensor_mode, elevations, int(rng.choice(_COLUMN_COUNTS)))
    elif sensor_mode == "other_layout":
        layout = sample_layout(128, rng)
    assert layout is not None
    return match_beams(points, beams, layout).kept


def resample_scene(scene: Scene, sensor_mode: str, rng: Generator, sensor_height_m: float = 1.8) -> Scene:
    """Resample a dense scene by one of RESAMPLING_MODES. Its origin is `sensor_height_m` above the ground."""
    if sensor_mode == "rig":
        return merge_sensor_scans(lambda: _sample_displaced_scan(scene, sample_layout(16, rng), 40, rng), rng)
    if sensor_mode == "sweeps":
        layout = sample_layout(32, rng)
        rotation, origin = sample_extrinsics(3, rng)
        return accumulate_sweeps(lambda offset: _select_visible_points(scene, layout, rotation, origin + offset), rng)
    if sensor_mode == "low_mount":
        rotation, origin = sample_extrinsics(5, rng)
        origin[2] = rng.uniform(0.3, 1) - sensor_height_m
        return _select_visible_points(scene, sample_layout(64, rng), rotation, origin)
    if rng.random() < 0.7:
        return _sample_displaced_scan(scene, sample_layout(64, rng), 8, rng)
    sparse_scene = scene.select_points(rng.random(len(scene.points), np.float32) < rng.uniform(0.03, 0.2))
    return _sample_displaced_scan(sparse_scene, _SOLID_STATE_LAYOUT, 0, rng)


def merge_sensor_scans(sample_scan: Callable[[], Scene], rng: Generator) -> Scene:
    """Merge two to five results of `sample_scan`, each with a random extrinsic calibration error."""
    error_scale = rng.random()
    scans = [_add_pose_error(sample_scan(), error_scale, rng) for _ in range(rng.integers(2, 6))]
    return concatenate_scenes(scans)


def accumulate_sweeps(sample_scan: Callable[[FloatArray], Scene], rng: Generator) -> Scene:
    """Merge two to six sweeps of a moving sensor, with pose errors. `sample_scan` takes the sensor's (3,) offset."""
    error_scale = rng.uniform(0, 0.4)
    heading = rng.uniform(0, 2 * np.pi)
    step = rng.uniform(0.1, 1) * np.array([np.cos(heading), np.sin(heading), 0])
    keeps_movable_points = rng.random() < 0.4
    sweep_count = rng.integers(2, 7)
    sweeps = []
    for index in range(sweep_count):
        sweep = sample_scan((index - sweep_count // 2) * step + [0, 0, rng.normal(0, 0.015)])
        if index and not keeps_movable_points:
            sweep = sweep.select_points(~sweep.has_role("people", "cycles", *VEHICLE_ROLES))
        sweeps.append(_add_pose_error(sweep, error_scale, rng))
    return concatenate_scenes(sweeps)


def _add_pose_error(scan: Scene, error_scale: float, rng: Generator) -> Scene:
    matrix = make_z_rotation(rng.normal(0, error_scale * 0.01))
    matrix[2, :2] = rng.normal(0, error_scale * 0.003, 2)
    matrix[:, 3] = rng.normal(0, error_scale * np.array([0.16, 0.16, 0.03]))
    return scan.replace_points(transform_points(scan.points, matrix))


def sample_layout(max_beam_count: int, rng: Generator) -> BeamLayout:
    """Sample a built-in layout of at most `max_beam_count` beams, with a random column count."""
    layouts = [layout for layout in load_builtin_layouts().values() if len(layout.elevations) <= max_beam_count]
    return BeamLayout("random", layouts[rng.integers(len(layouts))].elevations, int(rng.choice(_COLUMN_COUNTS)))


def sample_extrinsics(max_tilt_deg: float, rng: Generator) -> tuple[FloatArray, FloatArray]:
    """Sample a mounting on a car's roof: the (3, 3) rotation into the sensor's frame and its (3,) origin in meters."""
    tilt = np.radians(rng.uniform(0, max_tilt_deg))
    cos, sin = np.cos(tilt), np.sin(tilt)
    rotation = np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) @ make_z_rotation(rng.uniform(0, 2 * np.pi))[:, :3]
    return rotation, rng.uniform([-1.5, -0.8, -0.4], [1.5, 0.8, 0.5])


def _sample_displaced_scan(scene: Scene, layout: BeamLayout, max_tilt_deg: float, rng: Generator) -> Scene:
    return _select_visible_points(scene, layout, *sample_extrinsics(max_tilt_deg, rng))


def _select_visible_points(scene: Scene, layout: BeamLayout, rotation: FloatArray, origin: FloatArray) -> Scene:
    """Select the points that a sensor with these extrinsics would measure. They stay in the frame of `scene`."""
    # Most points are between the beams. A conservative test removes them at a fraction of beam matching's cost.
    bounds = np.sin(np.radians(layout.elevations[:, None] + [-BEAM_HALF_WIDTH_DEG, BEAM_HALF_WIDTH_DEG]))
    sine_mask = np.zeros(_SINE_BIN_COUNT, np.bool_)
    for first_bin, last_bin in ((bounds + 1) * _SINE_BIN_COUNT / 2).astype(int).tolist():
        sine_mask[first_bin : last_bin + 1] = True
    up = rotation[2].astype(np.float32)
    candidates = scene.take_points(find_points_by_elevation(scene.points, up, origin.astype(np.float32), sine_mask))
    if not len(candidates.points):
        return candidates
    matrix = np.column_stack([rotation, -rotation @ origin]).astype(np.float32)
    return candidates.take_points(match_beams(transform_points(candidates.points, matrix), None, layout).kept)
