"""The base class of the data set readers, and their file checks."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, IntArray, PointCloud
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets.ground_truth import TRUTH_FIELD_NAMES, GroundTruthField, LabeledScan
from lidar_seg_ros.model.class_set import LabelSpace

Split = Literal["train", "val", "all"]


class ScanPaths(NamedTuple):
    """The files of one scan. Strings take a fraction of the memory and construction time of `Path` objects."""

    sequence: str
    scan: str
    labels: str


class Dataset(ABC):
    """A random-access sequence of labeled scans."""

    label_space: LabelSpace
    frames: list[ScanPaths]  # sorted by sequence, then by time
    moving_class_ids: tuple[int, ...] = ()  # raw ids of objects in motion, which pose-aligned sweeps would smear
    validation_sequences: set[str]
    predicted_sequences: frozenset[str] = frozenset()  # whose labels are a model's predictions

    @property
    def truth_field(self) -> GroundTruthField:
        """The field that holds this data set's class ids when its scans are read as point clouds."""
        return GroundTruthField(TRUTH_FIELD_NAMES[self.label_space], self.label_space)

    def __len__(self) -> int:
        return len(self.frames)

    @abstractmethod
    def __getitem__(self, index: int) -> LabeledScan: ...

    def get_pose(self, index: int) -> FloatArray | None:
        """Return the (4, 4) transform from the scan's frame to its sequence's frame, or None if it is unknown."""
        return None

    def get_time_s(self, index: int) -> float | None:
        """Return the scan's time in seconds, or None if its sequence is not a continuous recording of one sensor."""
        return None


def is_in_split(split: Split, is_validation: bool) -> bool:
    return split == "all" or is_validation == (split == "val")


def list_file_stems(directory: Path, suffix: str) -> list[str]:
    """Return the sorted names that end in `suffix`, without it. Hidden files, such as macOS's `._*`, are skipped."""
    names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208
    return sorted(name.removesuffix(suffix) for name in names if name.endswith(suffix) and not name.startswith("."))


def get_file_size(path: str, expected_content: str) -> int:
    """Return the size in bytes. Raise an InputError that names `expected_content` if the file is missing."""
    try:
        return os.stat(path).st_size  # noqa: PTH116
    except FileNotFoundError:
        raise InputError(f"{path} is missing: expected {expected_content}") from None


def check_file_sizes(paths: ScanPaths, bytes_per_point: int, bytes_per_label: int) -> None:
    """Raise InputError unless both files exist and hold one label per point."""
    point_count = get_file_size(paths.scan, f"the scan of {paths.labels}") / bytes_per_point
    label_count = get_file_size(paths.labels, f"the labels of {paths.scan}") / bytes_per_label
    if point_count != label_count or not point_count.is_integer():
        raise InputError(
            f"{paths.labels} has {label_count:.10g} labels, but {paths.scan} has {point_count:.10g} points"
        )


def read_scan_files(paths: ScanPaths, point_dtype: np.dtype[np.void], label_dtype: str) -> tuple[PointCloud, IntArray]:
    """Return the (1, N) cloud and the (N,) labels of a pair of headerless binary files."""
    check_file_sizes(paths, point_dtype.itemsize, np.dtype(label_dtype).itemsize)
    return np.fromfile(paths.scan, point_dtype)[None], np.fromfile(paths.labels, label_dtype)
