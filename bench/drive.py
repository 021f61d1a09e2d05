"""Latency on consecutive scans with all default features: odometry, accumulation, fusion and the obstacle cloud.

usage: python -m bench.drive INPUT [--sensor LAYOUT]

INPUT is a bag or a directory of scan files, at 10 Hz.
"""

import argparse
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.speed import time_node, write_clouds
from bench.timing import describe_machine, format_percentiles, print_table
from lidar_seg_ros import Segmenter, SequenceSegmenter
from lidar_seg_ros.io.scan_source import open_scan_source
from lidar_seg_ros.model.serialization import SHIPPED_MODEL
from lidar_seg_ros.preprocessing.subsampler import Subsampler
from lidar_seg_ros.sensor.layouts import load_layout
from lidar_seg_ros.temporal.stream import segment_stamped_cloud


def time_library(source):
    sequence = SequenceSegmenter(Segmenter(backend="numba"))
    sequence.warm_up()
    durations_ms = defaultdict(list)
    for scan in list(source.read(range(len(source)))):
        start = time.perf_counter()
        result = segment_stamped_cloud(sequence, scan)
        labeled = time.perf_counter()
        np.count_nonzero(result.obstacles)
        stop = time.perf_counter()
        totals_ms = {"obstacles": 1000 * (stop - labeled), "total": 1000 * (stop - start)}
        for stage, duration_ms in (result.stage_durations_ms | totals_ms).items():
            durations_ms[stage].append(duration_ms)
    rows = [[stage, format_percentiles(durations)] for stage, durations in durations_ms.items()]
    print_table([*rows, ["resets", sequence.reset_count]], ["SequenceSegmenter", "ms, median / p99"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input", type=Path)
    parser.add_argument("--sensor", metavar="LAYOUT", help="subsample the scans to this sensor first")
    arguments = parser.parse_args()
    source = open_scan_source(arguments.input)
    clouds = [scan.cloud for scan in source.read(range(len(source)))]
    if arguments.sensor:
        subsampler = Subsampler(load_layout(arguments.sensor))
        clouds = [subsampler(cloud)[0] for cloud in clouds]
    print(f"{describe_machine()}\n{len(clouds)} scans of about {clouds[0].size:,} points")
    with TemporaryDirectory() as directory:
        source = open_scan_source(write_clouds(Path(directory) / "bag", clouds))
        time_library(source)
        if find_spec("rclpy"):
            time_node(SHIPPED_MODEL, source)


if __name__ == "__main__":
    main()
