"""The node's parameters: their schema, defaults and declaration."""

import json
import logging
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any

from pydantic import Field, ValidationInfo, field_validator
from rcl_interfaces.msg import IntegerRange, ParameterDescriptor
from rclpy.exceptions import ParameterException
from rclpy.node import Node
from rclpy.parameter import Parameter

from lidar_seg_ros.common.config import StrictModel, validate_content
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.inference.class_roles import DEFAULT_FILTER_CLASSES
from lidar_seg_ros.preprocessing.mounting import parse_ego_box, parse_up, parse_vector

logger = logging.getLogger(__name__)

CONFIGURE_TIME_PARAMETERS = ("model", "backend", "device")  # read-only while the node is configured
# A ROS parameter has no null value, so these keywords stand for None.
_NULL_KEYWORDS = {"up": "auto", "origin": "auto", "min_range": "auto", "ego_box": "none"}
_VECTOR_PARSERS: dict[str, Callable[[list[float]], object]] = {
    "up": parse_up,
    "origin": partial(parse_vector, "origin", size=3),
    "ego_box": parse_ego_box,
}
_MIN_MISSPELLING_SIMILARITY = 0.8


class Parameters(StrictModel, frozen=True):
    autostart: bool = Field(default=True, description="Configure and activate the node at startup.")
    model: str = Field(default="", description="default, simulated or the path of a model file; empty for default.")
    backend: str = Field(default="auto", description="auto, numba, triton or spconv.")
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N.")
    beam_layout: str | list[float] = Field(
        default="auto", description="auto, none, a sensor name, a beam table file, or a list of elevations in degrees."
    )
    up: list[float] | None = Field(
        default=None, description="auto, or [x, y, z]: the direction against gravity, in the cloud's frame."
    )
    origin: list[float] | None = Field(
        default=None, description="auto, or [x, y, z]: the sensor's position in the cloud's frame, in meters."
    )
    base_frame: str = Field(default="", description="The TF frame whose z axis is up; empty for none.")
    min_range: float | None = Field(
        default=None, description="auto, or the range in meters below which a return gets no label."
    )
    ego_box: list[float] | None = Field(
        default=None, description="none, or [xmin, ymin, zmin, xmax, ymax, zmax]: the robot, in the cloud's frame."
    )
    step_height: float = Field(default=0.09, description="The height in meters above which a ground point is kept.")
    temporal: bool = Field(default=True, description="Use earlier scans of the same frame_id.")
    fixed_frame: str = Field(default="", description="The TF frame of the poses; empty for none.")
    odometry_topic: str = Field(default="", description="The nav_msgs/Odometry topic of the poses; empty for none.")
    kept_only: bool = Field(default=False, description="Restrict ~/labeled to the points that were network input.")
    filter_classes: list[str] = Field(
        default=list(DEFAULT_FILTER_CLASSES), description="The classes that ~/filtered excludes."
    )
    adapt: bool = Field(default=False, description="Adapt the model to this sensor in the background.")
    deadline_ms: int = Field(default=100, ge=1, le=60_000, description="A higher latency counts as a deadline miss.")

    @field_validator(*_NULL_KEYWORDS, mode="before")
    @classmethod
    def _parse_null_keyword(cls, value: Any, info: ValidationInfo) -> Any:
        return None if value in (_NULL_KEYWORDS[str(info.field_name)], "", []) else value

    def replace_values(self, values: dict[str, Any]) -> "Parameters":
        """Return a copy with `values` applied. Raises InputError if one is invalid.

        Names that are not fields, such as use_sim_time, are ignored, because rclpy handles them.
        """
        field_values = {name: value for name, value in values.items() if name in Parameters.model_fields}
        if field_values.get("filter_classes", []) is None:  # ROS cannot infer the type of an empty list
            field_values["filter_classes"] = []
        parameters = validate_content(self.model_dump() | field_values, Parameters, "invalid parameter")
        for name, parse_value in _VECTOR_PARSERS.items():
            if (vector := getattr(parameters, name)) is not None:
                with prefix_errors("invalid parameter"):
                    parse_value(vector)
        return parameters

    def get_ros_value(self, name: str) -> Any:
        value = getattr(self, name)
        return _NULL_KEYWORDS[name] if value is None else value

    def differs_from(self, other: "Parameters", *names: str) -> bool:
        return any(getattr(self, name) != getattr(other, name) for name in names)


def parse_overrides(assignments: Sequence[str]) -> list[Parameter]:
    """Convert NAME=VALUE strings to parameters. A VALUE that starts with "[" is a JSON list. Raises InputError."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        if name not in Parameters.model_fields:
            raise InputError(f"--override must be NAME=VALUE with the name of a parameter, got {assignment!r}")
        try:
            values[name] = json.loads(text) if text.startswith("[") else text
        except ValueError as error:
            raise InputError(f"parameter {name} must be a list such as [0, 0.5, -1], got {text}") from error
    parameters = Parameters().replace_values(values)
    return [Parameter(name, value=parameters.get_ros_value(name)) for name in values]


def declare_parameters(node: Node) -> Parameters:
    """Declare each field of `Parameters` on `node` and return the initial values. Raises InputError."""
    schemas = Parameters.model_json_schema()["properties"]
    defaults = Parameters()
    values = {}
    for name, field in Parameters.model_fields.items():
        descriptor = ParameterDescriptor(
            description=field.description, read_only=name == "autostart", dynamic_typing=True
        )
        schema = schemas[name]
        if "minimum" in schema:
            descriptor.integer_range = [IntegerRange(from_value=schema["minimum"], to_value=schema["maximum"], step=1)]
        try:
            values[name] = node.declare_parameter(name, defaults.get_ros_value(name), descriptor).value
        except ParameterException as error:
            raise InputError(f"parameter {name}: {error.args[-1] if error.args else error}") from error
    _check_undeclared_parameters(node)
    return defaults.replace_values(values)


def _check_undeclared_parameters(node: Node) -> None:
    """Raise InputError for a misspelled name. Log any other, which a `/**` block may hold for another node."""
    # rclpy has no public accessor for the values from parameter files and the command line.
    names = sorted(name for name in node._parameter_overrides if not node.has_parameter(name))
    for name in names:
        if matches := get_close_matches(name.lower(), Parameters.model_fields, 1, _MIN_MISSPELLING_SIMILARITY):
            raise InputError(f"unknown parameter {name}: did you mean {matches[0]}?")
    if names:
        logger.warning("ignored unknown parameters: %s", ", ".join(names))
