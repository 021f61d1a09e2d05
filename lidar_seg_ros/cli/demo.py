"""lidar-seg demo: replays a simulated street through the node and scores the output."""

from argparse import Namespace
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.evaluation.animation import write_animation
from lidar_seg_ros.evaluation.colouring import Legend
from lidar_seg_ros.evaluation.drive_frames import DriveFrame, WorldFrame
from lidar_seg_ros.evaluation.metrics import SegmentationMetrics
from lidar_seg_ros.evaluation.rendering import draw_scan, level_scan
from lidar_seg_ros.evaluation.report import ReplayMetrics, Report
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.io.atomic_write import write_atomically
from lidar_seg_ros.io.bag_writer import create_bag
from lidar_seg_ros.io.point_cloud import get_positions
from lidar_seg_ros.io.ros_types import LABELED, make_ros2_header
from lidar_seg_ros.io.scan_source import ScanSource, open_scan_source
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.offline.mapping import DriveMap
from lidar_seg_ros.offline.simulated_drive import FRAME, TOPIC, VIEW_RADIUS_M, write_simulated_bag
from lidar_seg_ros.offline.tracking import DriveTracker
from lidar_seg_ros.sensor.layouts import load_layout

_OUTPUT_NAMES = {"Labeled bag": "labeled", "Image": "street.png", "Animation": "street.gif", "Map": "map.pcd"}


def run(arguments: Namespace) -> None:
    if find_spec("rclpy") is None:
        raise InputError("the demo starts the node, which needs rclpy: source ROS 2, or run `make demo`")
    from lidar_seg_ros.ros.replay import ReplayResult, open_replay_client

    layout = load_layout(arguments.sensor)
    segmenter = Segmenter()
    metrics = SegmentationMetrics(ClassSet("common6"), segmenter.class_names, "semantickitti")
    with write_atomically(arguments.output) as output_directory:
        write_simulated_bag(layout, output_directory / "street")
        source = open_scan_source(output_directory / "street", TOPIC)

        # Writing and scoring follow the replay, so that they do not add to the measured latency.
        results: list[ReplayResult] = []
        with open_replay_client() as client:
            published_count = client.replay_scans(source.read(range(len(source))), results.append)
        with create_bag(output_directory / "labeled") as bag:
            bag.record_model_classes(f"{TOPIC}/{LABELED}", segmenter.classes)
            for result in results:
                cloud = result.cloud
                bag.write_cloud(f"{TOPIC}/{LABELED}", result.time_ns, make_ros2_header(result.time_ns, FRAME), cloud)
                metrics.add_scan(cloud["label"].reshape(-1), cloud["truth"].reshape(-1), get_positions(cloud))
        last_cloud = results[-1].cloud
        leveled = level_scan(get_positions(last_cloud))
        assert leveled is not None
        legend = Legend.from_classes(segmenter.classes)
        draw_scan(leveled, last_cloud["label"].reshape(-1), legend, output_directory / "street.png", VIEW_RADIUS_M)
        _write_animation_and_map(source, segmenter, output_directory)

        replay_metrics = ReplayMetrics.from_latencies(published_count, [result.latency for result in results])
        report = (
            f"Published scans of {last_cloud.size:,} points to the node at 10 Hz.\n{replay_metrics.format_text()}\n\n"
            f"Scores against the simulator's ground truth (docs/model.md has the scores on real scans):\n"
            f"{Report.from_metrics(metrics, 'the simulated street', 'the shipped model').format_class_table()}\n"
        )
        (output_directory / "report.txt").write_text(report)
    print(f"\n{report}")
    for description, name in _OUTPUT_NAMES.items():
        print(f"{description + ':':13}{arguments.output / name}")


def _write_animation_and_map(source: ScanSource, segmenter: Segmenter, output_directory: Path) -> None:
    """Label every scan again, with poses from odometry: the node publishes none, and may have dropped scans."""
    drive_map = DriveMap(segmenter.classes)
    world = WorldFrame()

    def iter_frames() -> Iterator[DriveFrame]:
        for tracked in DriveTracker(segmenter, source, uses_given_poses=False).track_scans():
            drive_map.add_scan(tracked)
            labels = tracked.result.labels
            yield world.make_drive_frame(tracked.stamp_ns, tracked.points, labels, tracked.ground, tracked.pose)

    legend = Legend.from_classes(segmenter.classes)
    write_animation(iter_frames(), legend, output_directory / "street.gif", VIEW_RADIUS_M)
    drive_map.write_files(output_directory / "map.pcd")
