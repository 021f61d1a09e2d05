"""Random augmentations of a scene's geometry and content. Points are (N, 3) float32, in meters."""

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.geometry import make_z_rotation, transform_points
from lidar_seg_ros.common.jit import jit_serial
from lidar_seg_ros.preprocessing.ground import GroundPlane
from lidar_seg_ros.training.data.scene import (
    GROUND_ROLES,
    MIN_POINT_COUNT,
    VEHICLE_ROLES,
    Scene,
    Sector,
    concatenate_scenes,
)

_NOISE_PERIOD = 4099  # prime, so that no beam count divides it


def add_range_noise(points: FloatArray, rng: Generator) -> FloatArray:
    """Add Gaussian noise along the rays, with a random standard deviation of 0 to 2.5 cm."""
    std_m = max(0, rng.uniform(-0.015, 0.025))
    # The noise is periodic: one sample per point would cost more than all other augmentations together.
    return _offset_ranges(points, std_m * rng.standard_normal(_NOISE_PERIOD, np.float32)) if std_m else points


@jit_serial
def _offset_ranges(points: FloatArray, offsets: FloatArray) -> FloatArray:
    """Return a copy in which the range of point i is increased by offsets[i % len(offsets)]."""
    result = np.empty_like(points)
    for start in range(0, len(points), len(offsets)):
        source = points[start : start + len(offsets)].reshape(-1)
        target = result[start:].reshape(-1)
        for i in range(len(source) // 3):
            x, y, z = source[3 * i], source[3 * i + 1], source[3 * i + 2]
            scale = np.float32(1) + offsets[i] / np.sqrt(x * x + y * y + z * z)
            target[3 * i], target[3 * i + 1], target[3 * i + 2] = x * scale, y * scale, z * scale
    return result


def extrude_structures(scene: Scene, ground: GroundPlane, rng: Generator) -> Scene:
    """Replicate the upper part of walls and trees upward: unlike most sensors, an HDL-64E covers little above 3 m."""
    layer = scene.take_points(np.flatnonzero(scene.has_role("tall"))[::2].copy())
    layer = layer.select_points(ground.level_points(layer.points)[:, 2] > 1.5)
    layer_spacing_m = rng.uniform(0.9, 1.4)
    copies = (
        layer.replace_points(layer.points + np.array([0, 0, layer_spacing_m * index], np.float32))
        for index in range(1, rng.integers(1, 7))
    )
    return concatenate_scenes([scene, *copies])


def mix_instances(
    scene: Scene, source_scenes: list[Scene], people_probability: float, furniture_probability: float, rng: Generator
) -> Scene:
    """Copy the points of rare classes from `source_scenes` into `scene`, at their original positions."""
    # Posts and furniture are negative examples: without them, any object at an unusual position is a person.
    probabilities = {
        ("people", "cycles"): people_probability,
        ("posts",): 0.3,
        VEHICLE_ROLES: 0.1,
        ("furniture",): furniture_probability,
    }
    parts = [scene]
    for source_scene in source_scenes:
        selected_roles = [
            role
            for roles, probability in probabilities.items()
            if probability and rng.random() < probability
            for role in roles
        ]
        if selected_roles:
            parts.append(source_scene.select_points(source_scene.has_role(*selected_roles)))
    return concatenate_scenes(parts)


def swap_sector(scene: Scene, source_scene: Scene, half_width_deg: int, rng: Generator) -> Scene:
    """Replace a random sector, half as wide as `scene`, with that of `source_scene` (PolarMix's scene-level swap)."""
    sector = Sector(int(rng.integers(-half_width_deg, half_width_deg)), half_width_deg // 2)
    mixed_scene = concatenate_scenes(
        [
            scene.select_points(~sector.contains_points(scene.points)),
            source_scene.select_points(sector.contains_points(source_scene.points)),
        ]
    )
    return mixed_scene if len(mixed_scene.points) >= MIN_POINT_COUNT else scene


def apply_random_pose(points: FloatArray, rng: Generator) -> FloatArray:
    """Apply a random rotation about z, scale, reflection and translation."""
    matrix = make_z_rotation(rng.uniform(0, 2 * np.pi)) * np.float32(rng.uniform(0.95, 1.05))
    matrix[0] *= rng.choice([-1, 1])
    matrix[:, 3] = rng.normal(0, [0.2, 0.2, 0.03])
    return transform_points(points, matrix)


def apply_random_distortion(scene: Scene, rng: Generator) -> FloatArray:
    """Return the points of a leveled scene after a random shear, scale, translation and sinusoidal height offset."""
    points = _jitter_ground(scene, rng) if rng.random() < 0.35 else scene.points
    matrix = np.eye(3, 4, dtype=np.float32)
    matrix[2, :2] = rng.normal(0, 0.008, 2)
    matrix *= rng.uniform(0.9, 1.1) * rng.uniform(0.93, 1.07, (3, 1)).astype(np.float32)
    matrix[:, 3] = rng.normal(0, [2, 2, 0.06])
    points = transform_points(points, matrix)
    wave_vector = rng.normal(0, 0.06, 2).astype(np.float32)
    points[:, 2] += rng.normal(0, 0.4) * (1 - np.cos(points[:, 0] * wave_vector[0] + points[:, 1] * wave_vector[1]))
    return points


def _jitter_ground(scene: Scene, rng: Generator) -> FloatArray:
    """Jitter ground points radially in the xy plane, so that the network cannot identify road by its regular rings."""
    relative_offsets = rng.normal(0, rng.uniform(0.003, 0.025), _NOISE_PERIOD).astype(np.float32)
    scales = 1 + np.resize(relative_offsets, len(scene.points)) * scene.has_role(*GROUND_ROLES)
    points = scene.points.copy()
    points[:, 0] *= scales
    points[:, 1] *= scales
    return points
