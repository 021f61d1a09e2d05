"""Sweep accumulation: earlier scans fill the gaps between the beams of a sparse sensor."""

import math
from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, UInt8Array
from lidar_seg_ros.common.geometry import transform_points
from lidar_seg_ros.preprocessing.preprocessor import PreprocessedScan
from lidar_seg_ros.sensor.angles import compute_azimuth_bins, compute_elevations
from lidar_seg_ros.sensor.beams import find_beams
from lidar_seg_ros.temporal.poses import apply_pose, invert_pose
from lidar_seg_ros.temporal.roles import Role
from lidar_seg_ros.temporal.visibility import FREE, OCCUPIED, RangeImage

_MAX_SWEEP_COUNT = 5
_MAX_POINT_COUNT = 200_000  # of all sweeps, which bounds the time and memory
_DENSE_BEAM_FRACTION = 0.66  # of the model's beam count; a scan with more beams gets no sweeps
_TARGET_BEAM_FRACTION = 1.25  # the beams of different sweeps partly coincide
_COLUMN_COUNT = 900
_ROW_HEIGHT_DEG = 0.25
_MIN_DISPLACEMENT_M = 0.3  # a sweep from nearer than this repeats the same rays
_PROBE_POINTS = 5.0 * np.vstack([np.eye(3), -np.eye(3)])  # their displacement includes the rotation
_MAX_AGE_S = 5.0
_MAX_RAY_GAP_M = 0.6

_GROUND_CELL_SIZE_M = 1.0
_GROUND_GRID_WIDTH = 60
_GROUND_COORDINATES = (np.arange(_GROUND_GRID_WIDTH) + 0.5 - _GROUND_GRID_WIDTH / 2) * _GROUND_CELL_SIZE_M
_GROUND_CELLS = np.array([(x, y, 1) for x in _GROUND_COORDINATES for y in _GROUND_COORDINATES])
_MAX_GROUND_DIFFERENCE_M = 0.7
_GROUND_NOISE_M = 0.02
_GROUND_DAMPING = np.diag([20.0, 20.0, 1.0])  # without shared cells there is no correction
_IRLS_ITERATIONS = 5


class Sweep(NamedTuple):
    points: FloatArray  # (N, 3) float32, leveled
    roles: UInt8Array  # (N,)
    pose: FloatArray  # (4, 4), from the leveled frame to the fixed frame
    time_s: float
    has_repeating_rays: bool


def compute_sweep_count(scan: PreprocessedScan, model_beam_count: int) -> int:
    """Return how many scans like `scan` are as dense as one with `model_beam_count` beams."""
    if scan.match is not None:
        beam_count = len(scan.match.image)
    else:
        # Beams that point at the sky have few returns, so only the ring numbers show them.
        ring_count = 0 if scan.ring is None else len(np.unique(scan.ring[::7]))
        offsets = scan.network_points - np.array([0, 0, scan.ground.height], np.float32)
        # A sensor that is tilted in one of the two frames has beams that cross several rows there.
        beam_count = max(ring_count, min(_count_rows(scan.points), _count_rows(offsets)))
    if beam_count > _DENSE_BEAM_FRACTION * model_beam_count:
        return 1
    point_count = len(scan.points if scan.match is None else scan.match.kept)
    sweep_count = math.ceil(_TARGET_BEAM_FRACTION * model_beam_count / beam_count)
    return max(min(sweep_count, _MAX_SWEEP_COUNT, _MAX_POINT_COUNT // point_count), 1)


def has_repeating_rays(scan: PreprocessedScan) -> bool:
    """Return whether the sensor has fixed beams. A stationary one without them still sees new points in each scan."""
    return scan.ring is not None or scan.match is not None or find_beams(scan.points) is not None


def _count_rows(offsets: FloatArray) -> int:
    """Return the number of distinct elevations in a well-filled azimuth column, for any scan pattern."""
    rows = ((compute_elevations(offsets) + 90) / _ROW_HEIGHT_DEG).astype(np.int32)
    occupancy = np.zeros((_COLUMN_COUNT, round(180 / _ROW_HEIGHT_DEG) + 1), np.bool_)
    occupancy[compute_azimuth_bins(offsets, _COLUMN_COUNT), rows] = True
    row_counts = occupancy.sum(axis=1, dtype=np.uint16)
    return int(np.percentile(row_counts[row_counts > 0], 80))


class SweepBuffer:
    """The latest scans from distinct viewpoints, so that a slow sensor gains as much as a fast one."""

    def __init__(self) -> None:
        self._sweeps: list[Sweep] = []

    def add_sweep(self, sweep: Sweep) -> None:
        if not self._sweeps or _is_distinct(sweep, self._sweeps[-1]):
            self._sweeps = [*self._sweeps[1 - _MAX_SWEEP_COUNT :], sweep]

    def collect_points(self, present: Sweep, sensor_height: float, max_count: int) -> list[FloatArray]:
        """Return the (M, 3) points of up to `max_count` sweeps in the frame of `present`, unless it contradicts them.

        A movable object is only filled in where `present` has a return at the same range, so it leaves no trail.
        """
        self._sweeps = [sweep for sweep in self._sweeps if present.time_s - sweep.time_s <= _MAX_AGE_S]
        sweeps = [sweep for sweep in reversed(self._sweeps) if _is_distinct(present, sweep)][:max_count]
        if not sweeps:
            return []
        image = RangeImage(present.points, present.roles == Role.GROUND.value, sensor_height)
        present_heights = _rasterize_ground(present, np.eye(4))
        clouds = []
        for sweep in sweeps:
            pose = invert_pose(present.pose) @ sweep.pose
            pose = _align_ground(present_heights, _rasterize_ground(sweep, pose)) @ pose
            indices = np.flatnonzero(sweep.roles != Role.GROUND.value)
            roles = sweep.roles.take(indices)
            states = image.classify_space(sweep.points.take(indices, axis=0), pose, _MAX_RAY_GAP_M)
            kept_mask = np.ones(len(sweep.points), np.bool_)
            kept_mask[indices] = np.where(
                roles == Role.STRUCTURE.value, states != FREE, (states == OCCUPIED) & (roles != Role.NOISE.value)
            )
            clouds.append(transform_points(sweep.points.compress(kept_mask, axis=0), pose[:3].astype(np.float32)))
        return clouds


def _rasterize_ground(sweep: Sweep, pose: FloatArray) -> FloatArray:
    """Return the mean ground height in each cell of a flattened grid, after applying `pose`; NaN for an empty cell."""
    points = sweep.points[::2].compress(sweep.roles[::2] == Role.GROUND.value, axis=0)
    x, y, z = transform_points(points, pose[:3].astype(np.float32)).T
    is_inside = np.maximum(abs(x), abs(y)) < _GROUND_CELL_SIZE_M * (_GROUND_GRID_WIDTH / 2 - 0.01)
    rows, columns = ((values / _GROUND_CELL_SIZE_M + _GROUND_GRID_WIDTH / 2).astype(np.int64) for values in (x, y))
    cells = (rows * _GROUND_GRID_WIDTH + columns)[is_inside]
    with np.errstate(invalid="ignore"):
        return np.bincount(cells, z[is_inside], len(_GROUND_CELLS)) / np.bincount(cells, None, len(_GROUND_CELLS))


def _align_ground(target_heights: FloatArray, source_heights: FloatArray) -> FloatArray:
    """Return the small (4, 4) correction of height, roll and pitch that puts one ground raster on another.

    The network tells road from terrain by centimeters of roughness. Odometry is not that accurate, and a wheeled
    robot's has no roll or pitch at all.
    """
    differences = target_heights - source_heights
    is_shared = abs(differences) < _MAX_GROUND_DIFFERENCE_M
    cells, differences = _GROUND_CELLS[is_shared], differences[is_shared]
    weights: FloatArray = np.ones(len(cells))
    for _ in range(_IRLS_ITERATIONS):
        weighted_cells = cells.T * weights
        plane = np.linalg.solve(weighted_cells @ cells + _GROUND_DAMPING, weighted_cells @ differences)
        weights = 1 / (1 + ((differences - cells @ plane) / _GROUND_NOISE_M) ** 2)
    a, b, c = plane
    return np.array([[1, 0, -a, 0], [0, 1, -b, 0], [a, b, 1, c], [0, 0, 0, 1]])


def _is_distinct(first: Sweep, second: Sweep) -> bool:
    if not first.has_repeating_rays:
        return True
    displacements = apply_pose(first.pose, _PROBE_POINTS) - apply_pose(second.pose, _PROBE_POINTS)
    return bool(np.linalg.norm(displacements, axis=1).max() >= _MIN_DISPLACEMENT_M)
