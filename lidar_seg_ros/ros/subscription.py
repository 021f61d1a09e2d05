"""A cloud subscription that matches the message type and reliability of its publishers and diagnoses input timeouts."""

import logging
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription
from rclpy.utilities import get_rmw_implementation_identifier

from lidar_seg_ros.io.ros_types import CLOUD_TYPE, get_driver_hint, is_cloud_type
from lidar_seg_ros.ros.dds import format_lost_cloud_advice

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.1
# The callback takes clouds immediately. The queue only covers executor stalls, since DDS drops cannot be counted.
_QUEUE_DEPTH = 16
_MAX_FRAME_SIZE = 1024  # bytes


class ReceivedCloud(NamedTuple):
    data: bytes  # the serialized message
    message_type: str
    frame: str
    receive_time: float  # time.monotonic()


def find_message_class(message_type: str) -> Any | None:
    """Return the class of a type such as "nav_msgs/msg/Odometry", or None if its package is not installed."""
    module_name, _, class_name = message_type.rpartition("/")
    try:
        return getattr(import_module(module_name.replace("/", ".")), class_name)
    except (ImportError, AttributeError):
        return None


class MatchingSubscription:
    """Passes each cloud on `topic` to `callback`.

    No fixed QoS works: a reliable subscription is incompatible with a best-effort publisher, and a best-effort
    subscription loses nearly every large cloud from a reliable publisher with default DDS settings.
    """

    def __init__(self, node: Node, topic: str, callback: Callable[[ReceivedCloud], None]) -> None:
        self._node = node
        self._topic = topic
        self._resolved_topic: str = node.resolve_topic_name(topic)
        self._callback = callback
        self._subscriptions: dict[ReliabilityPolicy, Subscription] = {}
        self._message_type = CLOUD_TYPE
        self._previous_data = b""
        self._update_subscriptions()
        # Publishers appear and disappear even while simulated time is paused.
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        self._timer = node.create_timer(_POLL_INTERVAL_S, self._update_subscriptions, clock=steady_clock)

    def close(self) -> None:
        self._node.destroy_timer(self._timer)
        self._destroy_subscriptions(set(self._subscriptions))

    def diagnose_input_timeout(self) -> str:
        """Return the probable reason why no cloud arrives, derived from the ROS graph."""
        topic = self._resolved_topic
        message_types = sorted({publisher.topic_type for publisher in self._node.get_publishers_info_by_topic(topic)})
        if self._message_type in message_types and ReliabilityPolicy.BEST_EFFORT in self._subscriptions:
            return (
                f"{topic} has a best-effort publisher, but no cloud arrives. If it is publishing, its clouds are too "
                f"large for the transport settings. {format_lost_cloud_advice(get_rmw_implementation_identifier())}"
            )
        if self._message_type in message_types:
            return f"{topic} has a publisher, but no cloud arrives: check for a stopped sensor or a paused bag"
        if cloud_type := next(filter(is_cloud_type, message_types), None):
            return (
                f"{topic} carries {cloud_type}, whose package is not installed: "
                f"source the workspace of {cloud_type.partition('/')[0]} before starting this node"
            )
        if message_types:
            cause = f"{topic} carries {', '.join(message_types)}, not PointCloud2{get_driver_hint(message_types)}"
        else:
            cause = f"{topic} has no publisher"
        if cloud_topics := self._list_external_cloud_topics():
            return f"{cause}. Available cloud topics: {', '.join(cloud_topics)}"
        return f"{cause}. No cloud topic exists: check that the driver is running with the same ROS_DOMAIN_ID"

    def _list_external_cloud_topics(self) -> list[str]:
        """Return the cloud topics on which another node publishes."""
        node = self._node
        return [
            topic
            for topic, message_types in node.get_topic_names_and_types()
            if any(map(is_cloud_type, message_types))
            and any(
                (publisher.node_name, publisher.node_namespace) != (node.get_name(), node.get_namespace())
                for publisher in node.get_publishers_info_by_topic(topic)
            )
        ]

    def _update_subscriptions(self) -> None:
        """Keep one subscription per offered reliability policy, or a reliable one if there is no publisher."""
        publishers = self._node.get_publishers_info_by_topic(self._resolved_topic)
        offered_types = {publisher.topic_type for publisher in publishers if is_cloud_type(publisher.topic_type)}
        # Fast DDS allows a process only one type per topic.
        if offered_types and self._message_type not in offered_types:
            message_type = next(filter(find_message_class, sorted(offered_types)), self._message_type)
            if message_type != self._message_type:
                self._destroy_subscriptions(set(self._subscriptions))
                self._message_type = message_type
                return  # the executor holds the destroyed subscriptions until its next wait
        offered = {
            publisher.qos_profile.reliability for publisher in publishers if publisher.topic_type == self._message_type
        }
        required = offered & {ReliabilityPolicy.BEST_EFFORT, ReliabilityPolicy.RELIABLE} or {ReliabilityPolicy.RELIABLE}
        self._destroy_subscriptions(self._subscriptions.keys() - required)
        for reliability in required - self._subscriptions.keys():
            qos = QoSProfile(depth=_QUEUE_DEPTH, reliability=reliability)
            self._subscriptions[reliability] = self._node.create_subscription(
                find_message_class(self._message_type), self._topic, self._on_message, qos, raw=True
            )
            logger.info("subscribed to %s (%s, %s)", self._resolved_topic, self._message_type, reliability.short_key)

    def _destroy_subscriptions(self, reliabilities: set[ReliabilityPolicy]) -> None:
        for reliability in reliabilities:
            self._node.destroy_subscription(self._subscriptions.pop(reliability))

    def _on_message(self, data: bytes) -> None:
        # With two subscriptions, both can receive the same cloud from a reliable publisher.
        if len(self._subscriptions) == 1 or data != self._previous_data:
            self._previous_data = data
            self._callback(ReceivedCloud(data, self._message_type, _parse_frame(data), time.monotonic()))


def _parse_frame(data: bytes) -> str:
    """Return the frame_id of a CDR message that starts with a header, without deserializing the rest."""
    # The 4-byte encapsulation, whose second byte gives the byte order, is followed by the stamp and the string's size.
    size = int.from_bytes(data[12:16], "little" if data[1:2] == b"\x01" else "big")
    return data[16 : 16 + min(size, _MAX_FRAME_SIZE)].rstrip(b"\0").decode(errors="replace")
