"""Ground plane fitting and leveling, which make the sensor's mounting height and tilt irrelevant."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray, FloatArray
from lidar_seg_ros.common.geometry import make_leveling_rotation, rotate_points, subtract_origin, transform_points
from lidar_seg_ros.preprocessing.cell_minima import CellMinima, find_cell_minima
from lidar_seg_ros.preprocessing.origin import sample_points
from lidar_seg_ros.preprocessing.planes import INLIER_THRESHOLD_M, refine_plane, sample_planes, score_planes

Z_AXIS = np.array([0.0, 0.0, 1.0])
TYPICAL_HEIGHT_M = 1.7  # of a sensor on a vehicle
MIN_HEIGHT_M = -0.5  # a vehicle frame's origin is on the ground; no origin is far below it
RANSAC_SAMPLES = np.random.default_rng(0).random((192, 3)).astype(np.float32)  # fixed, for a deterministic fit

_MIN_TILT_COSINE = math.cos(math.radians(30))  # between the ground's normal and the assumed up
_LEVEL_TILT_RAD = math.radians(6)  # the standard deviation of the prior on that angle
_STEEP_PRIOR = 0.25  # its floor, so that a well supported slope still wins
_PREVIOUS_PRIOR = 2.0  # for planes that resemble the previous scan's
_OBSTRUCTED_WEIGHT = 0.15  # of a cell in which something stands: its lowest point need not be on the ground
_OVERHEAD_PENALTY = 10  # multiplies the weight of the points below a plane that is above the origin
_GROUND_CUTOFF_M = 0.3
_HALF_LAYER_M = 0.12
_MIN_CLEAR_CELL_COUNT = 6
_MAX_LINE_WIDTH_M = 0.25

_MAX_EDGE_ON_HEIGHT_M = 0.35
_MIN_CROSS_SECTION_HEIGHT_M = -0.6  # lower points can be reflections, or the terrain beside a bridge
_MAX_SURFACE_THICKNESS_M = 0.2  # within one cell
_MAX_CROSS_SECTION_FRACTION = 0.4  # of the points on a plane; real ground has up to 0.3, and usually under 0.1

_MAX_PATCH_CELL_COUNT = 250
_MAX_PATCH_WEIGHT = 50
_MIN_PATCH_RESULTANT = 0.8  # the length of the mean direction to its cells; 1 if they are all on one side
_MIN_PATCH_RANGE_M = 4.0
_MAX_OBJECT_TOP_DEPTH_M = 1.2  # below the sensor; a deeper plane needs less evidence
_MAX_PATCH_EXTRAPOLATION_M = 0.5  # the height change from the patch to the sensor
_PATCH_TILT_COSINE = math.cos(math.radians(8))  # a steeper distant patch is more likely a bank than a tilted sensor

_NEAREST_CELL_COUNT = 24
_ROAD_CUTOFF_M = 0.1  # excludes the shoulders, which would tilt so narrow a plane
_STRIP_HALF_WIDTH_M = 1.5
_MIN_STRIP_LENGTH_M = 12.0
_MIN_STRIP_CELL_COUNT = 12
_MIN_STRIP_INLIER_FRACTION = 0.8
_STRIP_NORMALS = np.array([[math.cos(angle), math.sin(angle)] for angle in np.radians(np.arange(0, 180, 2))])


@dataclass(frozen=True)
class GroundPlane:
    normal: FloatArray  # (3,) upward unit vector, in the cloud's frame
    height: float  # of `origin` above the ground, in meters
    origin: FloatArray = field(default_factory=lambda: np.zeros(3))  # (3,) float64 sensor position, in that frame
    is_measured: bool = True  # False if the scan shows no ground, so that this plane is an assumption
    is_origin_approximate: bool = False  # `origin` is then near the sensor, at an assumed height

    @property
    def tilt(self) -> float:
        """The angle between the cloud's z axis and `normal`, in degrees."""
        return float(np.degrees(np.arccos(np.clip(self.normal[2], -1, 1))))

    def level_points(self, points: FloatArray) -> FloatArray:
        """Transform (N, 3) offsets from `origin` to the frame in which this plane is z = 0. Returns float32."""
        matrix = np.zeros((3, 4), np.float32)
        matrix[:, :3] = make_leveling_rotation(self.normal)
        matrix[2, 3] = self.height
        return transform_points(points, matrix)

    def level_input_points(self, points: FloatArray) -> FloatArray:
        """Like `level_points`, for (N, 3) float32 or float64 points in the cloud's frame."""
        return self.level_points(subtract_origin(points, self.origin) if self.origin.any() else points)


class GroundFit(NamedTuple):
    plane: GroundPlane
    support: float  # about the visible ground's area in square meters, discounted with the range; positive
    is_distant_patch: bool  # the visible ground is too small and too far away to be extrapolated to the sensor


def fit_ground_plane(points: FloatArray, up: FloatArray = Z_AXIS, previous: GroundPlane | None = None) -> GroundPlane:
    """Return the plane of `find_ground`, or that of `assume_ground` if there is none."""
    fit = find_ground(points, up, previous)
    return assume_ground(points, up, previous) if fit is None else fit.plane


def assume_ground(points: FloatArray, up: FloatArray, previous: GroundPlane | None) -> GroundPlane:
    """Return an unmeasured plane at the previous or the typical height, or lower if many (N, 3) `points` are below."""
    previous = _keep_if_aligned(previous, up)
    normal, height = (up, TYPICAL_HEIGHT_M) if previous is None else (previous.normal, previous.height)
    lowest = np.percentile(points @ normal.astype(np.float32), 10, method="lower")  # ignores reflections and ditches
    return GroundPlane(normal, max(height, -float(lowest)), is_measured=False)


def find_ground(
    points: FloatArray, up: FloatArray, previous: GroundPlane | None, is_up_expected: bool = True
) -> GroundFit | None:
    """Fit the plane with the most cell minima on it and the fewest below it.

    Args:
        points: (N, 3) float32 valid returns, relative to the sensor.
        up: (3,) unit vector. The plane's normal is within 30 degrees of it.
        previous: the plane of the sensor's previous scan, which is preferred to equally supported ones.
        is_up_expected: False if `up` is only a trial direction, which a small patch of ground may correct.
    """
    rotation = make_leveling_rotation(up)
    cells = find_cell_minima(points if up[2] == 1 else rotate_points(points, rotation))
    if np.count_nonzero(cells.is_clear) < _MIN_CLEAR_CELL_COUNT:
        return None
    weights = np.where(cells.is_clear, cells.weights, cells.weights * np.float32(_OBSTRUCTED_WEIGHT))
    planes = sample_planes(cells.coordinates, weights, RANSAC_SAMPLES)
    previous = _keep_if_aligned(previous, up)
    previous_plane = None
    if previous is not None and previous.is_measured:
        planes[0] = previous_plane = np.append(rotation @ previous.normal, previous.height)
    supports = _compute_supports(cells, weights, planes)
    scores = supports * _compute_priors(planes, previous_plane)
    best = scores.argmax()
    if scores[best] <= 0:
        return None
    plane = refine_plane(cells.coordinates, weights, planes[best].astype(np.float64), _GROUND_CUTOFF_M)
    is_inlier = _select_inliers(cells, plane) & cells.is_clear
    inliers = cells.coordinates[:, is_inlier]
    if inliers.shape[1] < _MIN_CLEAR_CELL_COUNT:
        return None
    if not is_up_expected and inliers.shape[1] < _MAX_PATCH_CELL_COUNT and _is_collinear(inliers[:2]):
        return None
    ground = GroundPlane(plane[:3] @ rotation, float(plane[3]))
    if abs(ground.height) < _MAX_EDGE_ON_HEIGHT_M and _is_cross_section(points, ground):
        return None
    clear_weight = float(cells.weights @ is_inlier)
    support = min(float(supports[best]), clear_weight)
    if (road := _find_raised_road(cells, weights, plane, previous_plane)) is not None:
        return GroundFit(GroundPlane(road[:3] @ rotation, float(road[3])), support, is_distant_patch=False)
    is_small = inliers.shape[1] < _MAX_PATCH_CELL_COUNT and clear_weight < _MAX_PATCH_WEIGHT
    ranges = np.hypot(*inliers[:2]) + 1e-6
    is_one_sided = is_small and np.hypot(*(inliers[:2] / ranges).mean(axis=1)) > _MIN_PATCH_RESULTANT
    if is_one_sided and not _is_surface(points, ground):
        return None
    is_patch = bool(is_one_sided and ranges.min() > _MIN_PATCH_RANGE_M)
    if is_patch and is_up_expected:
        normal = up if previous is None else previous.normal
        nearest = inliers[:, ranges.argsort()[:_MIN_CLEAR_CELL_COUNT]]
        ground = _level_patch(ground, normal, nearest.T @ rotation)
        if not ground.is_measured and ground.height < -MIN_HEIGHT_M:
            return None
    return GroundFit(ground, support, is_patch)


def _keep_if_aligned(previous: GroundPlane | None, up: FloatArray) -> GroundPlane | None:
    return previous if previous is not None and previous.normal @ up > _MIN_TILT_COSINE else None


def _level_patch(patch: GroundPlane, normal: FloatArray, nearest: FloatArray) -> GroundPlane:
    """Return `patch`, or if its slope is unreliable, the plane with `normal` through its (K, 3) `nearest` points."""
    height = -float(np.median(nearest @ normal))
    is_steep = patch.normal @ normal < _PATCH_TILT_COSINE
    if is_steep or abs(height - patch.height) > _MAX_PATCH_EXTRAPOLATION_M:
        return GroundPlane(normal, height, is_measured=not is_steep)
    return patch


def _is_surface(points: FloatArray, ground: GroundPlane) -> bool:
    """Whether rays end on `ground`. A plane that merely joins the tops of cars and hedges lets them pass through."""
    heights = points @ ground.normal.astype(np.float32) + np.float32(ground.height)
    on_count, above_count = count_layer_points(heights)
    margin = 1 if ground.height < _MAX_OBJECT_TOP_DEPTH_M else 0.4
    return on_count > margin * max(1.2 * above_count, 2 * int(np.count_nonzero(heights < -0.16)))


def _is_collinear(coordinates: FloatArray) -> bool:
    """Whether most of the (2, C) `coordinates` lie on one line, as on a pole, and so do not determine a plane."""
    offsets = np.sort(_STRIP_NORMALS @ coordinates, axis=1)
    outlier_count = coordinates.shape[1] // 5  # on each side
    return bool((offsets[:, -1 - outlier_count] - offsets[:, outlier_count]).min() < _MAX_LINE_WIDTH_M)


def _is_cross_section(points: FloatArray, ground: GroundPlane) -> bool:
    """Whether many of the (N, 3) `points` on `ground` have lower points in their 1 m cell, so that they lie on walls.

    Near-horizontal beams produce such a plane through the sensor, if nearby objects block the lower beams.
    """
    x, y, z = ground.level_points(sample_points(points)).T
    cell_keys, point_to_cell = np.unique(np.floor(x) * 2048 + np.floor(y), return_inverse=True)
    min_heights = np.full(len(cell_keys), np.inf, np.float32)
    np.minimum.at(min_heights, point_to_cell, np.where(z > _MIN_CROSS_SECTION_HEIGHT_M, z, np.inf))
    clearances = (z - min_heights[point_to_cell])[abs(z) < _HALF_LAYER_M]
    return bool(np.count_nonzero(clearances > _MAX_SURFACE_THICKNESS_M) > _MAX_CROSS_SECTION_FRACTION * len(clearances))


def count_layer_points(heights: FloatArray) -> tuple[int, int]:
    """Return how many of the (N,) `heights` are in a thin layer around zero, and how many in the next one above."""
    on_count = np.count_nonzero(abs(heights) < _HALF_LAYER_M)
    return int(on_count), int(np.count_nonzero(abs(heights - 0.28) < _HALF_LAYER_M))


def _compute_supports(cells: CellMinima, weights: FloatArray, planes: FloatArray) -> FloatArray:
    on, below, _ = score_planes(cells.coordinates, weights, cells.weights, planes)
    supports: FloatArray = on - below * np.where(planes[:, 3] < MIN_HEIGHT_M, _OVERHEAD_PENALTY, 1)
    return supports


def _compute_priors(planes: FloatArray, previous_plane: FloatArray | None) -> FloatArray:
    """Return (T,) factors that favor level planes, and those near `previous_plane`."""
    priors: FloatArray = _STEEP_PRIOR + (1 - _STEEP_PRIOR) * np.exp((planes[:, 2] - 1) / _LEVEL_TILT_RAD**2)
    if previous_plane is not None:
        is_parallel = planes[:, :3] @ previous_plane[:3] > math.cos(_LEVEL_TILT_RAD / 2)
        priors[is_parallel & (abs(planes[:, 3] - previous_plane[3]) < INLIER_THRESHOLD_M)] = _PREVIOUS_PRIOR
    priors[planes[:, 2] < _MIN_TILT_COSINE] = 0
    return priors


def _select_inliers(cells: CellMinima, plane: FloatArray) -> BoolArray:
    is_inlier: BoolArray = abs(plane[:3] @ cells.coordinates + plane[3]) < INLIER_THRESHOLD_M
    return is_inlier


def _find_raised_road(
    cells: CellMinima, weights: FloatArray, terrain: FloatArray, previous_plane: FloatArray | None
) -> FloatArray | None:
    """Return the plane of a road that is above the larger `terrain` plane, as on an embankment or a bridge.

    Such a road contains the nearest ground, and a long strip that leads to the sensor.
    """
    clear_weights = cells.weights * cells.is_clear
    nearest = np.argpartition(-clear_weights, min(_NEAREST_CELL_COUNT, len(weights) - 1))[:_NEAREST_CELL_COUNT]
    coordinates = cells.coordinates.take(nearest, axis=1)
    is_raised = cells.is_clear[nearest] & (terrain[:3] @ coordinates + terrain[3] > 2 * INLIER_THRESHOLD_M)
    if np.count_nonzero(is_raised) < _NEAREST_CELL_COUNT / 2:
        return None
    planes = sample_planes(coordinates, is_raised.astype(np.float32), RANSAC_SAMPLES)
    if previous_plane is not None:
        planes[0] = previous_plane
    near_counts = score_planes(coordinates, is_raised.astype(np.float32), weights[nearest], planes)[0]
    on = score_planes(cells.coordinates, weights, weights, planes)[0]
    scores = near_counts * on * _compute_priors(planes, previous_plane)
    road = refine_plane(cells.coordinates, weights, planes[scores.argmax()].astype(np.float64), _GROUND_CUTOFF_M)
    road = refine_plane(cells.coordinates, weights, road, _ROAD_CUTOFF_M)
    is_above_terrain = MIN_HEIGHT_M < road[3] < terrain[3] - 2 * INLIER_THRESHOLD_M
    if not is_above_terrain or road[:3] @ terrain[:3] < math.cos(_LEVEL_TILT_RAD):
        return None
    is_inlier = _select_inliers(cells, road) & cells.is_clear
    in_strip = abs(_STRIP_NORMALS @ cells.coordinates[:2]) < _STRIP_HALF_WIDTH_M
    counts = np.count_nonzero(in_strip & is_inlier, axis=1)
    is_road = (counts >= _MIN_STRIP_CELL_COUNT) & (counts >= _MIN_STRIP_INLIER_FRACTION * in_strip.sum(axis=1))
    ranges = np.hypot(*cells.coordinates[:2])
    return (
        road if any(np.ptp(ranges[strip & is_inlier]) >= _MIN_STRIP_LENGTH_M for strip in in_strip[is_road]) else None
    )
