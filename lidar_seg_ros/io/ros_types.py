"""ROS 1 and ROS 2 serialization of clouds and transforms, without a ROS installation."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from lidar_seg_ros.common.arrays import PointCloud
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.cloud_messages import decompress_cloud, parse_livox_message
from lidar_seg_ros.io.point_cloud import decode_cloud, encode_cloud
from lidar_seg_ros.io.transforms import TF_TYPE

CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"
COMPRESSED_CLOUD_TYPE = "point_cloud_interfaces/msg/CompressedPointCloud2"
# The last segments of the output topics' names.
LABELED = "labeled"
FILTERED = "filtered"
_LIVOX_TYPE_PATTERN = re.compile(r"livox\w*/msg/CustomMsg")  # each of Livox's drivers has its own package
_COMPRESSED_CLOUD_DEFINITION = """std_msgs/Header header
uint32 height
uint32 width
sensor_msgs/PointField[] fields
bool is_bigendian
uint32 point_step
uint32 row_step
uint8[] compressed_data
bool is_dense
string format
"""


class CloudMessage(NamedTuple):
    header: Any  # a std_msgs/Header of rosbags
    cloud: PointCloud
    is_dense: bool


def is_cloud_type(message_type: str) -> bool:
    """Return whether `decode_cloud_message` supports `message_type`."""
    return message_type in (CLOUD_TYPE, COMPRESSED_CLOUD_TYPE) or bool(_LIVOX_TYPE_PATTERN.fullmatch(message_type))


def decode_cloud_message(data: bytes, message_type: str = CLOUD_TYPE, ros1: bool = False) -> CloudMessage:
    """Decode a serialized PointCloud2, CompressedPointCloud2 or Livox CustomMsg. Raises InputError if malformed."""
    if _LIVOX_TYPE_PATTERN.fullmatch(message_type):
        sequence_number, stamp_ns, frame, cloud = parse_livox_message(data, ros1)
        header = make_ros2_header(stamp_ns, frame)
        if ros1:
            header = _make_ros1_header(header, sequence_number)
        return CloudMessage(header, cloud, is_dense=False)
    if not is_cloud_type(message_type):
        raise InputError(f"expected a cloud, got a message of the type {message_type}")
    message = deserialize_message(data, message_type, ros1)
    cloud = decompress_cloud(message) if message_type == COMPRESSED_CLOUD_TYPE else decode_cloud(message)
    return CloudMessage(message.header, cloud, message.is_dense)


def get_driver_hint(message_types: Iterable[str]) -> str:
    """Return a suffix for an error message if one of `message_types` is a LiDAR driver's raw format, else ""."""
    type_names = " ".join(message_types)
    if re.search("packet|VelodyneScan|PandarScan|RobosenseScan|rslidarScan|UdpFrame", type_names, re.IGNORECASE):
        return ". Raw packets must be decoded by the sensor's driver first"
    return ""


@cache
def get_cached_typestore(ros1: bool) -> Typestore:
    typestore = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    typestore.register(get_types_from_msg(_COMPRESSED_CLOUD_DEFINITION, COMPRESSED_CLOUD_TYPE))
    if TF_TYPE not in typestore.types:
        typestore.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", TF_TYPE))
    return typestore


def make_ros2_header(stamp_ns: int, frame: str) -> Any:
    types: Any = get_cached_typestore(False).types
    return types["std_msgs/msg/Header"](types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, 10**9)), frame)


def _make_ros1_header(header: Any, sequence_number: int) -> Any:
    types: Any = get_cached_typestore(True).types
    return types["std_msgs/msg/Header"](sequence_number, header.stamp, header.frame_id)


def deserialize_cloud(data: bytes, ros1: bool = False) -> Any:
    """Return a PointCloud2 whose points are a view of `data`. Raises InputError if `data` is malformed."""
    return deserialize_message(data, CLOUD_TYPE, ros1)


def deserialize_message(data: bytes, message_type: str, ros1: bool = False) -> Any:
    """Deserialize a message of a standard type, such as TF_TYPE. Raises InputError if `data` is malformed."""
    typestore = get_cached_typestore(ros1)
    try:
        return (typestore.deserialize_ros1 if ros1 else typestore.deserialize_cdr)(data, message_type)
    except SerdeError as error:
        type_name = message_type.rpartition("/")[2]
        raise InputError(f"not a {type_name}: its {len(data)} bytes are truncated or of another type") from error


def serialize_cloud(header: Any, cloud: PointCloud, is_dense: bool, ros1: bool = False) -> bytes:
    """Serialize a PointCloud2. `header` may be of either ROS version."""
    typestore = get_cached_typestore(ros1)
    types: Any = typestore.types
    if ros1:
        header = _make_ros1_header(header, getattr(header, "seq", 0))
    attributes = encode_cloud(cloud, types["sensor_msgs/msg/PointField"])
    data = attributes["data"]
    message = types[CLOUD_TYPE](header=header, is_dense=is_dense, **attributes | {"data": data[:0]})
    # rosbags would pass over the points three times. Its message ends with their uint32 size and the is_dense byte.
    envelope = (typestore.serialize_ros1 if ros1 else typestore.serialize_cdr)(message, CLOUD_TYPE)
    return b"".join([envelope[:-5], np.uint32(len(data)), data, envelope[-1:]])
