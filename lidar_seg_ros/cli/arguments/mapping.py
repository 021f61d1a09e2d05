"""The arguments of view, map and demo."""

import argparse
import math
from pathlib import Path

from lidar_seg_ros.cli.arguments.common import AddCommand, add_model_options, add_obstacle_options, add_source_options


def add_commands(add_command: AddCommand) -> None:
    view = add_command("view", "render a scan or a drive, labeling it first if it has no labels")
    view.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a new .png of one scan, or a .gif or a Rerun .rrd of all (default: the input's stem with .png)",
    )
    view.add_argument("--index", type=int, help="the zero-based scan index for a .png (default: 0)")
    view.add_argument("--every", type=parse_stride, metavar="N", help="show every Nth scan in a .gif or .rrd")
    view.add_argument(
        "--colour", "--color", choices=("class", "confidence", "obstacle"), default="class", help="default: class"
    )
    view.add_argument("--radius", type=_parse_length, metavar="METERS", help="zoom to this distance around the sensor")
    add_obstacle_options(view)
    _add_drive_options(view)

    map_command = add_command("map", "fuse a drive into a labeled voxel map, and write its trajectory")
    map_command.add_argument("-o", "--output", type=Path, required=True, help="a new .pcd, .ply, .las or .laz file")
    _add_drive_options(map_command)

    demo = add_command("demo", "replay a simulated street through the real node")
    demo.add_argument("-o", "--output", type=Path, default=Path("demo"), help="a new directory (default: demo)")
    demo.add_argument("--sensor", default="HDL-32E", help="a sensor or a table file (default: HDL-32E)")


def add_ignore_poses_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ignore-poses", action="store_true", help="use LiDAR odometry in place of a poses.txt")


def parse_stride(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, got {text!r}")
    return int(text)


def _add_drive_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="a bag, scan files, a directory with velodyne/, or a data set's root")
    parser.add_argument("--topic", help="a bag's cloud topic, if there are several")
    parser.add_argument("--sequence", help="a data set's sequence, if there are several")
    parser.add_argument("--voxel-size", type=_parse_length, metavar="METERS", help="of the map (default: 0.2)")
    parser.add_argument(
        "--exclude",
        type=_parse_names,
        action="extend",
        default=[],
        metavar="CLASSES",
        help="leave these classes out of the map, such as car,person",
    )
    add_model_options(parser)
    add_source_options(parser, poses=True)
    add_ignore_poses_option(parser)


def _parse_length(text: str) -> float:
    try:
        length = float(text)
    except ValueError:
        length = math.nan
    if not 0 < length <= 1e5:
        raise argparse.ArgumentTypeError(f"expected over 0 and at most 100000 meters, got {text!r}")
    return length


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
