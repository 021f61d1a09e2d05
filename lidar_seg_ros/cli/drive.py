"""Handling of the options that map and view share."""

from argparse import Namespace

from lidar_seg_ros.cli.options import create_segmenter, get_source_options, reject_options
from lidar_seg_ros.datasets.scan_source import open_sequence
from lidar_seg_ros.io.scan_source import ScanSource
from lidar_seg_ros.offline.mapping import DriveMap
from lidar_seg_ros.offline.tracking import DriveTracker, has_given_poses


def open_drive(arguments: Namespace, labeled: bool = False) -> ScanSource:
    check_pose_options(arguments)
    return open_sequence(arguments.input, arguments.topic, arguments.sequence, get_source_options(arguments), labeled)


def check_pose_options(arguments: Namespace) -> None:
    if arguments.ignore_poses:
        reject_options(arguments, "given poses, which --ignore-poses turns off", "fixed_frame", "odometry_topic")


def create_tracker(arguments: Namespace, source: ScanSource) -> DriveTracker:
    uses_given_poses = not arguments.ignore_poses and has_given_poses(source, get_source_options(arguments))
    return DriveTracker(create_segmenter(arguments), source, uses_given_poses)


def create_drive_map(arguments: Namespace, tracker: DriveTracker) -> DriveMap:
    return DriveMap(tracker.segmenter.classes, arguments.voxel_size, arguments.exclude)
