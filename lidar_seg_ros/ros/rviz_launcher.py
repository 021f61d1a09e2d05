"""Reads the frame of one labeled cloud, then replaces this process with RViz, with that frame as the fixed frame.

RViz displays nothing unless it can transform the cloud to its fixed frame, and a sensor may publish no TF.

Usage: rviz_launcher RVIZ_EXECUTABLE [RVIZ_ARGUMENT ...] [--ros-args ...]
The ROS arguments apply to both programs, so both resolve `lidar_seg/labeled` to the same topic.
"""

import os
import sys

import rclpy
from rclpy.utilities import remove_ros_args
from sensor_msgs.msg import PointCloud2

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.signals import is_stop_requested
from lidar_seg_ros.io.ros_types import LABELED
from lidar_seg_ros.ros.process import run_program, spin_node

NODE_NAME = "rviz_launcher"


def _wait_for_frame() -> str | None:
    """Return the frame of the first non-empty labeled cloud, or None after a stop signal."""
    frames: list[str] = []

    def on_cloud(message: PointCloud2) -> None:
        if message.width and message.height:
            frames.append(message.header.frame_id)

    node = rclpy.create_node(NODE_NAME)
    try:
        node.create_subscription(PointCloud2, f"lidar_seg/{LABELED}", on_cloud, 1)
        spin_node(node, is_done=lambda: bool(frames))
    finally:
        node.destroy_node()  # exec runs no destructors, and the publisher would keep waiting for this subscription
    return None if is_stop_requested() else frames[0]


def _launch_rviz() -> None:
    if len(remove_ros_args(sys.argv)) < 2:
        raise InputError("the first argument must be the path of the RViz executable, got no arguments")
    executable, *arguments = sys.argv[1:]
    frame = _wait_for_frame()
    if frame is not None:
        rclpy.try_shutdown()
        os.execv(executable, [executable, "-f", frame, *arguments])


def main() -> int:
    return run_program(NODE_NAME, _launch_rviz, publishes_clouds=False)


if __name__ == "__main__":
    sys.exit(main())
