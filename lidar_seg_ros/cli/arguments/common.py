"""The parser class, and the option groups that several commands have."""

import argparse
import math
import re
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

# Takes a command's name and summary, and returns its new parser.
AddCommand: TypeAlias = Callable[[str, str], argparse.ArgumentParser]

SPLITS = ("val", "train", "all")
BAG_OR_SCANS_HELP = "a bag, a scan file or a directory of scan files"
BAG_OR_DATASET_HELP = "a bag, or the root of SemanticKITTI, nuScenes-lidarseg, A2D2 or a converted data set"
_VECTOR_LENGTHS = {"--up": 3, "--origin": 3, "--ego-box": 6}
_NUMBERS_PATTERN = re.compile(r"\[?[-+]?\.?\d[-+\d.eE, ]*\]?")


class CommandParser(argparse.ArgumentParser):
    """Accepts `--origin -1,0,2` and `--origin -1 0 2`. argparse alone takes a leading minus sign for an option."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        tokens: list[str] = []
        for token in sys.argv[1:] if args is None else args:
            option, _, values = tokens[-1].partition("=") if tokens else ("", "", "")
            if len(_split_vector(values)) < _VECTOR_LENGTHS.get(option, 0) and _NUMBERS_PATTERN.fullmatch(token):
                tokens[-1] = f"{option}={values} {token}"
            else:
                tokens.append(token)
        return super().parse_known_args(tokens, namespace)


def add_backend_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", default="auto", help="auto (default), numba, triton or spconv")
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `cli.options.create_segmenter` reads."""
    parser.add_argument("--model", help="a model file, or a shipped model: default or simulated")
    add_backend_options(parser)
    parser.add_argument(
        "--beam-layout",
        default="auto",
        metavar="LAYOUT",
        help="decimate each scan to a sensor such as VLP-16, or to a file of elevations in degrees; "
        "none; or auto (default), which decimates only scans denser than the model's training scans",
    )
    parser.add_argument(
        "--min-range",
        type=float,
        metavar="METERS",
        help="the range below which points are not labeled (default: the model's)",
    )
    _add_vector_option(
        parser, "--ego-box", "XMIN,YMIN,ZMIN,XMAX,YMAX,ZMAX", "the robot's body in the cloud's frame, to be ignored"
    )


def add_obstacle_options(parser: argparse.ArgumentParser) -> None:
    """Add `--step-height`, which `cli.options.create_segmenter` reads if the command has it."""
    parser.add_argument(
        "--step-height",
        type=float,
        metavar="METERS",
        help="the height above the surrounding ground from which a point is an obstacle (default: 0.09)",
    )


def add_source_options(parser: argparse.ArgumentParser, mounting: bool = True, poses: bool = False) -> None:
    """Add the options that `cli.options.get_source_options` reads: `--bin-fields`, and the selected groups."""
    parser.add_argument(
        "--bin-fields",
        metavar="FIELDS",
        help="the columns of a .bin file, as NAME[:TYPE],... such as x,y,z,ring:uint16 (default: detect them)",
    )
    if mounting:
        _add_vector_option(parser, "--up", "X,Y,Z", "the direction against gravity in the cloud's frame")
        _add_vector_option(parser, "--origin", "X,Y,Z", "the sensor's position in the cloud's frame")
        parser.add_argument(
            "--base-frame",
            metavar="FRAME",
            help="a bag's TF frame whose z axis is up, such as base_link (default: estimate up from each cloud)",
        )
    if poses:
        parser.add_argument(
            "--fixed-frame",
            metavar="FRAME",
            help="take the poses from a bag's TF, relative to this frame, such as odom (default: LiDAR odometry)",
        )
        parser.add_argument("--odometry-topic", metavar="TOPIC", help="take the poses from a bag's Odometry topic")


def _add_vector_option(parser: argparse.ArgumentParser, option: str, metavar: str, description: str) -> None:
    parser.add_argument(option, type=partial(_parse_vector, _VECTOR_LENGTHS[option]), metavar=metavar, help=description)


def _split_vector(text: str) -> list[str]:
    return re.findall(r"[^\s,\[\]]+", text)


def _parse_vector(length: int, text: str) -> tuple[float, ...]:
    try:
        values = tuple(map(float, _split_vector(text)))
    except ValueError:
        values = ()
    if len(values) != length or not all(map(math.isfinite, values)):
        raise argparse.ArgumentTypeError(f"expected {length} finite numbers separated by commas, got {text.strip()!r}")
    return values
