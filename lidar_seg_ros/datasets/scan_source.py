"""Data sets and sequence directories as scan sources, the interface through which bags are read."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets import is_dataset, open_dataset
from lidar_seg_ros.datasets.dataset import Dataset
from lidar_seg_ros.datasets.ground_truth import INSTANCE_FIELD_NAME, PREDICTED_TRUTH_DATA
from lidar_seg_ros.datasets.kitti_sequence import SCAN_DIRECTORY_NAME, SCAN_PERIOD_S, KittiSequence
from lidar_seg_ros.datasets.semantickitti import SemanticKitti
from lidar_seg_ros.io.bag_reader import is_bag
from lidar_seg_ros.io.point_cloud import append_fields
from lidar_seg_ros.io.scan_source import (
    BagScanSource,
    FileScanSource,
    ScanSource,
    SourceOptions,
    StampedCloud,
    open_scan_source,
)

START_TIME_NS = 10**9  # of synthetic times; ROS treats a time of zero as missing
DEFAULT_OPTIONS = SourceOptions()
_FRAME_ID = "lidar"
_KITTI_FIELDS = "x,y,z,intensity"
_UNRELATED_INTERVAL_S = 10**5  # between the stamps of sequences, and of scans without a time
_MAX_LISTED_SEQUENCES = 20


class DatasetScanSource(ScanSource):
    """The scans `dataset_indices` (default: all) as stamped clouds, with the class ids in `dataset.truth_field`.

    `time_ns` is synthetic: 10 Hz, with no gap between sequences. With `temporal`, a scan also has the data set's `pose`
    and a `stamp_ns`, which jumps between scans that are not consecutive.
    """

    def __init__(
        self,
        root: Path,
        dataset: Dataset,
        dataset_indices: Sequence[int] | None = None,
        options: SourceOptions = DEFAULT_OPTIONS,
        temporal: bool = False,
    ) -> None:
        self.path = root
        self.topic = None
        self.description = f"a {dataset.label_space} data set"
        options.reject_bag_options(f"{root} is a data set")
        if options.bin_fields is not None:
            raise InputError(f"--bin-fields is only for scan files, and {root} is a data set")
        self._dataset = dataset
        self._dataset_indices = range(len(dataset)) if dataset_indices is None else dataset_indices
        self._options = options
        self._temporal = temporal
        self.sequences = list(dict.fromkeys(dataset.frames[index].sequence for index in self._dataset_indices))

    def __len__(self) -> int:
        return len(self._dataset_indices)

    @property
    def has_predicted_truth(self) -> bool:
        return not self._dataset.predicted_sequences.isdisjoint(self.sequences)

    def read(self, indices: Iterable[int], skip_malformed: bool = False) -> Iterator[StampedCloud]:
        for index in self._validate_indices(indices):
            dataset_index = self._dataset_indices[index]
            cloud, class_ids, instance_ids = self._dataset[dataset_index]
            columns = {self._dataset.truth_field.name: class_ids}
            if instance_ids is not None:
                columns[INSTANCE_FIELD_NAME] = instance_ids
            name = self._dataset.frames[dataset_index].labels
            scan = StampedCloud(name, _to_stamp_ns(index * SCAN_PERIOD_S), _FRAME_ID, append_fields(cloud, columns))
            if self._temporal:
                scan = scan._replace(
                    pose=self._dataset.get_pose(dataset_index), stamp_ns=self._get_stamp_ns(dataset_index)
                )
            yield self._options.apply_mounting(scan)

    def handle_invalid_scan(self, error: InputError) -> None:
        raise error

    def _get_stamp_ns(self, dataset_index: int) -> int:
        if (time_s := self._dataset.get_time_s(dataset_index)) is None:
            return _to_stamp_ns(dataset_index * _UNRELATED_INTERVAL_S)
        sequence_index = self.sequences.index(self._dataset.frames[dataset_index].sequence)
        return _to_stamp_ns(time_s + sequence_index * _UNRELATED_INTERVAL_S)


class KittiScanSource(FileScanSource):
    """The scan files in `directory`/velodyne, with the poses and times of `directory`. It needs no labels."""

    def __init__(self, directory: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        scan_directory = directory / SCAN_DIRECTORY_NAME
        if options.bin_fields is None and (directory / "calib.txt").is_file() and any(scan_directory.glob("*.bin")):
            options = replace(options, bin_fields=_KITTI_FIELDS)
        super().__init__(scan_directory, options)
        self._sequence = KittiSequence(directory)

    def read(self, indices: Iterable[int], skip_malformed: bool = False) -> Iterator[StampedCloud]:
        for scan in super().read(indices, skip_malformed):
            time_s = self._sequence.get_time_s(Path(scan.name))
            stamp_ns = None if time_s is None else round(time_s * 1e6) * 1000
            yield scan._replace(pose=self._sequence.get_pose(Path(scan.name)), stamp_ns=stamp_ns)


def open_sequence(
    path: Path, topic: str | None, sequence: str | None, options: SourceOptions, labeled: bool = False
) -> ScanSource:
    """Open the scans of one drive: a bag's `topic`, scan files, a sequence directory, or a data set's `sequence`.

    See BagScanSource for `labeled`. Raises InputError if `topic` or `sequence` does not select exactly one drive.
    """
    if topic is not None and path.exists() and not is_bag(path):
        raise InputError(f"--topic is only for a bag, and {path} is not one")
    if sequences_directory := SemanticKitti.find_directory(path):
        names = sorted(scans.parent.name for scans in sequences_directory.glob(f"[!.]*/{SCAN_DIRECTORY_NAME}"))
        return KittiScanSource(sequences_directory / _select_sequence(path, names, sequence), options)
    if is_dataset(path):
        dataset = open_dataset(path, "all")
        return DatasetScanSource(path, dataset, list_sequence_indices(path, dataset, sequence), options, temporal=True)
    if sequence is not None:
        raise InputError(f"--sequence is only for a data set's root, and {path} is not one")
    if directory := find_sequence_directory(path):
        return KittiScanSource(directory, options)
    source = open_scan_source(path, topic, labeled, options)
    if isinstance(source, FileScanSource):
        source.files.sort(key=_get_numeric_sort_key)
    return source


def find_sequence_directory(path: Path) -> Path | None:
    """Return the directory in KITTI's layout that `path` or its velodyne subdirectory is."""
    if (path / SCAN_DIRECTORY_NAME).is_dir() and not is_bag(path):
        return path
    return path.parent if path.name == SCAN_DIRECTORY_NAME and path.is_dir() and not is_bag(path) else None


def list_sequence_indices(root: Path, dataset: Dataset, sequence: str | None) -> list[int]:
    """Return the scan indices of `sequence`. None selects the only sequence."""
    sequence = _select_sequence(root, sorted({paths.sequence for paths in dataset.frames}), sequence)
    return [index for index, paths in enumerate(dataset.frames) if paths.sequence == sequence]


def has_predicted_truth(source: ScanSource) -> bool:
    """Return whether the ground truth of `source` is marked as a model's predictions."""
    if isinstance(source, BagScanSource):
        return PREDICTED_TRUTH_DATA.items() <= source.reader.custom_data.items()
    return isinstance(source, DatasetScanSource) and source.has_predicted_truth


def _select_sequence(root: Path, names: list[str], name: str | None) -> str:
    if not names:
        raise InputError(f"{root} has no scans: expected sequences/*/{SCAN_DIRECTORY_NAME}/")
    if name is None and len(names) == 1:
        return names[0]
    if name not in names:
        problem = "needs --sequence" if name is None else f"has no sequence {name!r}"
        raise InputError(f"{root} {problem}: expected one of {', '.join(names[:_MAX_LISTED_SEQUENCES])}")
    return name


def _to_stamp_ns(time_s: float) -> int:
    return START_TIME_NS + round(time_s * 1e6) * 1000


def _get_numeric_sort_key(path: Path) -> list[str | Decimal]:
    """Sort 2.pcd before 10.pcd."""
    return [Decimal(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+(?:\.\d+)?)", path.name))]
