"""Effects that field recordings have and data sets lack: precipitation and voxel filtering. Scenes are leveled."""

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.sensor.angles import compute_azimuth_bins
from lidar_seg_ros.simulation.ray_casting import compute_ray_directions
from lidar_seg_ros.sparse.voxels import voxelize
from lidar_seg_ros.training.data import emulation
from lidar_seg_ros.training.data.scene import Scene, concatenate_scenes, encode_class_ids

_MIN_NOISE_HEIGHT_M = 0.2  # a lower return cannot be told from the ground
_MIN_FILTERED_POINT_COUNT = 300


def add_precipitation(scene: Scene, rng: Generator) -> Scene:
    """Add the returns of snowfall, or of clouds of spray or dust, with the class noise."""
    origin = np.array([0, 0, rng.uniform(1.6, 2.5) if rng.random() < 0.8 else rng.uniform(0.4, 1.6)], np.float32)
    points = _sample_snow(scene, origin, rng) if rng.random() < 0.75 else _sample_plumes(scene, origin, rng)
    points = points[points[:, 2] > _MIN_NOISE_HEIGHT_M].astype(np.float32)
    class_ids = encode_class_ids(np.full(len(points), ClassId.OUTLIER.value), "semantickitti")
    return concatenate_scenes([scene, Scene(points, class_ids)])


def _sample_rays(scene: Scene, origin: FloatArray, count: int, rng: Generator) -> tuple[FloatArray, FloatArray]:
    """Return the (count, 3) directions and (count,) ranges of random points of `scene`."""
    offsets = scene.points[rng.integers(len(scene.points), size=count)] - origin
    ranges = np.linalg.norm(offsets, axis=1) + 1e-6
    return offsets / ranges[:, None], ranges


def _sample_snow(scene: Scene, origin: FloatArray, rng: Generator) -> FloatArray:
    """Return (M, 3) flakes. In heavy snow, a VLP-32C returns one on a tenth of its rays, mostly at 5 to 14 m."""
    count = int(min(len(scene.points), 20_000) * np.exp(rng.uniform(np.log(0.005), np.log(0.25))))
    rays, max_ranges = _sample_rays(scene, origin, count, rng)

    # Most rays near and above the horizon have no other return, so they are absent from the scene.
    elevations = emulation.sample_layout(128, rng).elevations
    sky_count = int(count * rng.uniform(0.2, 1))
    azimuths = rng.permutation(np.arctan2(rays[:sky_count, 1], rays[:sky_count, 0]))
    sky_elevations = rng.choice(elevations[(elevations > -3) & (elevations < 30)], sky_count)
    sky_rays = compute_ray_directions(np.radians(sky_elevations), azimuths)
    tall_points = scene.points[scene.points[:, 2] > origin[2]]
    free_ranges = np.full(180, np.inf, np.float32)
    np.minimum.at(free_ranges, compute_azimuth_bins(tall_points, 180), np.hypot(tall_points[:, 0], tall_points[:, 1]))
    rays = np.concatenate([rays, sky_rays])
    max_ranges = np.concatenate([max_ranges, free_ranges[compute_azimuth_bins(sky_rays, 180)]])

    ranges = rng.lognormal(np.log(rng.uniform(2.5, 10)), rng.uniform(0.3, 0.55), len(rays))
    points: FloatArray = origin + rays * ranges[:, None]
    gusts = np.sin(points[:, :2] @ rng.normal(0, 0.5, (2, 3)) + rng.uniform(0, 7, 3)).mean(axis=1)
    is_detected = rng.random(len(rays)) < 0.7 + rng.uniform(0, 0.9) * gusts
    return points.compress(is_detected & (ranges > 1) & (ranges < np.minimum(max_ranges - 0.5, 22)), axis=0)


def _sample_plumes(scene: Scene, origin: FloatArray, rng: Generator) -> FloatArray:
    """Return the (M, 3) returns of up to three translucent Gaussian clouds above the pavement."""
    pavement_points = scene.points[scene.has_role("pavement")]
    pavement_points = pavement_points[np.hypot(pavement_points[:, 0], pavement_points[:, 1]) > 5]
    parts = [np.empty((0, 3))]
    for _ in range(rng.integers(1, 4) if len(pavement_points) else 0):
        center = rng.choice(pavement_points) + np.array([0, 0, rng.uniform(0.4, 1.3)]) - origin
        stds = rng.uniform([0.5, 0.5, 0.3], [2.5, 2.5, 0.9])
        rays, max_ranges = _sample_rays(scene, origin, int(len(scene.points) * rng.uniform(0.03, 0.25)), rng)
        ranges = rays @ center + rng.normal(0, stds[0], len(rays))
        offsets = rays * ranges[:, None]
        is_hit = (((offsets - center) / stds) ** 2).sum(axis=1) < rng.exponential(2, len(rays))
        parts.append(origin + offsets[is_hit & (ranges > 1) & (ranges < max_ranges - 0.5)])
    return np.concatenate(parts)


def apply_voxel_filter(scene: Scene, rng: Generator) -> Scene:
    """Keep one centroid for each voxel of 0.1 to 0.7 m, as PCL's VoxelGrid does, with one of its points' classes."""
    point_to_voxel = voxelize(scene.points, rng.uniform(0.1, 0.7)).point_to_voxel.astype(np.int64)
    point_counts = np.bincount(point_to_voxel)
    if len(point_counts) < _MIN_FILTERED_POINT_COUNT:
        return scene
    indices = np.empty(len(point_counts), np.int64)
    order = np.arange(len(point_to_voxel))[:: rng.choice([-1, 1])]
    indices[point_to_voxel[order]] = order
    centroids = np.column_stack([np.bincount(point_to_voxel, values) / point_counts for values in scene.points.T])
    return scene.take_points(indices).replace_points(centroids.astype(np.float32))
