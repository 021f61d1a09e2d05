"""The reader for SemanticKITTI and for converted data sets, which use its layout."""

from pathlib import Path
from typing import Literal

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.common.config import StrictModel, read_yaml
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets.dataset import (
    Dataset,
    ScanPaths,
    Split,
    check_file_sizes,
    is_in_split,
    list_file_stems,
    read_scan_files,
)
from lidar_seg_ros.datasets.ground_truth import INSTANCE_SHIFT_BITS, LabeledScan
from lidar_seg_ros.datasets.kitti_sequence import KittiSequence
from lidar_seg_ros.io.scan_files import KITTI_POINT
from lidar_seg_ros.model.class_set import LabelSpace

METADATA_FILE_NAME = "lidar_seg.yaml"  # in each converted sequence
VALIDATION_SEQUENCE = "08"
_LABELED_SEQUENCES = {f"{number:02}" for number in range(11)}  # the labels of the test sequences are not public

SequenceSplit = Literal["train", "val"]
LabelOrigin = Literal["truth", "predictions"]


class SequenceMetadata(StrictModel, frozen=True):
    """The schema of `lidar_seg.yaml`: the properties that the directory layout does not encode."""

    format_version: Literal[1, 2] = 2  # version 1 has neither `labels` nor `first_pose`
    ids: LabelSpace
    split: SequenceSplit
    labels: LabelOrigin = "truth"
    first_pose: list[float] | None = None  # 3 x 4, row-major, from the frame of poses.txt to the input's fixed frame


class SemanticKitti(Dataset):
    label_space: LabelSpace = "semantickitti"  # unless the metadata of a converted data set names another
    # These ids exceed those of every other label space, so they are also valid for converted data sets.
    moving_class_ids = tuple(class_id for class_id in ClassId if class_id.name.startswith("MOVING_"))

    @staticmethod
    def find_directory(root: Path) -> Path | None:
        """Return the directory that contains the sequences."""
        return next((path for path in (root / "sequences", root / "dataset/sequences") if path.is_dir()), None)

    def __init__(self, sequences_directory: Path, split: Split) -> None:
        self.frames = []
        self.validation_sequences = set()
        self._sequences: dict[str, KittiSequence] = {}
        for sequence in list_file_stems(sequences_directory, ""):
            directory = sequences_directory / sequence
            metadata = _find_metadata(directory)
            if metadata is None or not is_in_split(split, metadata.split == "val"):
                continue
            if self.frames and metadata.ids != self.label_space:
                raise InputError(
                    f"{directory} has {metadata.ids} class ids: expected {self.label_space}, as in the preceding "
                    "sequences"
                )
            self.label_space = metadata.ids
            if metadata.split == "val":
                self.validation_sequences.add(sequence)
            if metadata.labels == "predictions":
                self.predicted_sequences |= {sequence}
            self._sequences[sequence] = KittiSequence(directory)
            self.frames += [
                ScanPaths(sequence, f"{directory}/velodyne/{stem}.bin", f"{directory}/labels/{stem}.label")
                for stem in list_file_stems(directory / "velodyne", ".bin")
            ]
        for paths in self.frames:
            check_file_sizes(paths, KITTI_POINT.itemsize, bytes_per_label=4)

    def __getitem__(self, index: int) -> LabeledScan:
        cloud, labels = read_scan_files(self.frames[index], KITTI_POINT, "<u4")
        return LabeledScan(cloud, labels.astype(np.uint16), (labels >> INSTANCE_SHIFT_BITS).astype(np.uint16))

    def get_pose(self, index: int) -> FloatArray | None:
        paths = self.frames[index]
        return self._sequences[paths.sequence].get_pose(Path(paths.scan))

    def get_time_s(self, index: int) -> float | None:
        paths = self.frames[index]
        return self._sequences[paths.sequence].get_time_s(Path(paths.scan))


def _find_metadata(directory: Path) -> SequenceMetadata | None:
    """Return None if `directory` is neither a converted sequence nor a labeled sequence of SemanticKITTI."""
    if (directory / METADATA_FILE_NAME).is_file():
        return read_yaml(directory / METADATA_FILE_NAME, SequenceMetadata)
    if directory.name not in _LABELED_SEQUENCES:
        return None
    return SequenceMetadata(ids="semantickitti", split="val" if directory.name == VALIDATION_SEQUENCE else "train")
