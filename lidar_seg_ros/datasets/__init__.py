"""Readers of labeled data sets in their published layouts. Scans are loaded on demand."""

from pathlib import Path

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets.a2d2 import A2D2
from lidar_seg_ros.datasets.dataset import Dataset, Split
from lidar_seg_ros.datasets.ground_truth import LabeledScan
from lidar_seg_ros.datasets.nuscenes import NuScenes
from lidar_seg_ros.datasets.semantickitti import SemanticKitti

__all__ = ["Dataset", "LabeledScan", "Split", "is_dataset", "open_dataset"]


def is_dataset(path: Path) -> bool:
    return any(reader_type.find_directory(path) for reader_type in (SemanticKitti, NuScenes, A2D2))


def open_dataset(root: Path, split: Split) -> Dataset:
    """Detect the data set under `root` from its directory layout and index the scans of `split`.

    Raises:
        InputError: the layout is unknown, the split is empty, or a file is missing or has the wrong size.
    """
    for reader_type in (SemanticKitti, NuScenes, A2D2):
        if directory := reader_type.find_directory(root):
            dataset = reader_type(directory, split)
            if not dataset.frames:
                hint = ": `--split all` selects every sequence" if split == "val" else ""
                raise InputError(f"{root} has no scans of the split {split!r}{hint}")
            return dataset
    raise InputError(
        f"{root} {'is not a data set' if root.exists() else 'does not exist'}: expected sequences/ (SemanticKITTI), "
        "v1.0-*/lidarseg.json (nuScenes) or camera_lidar_semantic/ (A2D2) in it"
    )
