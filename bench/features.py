"""Duration of each feature and file format on a usual input and on one ten times as large.

usage: python -m bench.features INPUT [--commands]

INPUT is a bag or a directory of at least 10 consecutive scans. The library's large cloud is the union of 10 scans.
--commands adds the commands, on a tenth of the scans and on all of them.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.clouds import make_cloud
from bench.command import measure_command
from bench.speed import write_clouds
from bench.timing import describe_machine, print_table, time_jobs
from lidar_seg_ros import Segmenter
from lidar_seg_ros.inference.labeling import CloudLabeler
from lidar_seg_ros.io.point_cloud import get_positions
from lidar_seg_ros.io.scan_files import WRITABLE_SCAN_SUFFIXES, read_scan, write_scan
from lidar_seg_ros.io.scan_source import open_scan_source

SCALE = 10
COMMANDS = (
    ("segment", "labeled", "--no-temporal"),
    ("segment", "labeled", "--no-temporal", "--compression", "zstd"),
    ("segment", "labeled"),
    ("map", "map.pcd"),
    ("view", "drive.rrd"),
    ("view", "drive.gif"),
)


def list_library_jobs(segmenter, points, directory):
    result = segmenter.segment(points)

    def find_obstacles():
        return result.obstacle_filter._find_ground(np.isin(segmenter.class_names, ["road", "sidewalk", "terrain"]))

    jobs = {
        "segment": partial(segmenter.segment, points),
        "segment, inverted": partial(segmenter.segment, points * np.float32([1, -1, -1])),
        "segment, on its side": partial(segmenter.segment, points[:, [1, 2, 0]].copy()),
        "segment, 1 km from the origin": partial(segmenter.segment, points + np.float32([1000, 0, 0])),
        "obstacles": find_obstacles,
        "probabilities": result.prediction.compute_probabilities,
    }
    labeled_cloud = CloudLabeler(segmenter, kept_only=False).apply_result(make_cloud(points), result)
    for suffix in WRITABLE_SCAN_SUFFIXES:
        jobs[f"write {suffix}"] = partial(write_scan, labeled_cloud, directory / f"scan{suffix}")
        jobs[f"read {suffix}"] = partial(read_scan, directory / f"scan{suffix}")
    np.pad(points, ((0, 0), (0, 1))).tofile(directory / "scan.bin")
    return jobs | {"read .bin": partial(read_scan, directory / "scan.bin")}


def report_library(clouds, directory, seconds):
    segmenter = Segmenter(backend="numba")
    columns = {}
    for scan_count in (1, SCALE):
        points = np.concatenate([get_positions(cloud) for cloud in clouds[:scan_count]])
        jobs = list_library_jobs(segmenter, points, directory)
        columns[f"{len(points):,} points"] = [np.median(values) for values in time_jobs(jobs, seconds).values()]
    print_table(zip(jobs, *columns.values(), strict=True), ["ms, median", *columns])


def report_commands(clouds, directory):
    scan_counts = len(clouds) // SCALE, len(clouds)
    bags = [write_clouds(directory / f"bag{count}", clouds[:count]) for count in scan_counts]
    output_directory = directory / "output"
    rows = []
    for command, output_name, *options in COMMANDS:
        usages = []
        for bag in bags:
            output_directory.mkdir()
            usages.append(measure_command(command, bag, "-o", output_directory / output_name, *options))
            shutil.rmtree(output_directory)
        durations_s, peak_memories_mb = zip(*usages, strict=True)
        rows.append([" ".join([command, output_name, *options]), *durations_s, *peak_memories_mb])
    duration_headers, memory_headers = ([f"{unit}, {count} scans" for count in scan_counts] for unit in ("s", "MB"))
    print_table(rows, ["", *duration_headers, *memory_headers])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input", type=Path)
    parser.add_argument("--commands", action="store_true")
    parser.add_argument("--seconds", type=float, default=0.2, help="measurement duration for each library call")
    arguments = parser.parse_args()
    source = open_scan_source(arguments.input)
    clouds = [scan.cloud for scan in source.read(range(len(source)))]
    print(describe_machine())
    with TemporaryDirectory() as directory:
        report_library(clouds, Path(directory), arguments.seconds)
        if arguments.commands:
            report_commands(clouds, Path(directory))


if __name__ == "__main__":
    main()
