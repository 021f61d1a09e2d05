"""Handling of the options that several commands have."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.io.scan_source import SourceOptions


def create_segmenter(arguments: Namespace) -> Segmenter:
    """Create the segmenter that the options of `add_model_options` and `add_obstacle_options` describe."""
    options = _get_given_options(arguments, ("min_range", "ego_box", "step_height"))
    return Segmenter(arguments.model, arguments.backend, arguments.device, arguments.beam_layout, **options)


def get_source_options(arguments: Namespace) -> SourceOptions:
    """Return the values of the options of `add_source_options`."""
    return SourceOptions(**_get_given_options(arguments, (field.name for field in fields(SourceOptions))))


def reject_options(arguments: Namespace, valid_context: str, *option_names: str) -> None:
    """Raise InputError if one of `option_names` is set. They have an effect only for `valid_context`."""
    for name in option_names:
        if (value := getattr(arguments, name)) not in (None, []) and value is not False:
            raise InputError(f"--{name.replace('_', '-')} is only for {valid_context}")


def _get_given_options(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}
