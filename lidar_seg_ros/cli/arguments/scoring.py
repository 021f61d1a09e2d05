"""The arguments of evaluate and convert."""

import argparse
from pathlib import Path

from lidar_seg_ros.cli.arguments.common import (
    BAG_OR_DATASET_HELP,
    SPLITS,
    AddCommand,
    add_model_options,
    add_source_options,
)
from lidar_seg_ros.cli.arguments.mapping import add_ignore_poses_option, parse_stride


def add_commands(add_command: AddCommand) -> None:
    evaluate = add_command("evaluate", "score a model on a data set, or on a bag with ground truth")
    evaluate.add_argument("input", type=Path, help=BAG_OR_DATASET_HELP)
    _add_ground_truth_options(evaluate)
    add_model_options(evaluate)
    add_source_options(evaluate, poses=True)
    evaluate.add_argument(
        "--temporal", action="store_true", help="use each scan's predecessors, and report flicker (default: one scan)"
    )
    add_ignore_poses_option(evaluate)
    evaluate.add_argument(
        "--classes",
        default="common6",
        help="common6 (default), semantickitti19, street21, complete10, xmuda10 or a YAML file",
    )
    evaluate.add_argument("--split", choices=SPLITS, help="the data set split (default: val)")
    evaluate.add_argument("--sensor", metavar="LAYOUT", help="score only the points on this sensor's beams")
    evaluate.add_argument("--json", type=Path, metavar="FILE", help="also write all metrics to a new JSON file")
    evaluate.add_argument("--html", type=Path, metavar="FILE", help="also write a report with plots and images")
    evaluate.add_argument("--replay", action="store_true", help="send the scans through the node, and score its output")
    evaluate.add_argument("--node", metavar="NAME", help="replay through this running node, such as /lidar_seg")
    evaluate.add_argument("--speed", type=float, help="the replay speed relative to the recording (default: 1)")

    convert = add_command("convert", "convert a data set or scan files to a bag, or a bag or scan files to a data set")
    convert.add_argument("input", type=Path, help=f"{BAG_OR_DATASET_HELP}; or scan files")
    _add_ground_truth_options(convert)
    convert.add_argument("-o", "--output", type=Path, required=True, help="a new bag, or the root of a data set")
    convert.add_argument(
        "--split", choices=SPLITS, help="the split to read (default: val), or to add scans to (default: train)"
    )
    convert.add_argument(
        "--sequence", help="the sequence to read, or the new sequence's name in a new or existing data set"
    )
    convert.add_argument("--every", type=parse_stride, default=1, metavar="N", help="convert every Nth scan")
    convert.add_argument("--model", help="the model that labeled the scans, unless they record their classes")
    add_source_options(convert, poses=True)
    convert.add_argument("--no-poses", action="store_true", help="write identity poses to a data set, without odometry")


def _add_ground_truth_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--topic", help="a bag's cloud topic, if there are several")
    parser.add_argument("--truth-field", metavar="NAME", help="the field of the class ids (default: truth or label)")
