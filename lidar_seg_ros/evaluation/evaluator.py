"""Evaluation of a model on a data set or a bag."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from lidar_seg_ros.common import distributed
from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.common.prefetch import map_with_prefetch
from lidar_seg_ros.datasets import Split, open_dataset
from lidar_seg_ros.datasets.ground_truth import GroundTruthField
from lidar_seg_ros.datasets.scan_source import DEFAULT_OPTIONS, DatasetScanSource
from lidar_seg_ros.datasets.semantickitti import SemanticKitti
from lidar_seg_ros.evaluation.metrics import SegmentationMetrics
from lidar_seg_ros.inference.labeling import CloudLabeler
from lidar_seg_ros.inference.parallel import map_scans
from lidar_seg_ros.inference.result import Segmentation
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.io.point_cloud import get_fields, get_precise_positions
from lidar_seg_ros.io.scan_source import BagScanSource, ScanSource, SourceOptions, StampedCloud
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.preprocessing.subsampler import Subsampler
from lidar_seg_ros.temporal.flicker import FlickerMetric
from lidar_seg_ros.temporal.sequence_segmenter import MAX_FRAME_COUNT, SequenceSegmenter
from lidar_seg_ros.temporal.stream import segment_stamped_cloud

_MAX_FLICKER_PERIOD_NS = 1_500_000_000  # between scans that count as consecutive


@dataclass(frozen=True)
class EvaluationData:
    """A scan source whose clouds have ground truth in `truth_field`."""

    title: str
    source: ScanSource
    truth_field: GroundTruthField

    @classmethod
    def from_dataset(
        cls, root: Path, split: Split, options: SourceOptions = DEFAULT_OPTIONS, temporal: bool = False
    ) -> "EvaluationData":
        """With `temporal`, the scans have the data set's poses and times."""
        dataset = open_dataset(root, split)
        source = DatasetScanSource(root, dataset, options=options, temporal=temporal)
        return cls(f"{dataset.label_space}, {split} split", source, dataset.truth_field)

    @classmethod
    def from_bag(
        cls,
        path: Path,
        topic: str | None = None,
        field_name: str | None = None,
        options: SourceOptions = DEFAULT_OPTIONS,
    ) -> "EvaluationData":
        """Raise InputError if the first cloud of the topic has no ground-truth field."""
        source = BagScanSource(path, topic, options=options)
        with prefix_errors(path):
            truth_field = GroundTruthField.find_in_cloud(source.first_scan.cloud, field_name)
            if truth_field is None:
                raise InputError(
                    "no ground truth: expected a field named truth or label, "
                    f"or --truth-field with one of {', '.join(get_fields(source.first_scan.cloud))}"
                )
        return cls(f"{path.name}, {source.topic}, field {truth_field.name}", source, truth_field)


def evaluate_segmenter(
    segmenter: Segmenter, data: EvaluationData, class_set: ClassSet, subsampler: Subsampler | None = None
) -> SegmentationMetrics:
    """Segment and score every scan on its own, after `subsampler` if one is given.

    Under torchrun, each rank processes one shard, and every rank returns the metrics of all scans.
    """
    return _evaluate_scans(segmenter, data, class_set, subsampler, None)


def evaluate_sequences(
    segmenter: Segmenter,
    data: EvaluationData,
    class_set: ClassSet,
    subsampler: Subsampler | None = None,
    uses_given_poses: bool = True,
) -> SegmentationMetrics:
    """Like `evaluate_segmenter`, but label each scan with its predecessors, and measure the flicker.

    A scan's pose is estimated if `data` has none, or unless `uses_given_poses`. Each shard starts without history.
    """
    sequence = SequenceSegmenter(segmenter)
    sequence.warm_up()  # in the calling thread, where SIGINT can interrupt compilation
    return _evaluate_scans(segmenter, data, class_set, subsampler, sequence, uses_given_poses)


class _SegmentedScan(NamedTuple):
    result: Segmentation
    raw_ids: IntArray  # (N,)
    points: FloatArray  # (N, 3) in the cloud's frame
    pose: FloatArray | None  # (4, 4) for measuring flicker: the data's if it has one, else the estimate
    is_discontinuous: bool  # `pose` does not relate the scan to its predecessor


def _evaluate_scans(
    segmenter: Segmenter,
    data: EvaluationData,
    class_set: ClassSet,
    subsampler: Subsampler | None,
    sequence: SequenceSegmenter | None,
    uses_given_poses: bool = False,
) -> SegmentationMetrics:
    metrics = SegmentationMetrics(class_set, segmenter.class_names, data.truth_field.label_space)
    shard = distributed.get_shard_range(len(data.source))

    def segment_scan(scan: StampedCloud) -> _SegmentedScan:
        labeler = sequence or SequenceSegmenter(segmenter, temporal=False)
        reset_count = labeler.reset_count
        with prefix_errors(scan.name):
            cloud = subsampler(scan.cloud, scan.up, scan.origin)[0] if subsampler else scan.cloud
            result = segment_stamped_cloud(
                labeler, scan._replace(cloud=cloud, pose=scan.pose if uses_given_poses else None)
            )
            raw_ids = data.truth_field.read_labels(cloud).class_ids
        pose = labeler.get_pose(scan.frame) if scan.pose is None else scan.pose
        is_lost = scan.pose is None and labeler.reset_count > reset_count
        return _SegmentedScan(result, raw_ids, get_precise_positions(cloud), pose, is_lost)

    scans = data.source.read(shard)
    jobs = map_with_prefetch(segment_scan, scans, 1) if sequence else map_scans(segmenter, segment_scan, scans)
    flicker = _FlickerByFrame()
    warning_log = CloudLabeler(segmenter, kept_only=False)
    disable_progress = None if distributed.is_main_process() else True  # None: only if stderr is not a terminal
    for scan, future in tqdm(jobs, "scoring", len(shard), unit="scan", disable=disable_progress, leave=False):
        assert future is not None
        segmented = future.result()
        result = segmented.result
        origin = np.zeros(3) if result.ground is None else result.ground.origin
        offsets = compute_offsets(segmented.points, origin)
        metrics.add_scan(result.labels, segmented.raw_ids, offsets, scan.name, result.confidence)
        warning_log.log_warnings(result)
        metrics.warning_counts.update(result.warnings)
        if sequence:
            flicker.add_scan(scan, segmented, metrics)
    total_metrics, *remaining_metrics = distributed.all_gather_objects(metrics)
    for shard_metrics in remaining_metrics:
        total_metrics.merge_shard(shard_metrics)
    return total_metrics


def compute_offsets(points: FloatArray, origin: FloatArray | None) -> FloatArray:
    """Return the (N, 3) float32 offsets of `points` from the sensor's (3,) `origin`, from which ranges count."""
    with np.errstate(over="ignore"):
        return (points - origin if origin is not None and origin.any() else points).astype(np.float32, copy=False)


class _FlickerByFrame:
    """Compares each scan with the previous one of the same frame, unless the recording was interrupted."""

    def __init__(self) -> None:
        self._previous: dict[str, tuple[FlickerMetric, int]] = {}  # with the scan's time in nanoseconds

    def add_scan(self, scan: StampedCloud, segmented: _SegmentedScan, metrics: SegmentationMetrics) -> None:
        time_ns = scan.stamp_ns or scan.time_ns
        flicker, previous_time_ns = self._previous.pop(scan.frame, (FlickerMetric(), time_ns))
        if segmented.is_discontinuous or not 0 < time_ns - previous_time_ns <= _MAX_FLICKER_PERIOD_NS:
            flicker.start_sequence()
        static_mask = ~np.isin(segmented.raw_ids, SemanticKitti.moving_class_ids)
        flicker.changed_count = flicker.pair_count = 0
        flicker.add_scan(segmented.points, segmented.result.labels, segmented.pose, static_mask)
        metrics.flicker_counts += flicker.changed_count, flicker.pair_count
        self._previous[scan.frame] = flicker, time_ns
        if len(self._previous) > MAX_FRAME_COUNT:
            del self._previous[next(iter(self._previous))]
