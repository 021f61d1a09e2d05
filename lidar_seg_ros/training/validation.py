"""The mIoU of a network in training, on a few scans of each data set's validation split."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import IntArray
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets import Dataset, open_dataset
from lidar_seg_ros.evaluation.metrics import SegmentationMetrics
from lidar_seg_ros.model.class_set import ClassSet, LabelSpace
from lidar_seg_ros.model.serialization import Model, ModelConfig
from lidar_seg_ros.sparse.backend import Backend
from lidar_seg_ros.training.data.scene import Scene
from lidar_seg_ros.training.pseudo_labels import build_scene, compute_scene_logits

_MAX_SCAN_COUNT = 8  # for each data set


class _ValidationSet(NamedTuple):
    class_set: ClassSet
    label_space: LabelSpace
    scans: list[tuple[Scene, IntArray]]  # with the raw class id of each point


class Validator:
    """Scores on `common6` if the model's classes cover it, and otherwise on `class_set`.

    A data set is skipped if it has no validation split, or no ground truth in either class set.
    """

    def __init__(self, roots: list[Path], config: ModelConfig, class_set: ClassSet) -> None:
        self._config = config
        self._class_names = [point_class.name for point_class in config.classes]
        self._validation_sets = {}
        for root in roots:
            for candidate in (ClassSet("common6"), class_set):
                with suppress(InputError):
                    self._validation_sets[root.name] = self._load_scans(open_dataset(root, "val"), candidate)
                    break

    def compute_scores(self, model: Model, backend: Backend) -> dict[str, float]:
        """Return each data set's mIoU in percent, by the name of its directory."""
        was_training = model.network.training
        model.network.eval()
        scores = {}
        for name, (class_set, label_space, scans) in self._validation_sets.items():
            metrics = SegmentationMetrics(class_set, self._class_names, label_space)
            for scene, class_ids in scans:
                logits, point_to_voxel = compute_scene_logits(model, backend, scene)
                labels = logits.numpy().argmax(axis=1).astype(np.uint8) + 1
                metrics.add_scan(labels.take(point_to_voxel), class_ids, scene.points)
            scores[name] = metrics.miou
        model.network.train(was_training)
        return scores

    def _load_scans(self, dataset: Dataset, class_set: ClassSet) -> _ValidationSet:
        SegmentationMetrics(class_set, self._class_names, dataset.label_space)  # raises if it cannot score the model
        scans = []
        for index in range(0, len(dataset), -(-len(dataset) // _MAX_SCAN_COUNT)):
            cloud, class_ids, _ = dataset[index]
            class_set.check_class_ids(class_ids, dataset.label_space, dataset.frames[index].labels)
            scene, valid_indices = build_scene(cloud, self._config)
            scans.append((scene, class_ids.take(valid_indices)))
        return _ValidationSet(class_set, dataset.label_space, scans)
