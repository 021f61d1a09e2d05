"""A simple straight street for the demo and the tests. It is not used as training data."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray, PointCloud
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.sensor.layouts import BeamLayout
from lidar_seg_ros.simulation.ray_casting import (
    BOX,
    ELLIPSOID,
    Material,
    cast_rays,
    compute_ray_directions,
    make_primitive,
)

_POINT_DTYPE = np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4"), ("ring", "u2"), ("truth", "u2")])

_MAX_RANGE_M = 80.0
_MIN_X_M, _MAX_X_M = -90.0, 150.0  # the street runs along x
_LANE_Y_M = -0.8  # of the sensor
_CURB_Y_M = 5.0
_LAWN_Y_M = 7.5
_CURB_HEIGHT_M = 0.14
_PENETRATION_DEPTHS_M = {ClassId.TERRAIN: 0.04, ClassId.VEGETATION: 0.4}

_Vector = tuple[float, float, float]


class Street:
    """A road with curbs, sidewalks, lawns, houses, trees, lamp posts, parked cars and people."""

    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)
        self._primitives = [_make_part(ClassId.ROAD, BOX, (0, 0, -1), (500, _CURB_Y_M, 1))]
        for side in (-1, 1):
            self._primitives += _make_roadside(side, self._rng)

    @staticmethod
    def get_pose(x: float = 0.0, height: float = 1.8, heading: float = 0.0) -> FloatArray:
        """Return the (4, 4) transform from the frame of the scan with these arguments to the street's."""
        cos, sin = np.cos(heading), np.sin(heading)
        return np.array([[cos, -sin, 0, x], [sin, cos, 0, _LANE_Y_M], [0, 0, 1, height], [0, 0, 0, 1]])

    def scan(
        self,
        layout: BeamLayout,
        x: float = 0.0,
        height: float = 1.8,
        heading: float = 0.0,
        road_users: Sequence[FloatArray] = (),
    ) -> PointCloud:
        """Simulate a scan from `x` meters along the street and `height` meters above the road.

        `heading` is in radians. `road_users` are additional primitives, from `make_car` and `make_person`.
        Returns a (beams, columns) cloud in the sensor's frame. A ray without a hit has NaN coordinates and truth 0.
        """
        elevations = np.radians(layout.elevations)[:, None]
        azimuths = np.arange(layout.columns) * 2 * np.pi / layout.columns
        rays = compute_ray_directions(elevations, azimuths)
        street_rays = compute_ray_directions(elevations, azimuths + heading) if heading else rays
        ranges = np.full(len(rays), _MAX_RANGE_M, np.float32)
        class_ids = np.zeros(len(rays), np.int32)
        primitives = np.array([*self._primitives, *road_users])
        cast_rays(primitives, np.array([x, _LANE_Y_M, height]), street_rays, ranges, class_ids, self._rng)
        measured_ranges = np.where(class_ids > 0, ranges + self._rng.normal(0, 0.01, len(rays)), np.nan)
        cloud = np.zeros(len(rays), _POINT_DTYPE)
        cloud["x"], cloud["y"], cloud["z"] = rays.T * measured_ranges
        cloud["ring"] = np.arange(len(rays)) // layout.columns
        cloud["truth"] = class_ids
        return cloud.reshape(-1, layout.columns)


def _make_part(class_id: ClassId, shape: int, center: _Vector, half_size: _Vector) -> FloatArray:
    return make_primitive(shape, center, half_size, Material(class_id, _PENETRATION_DEPTHS_M.get(class_id, 0)))


def _make_roadside(side: int, rng: Generator) -> Iterator[FloatArray]:
    """Yield the primitives on one side of the road; `side` is the sign of y."""

    def sample_positions(min_spacing_m: float, max_spacing_m: float) -> list[float]:
        spacings = rng.uniform(min_spacing_m, max_spacing_m, int((_MAX_X_M - _MIN_X_M) / min_spacing_m))
        return [float(x) for x in _MIN_X_M + np.cumsum(spacings) if x < _MAX_X_M]

    sidewalk_center = 0, side * (_CURB_Y_M + _LAWN_Y_M) / 2, _CURB_HEIGHT_M - 1
    yield _make_part(ClassId.SIDEWALK, BOX, sidewalk_center, (500, (_LAWN_Y_M - _CURB_Y_M) / 2, 1))
    yield _make_part(ClassId.TERRAIN, BOX, (0, side * (_LAWN_Y_M + 100), _CURB_HEIGHT_M + 0.05 - 1), (500, 100, 1))
    for x in sample_positions(15, 22):
        half_height = rng.uniform(3, 6)
        y = side * rng.uniform(17, 20)
        yield _make_part(ClassId.BUILDING, BOX, (x, y, half_height), (rng.uniform(5, 7), 5, half_height))
    for x in sample_positions(9, 18):
        y = side * rng.uniform(8.5, 10)
        radius = rng.uniform(1.6, 2.6)
        yield _make_part(ClassId.TRUNK, ELLIPSOID, (x, y, 0), (0.2, 0.2, 4.5))
        yield _make_part(ClassId.VEGETATION, ELLIPSOID, (x, y, 2.4 + radius), (radius, radius, radius))
    for x in sample_positions(20, 30):
        yield _make_part(ClassId.POLE, ELLIPSOID, (x, side * (_CURB_Y_M + 0.3), 0), (0.09, 0.09, 7))
    for x in sample_positions(6, 20):
        yield from make_car(x, side * (_CURB_Y_M - 1.1), ClassId.CAR, half_length=rng.uniform(2, 2.3))
    for x in sample_positions(6, 20):
        yield from make_person(x, side * rng.uniform(_CURB_Y_M + 0.9, _LAWN_Y_M - 0.5), ClassId.PERSON)


def make_car(x: float, y: float, class_id: ClassId = ClassId.MOVING_CAR, half_length: float = 2.1) -> list[FloatArray]:
    """Return the primitives of a car on the road at (`x`, `y`) meters, parallel to the street."""
    return [
        _make_part(class_id, BOX, (x, y, 0.55), (half_length - 0.1, 0.85, 0.3)),
        _make_part(class_id, ELLIPSOID, (x, y, 0.65), (half_length + 0.15, 0.9, 0.4)),
        _make_part(class_id, ELLIPSOID, (x - 0.2, y, 0.85), (1.6, 0.82, 0.65)),
        *(
            _make_part(class_id, ELLIPSOID, (x + dx, y + dy, 0.32), (0.32, 0.14, 0.32))
            for dx in (-1.3, 1.3)
            for dy in (-0.78, 0.78)
        ),
    ]


def make_person(x: float, y: float, class_id: ClassId = ClassId.MOVING_PERSON) -> list[FloatArray]:
    """Return the primitives of a person at (`x`, `y`) meters, on the road or beside it."""
    z = _CURB_HEIGHT_M if abs(y) > _CURB_Y_M else 0.0
    return [
        *(_make_part(class_id, ELLIPSOID, (x + d, y + d, z + 0.5), (0.1, 0.1, 0.55)) for d in (-0.12, 0.12)),
        _make_part(class_id, ELLIPSOID, (x, y, z + 1.15), (0.17, 0.27, 0.42)),
        _make_part(class_id, ELLIPSOID, (x, y, z + 1.63), (0.1, 0.1, 0.13)),
    ]
