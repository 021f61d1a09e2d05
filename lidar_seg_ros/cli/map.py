"""lidar-seg map"""

from argparse import Namespace

from lidar_seg_ros.cli.drive import create_drive_map, create_tracker, open_drive
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.atomic_write import check_output_absent
from lidar_seg_ros.io.scan_files import WRITABLE_SCAN_SUFFIXES
from lidar_seg_ros.offline.mapping import get_trajectory_path


def run(arguments: Namespace) -> None:
    output = arguments.output
    if output.suffix.lower() not in WRITABLE_SCAN_SUFFIXES:
        raise InputError(f"--output must end in one of {', '.join(WRITABLE_SCAN_SUFFIXES)}, got {output}")
    trajectory_path = get_trajectory_path(output)
    check_output_absent(output)
    check_output_absent(trajectory_path)
    tracker = create_tracker(arguments, open_drive(arguments))
    drive_map = create_drive_map(arguments, tracker)
    for tracked in tracker.track_scans():
        drive_map.add_scan(tracked)
    voxel_count = drive_map.write_files(output)
    print(
        f"wrote {voxel_count:,} voxels from {tracker.tracked_count} scans to {output}, and the "
        f"{'given' if tracker.uses_given_poses else 'estimated'} poses to {trajectory_path}"
    )
