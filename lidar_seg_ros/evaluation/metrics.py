"""Confusion matrices by range, IoU, precision, recall and calibration error."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, IntArray, UInt8Array
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.jit import jit_serial
from lidar_seg_ros.model.class_set import ClassSet, LabelSpace

RANGE_EDGES_M = (0.0, 10.0, 20.0, 30.0, 50.0)  # the lower bound of each range band
_WORST_SCAN_COUNT = 4
_CONFIDENCE_BIN_COUNT = 15


class ScoredScan(NamedTuple):
    error_percent: float  # of its scored points
    name: str
    points: FloatArray  # (N, 3)
    truth: IntArray  # (N,) class indices; negative outside the class set
    prediction: IntArray  # (N,) likewise


class SegmentationMetrics:
    """Accumulates metrics over scans. On a scored point, a prediction outside the class set is a false negative.

    Raises:
        InputError: `class_set` has no ground truth in `label_space`, or a class that none of `class_names` maps to.
    """

    def __init__(self, class_set: ClassSet, class_names: Sequence[str], label_space: LabelSpace) -> None:
        self.class_set = class_set
        self.label_space = label_space
        self._prediction_table = class_set.map_predictions(class_names).astype(np.int16)
        self._truth_table = class_set.get_lookup_table(label_space)
        if self._truth_table.max() < 0:
            raise InputError(f"class set {class_set.name} does not cover {label_space}")
        for index, name in enumerate(class_set.classes):
            if index not in self._prediction_table:
                raise InputError(
                    f"none of the model's classes ({', '.join(class_names[1:])}) maps to {name!r} of {class_set.path}: "
                    "pass the model's class set with --classes, or list its classes under `predicted`"
                )
        class_count = len(class_set.classes)
        # [band, truth, prediction]; the last row and the last column are for classes outside the class set.
        self._point_counts = np.zeros((len(RANGE_EDGES_M), class_count + 1, class_count + 1), np.int64)
        self.worst_scans: list[ScoredScan] = []
        self.scan_count = 0
        self.warning_counts: Counter[str] = Counter()  # the number of scans whose result has each warning
        self.flicker_counts = np.zeros(2, np.int64)  # of the changed labels, and of the compared points
        # For each confidence bin: the point count, and the sum of confidence - is_correct.
        self._calibration_sums = np.zeros((2, _CONFIDENCE_BIN_COUNT))
        # Compile now: during a replay, compilation would count as latency.
        no_indices = np.empty(0, np.int16)
        _accumulate_confusion(no_indices, no_indices, np.empty((0, 3), np.float32), self._point_counts)
        _accumulate_calibration(no_indices, no_indices, np.empty(0, np.float32), self._calibration_sums)

    def add_scan(
        self,
        labels: UInt8Array,
        raw_ids: IntArray,
        points: FloatArray,
        name: str = "a scan",
        confidence: FloatArray | None = None,
    ) -> None:
        """Score one scan. Points with a non-finite coordinate are skipped.

        Args:
            labels: (N,) indices into the model's classes.
            raw_ids: (N,) ground truth in `label_space`; an unknown id raises InputError.
            points: (N, 3) float32 offsets from the sensor, in meters.
            name: identifies the scan in reports and errors.
            confidence: (N,) float32 in 0..1.
        """
        self.class_set.check_class_ids(raw_ids, self.label_space, name)
        truth = self._truth_table.take(raw_ids)
        prediction = self._prediction_table.take(labels)
        scan_counts = np.zeros_like(self._point_counts)
        _accumulate_confusion(truth, prediction, points, scan_counts)
        self._point_counts += scan_counts
        scan_confusion = scan_counts[:, :-1]
        self.scan_count += 1
        if confidence is not None:
            _accumulate_calibration(truth, prediction, confidence, self._calibration_sums)
        if scan_confusion.any():
            error_percent = 100 * (1 - scan_confusion.sum(axis=0).trace() / scan_confusion.sum())
            self._update_worst_scans([ScoredScan(float(error_percent), name, points, truth, prediction)])

    def merge_shard(self, other: "SegmentationMetrics") -> None:
        self._point_counts += other._point_counts
        self.scan_count += other.scan_count
        self.warning_counts += other.warning_counts
        self.flicker_counts += other.flicker_counts
        self._calibration_sums += other._calibration_sums
        self._update_worst_scans(other.worst_scans)

    @property
    def confusion_by_range(self) -> IntArray:
        """(band, C, C + 1) counts of the scored points; the last column counts predictions outside the class set."""
        return self._point_counts[:, :-1]

    @property
    def ignored_predictions(self) -> IntArray:
        """(C,) counts of the predictions of each class on points whose ground truth is outside the class set."""
        point_counts: IntArray = self._point_counts[:, -1, :-1].sum(axis=0)
        return point_counts

    @property
    def confusion(self) -> IntArray:
        """(C, C + 1) point counts over all ranges."""
        confusion: IntArray = self.confusion_by_range.sum(axis=0)
        return confusion

    @property
    def iou(self) -> FloatArray:
        return compute_iou(self.confusion)

    @property
    def miou(self) -> float:
        return compute_miou(self.confusion)

    @property
    def recall(self) -> FloatArray:
        """(C,) in percent; NaN for classes without ground truth."""
        return self._divide_true_positives(self.confusion.sum(axis=1))

    @property
    def precision(self) -> FloatArray:
        """(C,) in percent of the predictions on scored points; NaN for classes without any."""
        return self._divide_true_positives(self.confusion.sum(axis=0)[:-1])

    @property
    def precision_with_ignored(self) -> FloatArray:
        """Like `precision`, with every prediction on an ignored point as a false positive."""
        return self._divide_true_positives(self.confusion.sum(axis=0)[:-1] + self.ignored_predictions)

    @property
    def calibration_error(self) -> float | None:
        """The expected calibration error in percentage points, or None if no confidence was added."""
        point_counts, overconfidence = self._calibration_sums
        return float(100 * abs(overconfidence).sum() / point_counts.sum()) if point_counts.any() else None

    @property
    def flicker(self) -> float | None:
        """The percentage of compared points whose label changed, or None if none was compared."""
        changed_count, pair_count = self.flicker_counts.tolist()
        return 100 * changed_count / pair_count if pair_count else None

    def _divide_true_positives(self, point_counts: IntArray) -> FloatArray:
        return np.where(point_counts > 0, 100 * self.confusion.diagonal() / np.maximum(point_counts, 1), np.nan)

    def _update_worst_scans(self, scans: list[ScoredScan]) -> None:
        self.worst_scans = sorted([*self.worst_scans, *scans], key=lambda scan: -scan.error_percent)[:_WORST_SCAN_COUNT]


def compute_iou(confusion: IntArray) -> FloatArray:
    """Return the (C,) IoU in percent of a (C, C + 1) confusion matrix; NaN for classes without ground truth."""
    true_positives = confusion.diagonal()
    support = confusion.sum(axis=1)
    union = support + confusion.sum(axis=0)[:-1] - true_positives
    return np.where(support > 0, 100 * true_positives / np.maximum(union, 1), np.nan)


def compute_miou(confusion: IntArray) -> float:
    """Return the mean IoU in percent of the classes with ground truth; NaN if there are none."""
    return float(np.nanmean(compute_iou(confusion))) if confusion.any() else float("nan")


@jit_serial
def _accumulate_confusion(truth: IntArray, prediction: IntArray, points: FloatArray, confusion: IntArray) -> None:
    for i in range(len(truth)):
        squared_range = points[i, 0] ** 2 + points[i, 1] ** 2 + points[i, 2] ** 2
        if np.isfinite(squared_range):
            band = -1
            for edge in RANGE_EDGES_M:
                band += squared_range >= edge * edge
            confusion[band, truth[i], prediction[i]] += 1  # IGNORE_INDEX is -1, the last row or column


@jit_serial
def _accumulate_calibration(truth: IntArray, prediction: IntArray, confidence: FloatArray, sums: FloatArray) -> None:
    for i in range(len(truth)):
        if truth[i] >= 0 and 0 < confidence[i] < 2:
            bin_index = min(int(confidence[i] * _CONFIDENCE_BIN_COUNT), _CONFIDENCE_BIN_COUNT - 1)
            sums[0, bin_index] += 1
            sums[1, bin_index] += confidence[i] - (truth[i] == prediction[i])
