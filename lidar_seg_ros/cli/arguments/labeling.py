"""The arguments of inspect, segment, adapt and subsample."""

import argparse
from pathlib import Path

from lidar_seg_ros.cli.arguments.common import (
    BAG_OR_DATASET_HELP,
    BAG_OR_SCANS_HELP,
    SPLITS,
    AddCommand,
    add_model_options,
    add_obstacle_options,
    add_source_options,
)


def add_commands(add_command: AddCommand) -> None:
    inspect = add_command("inspect", "describe a recording, and print the commands that label it")
    inspect.add_argument("input", type=Path, help=BAG_OR_SCANS_HELP)
    inspect.add_argument("--topic", help="only this cloud topic")
    add_source_options(inspect)

    _add_segment_arguments(add_command("segment", "label a bag, scan files or a data set"))

    adapt = add_command("adapt", "adapt a model to a sensor, using unlabeled scans")
    adapt.add_argument("input", type=Path, help=BAG_OR_SCANS_HELP)
    adapt.add_argument("-o", "--output", type=Path, required=True, help="a new model file")
    adapt.add_argument("--topic", help="the cloud topic, if there are several")
    adapt.add_argument("--steps", type=int, help="the training step count (default: 600)")
    add_model_options(adapt)
    add_source_options(adapt)

    subsample = add_command("subsample", "subsample a bag or data set to another sensor's beam layout")
    subsample.add_argument("input", type=Path, help=BAG_OR_DATASET_HELP)
    subsample.add_argument("-o", "--output", type=Path, required=True, help="a new bag, or a new data set's root")
    subsample.add_argument(
        "--sensor", required=True, metavar="LAYOUT", help="a sensor such as VLP-16, or a file of elevations in degrees"
    )
    subsample.add_argument("--split", choices=SPLITS, help="the data set split (default: all)")
    _add_bag_options(subsample)


def _add_segment_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input", type=Path, help="a bag, a .bin, .pcd, .ply, .las or .laz file, a directory of them, or a data set root"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="a new directory, or a .mcap, .db3, .bag, .pcd, .ply, .las, .laz or .label file",
    )
    parser.add_argument(
        "--format",
        choices=("pcd", "ply", "las", "laz", "label"),
        help="write the output directory as files of this format (default: a bag for a bag, pcd for scan files, "
        "label for a data set)",
    )
    _add_bag_options(parser)
    parser.add_argument("--sequence", action="append", default=[], help="only this data set sequence; repeatable")
    parser.add_argument(
        "--replace", action="store_true", help="write each labeled cloud instead of its input message, on that topic"
    )
    parser.add_argument("--filtered", action="store_true", help="also write the obstacle cloud, without the ground")
    parser.add_argument("--kept-only", action="store_true", help="write only the points that are input to the network")
    parser.add_argument(
        "--temporal",
        action=argparse.BooleanOptionalAction,
        help="use the preceding scans to label each scan (default: only for a bag)",
    )
    add_model_options(parser)
    add_obstacle_options(parser)
    add_source_options(parser, poses=True)


def _add_bag_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--topic", action="append", default=[], help="a cloud topic, if there are several; repeatable")
    parser.add_argument(
        "--compression",
        choices=("keep", "none", "lz4", "zstd"),
        help="the compression of a bag output (default: keep that of the input)",
    )
