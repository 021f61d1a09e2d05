"""Segmentation of stamped clouds, for both the node and the commands."""

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.inference.labeling import get_model_input
from lidar_seg_ros.inference.result import Segmentation
from lidar_seg_ros.io.point_cloud import get_point_times, get_precise_positions, get_rings
from lidar_seg_ros.io.scan_source import StampedCloud
from lidar_seg_ros.temporal.sequence_segmenter import SequenceSegmenter


def segment_stamped_cloud(sequence: SequenceSegmenter, scan: StampedCloud) -> Segmentation:
    """Segment the next `scan` of `sequence` in row-major order, with every field and attribute that helps."""
    return sequence.segment(
        get_model_input(sequence.segmenter, scan.cloud),
        get_rings(scan.cloud),
        scan.pose,
        time_ns=scan.stamp_ns or scan.time_ns,
        frame=scan.frame,
        point_times=get_point_times(scan.cloud) if sequence.temporal else None,
        up=scan.up,
        origin=scan.origin,
    )


def deskew_stamped_cloud(sequence: SequenceSegmenter, scan: StampedCloud) -> FloatArray:
    """Return the (N, 3) positions of `scan`, which `sequence` segmented last, for `SemanticMap.add_scan`."""
    return sequence.deskew_points(get_precise_positions(scan.cloud), get_point_times(scan.cloud), scan.frame)
