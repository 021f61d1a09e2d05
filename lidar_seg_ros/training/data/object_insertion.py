"""Simulated objects inserted into real scenes."""

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.sensor.angles import compute_azimuth_bins
from lidar_seg_ros.simulation import objects, plants, road_users, scenery, vehicles
from lidar_seg_ros.simulation.asset_cache import AssetGenerator, sample_assets
from lidar_seg_ros.simulation.ray_casting import cast_rays, transform_assets
from lidar_seg_ros.training.data.scene import GROUND_ROLES, Scene, encode_class_ids

# Most assets are negative examples: without them the network classifies any object at an unusual position as a person.
_OBJECT_PROBABILITIES: dict[AssetGenerator, float] = {
    road_users.make_person: 0.16,
    road_users.make_group: 0.02,
    road_users.make_cycle: 0.1,
    vehicles.make_truck: 0.02,
    scenery.make_post: 0.24,
    objects.make_furniture: 0.27,
    plants.make_tree: 0.06,
    plants.make_bush: 0.13,
}
_DEBRIS_PROBABILITIES: dict[AssetGenerator, float] = {objects.make_debris: 0.95, road_users.make_lying_person: 0.05}
_AZIMUTH_BIN_COUNT = 360


def insert_simulated_objects(
    scene: Scene, sensor_height_m: float, max_object_count: int, rng: Generator, max_debris_count: int = 0
) -> Scene:
    """Insert objects on the ground of a leveled scene. They occlude its rays, which preserves its scan pattern."""
    sample = scene.take_points(np.arange(0, len(scene.points), 16))
    sample_ranges = np.hypot(sample.points[:, 0], sample.points[:, 1]).astype(float)
    assets: list[FloatArray] = []
    sample_indices = []
    for probabilities, max_count, roles, max_range_m in (
        (_OBJECT_PROBABILITIES, max_object_count, GROUND_ROLES, 40),
        (_DEBRIS_PROBABILITIES, max_debris_count, ("pavement",), 22),
    ):
        # Weighting by range squared compensates for the lower point density of distant ground.
        weights = sample_ranges**2 * (sample.has_role(*roles) & (sample_ranges > 3) & (sample_ranges < max_range_m))
        if weights.any():
            counts = rng.multinomial(rng.integers(max_count + 1), list(probabilities.values()))
            for generator, count in zip(probabilities, counts.tolist(), strict=True):
                assets += sample_assets(generator, count, rng)
            sample_indices += rng.choice(len(weights), counts.sum(), p=weights / weights.sum()).tolist()
    if not assets:
        return scene
    headings = rng.uniform(0, 2 * np.pi, len(assets))
    scales = rng.uniform(0.93, 1.07, (len(assets), 1)).repeat(3, axis=1)
    primitives = transform_assets(assets, sample.points[sample_indices], headings, scales)

    origin = np.array([0, 0, sensor_height_m], np.float32)
    indices = _find_occludable_points(scene.points, primitives)
    offsets = scene.take_points(indices).points - origin
    ranges = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
    rays = offsets / ranges[:, None]
    class_ids = np.zeros(len(ranges), np.int32)
    cast_rays(primitives, origin, rays, ranges, class_ids, rng)

    hits = np.flatnonzero(class_ids)
    points = scene.points.copy()
    points[indices[hits]] = origin + rays[hits] * rng.normal(ranges[hits], 0.015)[:, None]
    global_class_ids = scene.global_class_ids.copy()
    global_class_ids[indices[hits]] = encode_class_ids(class_ids[hits], "semantickitti")
    return Scene(points, global_class_ids)


def _find_occludable_points(points: FloatArray, primitives: FloatArray) -> IntArray:
    """Return the indices of the (N, 3) `points` that may be behind one of the (P, 16) `primitives`."""
    x, y = primitives[:, 3], primitives[:, 7]
    radii = np.hypot(abs(primitives[:, :3]).sum(axis=1), abs(primitives[:, 4:7]).sum(axis=1))
    distances = np.hypot(x, y)
    half_angles = np.where(radii < distances, np.arcsin(radii / np.maximum(distances, radii)), np.pi)
    bin_angles = np.linspace(0, 2 * np.pi, _AZIMUTH_BIN_COUNT, endpoint=False, dtype=np.float32)
    min_cosines = np.cos(np.minimum(half_angles + 2 * np.pi / _AZIMUTH_BIN_COUNT, np.pi)) - 1e-6
    is_covered = np.cos(bin_angles - np.arctan2(y, x)[:, None]) >= min_cosines[:, None]
    min_ranges = np.where(is_covered, np.maximum(distances - radii, 0)[:, None], np.inf).min(axis=0)
    squared_ranges = points[:, 0] ** 2 + points[:, 1] ** 2
    return np.flatnonzero(squared_ranges > (min_ranges**2).take(compute_azimuth_bins(points, _AZIMUTH_BIN_COUNT)))
