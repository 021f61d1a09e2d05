"""The names of the node's derived cloud topics. Importing this module does not load the middleware."""

from lidar_seg_ros.io.ros_types import FILTERED

STATIC = "static"
AUTOWARE = "autoware"
DERIVED_CLOUD_TOPICS = (FILTERED, STATIC, AUTOWARE)
