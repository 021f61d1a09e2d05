"""Asset generators for the class other-object. Each stands on the origin."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.simulation.ray_casting import BOX, CYLINDER, ELLIPSOID, Material, make_cylinder, make_primitive
from lidar_seg_ros.simulation.scenery import BASE_Z_M

_MATERIAL = Material(ClassId.OTHER_OBJECT, 0.01)


def make_furniture(rng: Generator) -> Iterator[FloatArray]:
    """Yield street furniture (a bin, cabinet, hydrant, pillar or bench), with or without legs."""
    uniform = rng.uniform
    if (variant := rng.random()) < 0.15:  # a row of wheeled bins
        half_size = np.array([uniform(0.24, 0.33), uniform(0.27, 0.37), uniform(0.47, 0.56)])
        for x in np.arange(rng.integers(1, 5)) * uniform(0.68, 0.9):
            y = uniform(-0.1, 0.1)
            yield make_primitive(BOX, (x, y, half_size[2]), half_size * [0.88, 0.88, 1], _MATERIAL)
            yield make_primitive(BOX, (x, y, 1.8 * half_size[2]), half_size * [1, 1, 0.25], _MATERIAL)
        return
    if variant < 0.3:  # a parking meter, mailbox or board, with the height of a person
        height = uniform(1.2, 2)
        half_size = np.array([uniform(0.12, 0.35), uniform(0.03, 0.2), uniform(0.15, 0.45)])
        for x in (0,) if rng.random() < 0.6 else (-half_size[0], half_size[0]):
            yield make_cylinder((x, 0, BASE_Z_M), (x, 0, height - 0.1), uniform(0.03, 0.09), _MATERIAL)
        yield make_primitive(
            int(rng.choice([BOX, BOX, CYLINDER, ELLIPSOID])), (0, 0, height - half_size[2]), half_size, _MATERIAL
        )
        return
    is_upright = rng.random() < 0.7
    half_size = np.array(
        [uniform(0.1, 0.45), uniform(0.1, 0.35), uniform(0.25, 1)]
        if is_upright
        else [uniform(0.5, 1.3), uniform(0.1, 0.5), uniform(0.1, 0.7)]
    )
    leg_height = uniform(0.2, 0.9) * (rng.random() < 0.3)
    shape = CYLINDER if is_upright and rng.random() < 0.5 else BOX
    yield make_primitive(shape, (0, 0, leg_height + half_size[2]), half_size, _MATERIAL)
    if leg_height > 0:
        leg_x = 0 if is_upright else 0.7 * half_size[0]
        for x in (-leg_x, leg_x):
            yield make_cylinder((x, 0, BASE_Z_M), (x, 0, leg_height), 0.04, _MATERIAL)
    if rng.random() < 0.4:  # lid
        shape = BOX if rng.random() < 0.5 else ELLIPSOID
        lid_half_size = half_size * [uniform(0.6, 1.3), uniform(0.6, 1.3), 0.2]
        yield make_primitive(shape, (0, 0, leg_height + 2 * half_size[2]), lid_half_size, _MATERIAL)


def make_debris(rng: Generator) -> Iterator[FloatArray]:
    """Yield a box (`variant` < 0.42), pallet (< 0.55), tire (< 0.66), rock (< 0.78), pipe (< 0.87) or traffic cone."""
    uniform = rng.uniform
    variant = rng.random()
    height = uniform(0.11, 0.3) if rng.random() < 0.7 else uniform(0.3, 0.7)
    if variant < 0.42:
        yield make_primitive(BOX, (0, 0, 0), (uniform(0.12, 0.7), uniform(0.12, 0.5), height), _MATERIAL)
    elif variant < 0.55:
        half_width = uniform(0.4, 0.6)
        top_z = 0.145 * rng.choice([1, 1, 1, 2, 4])
        yield make_primitive(BOX, (0, 0, top_z - 0.02), (0.6, half_width, 0.02), _MATERIAL)
        for y in (0.05 - half_width, 0, half_width - 0.05):
            yield make_primitive(BOX, (0, y, 0), (0.6, 0.05, top_z - 0.02), _MATERIAL)
        if rng.random() < 0.25:  # a load
            half_height = uniform(0.15, 0.7)
            yield make_primitive(BOX, (0, 0, top_z + half_height), (0.55, half_width - 0.03, half_height), _MATERIAL)
    elif variant < 0.66:
        radius = uniform(0.2, 0.5)
        yield make_primitive(CYLINDER, (0, 0, 0), (radius, radius, height), _MATERIAL)
    elif variant < 0.78:
        yield make_primitive(ELLIPSOID, (0, 0, height / 3), (uniform(0.15, 0.5), uniform(0.15, 0.4), height), _MATERIAL)
    elif variant < 0.87:
        half_length = uniform(0.4, 1.5)
        yield make_cylinder((-half_length, 0, height / 2), (half_length, 0, height / 2), height / 2, _MATERIAL)
    else:
        height = uniform(0.45, 1)
        for layer in range(4):
            radius = 0.16 - 0.04 * layer
            yield make_primitive(CYLINDER, (0, 0, (layer + 0.5) * height / 4), (radius, radius, height / 8), _MATERIAL)


def make_indoor_furniture(rng: Generator) -> Iterator[FloatArray]:
    """Yield a table (`variant` < 0.3), a chair (< 0.55), a sofa (< 0.65) or a cabinet."""
    uniform = rng.uniform
    variant = rng.random()
    if variant < 0.55:
        is_table = variant < 0.3
        x, y, z = (uniform(0.4, 1.1), uniform(0.3, 0.5), uniform(0.7, 0.95)) if is_table else (0.23, 0.23, 0.46)
        yield make_primitive(BOX, (0, 0, z), (x, y, 0.03), _MATERIAL)
        for leg_x, leg_y in (x, y), (x, -y), (-x, y), (-x, -y):
            yield make_primitive(BOX, (0.9 * leg_x, 0.9 * leg_y, z / 2), (0.02, 0.02, z / 2), _MATERIAL)
        if not is_table or rng.random() < 0.5:  # a backrest or a monitor
            half_height = uniform(0.15, 0.3)
            yield make_primitive(BOX, (0, 0.9 * y, z + 0.1 + half_height), (0.23, 0.03, half_height), _MATERIAL)
    elif variant < 0.65:
        half_length = uniform(0.4, 1.1)
        yield make_primitive(BOX, (0, 0, 0.23), (half_length, 0.42, 0.22), _MATERIAL)
        yield make_primitive(BOX, (0, 0.35, 0.45), (half_length, 0.1, 0.4), _MATERIAL)
    else:
        half_height = uniform(0.3, 1)
        material = Material(ClassId.OTHER_OBJECT, uniform(0, 0.4) ** 2)  # open shelves scatter the range
        yield make_primitive(BOX, (0, 0, half_height), (uniform(0.2, 0.9), uniform(0.2, 0.35), half_height), material)


def make_rack(rng: Generator) -> Iterator[FloatArray]:
    """Yield a warehouse rack with goods."""
    uniform = rng.uniform
    half_length, half_depth, level_height = uniform(1.3, 3), uniform(0.3, 0.6), uniform(0.6, 1.4)
    level_count = rng.integers(2, 5)
    for x in (-half_length, 0, half_length):
        for y in (-half_depth, half_depth):
            yield make_primitive(BOX, (x, y, 0), (0.04, 0.04, level_count * level_height), _MATERIAL)
    for z in 0.15 + np.arange(level_count) * level_height:
        yield make_primitive(BOX, (0, 0, z), (half_length, half_depth, 0.05), _MATERIAL)
        for x in uniform(0.4 - half_length, half_length - 0.4, rng.integers(5)):
            half_size = uniform(0.2, 0.6), half_depth * uniform(0.6, 1), level_height * uniform(0.15, 0.42)
            yield make_primitive(BOX, (x, 0, z + half_size[2]), half_size, _MATERIAL)
