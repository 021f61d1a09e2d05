"""The node at twice its maximum rate, with malformed messages and a publisher that restarts every minute.

Each row covers one publisher's lifetime; the counters are cumulative. With --rate, only valid scans are published,
at that rate, which measures the cost of --adapt. The scan never changes, so model drift appears as a growing number
of distinct outputs.
"""

import argparse
import time
import zlib
from pathlib import Path

import numpy as np
from sensor_msgs.msg import PointCloud2

from bench.clouds import read_last_cloud
from bench.node_process import start_node
from bench.timing import print_table
from lidar_seg_ros.io.ros_types import make_ros2_header, serialize_cloud

MALFORMED_PERIOD = 50  # in messages
DISCOVERY_DELAY_S = 1.5
DRAIN_DURATION_S = 2.1  # two diagnostic periods
STATUS_KEYS = ("answered", "dropped", "refused", "adaptation")


class LoadGenerator:
    def __init__(self, cloud, node):
        self.published_count = 0
        self.output_checksums = set()
        self._node = node
        header = make_ros2_header(1, "lidar")
        self._valid_message = serialize_cloud(header, cloud, False)
        self._malformed_messages = [self._valid_message[:60], serialize_cloud(header, cloud[["x", "y"]], False)]
        node.client_node.create_subscription(PointCloud2, "lidar_seg/labeled", self._on_output, 1, raw=True)

    def run_publisher(self, rate_hz, duration_s, include_malformed):
        """Create a publisher, publish for `duration_s`, and destroy it. The node's statuses then cover this run."""
        node = self._node
        publisher = node.client_node.create_publisher(PointCloud2, "lidar_seg/input", 16)
        node.spin_for(DISCOVERY_DELAY_S)
        node.statuses.clear()
        start = time.monotonic()
        message_count = 0
        while time.monotonic() - start < duration_s:
            message_count += 1
            if include_malformed and message_count % MALFORMED_PERIOD == 0:
                publisher.publish(self._malformed_messages[message_count // MALFORMED_PERIOD % 2])
            else:
                publisher.publish(self._valid_message)
            node.spin_for(start + message_count / rate_hz - time.monotonic())
        self.published_count += message_count
        node.spin_for(DRAIN_DURATION_S)
        node.client_node.destroy_publisher(publisher)

    def _on_output(self, data):
        self.output_checksums.add(zlib.crc32(data[: len(data) // 4]))  # a full checksum would slow the publisher


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scan", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=float, help="scans per second")
    parser.add_argument("--adapt", action="store_true")
    arguments = parser.parse_args()
    cloud = read_last_cloud(arguments.scan)
    rows = []
    with start_node(adapt=str(arguments.adapt).lower()) as node:
        generator = LoadGenerator(cloud, node)
        node.wait_for_status()
        rate_hz = arguments.rate
        if rate_hz is None:
            generator.run_publisher(rate_hz=5, duration_s=3, include_malformed=False)
            rate_hz = 2000 / node.get_values("latency_ms")[-1]
        print(f"{rate_hz:.0f} scans per second", flush=True)
        run_count = max(round(arguments.minutes), 1)
        try:
            for _ in range(run_count):
                generator.run_publisher(rate_hz, 60 * arguments.minutes / run_count, arguments.rate is None)
                rows.append(
                    {
                        "memory, MB": node.read_memory_mb("VmRSS"),
                        "median ms": np.median(node.get_values("latency_ms")),
                        "max ms": node.get_values("worst_latency_ms").max(),
                        "published": generator.published_count,
                        **{key: node.statuses[-1][key] for key in STATUS_KEYS},
                        "distinct outputs": len(generator.output_checksums),
                    }
                )
        finally:  # an interrupted run still reports its rows
            print_table(rows, "keys")


if __name__ == "__main__":
    main()
