"""Asset generators for roadside structures. Each stands on the origin; the road runs along x on its -y side."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.simulation.ray_casting import BOX, CYLINDER, ELLIPSOID, Material, make_cylinder, make_primitive

BASE_Z_M = -0.5  # assets extend below z = 0, so that sloped ground leaves no gap
SEGMENT_LENGTH_M = 14.0  # of buildings, walls, fences and hedges, which may be stretched along x


def make_mound(rng: Generator) -> Iterator[FloatArray]:
    uniform = rng.uniform
    half_width = uniform(3, 12)
    half_size = uniform(6, 25), half_width, half_width * uniform(0.12, 0.4)
    material = Material(ClassId.TERRAIN, uniform(0.02, 0.15))
    yield make_primitive(ELLIPSOID, (0, half_width, -0.08 * half_width), half_size, material)


def make_post(rng: Generator) -> Iterator[FloatArray]:
    """Yield a bollard (`variant` < 0.3), a signpost (< 0.7) or a street lamp."""
    uniform = rng.uniform
    material = Material(ClassId.POLE, 0.01)
    variant = rng.random()
    height = uniform(0.6, 1.4) if variant < 0.3 else uniform(1.8, 3.5) if variant < 0.7 else uniform(4, 10)
    radius = uniform(0.035, 0.06) if 0.3 <= variant < 0.7 else uniform(0.05, 0.16)
    yield make_cylinder((0, 0, BASE_Z_M), (*rng.normal(0, 0.01 * height, 2), height), radius, material)
    if variant >= 0.7:
        yield make_cylinder((0, 0, height), (0, -uniform(0.3, 3), height + uniform(0, 0.5)), 0.06, material)
    if variant >= 0.7 and rng.random() < 0.4:  # a wider base
        yield make_cylinder((0, 0, BASE_Z_M), (0, 0, uniform(0.6, 1.5)), radius * uniform(1.3, 1.8), material)
    if variant >= 0.3 and rng.random() < 0.2:  # a bin or control box, which has the height of a torso
        half_size = uniform(0.12, 0.22), uniform(0.12, 0.2), uniform(0.2, 0.35)
        center = 0, radius + half_size[1], uniform(0.8, 1.3)
        yield make_primitive(int(rng.choice([BOX, CYLINDER])), center, half_size, Material(ClassId.OTHER_OBJECT, 0.01))
    sign_count = rng.integers(1, 3) if 0.3 <= variant < 0.8 else int(variant < 0.06)
    for _ in range(sign_count):
        half_size = uniform(0.15, 0.45), 0.02 if rng.random() < 0.8 else 0.15, uniform(0.15, 0.5)
        center = 0, -radius, min(height, 3.5) - uniform(0, 0.25) * min(height, 3.5)
        shape = BOX if rng.random() < 0.6 else ELLIPSOID
        yield make_primitive(shape, center, half_size, Material(ClassId.TRAFFIC_SIGN, 0.01))


def make_fence(rng: Generator) -> Iterator[FloatArray]:
    """Yield a wire mesh or picket fence (`variant` < 0.4), a wall (< 0.8) or a railing."""
    uniform = rng.uniform
    variant = rng.random()
    half_length, height = SEGMENT_LENGTH_M / 2, uniform(0.5, 2.1)
    material = Material(ClassId.FENCE, uniform(0.05, 0.17) ** 2)
    if variant < 0.4 and rng.random() < 0.5:  # a plinth
        yield make_primitive(BOX, (0, 0, 0), (half_length, 0.12, uniform(0.15, 0.6)), material)
    if variant < 0.8:
        panel_material = material._replace(transmittance=uniform(0.3, 0.9) * (variant < 0.4))
        half_size = half_length, 0.03 if variant < 0.5 else 0.15, (height - BASE_Z_M) / 2
        yield make_primitive(BOX, (0, 0, (height + BASE_Z_M) / 2), half_size, panel_material)
    else:
        height = uniform(0.7, 1.2)
        for z in np.linspace(height, 0.2, rng.integers(1, 4), endpoint=False):
            yield make_primitive(BOX, (0, -0.05, z), (half_length, 0.03, uniform(0.03, 0.15)), material)
    post_half_width = uniform(0.03, 0.2 if variant < 0.8 else 0.06)
    for x in np.arange(-half_length, half_length, uniform(1.5, 3)):
        yield make_primitive(BOX, (x, 0, height / 2), (post_half_width, post_half_width, height / 2 + 0.1), material)


def make_guard_rail(rng: Generator) -> Iterator[FloatArray]:
    """Yield a steel rail on posts, or a concrete barrier."""
    half_length, height = SEGMENT_LENGTH_M / 2, rng.uniform(0.65, 1)
    material = Material(ClassId.FENCE, 0.01)
    if rng.random() < 0.35:
        yield make_primitive(BOX, (0, 0, 0), (half_length, 0.1, height), material)
        yield make_primitive(BOX, (0, 0, 0), (half_length, 0.25, 0.25), material)
        return
    yield make_primitive(BOX, (0, -0.08, height - 0.16), (half_length, 0.04, 0.16), material)
    for x in np.arange(-half_length, half_length, 2):
        yield make_primitive(BOX, (x, 0, 0), (0.04, 0.05, height - 0.05), material)


def make_wall(rng: Generator) -> Iterator[FloatArray]:
    """Yield a plain wall that is taller than any fence, with or without pilasters."""
    half_length, height = SEGMENT_LENGTH_M / 2, rng.uniform(2.8, 10)
    material = Material(ClassId.BUILDING, 0.005)
    yield make_primitive(BOX, (0, 0.2, 0), (half_length + 0.1, 0.2, height), material)
    for x in np.linspace(-half_length, half_length, rng.choice([0, 0, 3, 5]), endpoint=False):
        yield make_primitive(BOX, (x, 0, 0), (0.2, 0.15, height), material)


def make_overpass(rng: Generator) -> Iterator[FloatArray]:
    """Yield a bridge deck that crosses the road, and its abutment."""
    half_width, clearance = rng.uniform(3, 12), rng.uniform(4, 6.5)
    material = Material(ClassId.BUILDING, 0.005)
    yield make_primitive(BOX, (0, -10, clearance + 0.7), (half_width, 25, 0.7), material)
    yield make_primitive(BOX, (0, 3, 0), (half_width, 0.5, clearance), material)


def make_building(rng: Generator) -> Iterator[FloatArray]:
    uniform = rng.uniform
    material = Material(ClassId.BUILDING, uniform(0.03, 0.16) ** 2)
    half_length, half_depth = SEGMENT_LENGTH_M / 2, uniform(3, 7)
    story_height = uniform(2.7, 3.6)
    story_count = int(rng.choice([1, 2, 2, 3, 4, 6]))
    inset = uniform(0.08, 0.3) if rng.random() < 0.87 else uniform(1, 3)
    height = story_count * story_height
    pier_half_width = uniform(0.15, 1.2)
    slab_half_height = uniform(0.2, 0.9)
    # The core is visible through the window openings, between the piers and the floor slabs.
    core_material = Material(ClassId.BUILDING, uniform(0, 0.8) ** 3, uniform(0, 0.7))
    core_y = half_depth + inset
    yield make_primitive(BOX, (0, core_y, height / 2), (half_length - 0.2, half_depth, height / 2), core_material)
    if inset < 1:  # the base, which is the whole facade of a building without windows
        base_height = height if rng.random() < 0.25 else uniform(0.3, 2)
        yield make_primitive(BOX, (0, 0.2, 0), (half_length, 0.2 + uniform(0, 0.04), base_height), material)
    pier_count = int(2 * half_length / uniform(2.5, 5)) + 2
    pier_shape = CYLINDER if pier_half_width < 0.3 else BOX
    pier_half_size = pier_half_width, min(inset, pier_half_width, 0.4), (height - BASE_Z_M) / 2
    for x in np.linspace(pier_half_width - half_length, half_length - pier_half_width, pier_count):
        yield make_primitive(pier_shape, (x, pier_half_size[1], (height + BASE_Z_M) / 2), pier_half_size, material)
    slab_y = half_depth + inset / 2
    for story in range(inset > 1, story_count + 1):
        yield make_primitive(BOX, (0, slab_y, story * story_height), (half_length, slab_y, slab_half_height), material)
    end_wall_material = material._replace(transmittance=uniform(0, 0.1))
    end_wall_half_size = 0.1, half_depth, height / 2 - BASE_Z_M
    for end_x in (-half_length, half_length):
        yield make_primitive(BOX, (end_x, core_y, height / 2), end_wall_half_size, end_wall_material)
    if rng.random() < 0.25:  # entrance steps
        door_x, half_width = uniform(-5, 5), uniform(0.6, 2)
        for step in range(1, rng.integers(3, 6)):
            yield make_primitive(BOX, (door_x, 0, 0), (half_width, 1.5 - 0.3 * step, 0.17 * step), material)
    for _ in range(rng.integers(0, 5)):  # balconies, awnings and bay windows
        center_x = uniform(-half_length, half_length)
        center = center_x, 0, story_height * rng.integers(story_count + 1) + uniform(-0.3, 0.5)
        yield make_primitive(BOX, center, (uniform(0.4, 2.5), uniform(0.2, 1.2), uniform(0.08, 0.7)), material)
    if story_count < 4 and rng.random() < 0.6:  # a gable roof is a box rotated by 45 degrees about x
        roof = make_primitive(BOX, (0, slab_y, height + slab_half_height), (half_length + 0.3, 1, 1), material)
        roof[[5, 6, 9, 10]] = np.array([1, -1, 1, 1]) * min(half_depth, height) / 2
        yield roof
