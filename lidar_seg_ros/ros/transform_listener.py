"""Subscriptions to TF and odometry, and the lookup of each cloud's mounting and pose."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from rclpy.exceptions import InvalidTopicNameException
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.ros_types import deserialize_message
from lidar_seg_ros.io.transforms import ODOMETRY_TYPE, TF_TYPE, ScanTransforms, TransformBuffer
from lidar_seg_ros.ros.parameters import Parameters
from lidar_seg_ros.ros.subscription import find_message_class

logger = logging.getLogger(__name__)

TRANSFORM_PARAMETERS = ("base_frame", "fixed_frame", "odometry_topic")
_QUEUE_DEPTH = 100  # as in tf2_ros
_STREAM_QOS = QoSProfile(depth=_QUEUE_DEPTH, reliability=ReliabilityPolicy.BEST_EFFORT)  # matches every publisher
_LATCHED_QOS = QoSProfile(depth=_QUEUE_DEPTH, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class TransformListener:
    """Subscribes to what the `TRANSFORM_PARAMETERS` of `parameters` need, and to nothing if they are empty.

    Raises InputError if a message package is missing, or if `odometry_topic` is not a valid name.
    """

    def __init__(self, node: Node, parameters: Parameters) -> None:
        self._node = node
        self._buffer = TransformBuffer()
        self._subscriptions = ExitStack()
        with self._subscriptions:  # closes them if one fails
            if parameters.odometry_topic:
                self._subscribe("odometry_topic", ODOMETRY_TYPE, parameters.odometry_topic, self._buffer.add_odometry)
            # Odometry needs TF only if its child frame is not the cloud's frame.
            required_by = "base_frame" if parameters.base_frame else "fixed_frame" if parameters.fixed_frame else ""
            if required_by or (parameters.odometry_topic and find_message_class(TF_TYPE)):
                add_transforms = self._buffer.add_transforms
                self._subscribe(required_by, TF_TYPE, "/tf", partial(add_transforms, is_static=False))
                self._subscribe(required_by, TF_TYPE, "/tf_static", partial(add_transforms, is_static=True), True)
                import scipy.spatial.transform  # noqa: F401 (the first lookup would delay its scan to import it)
            self._subscriptions = self._subscriptions.pop_all()

    def close(self) -> None:
        self._subscriptions.close()

    def find_scan_transforms(
        self, frame: str, stamp_ns: int, parameters: Parameters
    ) -> tuple[ScanTransforms, list[str]]:
        """Return a cloud's transforms, and a warning for each one that `parameters` request and that is missing."""
        transforms = self._buffer.find_scan_transforms(frame, stamp_ns, parameters.base_frame, parameters.fixed_frame)
        warnings = []
        if parameters.base_frame and transforms.up is None and parameters.up is None:
            warnings.append(
                f"no transform from [{frame}] to base_frame [{parameters.base_frame}] at the cloud's stamp, "
                "so up is estimated"
            )
        if parameters.temporal and transforms.pose is None and (parameters.odometry_topic or parameters.fixed_frame):
            source = (
                f"on odometry_topic {parameters.odometry_topic}"
                if parameters.odometry_topic
                else f"in fixed_frame [{parameters.fixed_frame}]"
            )
            warnings.append(f"no pose of [{frame}] {source} at the cloud's stamp, so built-in odometry is used")
        return transforms, warnings

    def _subscribe(
        self, parameter_name: str, message_type: str, topic: str, callback: Callable[[Any], None], latched: bool = False
    ) -> None:
        if (message_class := find_message_class(message_type)) is None:
            package = message_type.partition("/")[0]
            raise InputError(f"parameter {parameter_name} needs the ROS package {package}, which is not installed")

        def on_message(data: bytes) -> None:  # rosbags deserializes faster than rclpy
            try:
                callback(deserialize_message(data, message_type))
            except InputError as error:
                logger.warning("skipped a message on %s: %s", topic, error)

        qos = _LATCHED_QOS if latched else _STREAM_QOS
        try:
            subscription = self._node.create_subscription(message_class, topic, on_message, qos, raw=True)
        except InvalidTopicNameException as error:
            raise InputError(f"parameter {parameter_name} must be a valid topic name, got {topic!r}") from error
        self._subscriptions.callback(self._node.destroy_subscription, subscription)
