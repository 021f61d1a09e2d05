"""Publishes one cloud topic of a bag. Unlike `ros2 bag play`, it reads every bag format and finds the topic."""

import sys
import time
from argparse import ArgumentParser
from pathlib import Path

import rclpy
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.utilities import remove_ros_args
from sensor_msgs.msg import PointCloud2

from lidar_seg_ros.common.config import expand_user_path
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.bag_reader import BagReader
from lidar_seg_ros.io.ros_types import CLOUD_TYPE, decode_cloud_message, make_ros2_header, serialize_cloud
from lidar_seg_ros.io.transforms import get_stamp_ns
from lidar_seg_ros.ros.dds import DISCOVERY_DELAY_S
from lidar_seg_ros.ros.process import run_program

NODE_NAME = "bag_player"
_POLL_INTERVAL_S = 0.1
_LOOP_DELAY_S = 0.1
_ACKNOWLEDGMENT_TIMEOUT_S = 5


def _play_bag() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bag", type=Path)
    parser.add_argument("topic", help="the output topic; also selects the input topic if the bag has several")
    parser.add_argument("--loop", action="store_true", help="repeat the bag until interrupted")
    arguments = parser.parse_args(remove_ros_args(sys.argv)[1:])
    with BagReader(expand_user_path(arguments.bag)) as reader:
        topics = reader.find_cloud_topics(arguments.topic) or reader.list_cloud_topics(labeled=False)
        if len(topics) != 1:
            raise InputError(f"input:= must select one of the cloud topics in {arguments.bag}: {', '.join(topics)}")
        (topic,) = topics
        node = rclpy.create_node(NODE_NAME)
        publisher = node.create_publisher(PointCloud2, arguments.topic, 5)
        while not publisher.get_subscription_count():
            time.sleep(_POLL_INTERVAL_S)
        time.sleep(DISCOVERY_DELAY_S)
        node.get_logger().info(f"playing {reader.count_messages(topic)} clouds of {topic} on {publisher.topic_name}")
        _publish_messages(node, publisher, reader, topic)
        while arguments.loop:
            time.sleep(_LOOP_DELAY_S)
            _publish_messages(node, publisher, reader, topic)
        publisher.wait_for_all_acked(Duration(seconds=_ACKNOWLEDGMENT_TIMEOUT_S))


def _publish_messages(node: Node, publisher: Publisher, reader: BagReader, topic: str) -> None:
    """Publish each message of `topic` once, as a PointCloud2, at the recorded rate."""
    clock_offset_s = None
    for connection, time_ns, data in reader.iter_messages(topic):
        if clock_offset_s is None:
            clock_offset_s = time.monotonic() - time_ns / 1e9
        time.sleep(max(clock_offset_s + time_ns / 1e9 - time.monotonic(), 0))
        try:
            if reader.ros1 or connection.msgtype != CLOUD_TYPE:
                header, cloud, is_dense = decode_cloud_message(data, connection.msgtype, reader.ros1)
                data = serialize_cloud(make_ros2_header(get_stamp_ns(header), header.frame_id), cloud, is_dense)
            publisher.publish(bytes(data))
        except InputError as error:
            node.get_logger().warning(f"skipped a malformed message: {error}")


def main() -> int:
    return run_program(NODE_NAME, _play_bag)


if __name__ == "__main__":
    sys.exit(main())
