"""Asset generators for vegetation. Each stands on the origin."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.simulation.ray_casting import BOX, ELLIPSOID, Material, make_cylinder, make_primitive
from lidar_seg_ros.simulation.scenery import BASE_Z_M, SEGMENT_LENGTH_M


def make_tree(rng: Generator) -> Iterator[FloatArray]:
    uniform = rng.uniform
    trunk_material = Material(ClassId.TRUNK, 0.015)
    branch_material = trunk_material._replace(class_id=ClassId.VEGETATION)
    scale = uniform(0.4, 1.3) ** 2
    crown_radius = 1 + 2.6 * scale
    trunk_radius = 0.05 + uniform(0.08, 0.25) * scale
    trunk_top = np.array([*rng.normal(0, 0.15, 2), uniform(1.5, 3) + uniform(0, 2) * scale])
    yield make_cylinder((0, 0, BASE_Z_M), trunk_top, trunk_radius, trunk_material)
    yield make_primitive(ELLIPSOID, (0, 0, 0), (trunk_radius * 1.3, trunk_radius * 1.3, 0.6), trunk_material)
    if rng.random() < 0.15:
        yield from _make_conifer(4 + 8 * scale, 0.7 * crown_radius, uniform(0.2, 1.8), rng)
        return
    if rng.random() < 0.15:  # shoots or ivy around the trunk
        half_size = trunk_radius + uniform(0.2, 0.6), trunk_radius + uniform(0.2, 0.6), uniform(0.6, 2.5)
        yield make_primitive(ELLIPSOID, (0, 0, 0.3), half_size, Material(ClassId.VEGETATION, 0.25))
    foliage_material = Material(ClassId.VEGETATION, uniform(0.3, 1.2) if rng.random() < 0.8 else uniform(2, 5))
    crown_half_size = np.array([crown_radius, crown_radius, crown_radius * uniform(0.7, 1.8)])
    for cluster_index in range(rng.integers(6, 14)):
        center = trunk_top + crown_half_size * [uniform(-0.7, 0.7), uniform(-0.7, 0.7), uniform(0.15, 1.5)]
        yield make_primitive(ELLIPSOID, center, crown_half_size * uniform(0.25, 0.6, 3), foliage_material)
        if cluster_index < 4:
            yield make_cylinder(trunk_top, center, trunk_radius * uniform(0.25, 0.6), branch_material)


def make_bush(rng: Generator) -> Iterator[FloatArray]:
    """Yield a slim conifer (`variant` < 0.14), a stump (< 0.18), a clipped shrub (< 0.28) or a wild one."""
    uniform = rng.uniform
    variant = rng.random()
    if variant < 0.14:
        yield from _make_conifer(uniform(1.2, 3.5), uniform(0.3, 0.8), 0, rng)
    elif variant < 0.18:
        top = *rng.normal(0, 0.06, 2), uniform(0.5, 1.8)
        yield make_cylinder((0, 0, BASE_Z_M), top, uniform(0.12, 0.35), Material(ClassId.TRUNK, 0.02))
    elif variant < 0.28:
        half_size = uniform(0.35, 1.1) * uniform(0.8, 1.3, 3)
        material = Material(ClassId.VEGETATION, uniform(0.04, 0.12))
        yield make_primitive(ELLIPSOID, (0, 0, 0.7 * half_size[2]), half_size, material)
    else:
        scale = uniform(0.6, 1.5) ** 2
        material = Material(ClassId.VEGETATION, uniform(0.1, 0.5))
        max_z = uniform(0.6, 1.6)
        for index in range(rng.integers(4, 11)):
            center = scale * np.array([uniform(-0.7, 0.7), uniform(-0.6, 0.6), uniform(0.1, max_z if index else 0.3)])
            yield make_primitive(ELLIPSOID, center, scale * uniform(0.3, 0.7, 3), material)


def make_hedge(rng: Generator) -> Iterator[FloatArray]:
    uniform = rng.uniform
    half_length, half_width, height = SEGMENT_LENGTH_M / 2, uniform(0.3, 0.9), uniform(0.6, 2.6)
    is_clipped = rng.random() < 0.45
    material = Material(ClassId.VEGETATION, uniform(0.04, 0.14) if is_clipped else uniform(0.1, 0.35))
    half_size = half_length, half_width * 0.8, (height - BASE_Z_M) / 2
    yield make_primitive(BOX, (0, half_width, (height + BASE_Z_M) / 2), half_size, material)
    for x in uniform(-half_length, half_length, 4 if is_clipped else 22):
        center = x, half_width, uniform(0.3, 0.8) * height
        half_size = uniform(0.4, 1), half_width * uniform(0.9, 1.1 if is_clipped else 1.6), height * uniform(0.2, 0.55)
        yield make_primitive(ELLIPSOID, center, half_size, material)


def make_low_plants(rng: Generator) -> Iterator[FloatArray]:
    """Yield a bed of ground cover or weeds."""
    uniform = rng.uniform
    radius, height = uniform(0.3, 1.6), uniform(0.25, 0.8)
    material = Material(ClassId.VEGETATION, uniform(0.1, 0.5))
    for _ in range(rng.integers(2, 9)):
        center = uniform(-radius, radius), uniform(-0.5, 0.5) * radius, 0
        yield make_primitive(
            ELLIPSOID, center, (uniform(0.25, 0.7), uniform(0.25, 0.7), height * uniform(0.6, 1.2)), material
        )


def _make_conifer(height: float, radius: float, base_z: float, rng: Generator) -> Iterator[FloatArray]:
    """Yield a cone of foliage that starts `base_z` meters above the ground."""
    material = Material(ClassId.VEGETATION, rng.uniform(0.08, 0.3) * max(radius, 0.6))
    for fraction in np.linspace(0.1, 0.9, 6):
        center = *rng.normal(0, 0.08 * radius, 2), base_z + fraction * height
        layer_radius = radius * (1.1 - fraction) * rng.uniform(0.85, 1.15)
        yield make_primitive(ELLIPSOID, center, (layer_radius, layer_radius, 0.17 * height), material)
