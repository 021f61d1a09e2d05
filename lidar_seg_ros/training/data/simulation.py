"""Simulated scenes: a random town or room, measured by a random sensor."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.common.geometry import make_z_rotation, transform_points
from lidar_seg_ros.sensor.layouts import BeamLayout
from lidar_seg_ros.simulation.ray_casting import compute_ray_directions
from lidar_seg_ros.simulation.room import Room
from lidar_seg_ros.simulation.town import MAX_RANGE_M, Town
from lidar_seg_ros.training.data import emulation
from lidar_seg_ros.training.data.scene import GROUND_ROLES, MIN_POINT_COUNT, Scene, Sector, encode_class_ids

_MAX_RAY_COUNT = 36_000  # per sensor
_MIN_RANGE_M = 0.7
_SENSOR_PROBABILITIES = {"spinning": 0.56, "rig": 0.2, "sweeps": 0.07, "solid state": 0.11, "dome": 0.06}
_INDOOR_SENSOR_PROBABILITIES = {"spinning": 0.6, "solid state": 0.15, "dome": 0.25}
_VEHICLE_CLASS_IDS = ClassId.CAR, ClassId.TRUCK, ClassId.BUS, ClassId.OTHER_VEHICLE
_GROUND_CLASS_IDS = ClassId.ROAD, ClassId.PARKING, ClassId.SIDEWALK, ClassId.OTHER_GROUND, ClassId.TERRAIN


class _Rays(NamedTuple):
    directions: FloatArray  # (N, 3) float32 unit vectors, in the scene's frame
    beam_indices: IntArray  # (N,), each less than 128


def sample_simulated_scene(half_width_deg: int, rng: Generator, is_indoor: bool = False) -> Scene:
    """Scan a sector of a random town or room with a random sensor or rig. The result is leveled and centered on +x."""
    world = Room(rng) if is_indoor else Town(rng, np.radians(min(half_width_deg + 10, 180)))
    probabilities = _INDOOR_SENSOR_PROBABILITIES if is_indoor else _SENSOR_PROBABILITIES
    sensor_type = list(probabilities)[rng.multinomial(1, list(probabilities.values())).argmax()]
    height_m = _sample_sensor_height(is_indoor, rng)
    scanner = _Scanner(world, height_m, rng)

    def sample_rig_scan() -> Scene:
        rotation, origin = emulation.sample_extrinsics(40, rng)
        rays = _make_spinning_rays(emulation.sample_layout(16, rng), rotation, half_width_deg)
        return scanner.measure_rays(rays, origin * [1, 1, 0.2 * height_m])

    if sensor_type == "rig":
        scene = emulation.merge_sensor_scans(sample_rig_scan, rng)
    elif sensor_type == "sweeps":
        layout = emulation.sample_layout(32, rng)
        rays = _make_spinning_rays(layout, emulation.sample_extrinsics(3, rng)[0], half_width_deg, _MAX_RAY_COUNT // 3)
        scene = emulation.accumulate_sweeps(lambda offset: scanner.measure_rays(rays, offset), rng)
    elif sensor_type == "solid state":
        scene = scanner.measure_rays(_sample_solid_state_rays(half_width_deg, rng), np.zeros(3))
    elif sensor_type == "dome":
        scene = scanner.measure_rays(_sample_dome_rays(half_width_deg, rng), np.zeros(3))
    else:
        rotation, _ = emulation.sample_extrinsics(2.5 if rng.random() < 0.85 else 25, rng)
        rays = _make_spinning_rays(_sample_spinning_layout(rng), rotation, half_width_deg)
        scene = scanner.measure_rays(rays, np.zeros(3))
    if len(scene.points) < MIN_POINT_COUNT:
        return sample_simulated_scene(half_width_deg, rng, is_indoor)
    # The ground fit of a real scan puts z = 0 between the road and the sidewalks.
    sample = scene.take_points(np.arange(0, len(scene.points), 16))
    if len(ground_z := sample.points[sample.has_role(*GROUND_ROLES), 2]):
        scene.points[:, 2] -= np.clip(np.median(ground_z), 0, 0.15)
    return scene


def _sample_sensor_height(is_indoor: bool, rng: Generator) -> float:
    """Sample a car's roof, a small robot or any other mounting, in meters above the ground."""
    if is_indoor:
        return rng.uniform(0.2, 0.8) if rng.random() < 0.55 else rng.uniform(0.8, 1.9)
    variant = rng.random()
    return rng.uniform(1.6, 2.2) if variant < 0.72 else rng.uniform(0.25, 1) if variant < 0.86 else rng.uniform(1, 4)


def _sample_spinning_layout(rng: Generator) -> BeamLayout:
    """Sample at most 64 beams. Layouts that resolve the nearby ground are favored, because curbs are hard to learn."""
    if rng.random() < 0.25:
        fractions = np.linspace(0, 1, 64) ** rng.uniform(0.75, 1)
        return BeamLayout("downward", np.interp(fractions, [0, 1], rng.uniform([-28, 1], [-20, 6])), 2048)
    layouts = emulation.sample_layout(128, rng), emulation.sample_layout(64, rng)
    layout = layouts[0] if rng.random() < 0.4 else max(layouts, key=lambda layout: np.mean(layout.elevations < -5))
    beam_stride = -(-len(layout.elevations) // 64)
    return BeamLayout("random", layout.elevations[::beam_stride] * rng.uniform(0.9, 1.15), layout.columns)


def _make_spinning_rays(
    layout: BeamLayout, rotation: FloatArray, half_width_deg: int, max_ray_count: int = _MAX_RAY_COUNT
) -> _Rays:
    """Return the rays of the columns that face the sector. `rotation` is (3, 3), into the sensor's frame."""
    beam_count = len(layout.elevations)
    column_count = min(layout.columns * half_width_deg // 180, max_ray_count // beam_count)
    center_rad = np.arctan2(rotation[1, 0], rotation[0, 0])
    azimuths = center_rad + np.radians(half_width_deg) * np.linspace(-1, 1, column_count, endpoint=False)
    directions = compute_ray_directions(np.radians(layout.elevations[:, None]), azimuths)
    matrix = np.column_stack([rotation.T, np.zeros(3)]).astype(np.float32, order="C")
    return _Rays(transform_points(directions, matrix), np.arange(beam_count).repeat(column_count))


def _sample_solid_state_rays(half_width_deg: int, rng: Generator) -> _Rays:
    """Sample a forward-facing pattern: a raster of curved lines, a rosette or a uniform scatter."""
    uniform = rng.uniform
    ray_count = int(rng.integers(_MAX_RAY_COUNT // 4, _MAX_RAY_COUNT))
    phases = np.linspace(0, 1, ray_count, endpoint=False)
    variant = rng.random()
    if variant < 0.35:
        lines, u = np.divmod(phases * (line_count := rng.integers(48, 128)), 1)
        u = 2 * u - 1
        v = 2 * lines / line_count - 1 + uniform(0, 0.1) * np.cos(u * np.pi * rng.choice([0.5, 5]))
    elif variant < 0.7:  # two counter-rotating prisms
        first_angles, second_angles = uniform(15, 120, (2, 1)) * 2 * np.pi * phases
        u, v = (np.cos(first_angles) + np.cos(second_angles)) / 2, (np.sin(first_angles) - np.sin(second_angles)) / 2
    else:
        u, v = uniform(-1, 1, (2, ray_count))
    elevations = np.radians(uniform(-8, 2) + uniform(10, 38) * v)
    azimuths = np.radians(min(uniform(20, 70), half_width_deg)) * u
    return _Rays(compute_ray_directions(elevations, azimuths), np.zeros(ray_count, np.int64))


def _sample_dome_rays(half_width_deg: int, rng: Generator) -> _Rays:
    """Sample a pattern that covers most of a hemisphere: a scatter that faces up or down, or rings in any direction."""
    if rng.random() < 0.55:
        ray_count = int(rng.integers(20_000, 60_000)) * half_width_deg // 180
        elevations = np.radians(rng.uniform(-7, 52, ray_count)) * (1 if rng.random() < 0.7 else -1)
        azimuths = np.radians(half_width_deg) * rng.uniform(-1, 1, ray_count)
        elevations -= np.radians(rng.uniform(0, 25)) * np.cos(azimuths) * (rng.random() < 0.5)
        return _Rays(compute_ray_directions(elevations, azimuths), np.zeros(ray_count, np.int64))
    layout = BeamLayout("dome", np.linspace(-88, 0, rng.choice([32, 64])), 1024)
    directions, beam_indices = _make_spinning_rays(layout, emulation.sample_extrinsics(110, rng)[0], 180)
    mask = Sector(0, half_width_deg).contains_points(directions)
    return _Rays(directions[mask], beam_indices[mask])


class _Scanner:
    """Measures a world with the errors of one type of sensor."""

    def __init__(self, world: Town | Room, height_m: float, rng: Generator) -> None:
        self._world = world
        self._rng = rng
        self._origin = np.array([0, 0, world.ground_z + height_m])
        self._range_std_m = rng.uniform(0.003, 0.025)
        self._calibration_error = rng.uniform(0, 1.4)
        self._clump_depth_m = rng.uniform(0.03, 0.22)
        self._wave_vectors = rng.normal(0, [[2.5], [2.5], [6.0], [6.0]], (4, 3)).astype(np.float32)
        # For each class id: the dropout probability at range 0, and the range at which no ray returns.
        self._dropout = np.full(ClassId.OTHER_OBJECT + 1, rng.uniform(0, 0.3) ** 2, np.float32)
        self._dropout[list(_VEHICLE_CLASS_IDS)] += rng.uniform(0, 0.2)
        self._dropout[ClassId.UNLABELED] = 1
        self._max_ranges = np.full(len(self._dropout), rng.uniform(55, 1.3 * MAX_RANGE_M), np.float32)
        self._max_ranges[list(_GROUND_CLASS_IDS)] *= rng.uniform(0.45, 1)  # grazing rays are weak

    def measure_rays(self, rays: _Rays, offset: FloatArray) -> Scene:
        """Return the scan of a sensor at the (3,) `offset` from the mounting."""
        rng = self._rng
        origin = (self._origin + offset).astype(np.float32)
        scene_to_world = make_z_rotation(self._world.heading)
        ranges, class_ids = self._world.trace_rays(
            scene_to_world[:, :3] @ origin, transform_points(rays.directions, scene_to_world)
        )
        table_indices = class_ids.astype(np.int64)
        dropout = self._dropout.take(table_indices) + np.square(
            np.square(ranges / self._max_ranges.take(table_indices))
        )
        indices = np.flatnonzero((rng.random(len(ranges), np.float32) >= dropout) & (ranges > _MIN_RANGE_M))
        directions, class_ids, _ = Scene(rays.directions, class_ids).take_points(indices)
        ranges = ranges.take(indices)

        # Foliage grows in clumps, which a smooth function of the position imitates.
        foliage_indices = np.flatnonzero(class_ids == ClassId.VEGETATION.value)
        foliage_points = directions.take(foliage_indices, axis=0) * ranges.take(foliage_indices)[:, None] + origin
        waves = np.sin(self._wave_vectors @ foliage_points.T)
        ranges[foliage_indices] += self._clump_depth_m * (waves[0] * waves[1] + waves[2] * waves[3])

        beam_indices = rays.beam_indices.take(indices)
        range_errors, slope_errors = self._calibration_error * rng.standard_normal((2, 128), np.float32)
        ranges += self._range_std_m * rng.standard_normal(len(ranges), np.float32)
        ranges += (0.025 * range_errors).take(beam_indices)
        points = np.empty_like(directions)
        for axis in range(3):
            points[:, axis] = origin[axis] + directions[:, axis] * ranges
        points[:, 2] += (0.0007 * slope_errors).take(beam_indices) * ranges
        return Scene(points, encode_class_ids(class_ids, "semantickitti"))
