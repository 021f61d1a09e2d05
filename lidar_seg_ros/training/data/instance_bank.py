"""Instance cut-and-paste augmentation for people, cycles, posts and trucks."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import IntArray
from lidar_seg_ros.common.geometry import make_z_rotation, transform_points
from lidar_seg_ros.training.data.scene import GROUND_ROLES, Scene, concatenate_scenes


class _RoleConfig(NamedTuple):
    probability: float  # that a pasted instance has this role
    min_point_count: int
    min_height_m: float
    max_scale: float


class _Observation(NamedTuple):
    """One instance in one scan."""

    scene: Scene  # centered on the z axis with its lowest point at z = 0; the sensor's line of sight is +x
    range_m: float  # horizontal distance from the sensor in the source scan


# Posts are negative examples: without them the network classifies any object at an unusual position as a person.
_ROLE_CONFIGS = {
    "people": _RoleConfig(0.35, 60, 1.2, 1.12),
    "cycles": _RoleConfig(0.1, 60, 0.8, 1.12),
    "posts": _RoleConfig(0.35, 30, 0, 1.5),
    "trucks": _RoleConfig(0.2, 200, 1.5, 1.5),
}
_POST_CELL_SIZE_M = 2.0  # posts have no instance ids, so each grid cell is one instance
_MAX_PASTE_RANGE_M = 45.0


class InstanceBank:
    """Observations of object instances, grouped by role and instance key."""

    def __init__(self) -> None:
        self._observations: dict[str, dict[tuple[int, int], list[_Observation]]] = {
            role: defaultdict(list) for role in _ROLE_CONFIGS
        }

    def extract_instances(self, scan: Scene, instance_ids: IntArray, id_scope: int = 0) -> None:
        """Store the sufficiently large instances of `scan`. `instance_ids` is (N,), with 0 for no instance.

        Equal instance ids are the same object only in scans with the same `id_scope`.
        """
        for role, config in _ROLE_CONFIGS.items():
            indices = np.flatnonzero(scan.has_role(role) & ((instance_ids > 0) | (role == "posts")))
            if role == "posts":
                cells = np.floor(scan.points[indices, :2] / _POST_CELL_SIZE_M).astype(np.int64)
                keys = cells @ np.array([1 << 16, 1], np.int64)
            else:
                keys = scan.global_class_ids[indices].astype(np.int64) << 16 | instance_ids[indices]
            for key in np.unique(keys):
                instance = scan.take_points(indices[keys == key])
                points = instance.points
                if len(points) >= config.min_point_count and np.ptp(points[:, 2]) >= config.min_height_m:
                    x, y, _ = points.mean(axis=0)
                    matrix = make_z_rotation(-np.arctan2(y, x))
                    matrix[:, 3] = -np.hypot(x, y), 0, -points[:, 2].min()
                    self._observations[role][id_scope, key].append(
                        _Observation(instance.replace_points(transform_points(points, matrix)), float(np.hypot(x, y)))
                    )

    def paste_instances(self, scene: Scene, max_instance_count: int, rng: Generator) -> Scene:
        """Paste instances on the ground, with the observed side toward the sensor, at over 70% of the source range."""
        sample = scene.take_points(np.arange(0, len(scene.points), 32))
        ground_points = sample.points[sample.has_role(*GROUND_ROLES)]
        ranges = np.hypot(ground_points[:, 0], ground_points[:, 1])
        probabilities = [config.probability for config in _ROLE_CONFIGS.values()]
        parts = [scene]
        for role in rng.choice(list(_ROLE_CONFIGS), max_instance_count, p=probabilities):
            # Sample the instance first, so that its probability is independent of its observation count.
            if not (instances := list(self._observations[role].values())):
                continue
            observations = instances[rng.integers(len(instances))]
            instance, source_range_m = observations[rng.integers(len(observations))]
            # Weighting by range squared compensates for the lower point density of distant ground.
            range_mask = (ranges > 0.7 * source_range_m) & (ranges < _MAX_PASTE_RANGE_M)
            weights = np.where(range_mask, ranges.astype(float) ** 2, 0)
            if weights.any():
                position = ground_points[rng.choice(len(ground_points), p=weights / weights.sum())]
                matrix = make_z_rotation(np.arctan2(position[1], position[0]) + rng.normal(0, 0.3))
                matrix[:, :3] *= rng.uniform(0.88, _ROLE_CONFIGS[role].max_scale, 3) * [1, rng.choice([-1, 1]), 1]
                matrix[:, 3] = position + np.array([0, 0, 0.1])
                parts.append(instance.replace_points(transform_points(instance.points, matrix)))
        return concatenate_scenes(parts)
