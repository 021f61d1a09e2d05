"""Conversion of scans to bags, and of scans and subsampled data sets to SemanticKITTI's layout."""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
import yaml
from tqdm import tqdm

from lidar_seg_ros.common.arrays import FloatArray, PointCloud
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.datasets import Dataset, LabeledScan
from lidar_seg_ros.datasets.ground_truth import INSTANCE_SHIFT_BITS, PREDICTED_TRUTH_DATA, GroundTruthField
from lidar_seg_ros.datasets.kitti_sequence import SCAN_DIRECTORY_NAME, SCAN_PERIOD_S, write_poses
from lidar_seg_ros.datasets.scan_source import START_TIME_NS, has_predicted_truth
from lidar_seg_ros.datasets.semantickitti import METADATA_FILE_NAME, SemanticKitti, SequenceMetadata, SequenceSplit
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.io.atomic_write import write_atomically
from lidar_seg_ros.io.bag_writer import create_bag
from lidar_seg_ros.io.point_cloud import get_intensity, get_precise_positions, is_labeled, normalize_intensity
from lidar_seg_ros.io.ros_types import make_ros2_header
from lidar_seg_ros.io.scan_files import write_label
from lidar_seg_ros.io.scan_source import FileScanSource, ScanSource, StampedCloud
from lidar_seg_ros.offline.stored_labels import StoredLabels
from lidar_seg_ros.offline.tracking import DriveTracker, get_scan_time_ns
from lidar_seg_ros.preprocessing.range_filter import filter_valid_points
from lidar_seg_ros.preprocessing.subsampler import Subsampler
from lidar_seg_ros.temporal.poses import invert_pose, make_pose

logger = logging.getLogger(__name__)

OUTPUT_TOPIC = "/points"
_MAX_CENTER_DISTANCE_M = 200.0  # a cloud that is farther from its frame's origin is stored relative to its center
_MAX_LOST_FRACTION = 0.2  # of the scans; with more odometry failures, they are not a drive
_SAMPLE_SIZE = 1000  # points

PoseSource = Literal["given poses", "poses from odometry", "no poses"]


def convert_scans_to_bag(source: ScanSource, indices: range, output_path: Path) -> None:
    """Write the clouds of `source` at `indices` to `OUTPUT_TOPIC` of a new bag."""
    start_time_ns = START_TIME_NS if isinstance(source, FileScanSource) else 0
    with create_bag(output_path) as bag:
        if has_predicted_truth(source):
            bag.add_custom_data(PREDICTED_TRUTH_DATA)
        for scan in tqdm(source.read(indices), "converting", len(indices), unit="scan"):
            time_ns = start_time_ns + get_scan_time_ns(scan)
            with prefix_errors(scan.name):
                bag.write_cloud(OUTPUT_TOPIC, time_ns, make_ros2_header(time_ns, scan.frame), scan.cloud)


@dataclass(frozen=True)
class SequenceSummary:
    scan_count: int
    label_description: str
    pose_source: PoseSource


class SequenceConverter:
    """Writes the valid returns of `source` as one sequence.

    The labels are the ground truth, in the field `truth_field_name` if given, else the clouds' predictions, else 0.
    `model` made the predictions, unless `source` records their classes.
    """

    def __init__(self, source: ScanSource, truth_field_name: str | None, model: str | None) -> None:
        self._source = source
        with prefix_errors(source.path):
            self._truth_field = GroundTruthField.find_in_cloud(source.first_scan.cloud, truth_field_name)
        has_predictions = self._truth_field is None and is_labeled(source.first_scan.cloud)
        self._stored_labels = StoredLabels(source, model) if has_predictions else None
        with prefix_errors(source.first_scan.name):
            self._read_labels(source.first_scan.cloud)  # fails before odometry has run on the whole drive

    def write_sequence(
        self, directory: Path, split: SequenceSplit, indices: range, pose_source: PoseSource
    ) -> SequenceSummary:
        """Write the scans at `indices`. Odometry runs on every scan of the source."""
        _create_directories(directory)
        estimated_poses = _estimate_poses(self._source) if pose_source == "poses from odometry" else {}
        if pose_source == "poses from odometry" and not estimated_poses:
            pose_source = "no poses"
        scan_poses = []
        times_ns: list[int] = []
        for scan, pose in self._read_scans(indices, pose_source == "given poses", estimated_poses):
            with prefix_errors(scan.name):
                center = _write_scan(self._read_labels(scan.cloud), directory, f"{len(times_ns):06}")
            scan_poses.append(pose @ make_pose(np.eye(3), center))
            times_ns.append(get_scan_time_ns(scan))
        if not scan_poses:
            raise InputError(f"none of the {len(indices)} scans of {self._source.path} has a pose")

        # Labeling tools compute in float32, which cannot resolve georeferenced poses.
        first_pose = scan_poses[0]
        times_s = [(time_ns - times_ns[0]) / 1e9 for time_ns in times_ns]
        write_poses(directory, [invert_pose(first_pose) @ pose for pose in scan_poses], times_s)
        is_predicted = self._stored_labels is not None or has_predicted_truth(self._source)
        metadata = SequenceMetadata(
            ids=self._truth_field.label_space if self._truth_field else "semantickitti",
            split=split,
            labels="predictions" if is_predicted else "truth",
            first_pose=None if np.array_equal(first_pose, np.eye(4)) else first_pose[:3].reshape(-1).tolist(),
        )
        _write_metadata(metadata, directory)
        if self._truth_field:
            label_description = f"labels from the field {self._truth_field.name}"
        else:
            label_description = "the model's labels" if self._stored_labels else "every point unlabeled"
        return SequenceSummary(len(times_ns), label_description, pose_source)

    def _read_scans(
        self, indices: range, uses_given_poses: bool, estimated_poses: dict[int, FloatArray]
    ) -> Iterator[tuple[StampedCloud, FloatArray]]:
        scans = tqdm(self._source.read(indices), "converting", len(indices), unit="scan")
        for scan, index in zip(scans, indices, strict=True):
            pose = scan.pose if uses_given_poses else estimated_poses.get(index) if estimated_poses else np.eye(4)
            if pose is None:
                logger.warning(f"skipped {scan.name}: it has no pose; --no-poses converts every scan")
            else:
                yield scan, pose

    def _read_labels(self, cloud: PointCloud) -> LabeledScan:
        if self._truth_field:
            return self._truth_field.read_labels(cloud)
        if self._stored_labels and is_labeled(cloud):
            file_ids = np.array([point_class.file_id for point_class in self._stored_labels.classes], np.uint16)
            return LabeledScan(cloud, file_ids.take(self._stored_labels.read_labels(cloud)))
        return LabeledScan(cloud, np.zeros(cloud.size, np.uint16))


def subsample_dataset(subsampler: Subsampler, dataset: Dataset, output_directory: Path) -> None:
    """Write a subsampled copy with the same sequences and splits. SemanticKITTI also keeps its file names and poses."""
    has_kitti_layout = isinstance(dataset, SemanticKitti)
    with write_atomically(output_directory) as root, tqdm(range(len(dataset)), "subsampling", unit="scan") as indices:
        for sequence, sequence_indices in groupby(indices, lambda index: dataset.frames[index].sequence):
            sequence_directory = root / "sequences" / sequence
            _create_directories(sequence_directory)
            metadata = SequenceMetadata(
                ids=dataset.label_space,
                split="val" if sequence in dataset.validation_sequences else "train",
                labels="predictions" if sequence in dataset.predicted_sequences else "truth",
            )
            _write_metadata(metadata, sequence_directory)
            times_s = []
            for scan_number, index in enumerate(sequence_indices):
                cloud, class_ids, instance_ids = dataset[index]
                scan_path = Path(dataset.frames[index].scan)
                stem = scan_path.stem if has_kitti_layout else f"{scan_number:06}"
                with prefix_errors(scan_path):
                    kept_cloud, kept_mask = subsampler(cloud)
                    kept_instance_ids = None if instance_ids is None else instance_ids[kept_mask]
                    kept_scan = LabeledScan(kept_cloud, class_ids[kept_mask], kept_instance_ids)
                    _write_scan(kept_scan, sequence_directory, stem, allows_centering=False)
                if not has_kitti_layout:
                    times_s.append(dataset.get_time_s(index) or scan_number * SCAN_PERIOD_S)
            if has_kitti_layout:
                for file_name in ("calib.txt", "poses.txt", "times.txt", METADATA_FILE_NAME):
                    if (source_path := scan_path.parents[1] / file_name).is_file():
                        shutil.copyfile(source_path, sequence_directory / file_name)
            else:
                write_poses(sequence_directory, [np.eye(4)] * len(times_s), [time - times_s[0] for time in times_s])
        subsampler.format_summary()  # raises if no point was kept, which discards the output


def _estimate_poses(source: ScanSource) -> dict[int, FloatArray]:
    """Return the poses by scan index, or nothing if the scans are unrelated: training would merge them."""
    tracker = DriveTracker(Segmenter(), source, uses_given_poses=False)
    poses = {tracked.index_in_source: tracked.pose for tracked in tracker.track_scans(log_warnings=False)}
    if tracker.lost_count > _MAX_LOST_FRACTION * tracker.tracked_count:
        logger.warning("odometry failed too often for the scans to be one drive: poses.txt gets identity matrices")
        return {}
    return poses


def _create_directories(directory: Path) -> None:
    for subdirectory in (SCAN_DIRECTORY_NAME, "labels"):
        (directory / subdirectory).mkdir(parents=True)


def _write_metadata(metadata: SequenceMetadata, directory: Path) -> None:
    text = yaml.safe_dump(metadata.model_dump(exclude_none=True), sort_keys=False)
    (directory / METADATA_FILE_NAME).write_text(text)


def _write_scan(scan: LabeledScan, directory: Path, stem: str, allows_centering: bool = True) -> FloatArray:
    """Write the valid returns, the only points that readers of the layout expect. Return the (3,) subtracted center."""
    positions = get_precise_positions(scan.cloud)
    center = _find_distant_center(positions) if allows_centering else np.zeros(3)
    if center.any():
        positions = np.where(positions.any(axis=1, keepdims=True), positions - center, 0)
    valid_indices, valid_positions = filter_valid_points(positions, 0)
    intensity = get_intensity(scan.cloud)
    remission = np.zeros(scan.cloud.size, np.float32) if intensity is None else normalize_intensity(intensity)
    points = np.column_stack([valid_positions, remission.take(valid_indices)]).astype("<f4", copy=False)
    (directory / SCAN_DIRECTORY_NAME / f"{stem}.bin").write_bytes(points.tobytes())
    labels = (
        scan.class_ids
        if scan.instance_ids is None
        else scan.instance_ids.astype(np.uint32) << INSTANCE_SHIFT_BITS | scan.class_ids
    )
    write_label(labels.take(valid_indices), directory / "labels" / f"{stem}.label")
    return center


def _find_distant_center(positions: FloatArray) -> FloatArray:
    """Return the (3,) median of (N, 3) `positions`, or zeros if it is near the origin."""
    sample = positions[:: max(1, len(positions) // _SAMPLE_SIZE)].astype(np.float64)
    sample = sample[np.isfinite(sample).all(axis=1) & sample.any(axis=1)]
    center: FloatArray = np.median(sample, axis=0) if len(sample) else np.zeros(3)
    return center if np.linalg.norm(center) > _MAX_CENTER_DISTANCE_M else np.zeros(3)
