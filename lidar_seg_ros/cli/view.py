"""lidar-seg view"""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lidar_seg_ros.cli.drive import create_drive_map, create_tracker, open_drive
from lidar_seg_ros.cli.options import create_segmenter, reject_options
from lidar_seg_ros.common.arrays import PointCloud, UInt8Array
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.evaluation.animation import write_animation
from lidar_seg_ros.evaluation.colouring import CONFIDENCE_LEGEND, OBSTACLE_LEGEND, Legend, bin_confidence
from lidar_seg_ros.evaluation.drive_frames import DriveFrame, WorldFrame
from lidar_seg_ros.evaluation.recording import check_rerun_installed, create_recording
from lidar_seg_ros.evaluation.rendering import draw_scan, level_points, level_scan
from lidar_seg_ros.inference.labeling import CloudLabeler
from lidar_seg_ros.inference.result import Segmentation
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.io.atomic_write import check_output_absent
from lidar_seg_ros.io.point_cloud import get_precise_positions, is_labeled
from lidar_seg_ros.io.scan_source import ScanSource
from lidar_seg_ros.offline.stored_labels import StoredLabels
from lidar_seg_ros.temporal.poses import apply_pose
from lidar_seg_ros.temporal.sequence_segmenter import SequenceSegmenter
from lidar_seg_ros.temporal.stream import segment_stamped_cloud

_SUFFIXES = (".png", ".gif", ".rrd")


class _Colouring:
    """Colours by `--colour`. Labeled clouds keep their labels and confidence; obstacles always need the model."""

    def __init__(self, arguments: Namespace, source: ScanSource, first_cloud: PointCloud) -> None:
        self._mode = arguments.colour
        self.uses_stored_fields = is_labeled(first_cloud) and self._mode != "obstacle"
        is_stored_class = self.uses_stored_fields and self._mode == "class"
        self._stored_labels = StoredLabels(source, arguments.model) if is_stored_class else None

    def get_legend(self, segmenter: Segmenter | None) -> Legend:
        """`segmenter` may be None if `uses_stored_fields`."""
        if self._mode != "class":
            return CONFIDENCE_LEGEND if self._mode == "confidence" else OBSTACLE_LEGEND
        class_source = self._stored_labels or segmenter
        assert class_source is not None
        return Legend.from_classes(class_source.classes)

    def read_stored_indices(self, cloud: PointCloud) -> UInt8Array:
        if not is_labeled(cloud):
            raise InputError("expected the fields label, confidence and rgb, which the first scan has")
        if self._stored_labels:
            return self._stored_labels.read_labels(cloud)
        return bin_confidence(cloud["confidence"].reshape(-1))

    def compute_indices(self, result: Segmentation) -> UInt8Array:
        if self._mode == "obstacle":
            return result.obstacles.astype(np.uint8)
        return result.labels if self._mode == "class" else bin_confidence(result.confidence)


def run(arguments: Namespace) -> None:
    output = arguments.output or Path(f"{arguments.input.resolve().stem}.png")
    suffix = output.suffix.lower()
    _check_options(arguments, output)
    check_output_absent(output)
    source = open_drive(arguments, labeled=True)
    if suffix == ".png":
        _write_image(arguments, source, output)
        print(f"wrote {output}")
    else:
        print(f"wrote {_write_drive(arguments, source, output)} scans to {output}")


def _check_options(arguments: Namespace, output: Path) -> None:
    """Raise InputError for an unknown suffix, or an option that would have no effect."""
    suffix = output.suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(f"--output must end in one of {', '.join(_SUFFIXES)}, got {output}")
    if arguments.colour != "obstacle":
        reject_options(arguments, "--colour obstacle", "step_height")
    if suffix == ".png":
        reject_options(arguments, "a .gif or .rrd output", "every", "ignore_poses", "fixed_frame", "odometry_topic")
    else:
        reject_options(arguments, "a .png output", "index")
    if suffix == ".rrd":
        reject_options(arguments, "a .png or .gif output", "radius")
        check_rerun_installed()
    else:
        reject_options(arguments, "the map in a .rrd output", "voxel_size", "exclude")


def _write_image(arguments: Namespace, source: ScanSource, output: Path) -> None:
    index = arguments.index or 0
    if not 0 <= index < len(source):
        raise InputError(f"--index must be 0 to {len(source) - 1} for {source.path}, got {index}")
    scan = next(source.read([index]))
    colouring = _Colouring(arguments, source, scan.cloud)
    segmenter = None if colouring.uses_stored_fields else create_segmenter(arguments)
    with prefix_errors(scan.name):
        points = get_precise_positions(scan.cloud)
        if segmenter is None:
            colour_indices = colouring.read_stored_indices(scan.cloud)
            leveled = level_scan(points, scan.up, scan.origin, log_warnings=True)
        else:
            result = segment_stamped_cloud(SequenceSegmenter(segmenter, temporal=False), scan)
            colour_indices = colouring.compute_indices(result)
            leveled = None if result.ground is None else level_points(points, result.ground)
            if leveled is not None:
                CloudLabeler(segmenter, kept_only=False).log_warnings(result)
        if leveled is None:
            raise InputError("the scan has no returns to draw")
    draw_scan(leveled, colour_indices, colouring.get_legend(segmenter), output, arguments.radius)


def _write_drive(arguments: Namespace, source: ScanSource, output: Path) -> int:
    """Write a .gif or a .rrd file, and return its scan count."""
    tracker = create_tracker(arguments, source)
    drive_map = create_drive_map(arguments, tracker) if output.suffix.lower() == ".rrd" else None
    first_scan = next(source.read(range(len(source)), skip_malformed=True), None) or source.first_scan
    colouring = _Colouring(arguments, source, first_scan.cloud)
    legend = colouring.get_legend(tracker.segmenter)
    world = WorldFrame()

    def iter_frames() -> Iterator[DriveFrame]:
        for number, tracked in enumerate(tracker.track_scans()):
            if drive_map:
                drive_map.add_scan(tracked)
            if number % (arguments.every or 1):
                continue
            with prefix_errors(tracked.scan.name):
                if colouring.uses_stored_fields:
                    indices = colouring.read_stored_indices(tracked.scan.cloud)
                else:
                    indices = colouring.compute_indices(tracked.result)
            yield world.make_drive_frame(tracked.stamp_ns, tracked.points, indices, tracked.ground, tracked.pose)

    if drive_map is None:
        return write_animation(iter_frames(), legend, output, arguments.radius)
    with create_recording(output) as recording:
        scan_count = recording.add_frames(iter_frames(), legend)
        voxels = drive_map.to_cloud()
        points = apply_pose(world.fixed_to_world, get_precise_positions(voxels))
        recording.add_map(points, voxels["label"].reshape(-1), Legend.from_classes(tracker.segmenter.classes))
    return scan_count
