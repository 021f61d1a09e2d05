"""Segmentation of a drive in time order, with each scan's pose."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

from tqdm import tqdm

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.common.prefetch import get_worker_count, map_with_prefetch
from lidar_seg_ros.inference.labeling import CloudLabeler
from lidar_seg_ros.inference.result import Segmentation
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.io.scan_source import ScanSource, SourceOptions, StampedCloud
from lidar_seg_ros.preprocessing.ground import GroundPlane
from lidar_seg_ros.temporal.sequence_segmenter import SequenceSegmenter
from lidar_seg_ros.temporal.stream import deskew_stamped_cloud, segment_stamped_cloud

logger = logging.getLogger(__name__)


class TrackedScan(NamedTuple):
    index_in_source: int
    scan: StampedCloud
    points: FloatArray  # (N, 3) in the scan's frame, without motion distortion
    result: Segmentation
    ground: GroundPlane
    pose: FloatArray  # (4, 4), from the scan's frame to the fixed frame

    @property
    def stamp_ns(self) -> int:
        return get_scan_time_ns(self.scan)


def get_scan_time_ns(scan: StampedCloud) -> int:
    """Return the time of measurement if it is known, and otherwise the recording time."""
    return scan.time_ns if scan.stamp_ns is None else scan.stamp_ns


def has_given_poses(source: ScanSource, options: SourceOptions) -> bool:
    """Return whether `source`, opened with `options`, supplies poses. Single scans may still lack theirs."""
    if source.topic is not None:
        return bool(options.fixed_frame or options.odometry_topic)
    return source.first_scan.pose is not None


class DriveTracker:
    """Labels the scans of `source` in order. Their poses are the source's if `uses_given_poses`, else estimated."""

    def __init__(self, segmenter: Segmenter, source: ScanSource, uses_given_poses: bool) -> None:
        self.segmenter = segmenter
        self.source = source
        self.uses_given_poses = uses_given_poses
        self.tracked_count = 0
        self.lost_count = 0  # scans to which odometry could not relate their predecessor
        self._sequence = SequenceSegmenter(segmenter)
        self._first_lost_name = ""
        self._frame: str | None = None

    def track_scans(self, log_warnings: bool = True) -> Iterator[TrackedScan]:
        """Yield the scans that have a pose and a valid return. Raises InputError if none does."""
        self._sequence.warm_up()  # in the calling thread, where SIGINT can interrupt compilation
        labeler = CloudLabeler(self.segmenter, kept_only=False)
        scan_count = len(self.source)
        with closing(self._iter_results()) as results:
            for tracked in tqdm(results, "labeling", scan_count, unit="scan", disable=None, leave=False):
                if tracked is not None:
                    if log_warnings:
                        labeler.log_warnings(tracked.result)
                    self.tracked_count += 1
                    yield tracked
        if not self.tracked_count:
            raise InputError(f"none of the {scan_count} scans of {self.source.path} has a pose and a valid return")
        if self.lost_count:
            logger.warning(
                f"odometry failed at {self.lost_count} of {self.tracked_count} scans, "
                f"first at {self._first_lost_name}: the scans before and after a failure may be misaligned"
            )

    def _iter_results(self) -> Generator[TrackedScan | None, None, None]:
        """Label the next scans in another thread, if the caller may run Numba's parallel kernels meanwhile."""
        if get_worker_count() == 1:
            yield from map(self._track_scan, self._read_scans())
            return
        with closing(map_with_prefetch(self._track_scan, self._read_scans(), 1)) as jobs:
            for _, future in jobs:
                assert future is not None
                yield future.result()

    def _read_scans(self) -> Iterator[tuple[int, StampedCloud]]:
        for index, scan in self.source.enumerate_scans():
            if self.uses_given_poses:
                if scan.pose is None:
                    logger.warning(f"skipped {scan.name}: it has no pose")
                    continue
                yield index, scan
            elif self._frame in (None, scan.frame):
                self._frame = scan.frame
                yield index, scan._replace(pose=None)
            else:
                logger.warning(
                    f"skipped {scan.name}: odometry cannot relate its frame {scan.frame!r} to {self._frame!r}; "
                    "pass --fixed-frame"
                )

    def _track_scan(self, item: tuple[int, StampedCloud]) -> TrackedScan | None:
        index, scan = item
        reset_count = self._sequence.reset_count
        try:
            with prefix_errors(scan.name):
                result = segment_stamped_cloud(self._sequence, scan)
        except InputError as error:
            self.source.handle_invalid_scan(error)
            return None
        if self._sequence.reset_count > reset_count and not self.uses_given_poses:
            self.lost_count += 1
            self._first_lost_name = self._first_lost_name or scan.name
        pose = self._sequence.get_pose(scan.frame)
        if pose is None or result.ground is None:
            logger.warning(f"skipped {scan.name}: it has no valid return")
            return None
        return TrackedScan(index, scan, deskew_stamped_cloud(self._sequence, scan), result, result.ground, pose)
