"""The message definitions of a bag's connections, and conversion of connections between ROS 1 and ROS 2."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeAlias

from rosbags.convert.converter import LATCH
from rosbags.interfaces import (
    Connection,
    ConnectionExtRosbag1,
    ConnectionExtRosbag2,
    MessageDefinition,
    MessageDefinitionFormat,
    QosDurability,
)
from rosbags.interfaces.typing import Typesdict
from rosbags.typesys import Stores, TypesysError, get_types_from_idl, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.ros_types import get_cached_typestore
from lidar_seg_ros.io.transforms import LEGACY_TF_TYPE, TF_TYPE

MessageConverter: TypeAlias = Callable[[bytes], bytes | memoryview]
_Extension: TypeAlias = ConnectionExtRosbag1 | ConnectionExtRosbag2
_HEADER_TYPE = "std_msgs/msg/Header"
_TIME_TYPES = ("builtin_interfaces/msg/Time", "builtin_interfaces/msg/Duration")  # primitive types in ROS 1
_UNSET_HASH = "RIHS00_" + "0" * 64


def describe_ros2_type(source: Connection) -> tuple[str, str]:
    """Return the definition and the hash of a ROS 2 connection's type. Bags from before Iron store neither."""
    definition = source.msgdef.data
    if definition and source.digest:
        return definition, source.digest
    standard_typestore = get_cached_typestore(False)
    if not definition and source.msgtype in standard_typestore.types:
        definition, _ = standard_typestore.generate_msgdef(source.msgtype, ros_version=2)
        return definition, standard_typestore.hash_rihs01(source.msgtype)
    try:
        # Readers check the hash against the definition, so an empty definition gets the hash of an empty type.
        return definition, _build_typestore(source.msgtype, source.msgdef, ros1=False).hash_rihs01(source.msgtype)
    except (TypesysError, KeyError):  # an unparsable definition, such as a service's; still playable
        return definition, _UNSET_HASH


def convert_extension(extension: _Extension) -> _Extension:
    """Convert a ROS 1 connection's latching to QoS, or the reverse."""
    if isinstance(extension, ConnectionExtRosbag1):
        return ConnectionExtRosbag2("cdr", LATCH if extension.latching else [])
    is_latched = any(qos.durability is QosDurability.TRANSIENT_LOCAL for qos in extension.offered_qos_profiles)
    return ConnectionExtRosbag1(None, int(is_latched))


def convert_connection(source: Connection) -> tuple[Connection, MessageConverter]:
    """Return the equivalent of `source` in the other ROS version, and the function that converts its messages."""
    to_ros1 = not isinstance(source.ext, ConnectionExtRosbag1)
    error_prefix = f"cannot convert {source.topic} ({source.msgtype}) to ROS {1 if to_ros1 else 2}"
    message_type = TF_TYPE if source.msgtype == LEGACY_TF_TYPE else source.msgtype
    extension = convert_extension(source.ext)
    source_definition = source.msgdef
    if not source_definition.data:
        source_definition = MessageDefinition(MessageDefinitionFormat.MSG, describe_ros2_type(source)[0])
    definition_error = InputError(f"{error_prefix}: the bag has no usable definition of the type")
    if to_ros1 and not source_definition.data and message_type not in get_cached_typestore(False).types:
        raise definition_error
    try:
        typestore = _build_typestore(message_type, source_definition, to_ros1)
        text, digest = typestore.generate_msgdef(message_type, ros_version=1 if to_ros1 else 2)
        # rosbags converts in both directions with the ROS 2 form of a type.
        ros2_typestore = _build_typestore(message_type, source_definition, ros1=False)
    except (TypesysError, KeyError) as error:
        raise definition_error from error

    def convert_message(data: bytes) -> memoryview:
        try:
            return (ros2_typestore.cdr_to_ros1 if to_ros1 else ros2_typestore.ros1_to_cdr)(data, message_type)
        except Exception as error:  # the generated code raises whatever its slicing and unpacking raise
            raise InputError(f"{error_prefix}: a message of {len(data)} bytes is malformed") from error

    definition = MessageDefinition(MessageDefinitionFormat.MSG, text)
    digest = digest if to_ros1 else ""
    connection = source._replace(msgtype=message_type, msgdef=definition, digest=digest, ext=extension, owner=None)
    return connection, convert_message


@lru_cache(maxsize=256)
def _build_typestore(message_type: str, definition: MessageDefinition, ros1: bool) -> Typestore:
    """Return the types of `definition`, with the header type of ROS 1 or ROS 2."""
    text = definition.data
    if definition.format is MessageDefinitionFormat.IDL:
        types: Typesdict = {}
        for section in filter(None, text.split("=" * 80 + "\n")):
            types |= get_types_from_idl(section.partition("\n")[2] if section.startswith("IDL: ") else section)
    else:
        types = get_types_from_msg(text, message_type)
    standard_types = get_cached_typestore(ros1).fielddefs
    typestore = get_typestore(Stores.EMPTY)
    typestore.register(types | {name: standard_types[name] for name in (_HEADER_TYPE, *_TIME_TYPES)})
    return typestore
