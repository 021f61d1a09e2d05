"""A procedural interior around the origin, for training: an office, a corridor, a warehouse or a parking garage."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.simulation import objects, road_users, vehicles
from lidar_seg_ros.simulation.asset_cache import AssetGenerator, sample_assets
from lidar_seg_ros.simulation.ray_casting import BOX, CYLINDER, Material, cast_rays, make_primitive, transform_assets
from lidar_seg_ros.simulation.town import MAX_RANGE_M

_BUILDING = Material(ClassId.BUILDING, 0.003)
_MAX_ASSET_COUNT = 60  # per generator


class Room:
    """Has the interface of `Town`. The floor is other-ground, or parking in a garage; the shell is building."""

    ground_z = 0.0

    def __init__(self, rng: Generator) -> None:
        uniform = rng.uniform
        self._rng = rng
        self.heading = uniform(0, 2 * np.pi)
        variant = rng.random()
        is_garage = variant > 0.88
        # Each generator's maximum count per square meter, and its clearance from the origin in meters.
        densities: dict[AssetGenerator, tuple[float, float]] = {
            objects.make_indoor_furniture: (0.25, 1.5),
            objects.make_debris: (0.03, 1.2),
            road_users.make_person: (0.02, 1),
        }
        if variant < 0.4:  # office
            size, height = uniform(4, 14, 2), uniform(2.3, 3.6)
        elif variant < 0.6:  # corridor
            size, height = np.array([uniform(12, 50), uniform(1.8, 4.5)]), uniform(2.3, 3.6)
            densities[objects.make_indoor_furniture] = 0.06, 1.5
        elif not is_garage:  # warehouse
            size, height = uniform(12, 45, 2), uniform(3, 9)
            densities |= {objects.make_indoor_furniture: (0.06, 1.5), objects.make_rack: (0.03, 3)}
            densities[road_users.make_person] = 0.008, 1
        else:
            size, height = uniform(16, 50, 2), uniform(2.3, 3.5)
            densities = {vehicles.make_car: (0.02, 3.5), road_users.make_person: (0.003, 1)}
        lower = -uniform(0.8, size - 0.8)
        floor_class_id = ClassId.PARKING if is_garage else ClassId.OTHER_GROUND
        parts = [np.array(list(_make_shell(lower, size, height, floor_class_id, rng)))]
        for generator, (max_density, clearance_m) in densities.items():
            count = min(rng.poisson(max_density * rng.random() * size.prod()), _MAX_ASSET_COUNT)
            # Clipping moves a part of the assets against the walls.
            positions = lower + np.clip(uniform(-0.15, 1.15, (count, 2)) * size, 0.4, size - 0.4)
            positions = positions[np.hypot(*positions.T) > clearance_m]
            count = len(positions)
            headings = rng.integers(4, size=count) * np.pi / 2 + uniform(0, 7, count) * (rng.random(count) < 0.2)
            assets = sample_assets(generator, count, rng)
            parts.append(transform_assets(assets, np.column_stack([positions, np.zeros(count)]), headings))
        self._primitives = np.concatenate(parts)

    def trace_rays(self, origin: FloatArray, rays: FloatArray) -> tuple[FloatArray, IntArray]:
        """Return the (N,) ranges and class ids of (N, 3) unit `rays`. The class id of a miss is 0."""
        ranges = np.full(len(rays), MAX_RANGE_M, np.float32)
        class_ids = np.zeros(len(rays), np.int32)
        cast_rays(self._primitives, origin, rays, ranges, class_ids, self._rng)
        return ranges, class_ids


def _make_shell(
    lower: FloatArray, size: FloatArray, height: float, floor_class_id: ClassId, rng: Generator
) -> Iterator[FloatArray]:
    """Yield the floor, ceiling, walls, columns and beams of a room with the (2,) corner `lower` and the (2,) `size`."""
    uniform = rng.uniform
    center = lower + size / 2
    outer_half_size = size / 2 + uniform(2, 6)  # the adjacent rooms, which the doors show
    yield make_primitive(BOX, (*center, -0.5), (*outer_half_size, 0.5), Material(floor_class_id))
    yield make_primitive(BOX, (*center, height + 0.5), (*outer_half_size, 0.5), _BUILDING)
    for axis in range(2):
        order = [axis, 1 - axis, 2]  # from (normal, tangent, z) to (x, y, z)
        start, stop = lower[1 - axis], lower[1 - axis] + size[1 - axis]
        for sign in (-1, 1):
            wall = center[axis] + sign * (size[axis] / 2 + 0.1)
            door = uniform(start, stop - 1)
            door_end = door + uniform(0.8, 2.5) * (rng.random() < 0.6)
            outer_wall = center[axis] + sign * outer_half_size[axis]
            for normal, first, last, bottom in (
                (wall, start - 0.2, door, 0),
                (wall, door_end, max(stop, door_end) + 0.2, 0),
                (wall, door - 0.1, door_end + 0.1, 2.05),
                (outer_wall, start - 6, stop + 6, 0),
            ):
                wall_center = np.array([normal, (first + last) / 2, (bottom + height) / 2])
                half_size = np.array([0.1, (last - first) / 2, (height - bottom) / 2])
                yield make_primitive(BOX, wall_center[order], half_size[order], _BUILDING)
    spacing, radius = uniform(5, 10), uniform(0.12, 0.4)
    shape = BOX if rng.random() < 0.7 else CYLINDER
    beam_depth = uniform(0.1, 0.4) * (rng.random() < 0.5)
    for x in np.arange(lower[0] + spacing, lower[0] + size[0] - 1, spacing):
        if beam_depth:
            yield make_primitive(BOX, (x, center[1], height), (radius, size[1] / 2, beam_depth), _BUILDING)
        for y in np.arange(lower[1] + spacing, lower[1] + size[1] - 1, spacing):
            yield make_primitive(shape, (x, y, height / 2), (radius, radius, height / 2), _BUILDING)
    for _ in range(rng.integers(3)):  # partitions
        half_size = np.array([*rng.permutation([0.06, uniform(0.5, 3)]), height / 2])
        position = lower + rng.random(2) * size
        if (abs(position) > half_size[:2] + 1).any():
            yield make_primitive(BOX, (*position, height / 2), half_size, _BUILDING)
