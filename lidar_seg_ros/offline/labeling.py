"""Labeling of bags, scan files and data sets."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from threading import Lock

import numpy as np
from tqdm import tqdm

from lidar_seg_ros.common.arrays import PointCloud
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.common.prefetch import map_with_prefetch
from lidar_seg_ros.inference.derived_clouds import to_filtered_cloud
from lidar_seg_ros.inference.labeling import CloudLabeler
from lidar_seg_ros.inference.parallel import map_scans
from lidar_seg_ros.inference.result import Segmentation
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.io.bag_metadata import format_model_classes
from lidar_seg_ros.io.ros_types import FILTERED, LABELED
from lidar_seg_ros.io.scan_files import write_label, write_scan
from lidar_seg_ros.io.scan_source import ScanSource, SourceOptions, StampedCloud
from lidar_seg_ros.offline.bag_rewriting import CloudBuilder, CloudTransform, rewrite_bag
from lidar_seg_ros.temporal.sequence_segmenter import SequenceSegmenter
from lidar_seg_ros.temporal.stream import segment_stamped_cloud

logger = logging.getLogger(__name__)

LABEL_SUFFIX = ".label"


class ScanLabeler:
    """Turns scans into labeled clouds and, if `filtered`, obstacle clouds. Logs each kind of warning once."""

    def __init__(self, segmenter: Segmenter, temporal: bool, kept_only: bool = False, filtered: bool = False) -> None:
        self.segmenter = segmenter
        self.temporal = temporal
        self.filtered = filtered
        self._cloud_labeler = CloudLabeler(segmenter, kept_only)
        self._lock = Lock()
        self._scan_count = 0
        self._warned_scan_count = 0
        self._first_warned_name = ""

    def create_sequence(self) -> SequenceSegmenter:
        return SequenceSegmenter(self.segmenter, temporal=self.temporal)

    def segment_scan(self, sequence: SequenceSegmenter, scan: StampedCloud) -> CloudBuilder:
        """Segment `scan`. The result builds the labeled cloud, then the filtered one; it may run in another thread."""
        result = segment_stamped_cloud(sequence, scan)
        self._log_warnings(scan, result)
        # Here, since Numba's parallel kernels must not run in the writing thread.
        filtered_clouds = [to_filtered_cloud(scan.cloud, result)] if self.filtered else []
        return lambda: [self._cloud_labeler.apply_result(scan.cloud, result), *filtered_clouds]

    def log_warning_summary(self) -> None:
        if self._warned_scan_count and self._scan_count > 1:
            logger.warning(
                "the labels of %d of %d scans may be wrong, for the reasons above; the first is %s",
                self._warned_scan_count,
                self._scan_count,
                self._first_warned_name,
            )

    def _log_warnings(self, scan: StampedCloud, result: Segmentation) -> None:
        with self._lock:
            self._cloud_labeler.log_warnings(result)
            self._scan_count += 1
            if result.warnings:
                self._warned_scan_count += 1
                self._first_warned_name = self._first_warned_name or scan.name


class _LabelingTransform(CloudTransform):
    progress_label = "labeling"
    skip_warning = "no labels for"
    keeps_skipped_clouds = True

    def __init__(self, labeler: ScanLabeler, replace: bool) -> None:
        self._labeler = labeler
        self._replace = replace
        self._sequences: dict[str, SequenceSegmenter] = {}  # by topic, since two topics may have the same frame

    def list_output_topics(self, topic: str) -> list[str]:
        labeled_topic = topic if self._replace else f"{topic}/{LABELED}"
        return [labeled_topic, f"{topic}/{FILTERED}"] if self._labeler.filtered else [labeled_topic]

    def start_topic(self, topic: str) -> dict[str, str]:
        self._sequences[topic] = self._labeler.create_sequence()
        self._sequences[topic].warm_up()
        return format_model_classes(self.list_output_topics(topic)[0], self._labeler.segmenter.classes)

    def transform_scan(self, topic: str, scan: StampedCloud) -> CloudBuilder:
        return self._labeler.segment_scan(self._sequences[topic], scan)

    def check_result(self, source: Path, written_count: int, input_count: int) -> None:
        _check_labeled_count(source, written_count, input_count)


def _check_labeled_count(source: Path, labeled_count: int, input_count: int) -> None:
    if not labeled_count:
        raise InputError(f"none of the {input_count} clouds in {source} could be labeled")


def label_bag(
    labeler: ScanLabeler,
    source: Path,
    output: Path,
    topics: list[str],
    options: SourceOptions,
    compression: str,
    replace: bool,
) -> int:
    """Copy a bag, and return the count of labeled clouds. They replace those of `topics`, or are `<topic>/labeled`."""
    return rewrite_bag(source, output, topics, _LabelingTransform(labeler, replace), options, compression)


def label_sequence(
    labeler: ScanLabeler, source: ScanSource, get_paths: Callable[[int], Sequence[Path]]
) -> dict[int, int]:
    """Label the scans of `source` in order, and return the stamp in nanoseconds of each written scan, by index.

    `get_paths` maps a scan's index to the files of its labeled cloud and, if it is requested, its filtered cloud.
    """
    sequence = labeler.create_sequence()
    sequence.warm_up()  # in the calling thread, where SIGINT can interrupt compilation
    scans = source.enumerate_scans()
    stamps_ns = {}
    with closing(map_with_prefetch(lambda item: labeler.segment_scan(sequence, item[1]), scans, 1)) as jobs:
        for (index, scan), future in tqdm(jobs, "labeling", len(source), unit="scan"):
            assert future is not None
            try:
                with prefix_errors(scan.name):
                    clouds = future.result()()
            except InputError as error:
                source.handle_invalid_scan(error)
                continue
            _write_clouds(labeler, scan, clouds, get_paths(index))
            stamps_ns[index] = scan.stamp_ns or scan.time_ns
    _check_labeled_count(source.path, len(stamps_ns), len(source))
    return stamps_ns


def label_independent_scans(
    labeler: ScanLabeler, source: ScanSource, get_paths: Callable[[int], Sequence[Path]]
) -> None:
    """Like `label_sequence`, but label each scan without the others, and several at once. `source` is not a bag."""

    def label_scan(index: int) -> None:
        (scan,) = source.read([index])
        with prefix_errors(scan.name):
            clouds = labeler.segment_scan(labeler.create_sequence(), scan)()
        _write_clouds(labeler, scan, clouds, get_paths(index))

    if len(source) == 1:  # a single scan needs neither the warm-up nor the progress bar
        label_scan(0)
        return
    # Closing joins the workers, so none writes to a temporary directory while it is being removed.
    with closing(map_scans(labeler.segmenter, label_scan, range(len(source)))) as jobs:
        for _, future in tqdm(jobs, "labeling", len(source), unit="scan"):
            assert future is not None
            future.result()


def _write_clouds(labeler: ScanLabeler, scan: StampedCloud, clouds: list[PointCloud], paths: Sequence[Path]) -> None:
    for cloud, path in zip(clouds, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() == LABEL_SUFFIX:
            raw_class_ids = np.array([point_class.file_id for point_class in labeler.segmenter.classes])
            write_label(raw_class_ids.take(cloud["label"]), path)
        else:
            write_scan(cloud, path, scan.file_header)
