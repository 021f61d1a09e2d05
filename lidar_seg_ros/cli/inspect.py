"""lidar-seg inspect"""

import shlex
from argparse import Namespace
from pathlib import Path
from textwrap import indent

import numpy as np
import yaml
from tabulate import tabulate

from lidar_seg_ros.cli.options import get_source_options
from lidar_seg_ros.cli.text import escape_text
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.io.bag_transforms import BagTransforms, list_odometry_topics
from lidar_seg_ros.io.point_cloud import get_fields
from lidar_seg_ros.io.scan_source import (
    BagScanSource,
    ScanSource,
    SourceOptions,
    StampedCloud,
    open_all_scan_sources,
    open_scan_source,
)
from lidar_seg_ros.io.transforms import TransformBuffer
from lidar_seg_ros.preprocessing.scan_info import ScanInfo

_MAX_SCAN_COUNT = 10  # read from the start of each source
_DEFAULT_DEADLINE_MS = 100
# By preference. REP 105 defines these names: a base frame's z axis is up, and only `odom` is free of jumps.
_BASE_FRAME_NAMES = ("base_link", "base_footprint")
_FIXED_FRAME_NAMES = ("odom", "camera_init", "map")  # camera_init: FAST-LIO's odometry frame

_Parameters = dict[str, str | list[float]]


def run(arguments: Namespace) -> None:
    path: Path = arguments.input
    options = get_source_options(arguments)
    sources = (
        [open_scan_source(path, arguments.topic, options=options)]
        if arguments.topic
        else open_all_scan_sources(path, options)
    )
    print(escape_text(f"{path}: {sources[0].description}"))
    if message_counts := sorted(sources[0].count_messages_by_topic().items()):
        _print_table({topic: f"{count:,} x {message_type}" for (topic, message_type), count in message_counts})
    printed_edges: list[tuple[str, str, bool]] = []
    for source in sources:
        tree = TransformBuffer()
        if isinstance(source, BagScanSource):
            tree = BagTransforms(source.reader, source.topic).read_initial_tree()
        if (edges := tree.list_edges()) and edges != printed_edges:
            printed_edges = edges
            print("\nframes")
            _print_table({f"{parent} -> {child}": "static" if static else "moving" for parent, child, static in edges})
        try:
            _print_source(source, tree, options)
        except InputError as error:
            if len(sources) == 1:
                raise
            _print_table({"error": str(error)})


def _print_source(source: ScanSource, tree: TransformBuffer, options: SourceOptions) -> None:
    if source.topic is not None:
        print(f"\n{escape_text(source.topic)}")
    scans = list(source.read(range(min(len(source), _MAX_SCAN_COUNT))))
    with prefix_errors(source.path):
        properties = _get_cloud_properties(scans)
    if not isinstance(source, BagScanSource):  # no recorded rate or frame, and no topic for the usage commands
        _print_table(properties)
        return
    period_ms = float(np.median(np.diff([scan.time_ns for scan in scans]))) / 1e6 if len(scans) > 1 else 0
    rate = f"{1000 / period_ms:.1f} Hz" if period_ms > 0 else "unknown"
    frames = ", ".join(dict.fromkeys(scan.frame for scan in scans))
    if classes := source.find_model_classes():
        properties["classes"] = ", ".join(point_class.name for point_class in classes)
    _print_table({"rate": rate, "frame": frames} | properties)
    print()
    deadline_ms = round(period_ms) if 1 <= period_ms <= 1000 else _DEFAULT_DEADLINE_MS
    parameters = _suggest_parameters(source, scans[0].frame, tree, options)
    for line in _format_usage(source.path, source.topic, parameters, deadline_ms):
        print(f"  {escape_text(line)}")


def _get_cloud_properties(scans: list[StampedCloud]) -> dict[str, str]:
    """Describe the cloud with the most valid returns, since a recording often starts with a partial revolution."""
    pairs = ((scan.cloud, ScanInfo(scan.cloud, scan.up, scan.origin)) for scan in scans)
    cloud, info = max(pairs, key=lambda pair: len(pair[1].points))
    fields = " ".join(f"{name}:{dtype.base.name}@{offset}" for name, (dtype, offset) in get_fields(cloud).items())
    properties = {
        "layout": f"{cloud.shape[0]} x {cloud.shape[1]} points of {cloud.itemsize} bytes, {cloud.nbytes / 1e6:.1f} MB",
        "fields": fields,
        "returns": f"{len(info.points):,}",
    } | info.get_diagnostic_values()
    return properties | ({"warnings": "; ".join(info.warnings)} if info.warnings else {})


def _suggest_parameters(
    source: BagScanSource, frame: str, tree: TransformBuffer, options: SourceOptions
) -> _Parameters:
    """Return the given mounting options, and the frames and odometry that the bag offers for a cloud in `frame`."""
    connected_frames = tree.list_connected_frames(frame) if tree.list_edges() else []

    def find_frame(names: tuple[str, ...]) -> str | None:
        return next((f for name in names for f in connected_frames if f.rpartition("/")[2] == name), None)

    fixed_frame = find_frame(_FIXED_FRAME_NAMES)
    odometry_topics = [] if fixed_frame else list_odometry_topics(source.reader)
    parameters = {
        "up": options.up and list(options.up),
        "origin": options.origin and list(options.origin),
        "base_frame": options.base_frame or find_frame(_BASE_FRAME_NAMES),
        "fixed_frame": fixed_frame,
        "odometry_topic": odometry_topics[0] if len(odometry_topics) == 1 else None,
    }
    return {name: value for name, value in parameters.items() if isinstance(value, str | list)}


def _format_usage(bag_path: Path, topic: str, parameters: _Parameters, deadline_ms: int) -> list[str]:
    launch_command = ["ros2", "launch", "lidar_seg_ros", "seg.launch.py", f"input:={topic}"]
    options = [
        f"--{name.replace('_', '-')}={value if isinstance(value, str) else ','.join(map(str, value))}"
        for name, value in parameters.items()
    ]
    content = {"/**": {"ros__parameters": {"beam_layout": "auto", "deadline_ms": deadline_ms, **parameters}}}
    return [
        "To label the bag, to view it in RViz, and to label the live sensor:",
        "  " + shlex.join(["lidar-seg", "segment", str(bag_path), "--topic", topic, *options, "-o", "labeled"]),
        "  " + shlex.join([*launch_command, f"bag:={bag_path}", "rviz:=true"]),
        "  " + shlex.join([*launch_command, "params_file:=params.yaml"]),
        "with this params.yaml:",
        *indent(yaml.safe_dump(content, sort_keys=False), "  ").splitlines(),
    ]


def _print_table(properties: dict[str, str]) -> None:
    rows = [(escape_text(name), escape_text(value)) for name, value in properties.items()]
    print(indent(tabulate(rows, tablefmt="plain", disable_numparse=True), "  "))
