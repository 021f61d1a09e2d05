import sys
from pathlib import Path

import pytest
import yaml

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.inference.obstacles import DEFAULT_STEP_HEIGHT_M

pytest.importorskip("rclpy")
from lidar_seg_ros.ros.parameters import Parameters, parse_overrides
from lidar_seg_ros.ros.transform_listener import TransformListener


def test_shipped_parameter_file_lists_every_default():
    values = yaml.safe_load((Path(__file__).parents[2] / "config/seg.yaml").read_text())["/**"]["ros__parameters"]
    assert values == {name: Parameters().get_ros_value(name) for name in Parameters.model_fields}
    assert values["step_height"] == DEFAULT_STEP_HEIGHT_M


def test_parse_overrides_converts_by_parameter_type():
    overrides = parse_overrides(["model=040", "up=[0, 0.5, -1]", "temporal=false", "min_range=2", "origin=auto"])
    assert {parameter.name: parameter.value for parameter in overrides} == {
        "model": "040",
        "up": [0, 0.5, -1],
        "temporal": False,
        "min_range": 2,
        "origin": "auto",
    }


@pytest.mark.parametrize("assignment", ["up=[0, 1", "up=down", "ego_box=[1, 2]", "temporal=maybe", "colour=red"])
def test_parse_overrides_names_invalid_parameter(assignment):
    with pytest.raises(InputError, match=assignment.partition("=")[0]):
        parse_overrides([assignment])


def test_override_takes_precedence_over_every_block_of_parameter_file(harness, tmp_path):
    from rcl_interfaces.srv import GetParameters

    path = tmp_path / "params.yaml"
    blocks = {
        "/**": {"autostart": False, "device": "cuda:1"},
        f"{harness.namespace}/lidar_seg": {"device": "cuda:2", "backend": "numba"},
    }
    path.write_text(yaml.safe_dump({name: {"ros__parameters": block} for name, block in blocks.items()}))
    harness.start_node(arguments=["--params-file", path, "--", "--override=device=cpu"])
    values = harness.call_service(GetParameters, "get_parameters", names=["device", "backend"]).values
    assert [value.string_value for value in values] == ["cpu", "numba"]


def test_listener_needs_tf2_msgs_only_for_frame_parameters(harness, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2_msgs.msg", None)  # makes its import fail
    node = harness.client_node
    TransformListener(node, Parameters())
    assert not list(node.subscriptions)
    TransformListener(node, Parameters(odometry_topic="odom")).close()
    for name in ("base_frame", "fixed_frame"):
        with pytest.raises(InputError, match=f"parameter {name} needs the ROS package tf2_msgs"):
            TransformListener(node, Parameters(**{name: "frame", "odometry_topic": "odom"}))
    assert not list(node.subscriptions)
