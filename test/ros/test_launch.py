"""Runs the launch file through the real launch system, where that is installed."""

import os
import sys
from pathlib import Path

import pytest
from helpers import write_bag

from lidar_seg_ros.io.point_cloud import decode_cloud

pytest.importorskip("launch_ros")
REPOSITORY_ROOT = Path(__file__).parents[2]
EXECUTABLE_MODULES = {"seg_node": "node", "bag_player": "bag_player", "rviz_launcher": "rviz_launcher"}
LAUNCH_SCRIPT = """
import sys
from launch import LaunchDescription, LaunchService
from launch.actions import GroupAction, IncludeLaunchDescription
from launch_ros.actions import PushRosNamespace
path, namespace, *arguments = sys.argv[1:]
include = IncludeLaunchDescription(path, launch_arguments=[argument.split(":=") for argument in arguments])
service = LaunchService()
service.include_launch_description(LaunchDescription([GroupAction([PushRosNamespace(namespace), include])]))
sys.exit(service.run())
"""
# RViz needs a display, so this script replaces it. It prints its arguments and the topic that RViz would display.
RVIZ_SCRIPT = """
import rclpy
rclpy.init()
print(*sys.argv, "displays", rclpy.create_node("rviz").resolve_topic_name("lidar_seg/labeled"), flush=True)
"""


def install_executable(prefix, package, executable, source):
    package_index = prefix / "share/ament_index/resource_index/packages"
    for directory in (package_index, prefix / "lib" / package, prefix / "share" / package):
        directory.mkdir(parents=True, exist_ok=True)
    (package_index / package).touch()
    script = prefix / "lib" / package / executable
    script.write_text(f"#!{sys.executable}\nimport sys\n{source}\n")
    script.chmod(0o755)


def start_launch_file(harness, prefix, *arguments):
    for executable, module in EXECUTABLE_MODULES.items():
        source = (
            f"sys.path.insert(0, {str(REPOSITORY_ROOT)!r})\n"
            f"from lidar_seg_ros.ros.{module} import main\n"
            "sys.exit(main())"
        )
        install_executable(prefix, "lidar_seg_ros", executable, source)
    (prefix / "share/lidar_seg_ros/config").symlink_to(REPOSITORY_ROOT / "config")
    (prefix / "run.py").write_text(LAUNCH_SCRIPT)
    harness.start_process(
        [sys.executable, prefix / "run.py", REPOSITORY_ROOT / "launch/seg.launch.py", harness.namespace, *arguments],
        AMENT_PREFIX_PATH=os.pathsep.join(filter(None, [str(prefix), os.environ.get("AMENT_PREFIX_PATH")])),
    )
    harness.subscribe_to_output()


def test_launch_replays_bag_with_overridden_beam_layout(harness, tmp_path, street_cloud):
    bag = write_bag(tmp_path / "drive.bag", [street_cloud])
    params_file = tmp_path / "params.yaml"
    params_file.write_text(
        "/**: {ros__parameters: {kept_only: true}}\n/**/lidar_seg: {ros__parameters: {beam_layout: none}}"
    )
    start_launch_file(
        harness, tmp_path, f"bag:={bag}", "loop:=true", f"params_file:={params_file}", "beam_layout:=[-12, -4]"
    )
    harness.wait_until(lambda: len(harness.outputs) > 1)
    assert set(decode_cloud(harness.outputs[0])["ring"].flat) == {14, 20}


def test_launch_starts_rviz_in_frame_of_input_topic(harness, tmp_path, street_cloud):
    install_executable(tmp_path, "rviz2", "rviz2", RVIZ_SCRIPT)
    harness.input_topic = f"{harness.namespace}/velodyne_points"
    harness.output_topic = f"{harness.namespace}/front/labeled"
    start_launch_file(harness, tmp_path, f"input:={harness.input_topic}", "name:=front", "rviz:=true")
    publisher = harness.create_publisher()
    assert decode_cloud(harness.publish_until_output(publisher, street_cloud, 1))["label"].any()
    harness.wait_for_log(" displays /", lambda: publisher.publish(harness.make_message(street_cloud, 2)))
    assert f"-f lidar -d {tmp_path}/share/lidar_seg_ros/config/seg.rviz" in harness.read_log()
    assert f"displays {harness.output_topic}" in harness.read_log()
