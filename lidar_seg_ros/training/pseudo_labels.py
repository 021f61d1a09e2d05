"""Pseudo-labels: a model's confident predictions on unlabeled scans, averaged over random poses."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from tqdm import tqdm

from lidar_seg_ros.common.arrays import FloatArray, IntArray, PointCloud, UInt8Array
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets import Dataset, LabeledScan
from lidar_seg_ros.datasets.dataset import ScanPaths
from lidar_seg_ros.io.point_cloud import get_intensity, get_positions
from lidar_seg_ros.model.serialization import Model, ModelConfig
from lidar_seg_ros.preprocessing.preprocessor import Preprocessor
from lidar_seg_ros.sparse.backend import Backend
from lidar_seg_ros.training.data.batches import voxelize_scene
from lidar_seg_ros.training.data.scene import Scene
from lidar_seg_ros.training.data.transforms import apply_random_pose

_POSE_COUNT = 6
_CONFIDENCE_THRESHOLD = 0.85


class PseudoLabeledDataset(Dataset):
    """Clouds that are labeled with the predicted class's file id, or with 0 where the confidence is low."""

    label_space = "semantickitti"

    def __init__(self, model: Model, backend: Backend, clouds: Sequence[PointCloud]) -> None:
        rng = np.random.default_rng(0)
        predictions = []
        for cloud in tqdm(clouds, "labeling", unit="scan", leave=False):
            scene, valid_indices = build_scene(cloud, model.config)
            labels = np.zeros(cloud.size, np.uint8)
            confidence = np.zeros(cloud.size, np.float32)
            labels[valid_indices], confidence[valid_indices] = _predict_with_augmentation(model, backend, scene, rng)
            predictions.append((labels, confidence))
        all_labels, all_confidences = map(np.concatenate, zip(*predictions, strict=True))
        # At least half of each class stays. Otherwise training would erase the classes with low confidence.
        thresholds = np.full(len(model.config.classes), _CONFIDENCE_THRESHOLD)
        for label in np.unique(all_labels):
            thresholds[label] = min(_CONFIDENCE_THRESHOLD, np.median(all_confidences[all_labels == label]))
        file_ids = np.array([point_class.file_id for point_class in model.config.classes], np.uint16)
        self._scans = [
            LabeledScan(cloud, file_ids.take(labels * (confidence >= thresholds.take(labels))))
            for cloud, (labels, confidence) in zip(clouds, predictions, strict=True)
        ]
        self.frames = [ScanPaths("", f"scan {index}", f"scan {index}") for index in range(len(clouds))]

    def __getitem__(self, index: int) -> LabeledScan:
        return self._scans[index]


def build_scene(cloud: PointCloud, config: ModelConfig) -> tuple[Scene, IntArray]:
    """Preprocess a cloud into an unlabeled scene. Also returns the indices of its points in `cloud`."""
    points = get_positions(cloud)
    if (intensity := get_intensity(cloud)) is not None:
        points = np.column_stack([points, intensity])
    scan = Preprocessor(config.preprocessing).process_scan(points)
    if scan is None:
        raise InputError(f"a cloud of {cloud.size} points has no valid returns")
    return Scene(scan.network_points, np.zeros(len(scan.points), np.int32), scan.intensity), scan.valid_indices


@torch.no_grad()
def compute_scene_logits(model: Model, backend: Backend, scene: Scene) -> tuple[Tensor, IntArray]:
    """Return the (voxels, classes) logits on the CPU, and each point's voxel index."""
    voxels, features = voxelize_scene(scene, model.config.preprocessing.voxel_size)
    grid = backend.build_grid(voxels.keys, model.network.levels)
    logits = model.network(backend, grid, torch.from_numpy(features).to(backend.device, backend.training_dtype))
    return logits.cpu(), voxels.point_to_voxel


def _predict_with_augmentation(
    model: Model, backend: Backend, scene: Scene, rng: Generator
) -> tuple[UInt8Array, FloatArray]:
    """Return each point's label and confidence, from the mean probabilities over _POSE_COUNT random poses."""
    probabilities = np.zeros((len(scene.points), len(model.config.classes) - 1), np.float32)
    for _ in range(_POSE_COUNT):
        posed_scene = scene.replace_points(apply_random_pose(scene.points, rng))
        logits, point_to_voxel = compute_scene_logits(model, backend, posed_scene)
        probabilities += logits.softmax(dim=1).numpy().take(point_to_voxel, axis=0)
    return probabilities.argmax(axis=1).astype(np.uint8) + 1, probabilities.max(axis=1) / _POSE_COUNT
