"""The node's output topics."""

import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import ColorRGBA, Header, String
from visualization_msgs.msg import Marker, MarkerArray

from lidar_seg_ros.common.arrays import PointCloud
from lidar_seg_ros.io.ros_types import LABELED, serialize_cloud
from lidar_seg_ros.model.classes import PointClass
from lidar_seg_ros.ros.topics import DERIVED_CLOUD_TOPICS

logger = logging.getLogger(__name__)

_LEGEND_LINE_SPACING_M = 0.6
_LEGEND_TEXT_HEIGHT_M = 0.8 * _LEGEND_LINE_SPACING_M
_LEGEND_BASE_HEIGHT_M = 4.0


class OutputPublishers:
    def __init__(self, node: Node, classes: Sequence[PointClass]) -> None:
        self._node = node
        self._classes = classes
        self._is_legend_published = False
        cloud_qos = QoSProfile(depth=5, reliability=ReliabilityPolicy.RELIABLE)
        latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._cloud_publishers = {
            name: node.create_publisher(PointCloud2, f"~/{name}", cloud_qos)
            for name in (LABELED, *DERIVED_CLOUD_TOPICS)
        }
        self._legend_publisher = node.create_publisher(MarkerArray, "~/legend", latched_qos)
        self._classes_publisher = node.create_publisher(String, "~/classes", latched_qos)
        class_entries = [
            {"label": label, "name": point_class.name, "colour": point_class.colour}
            for label, point_class in enumerate(classes)
        ]
        self._classes_publisher.publish(String(data=json.dumps(class_entries)))

    def close(self) -> None:
        for publisher in (*self._cloud_publishers.values(), self._legend_publisher, self._classes_publisher):
            self._node.destroy_publisher(publisher)

    def publish_cloud(
        self, name: str, header: Any, build_cloud: Callable[[], PointCloud], is_dense: bool = True
    ) -> None:
        """Publish `build_cloud()` on `~/name`. It is called only if that topic has a subscriber."""
        publisher = self._cloud_publishers[name]
        if publisher.get_subscription_count():
            publisher.publish(serialize_cloud(header, build_cloud(), is_dense))

    def publish_legend(self, frame: str) -> None:
        """Publish the latched legend in `frame`. Only the first call has an effect."""
        if not self._is_legend_published:
            self._is_legend_published = True
            self._legend_publisher.publish(_build_legend(self._classes[1:], frame))
            logger.info("publishing clouds in frame [%s] on %s", frame, self._cloud_publishers[LABELED].topic_name)


def _build_legend(classes: Sequence[PointClass], frame: str) -> MarkerArray:
    """Return one text marker per class, in the class colour, stacked above the origin of `frame`."""
    markers = []
    for index, point_class in enumerate(classes):
        red, green, blue = (channel / 255 for channel in point_class.colour)
        marker = Marker(
            header=Header(frame_id=frame),
            ns="legend",
            id=index,
            type=Marker.TEXT_VIEW_FACING,
            frame_locked=True,
            text=point_class.name,
            color=ColorRGBA(r=red, g=green, b=blue, a=1.0),
        )
        marker.scale.z = _LEGEND_TEXT_HEIGHT_M
        marker.pose.position.z = _LEGEND_BASE_HEIGHT_M + _LEGEND_LINE_SPACING_M * (len(classes) - index)
        markers.append(marker)
    return MarkerArray(markers=markers)
