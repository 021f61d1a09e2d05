"""CPU latency of the library (by stage, and against spconv), the segment command and the node.

usage: python -m bench.speed SCAN [SCAN ...]

SCAN is a scan file, an A2D2 .npz file, or a bag, whose last cloud is used.
"""

import argparse
import shutil
import time
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from bench.clouds import make_cloud, read_last_cloud
from bench.command import measure_command
from bench.peak import report_convolutions
from bench.timing import compare_segmenters, describe_machine, format_percentiles, print_table, write_random_model
from lidar_seg_ros import Segmenter
from lidar_seg_ros.common.jit import get_thread_count
from lidar_seg_ros.io.bag_writer import create_bag
from lidar_seg_ros.io.point_cloud import get_positions, get_rings
from lidar_seg_ros.io.ros_types import make_ros2_header
from lidar_seg_ros.io.scan_source import open_scan_source
from lidar_seg_ros.model.serialization import SHIPPED_MODEL
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend
from lidar_seg_ros.sparse.spconv_backend import SpconvBackend

SCAN_PERIOD_NS = 10**8
BASELINE_SCAN_COUNT = 3
REPEAT_COUNT = 3
COPY_SPACING_M = 160


class MultithreadedSpconvBackend(SpconvBackend):
    """spconv on all of torch's threads: faster than on one, but a few output rows are wrong."""

    def _call_layer(self, layer, sparse_tensor):
        return layer(sparse_tensor)


def time_library(model, cloud, seconds):
    """Return the numba back end's median duration from points to labels, in ms."""
    backends = {"numba": NumbaBackend()}
    if find_spec("spconv"):
        backends["spconv"] = SpconvBackend(torch.device("cpu"))
        if get_thread_count() > 1:
            backends[f"spconv, {torch.get_num_threads()} threads"] = MultithreadedSpconvBackend(torch.device("cpu"))
    points, ring = get_positions(cloud), get_rings(cloud)
    segmenters = {name: Segmenter(model, backend) for name, backend in backends.items()}
    median_ms = compare_segmenters(segmenters, points, ring, seconds)
    report_convolutions(model, points, ring, seconds / 2)
    return median_ms


def write_clouds(path, clouds):
    with create_bag(path) as bag:
        for index, cloud in enumerate(clouds):
            bag.write_cloud("/points", index * SCAN_PERIOD_NS, make_ros2_header(index * SCAN_PERIOD_NS, "lidar"), cloud)
    return path


def time_command(model, cloud, scan_count, library_ms, directory):
    """Subtract the duration of a short bag from that of a longer one, which excludes the startup."""
    output = directory / "labeled"
    options = "--backend", "numba", "--no-temporal"  # the same work as the library's

    def measure_bag(bag_scan_count):
        bag = write_clouds(directory / "input", [cloud] * bag_scan_count)
        usages = []
        for _ in range(REPEAT_COUNT):  # write throughput varies widely between runs
            usages.append(measure_command("segment", bag, "-o", output, "--model", model, *options))
            shutil.rmtree(output)
        shutil.rmtree(bag)
        return usages

    baseline_s = min(usage.duration_s for usage in measure_bag(BASELINE_SCAN_COUNT))
    usages = measure_bag(BASELINE_SCAN_COUNT + scan_count)
    per_scan_ms = [1000 * (usage.duration_s - baseline_s) / scan_count for usage in usages]
    rows = [
        ["bag to bag, ms per scan", f"{min(per_scan_ms):.1f} to {max(per_scan_ms):.1f}"],
        ["best rate, relative to the library", f"{library_ms / min(per_scan_ms):.0%}"],
        ["peak memory, MB", f"{max(usage.peak_memory_mb for usage in usages):.0f}"],
    ]
    print_table(rows, ["lidar-seg segment", ""])


def time_node(model, source):
    """Replay `source` through the node, with its default parameters and a subscriber on ~/filtered."""
    # rclpy is optional.
    from sensor_msgs.msg import PointCloud2

    from bench.node_process import start_node
    from lidar_seg_ros.ros.replay import ReplayClient

    scan_count = len(source)
    round_trips_ms = []
    start = time.monotonic()
    with start_node(model=model, backend="numba") as node:
        client = ReplayClient(node.client_node, node.name, node.process)
        startup_s = time.monotonic() - start
        node.client_node.create_subscription(PointCloud2, f"{node.name}/filtered", lambda _: None, 1, raw=True)
        client.replay_scans(source.read(range(scan_count)), lambda result: round_trips_ms.append(1000 * result.latency))
        node.wait_for_status()
        peak_memory_mb = node.read_memory_mb("VmHWM")
    last_status = next(status for status in reversed(node.statuses) if "latency_ms" in status)
    stage_keys = [key for key in last_status if key.endswith("_ms") and key != "worst_latency_ms"]
    rows = [
        *([f"{key}, median", f"{np.median(node.get_values(key)):.1f}"] for key in stage_keys),
        ["worst_latency_ms", f"{node.get_values('worst_latency_ms').max():.1f}"],
        ["DDS round trip, ms, median / p99", format_percentiles(round_trips_ms)],
        ["scans processed", f"{len(round_trips_ms)} of {scan_count}"],
        ["peak memory, MB", f"{peak_memory_mb:.0f}"],
        ["startup and discovery, s", f"{startup_s:.1f}"],
    ]
    print_table(rows, ["node at 10 Hz", ""])


def tile_cloud(cloud, copy_count):
    """Arrange copies of `cloud` in rows of four, to approximate a map."""
    offsets = COPY_SPACING_M * np.array([(*divmod(index, 4), 0) for index in range(copy_count)])
    return make_cloud(np.vstack([get_positions(cloud) + offset for offset in offsets]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scans", nargs="+", type=Path)
    parser.add_argument("--recipe", help="time this recipe's network instead of the shipped model")
    parser.add_argument("--copies", type=int, default=1, help="tile each cloud from this many copies of its scan")
    parser.add_argument("--length", type=int, default=100, help="scan count for the command and the node; 0 skips both")
    parser.add_argument("--seconds", type=float, default=2, help="measurement duration for each back end")
    arguments = parser.parse_args()
    print(describe_machine())
    print(f"lidar-seg --help: {np.median([measure_command('--help').duration_s for _ in range(REPEAT_COUNT)]):.3f} s\n")
    for path in arguments.scans:
        print(path)
        cloud = read_last_cloud(path)
        if arguments.copies > 1:
            cloud = tile_cloud(cloud, arguments.copies)
        with TemporaryDirectory() as directory:
            model = write_random_model(arguments.recipe, directory) if arguments.recipe else SHIPPED_MODEL
            library_ms = time_library(model, cloud, arguments.seconds)
            if arguments.length:
                time_command(model, cloud, arguments.length, library_ms, Path(directory))
                if find_spec("rclpy"):
                    bag = write_clouds(Path(directory) / "replay", [cloud] * arguments.length)
                    time_node(model, open_scan_source(bag))


if __name__ == "__main__":
    main()
