"""The obstacle cloud on real roads with ray-cast objects, beside labels alone and Patchwork++.

Objects stand on ground-truth road, 6 to 15 m from the sensor. An object is scored if at least 5 of its returns are
over 8 cm above the road, and is detected if more than half of those are obstacles.
"""

import argparse
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from bench.timing import print_table
from lidar_seg_ros import Segmenter
from lidar_seg_ros.datasets import open_dataset
from lidar_seg_ros.inference.class_roles import build_ground_class_mask, build_noise_class_mask
from lidar_seg_ros.io.point_cloud import get_intensity, get_positions
from lidar_seg_ros.simulation.ray_casting import BOX, ELLIPSOID, Material, cast_rays, make_cylinder, make_primitive

ROAD_IDS = {"semantickitti": (40, 60), "nuscenes": (24,)}
GROUND_IDS = (40, 44, 48, 49, 60, 72)
UNSCORED_IDS = (0, 1, 70)  # unlabeled, outlier and, as in the Patchwork++ paper, vegetation
OBJECT_TYPES = ("15 cm box", "25 cm box", "lying person", "bar")
OBJECTS_PER_SCAN = 8
MIN_SCORED_HEIGHT_M = 0.08
MIN_RETURN_COUNT = 5


class Scene(NamedTuple):
    points: np.ndarray  # (N, 4): x, y, z and intensity in 0..1
    class_ids: np.ndarray  # (N,) ground truth of the unaltered scan
    objects: list  # of (type, indices of its scored returns); empty for an unaltered scan


def make_object(object_type, rng):
    """Return the (P, 16) primitives of an object that stands on z = 0."""
    material = Material(1)
    if object_type == "bar":  # a boom barrier, without its post
        height = rng.uniform(0.3, 1.1)
        return np.array([make_cylinder((-1.5, 0, height), (1.5, 0, height), 0.025, material)])
    if object_type == "lying person":
        head, torso = ((0.75, 0, 0.1), (0.12, 0.09, 0.1)), ((0.3, 0, 0.12), (0.38, 0.23, 0.12))
        legs = [make_cylinder((-0.85, y, 0.07), (0.1, y, 0.08), 0.075, material) for y in (-0.1, 0.1)]
        return np.array([make_primitive(ELLIPSOID, *part, material) for part in (head, torso)] + legs)
    half_height = {"15 cm box": 0.075, "25 cm box": 0.125}[object_type]
    half_size = (*rng.uniform((0.2, 0.2), (0.6, 0.5)), half_height)  # up to a pallet of 1.2 m x 1 m
    return np.array([make_primitive(BOX, (0, 0, half_height), half_size, material)])


def sample_poses(points, road_mask, rng):
    """Yield (3, 4) poses on free road, far enough apart in azimuth that no object hides another."""
    distances = np.hypot(points[:, 0], points[:, 1])
    indices = np.flatnonzero(road_mask & (distances > 6) & (distances < 15))
    if not len(indices):
        return
    weights = distances[indices].astype(float) ** 2  # about uniform in distance
    centers = []
    for center in points[rng.choice(indices, 100, p=weights / weights.sum())]:
        if any(np.abs(np.angle(complex(*center[:2]) / complex(*other[:2]))) < 0.3 for other in centers):
            continue
        offsets = points - center
        nearby_mask = (np.hypot(offsets[:, 0], offsets[:, 1]) < 1.2) & (offsets[:, 2] < 2)
        if not road_mask[nearby_mask].all():
            continue
        design = np.column_stack([offsets[nearby_mask, :2], np.ones(nearby_mask.sum())])
        # Ridge regression, because the points of one beam do not determine the radial slope.
        *slopes, height = np.linalg.solve(design.T @ design + np.diag([1, 1, 0]), design.T @ offsets[nearby_mask, 2])
        heading = rng.uniform(0, 2 * np.pi)
        pose = np.column_stack([np.eye(3), center + np.array([0, 0, height])])
        pose[:2, :2] = [[np.cos(heading), -np.sin(heading)], [np.sin(heading), np.cos(heading)]]
        pose[2, :2] = slopes @ pose[:2, :2]
        centers.append(center)
        yield pose


def insert_objects(scene, road_mask, rng):
    """Return `scene` with objects cast along the rays of its returns, with 1 cm of range noise."""
    points = scene.points.copy()
    ranges = np.maximum(np.linalg.norm(points[:, :3], axis=1), 1e-3)
    rays = points[:, :3] / ranges[:, None]
    objects = []
    object_types = rng.permutation(np.resize(OBJECT_TYPES, OBJECTS_PER_SCAN))
    for object_type, pose in zip(object_types, sample_poses(scene.points[:, :3], road_mask, rng), strict=False):
        primitives = make_object(object_type, rng)
        transforms = pose[:, :3] @ primitives[:, :12].reshape(-1, 3, 4)
        transforms[:, :, 3] += pose[:, 3]
        primitives[:, :12] = transforms.reshape(-1, 12)
        hit_ids = np.zeros(len(points), np.uint8)
        cast_rays(primitives, np.zeros(3), rays, ranges, hit_ids, rng)
        indices = np.flatnonzero(hit_ids)
        points[indices, :3] = rays[indices] * rng.normal(ranges[indices], 0.01)[:, None]
        heights = np.linalg.solve(pose[:, :3], (points[indices, :3] - pose[:, 3]).T)[2]
        if np.count_nonzero(heights > MIN_SCORED_HEIGHT_M) >= MIN_RETURN_COUNT:
            objects.append((object_type, indices[heights > MIN_SCORED_HEIGHT_M]))
    return Scene(points, scene.class_ids, objects)


def load_scenes(dataset, scan_count):
    """Return at most `scan_count` evenly spaced scans of `dataset`."""
    scenes = []
    for index in np.unique(np.linspace(0, len(dataset) - 1, scan_count).astype(int)):
        scan = dataset[index]
        intensity = get_intensity(scan.cloud) / (255 if dataset.label_space == "nuscenes" else 1)
        points = np.column_stack([get_positions(scan.cloud), intensity]).astype(np.float32)
        scenes.append(Scene(points, scan.class_ids, []))
    return scenes


def compute_obstacle_masks(segmenter, scenes, patchwork_python):
    """Return for each method the (N,) obstacle mask of each scene."""
    obstacle_class_mask = ~(build_ground_class_mask(segmenter.classes) | build_noise_class_mask(segmenter.classes))
    masks = {"result.obstacles": [], "obstacle class": []}
    sensor_heights = []
    for scene in scenes:
        result = segmenter.segment(scene.points)
        masks["result.obstacles"].append(result.obstacles)
        masks["obstacle class"].append(obstacle_class_mask[result.labels])
        sensor_heights.append(result.ground.height)
    if patchwork_python:
        with TemporaryDirectory() as directory:
            paths = [Path(directory, name) for name in ("scans.npz", "heights.npy", "ground_masks.npz")]
            np.savez(paths[0], *(scene.points for scene in scenes))
            np.save(paths[1], sensor_heights)
            command = [patchwork_python, "-I", Path(__file__).with_name("patchwork.py"), *paths]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            masks["Patchwork++"] = [~ground_mask for ground_mask in np.load(paths[2]).values()]
    return masks


def compute_percentage(values):
    return 100 * np.mean(values) if len(values) else None


def score_objects(scenes, masks):
    """Return for each of OBJECT_TYPES whether each of its objects is detected."""
    detections = {object_type: [] for object_type in OBJECT_TYPES}
    for scene, mask in zip(scenes, masks, strict=True):
        for object_type, indices in scene.objects:
            detections[object_type].append(mask[indices].mean() > 0.5)
    return detections


def score_road(scenes, masks, road_ids):
    """Return the percentage of the road returns within 20 m that are obstacles."""
    road_values = [
        mask[np.isin(scene.class_ids, road_ids) & (np.linalg.norm(scene.points[:, :3], axis=1) < 20)]
        for scene, mask in zip(scenes, masks, strict=True)
    ]
    return compute_percentage(np.concatenate(road_values))


def report_objects(segmenter, dataset, scan_count, patchwork_python):
    road_ids = ROAD_IDS[dataset.label_space]
    scenes = load_scenes(dataset, scan_count)
    rng = np.random.default_rng(0)
    altered_scenes = [insert_objects(scene, np.isin(scene.class_ids, road_ids), rng) for scene in scenes * 2]
    rows = []
    for method, masks in compute_obstacle_masks(segmenter, scenes + altered_scenes, patchwork_python).items():
        detections = score_objects(altered_scenes, masks[len(scenes) :])
        road_percentage = score_road(scenes, masks[: len(scenes)], road_ids)
        rows.append([method, *map(compute_percentage, detections.values()), road_percentage])
    headers = [f"{object_type} ({len(values)})" for object_type, values in detections.items()]
    print_table(rows, [f"{dataset.label_space}, %", *headers, "road as obstacle"], floatfmt=[*[".1f"] * 5, ".2f"])


def report_ground(segmenter, dataset, scan_count, patchwork_python):
    scenes = load_scenes(dataset, scan_count)
    class_ids = np.concatenate([scene.class_ids for scene in scenes])
    scored_mask = ~np.isin(class_ids, UNSCORED_IDS)
    expected = np.isin(class_ids[scored_mask], GROUND_IDS)
    rows = []
    for method, masks in compute_obstacle_masks(segmenter, scenes, patchwork_python).items():
        actual = ~np.concatenate(masks)[scored_mask]
        precision = compute_percentage(expected[actual])
        recall = compute_percentage(actual[expected])
        rows.append([method, precision, recall, 2 * precision * recall / (precision + recall)])
    print_table(rows, ["ground on sequence 08, %", "precision", "recall", "F1"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DIR", help="contains semantickitti/ and nuscenes/")
    parser.add_argument("--model")
    parser.add_argument("--scans", type=int, default=40, help="maximum scan count for each data set")
    parser.add_argument("--patchwork-python", type=Path, help="an interpreter that has pypatchworkpp and numpy")
    arguments = parser.parse_args()
    segmenter = Segmenter(arguments.model)
    options = arguments.scans, arguments.patchwork_python
    for name in ROAD_IDS:
        report_objects(segmenter, open_dataset(arguments.data / name, "all"), *options)
    report_ground(segmenter, open_dataset(arguments.data / "semantickitti", "val"), *options)


if __name__ == "__main__":
    main()
