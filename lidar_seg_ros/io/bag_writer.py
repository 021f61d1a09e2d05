"""Writer for ROS 1 and ROS 2 bags."""

import logging
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mcap.records import Attachment, Metadata
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Connection, ConnectionExtRosbag1, MessageDefinition, MessageDefinitionFormat

from lidar_seg_ros.common.arrays import PointCloud
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.atomic_write import check_directory_name, write_atomically
from lidar_seg_ros.io.bag_conversion import MessageConverter, convert_connection, convert_extension, describe_ros2_type
from lidar_seg_ros.io.bag_metadata import add_custom_data_comment, find_storage_format, format_model_classes
from lidar_seg_ros.io.bag_storage import BagRecord, Compression, build_ros2_extension
from lidar_seg_ros.io.mcap_file import ROSBAG2_RECORD_NAME, McapChannel
from lidar_seg_ros.io.mcap_writer import McapStorage
from lidar_seg_ros.io.ros_types import CLOUD_TYPE, get_cached_typestore, is_cloud_type, serialize_cloud

logger = logging.getLogger(__name__)

_ROSBAG2_VERSION: Any = 8  # version 9 stores QoS in a form that Humble cannot read


class BagWriter:
    """Writes to an open rosbags writer. Records of the other ROS version are converted."""

    def __init__(self, writer: rosbag1.Writer | rosbag2.Writer) -> None:
        self._writer = writer
        self._ros1 = isinstance(writer, rosbag1.Writer)
        storage = getattr(writer, "storage", None)
        self._mcap = storage if isinstance(storage, McapStorage) else None
        self._custom_data: dict[str, str] = writer.custom_data if isinstance(writer, rosbag2.Writer) else {}
        self._connections: dict[str, Connection] = {}  # by topic, type and QoS
        self._copies: dict[int, tuple[Connection, MessageConverter | None]] = {}  # by the source's connection id
        self._cloud_connections: dict[str, Connection] = {}  # by topic
        self._omitted_content: set[str] = set()

    def add_custom_data(self, entries: dict[str, str]) -> None:
        """Add to rosbag2's user-defined entries. Call it before the first cloud topic is added."""
        self._custom_data |= entries

    def record_model_classes(self, topic: str, classes: Iterable[Any]) -> None:
        """Record the PointClass objects that the `label` field of `topic` indexes, before `topic` is added."""
        self.add_custom_data(format_model_classes(topic, classes))

    def copy_connection(self, source: Connection) -> None:
        """Add the topic, type and QoS of `source`, unless they were added before. All sources are of one bag."""
        if source.id not in self._copies:
            is_same_version = isinstance(source.ext, ConnectionExtRosbag1) == self._ros1
            connection, converter = (source, None) if is_same_version else convert_connection(source)
            self._copies[source.id] = self._add_connection(connection), converter

    def copy_record(self, record: BagRecord) -> None:
        self.copy_connection(record.connection)
        connection, convert_message = self._copies[record.connection.id]
        data = record.data if convert_message is None else convert_message(record.data)
        self._write_message(connection, record.time_ns, data, record)

    def copy_auxiliary_record(self, record: Attachment | Metadata) -> None:
        if self._mcap is not None:
            self._mcap.write_auxiliary_record(record)
        elif record.name != ROSBAG2_RECORD_NAME:
            self._warn_of_omission("attachments" if isinstance(record, Attachment) else "metadata records")

    def write_cloud(
        self,
        topic: str,
        time_ns: int,
        header: Any,
        cloud: PointCloud,
        is_dense: bool = False,
        source: BagRecord | None = None,
    ) -> None:
        """Write `cloud` as a PointCloud2 with the recording time `time_ns`, adding `topic` on first use.

        It gets the publish time of `source`, the record that it derives from, and its QoS if `topic` is the same.
        """
        if topic not in self._cloud_connections:
            connection = _build_cloud_connection(topic, self._ros1)
            if source is not None and source.connection.topic == topic:
                extension = source.connection.ext
                if isinstance(extension, ConnectionExtRosbag1) != self._ros1:
                    connection = connection._replace(ext=convert_extension(extension))
                elif source.connection.msgtype != CLOUD_TYPE:
                    connection = connection._replace(ext=extension)
                else:
                    connection = source.connection
            self._cloud_connections[topic] = self._add_connection(connection)
        data = serialize_cloud(header, cloud, is_dense, self._ros1)
        self._write_message(self._cloud_connections[topic], time_ns, data, source)

    def _add_connection(self, source: Connection) -> Connection:
        key = repr((source.topic, source.msgtype, source.ext))
        if key not in self._connections:
            options: dict[str, Any] = source.ext._asdict()
            if self._ros1:
                custom_data = self._custom_data if is_cloud_type(source.msgtype) else {}
                options |= {"msgdef": add_custom_data_comment(source.msgdef.data, custom_data), "md5sum": source.digest}
            else:
                options["msgdef"], options["rihs01"] = describe_ros2_type(source)
            if self._mcap is not None:
                self._mcap.source_channel = source.owner if isinstance(source.owner, McapChannel) else None
            self._connections[key] = self._writer.add_connection(source.topic, source.msgtype, **options)
        return self._connections[key]

    def _write_message(
        self, connection: Connection, time_ns: int, data: bytes | memoryview, source: BagRecord | None
    ) -> None:
        publish_time_ns = None if source is None else source.publish_time_ns
        if self._mcap is not None:
            self._mcap.publish_time_ns = publish_time_ns
            self._mcap.sequence_number = 0 if source is None else source.sequence_number
        elif publish_time_ns not in (None, time_ns):
            self._warn_of_omission("publish times")
        self._writer.write(connection, time_ns, data)

    def _warn_of_omission(self, content: str) -> None:
        if content not in self._omitted_content:
            self._omitted_content.add(content)
            logger.warning("the output lacks the input's %s: only MCAP can store them", content)


@contextmanager
def create_bag(path: Path, storage: str = "mcap", compression: Compression | None = None) -> Iterator[BagWriter]:
    """Yield a writer. The bag is created atomically at `path`.

    The suffix selects the format: a .bag, .mcap or .db3 file, or else a rosbag2 directory with `storage`.
    A format that does not support `compression` gets the most similar one that it has; a .db3 file has none.
    """
    file_format = find_storage_format(path)
    if file_format is None or path.suffix.lower() == ".active":
        check_directory_name(path)
    with write_atomically(path) as temporary_path:
        # rosbags writes a single .mcap or .db3 file only inside a directory.
        bag_path = temporary_path.with_name("bare") if file_format in ("mcap", "db3") else temporary_path
        if file_format is not None:
            storage = "sqlite3" if file_format == "db3" else "mcap"
            if path.suffix.lower() == ".zstd":
                compression = Compression("zstd", "file")
            elif compression is not None:
                compression = None if file_format == "db3" else compression._replace(unit="chunk")
        # rosbags passes the path as a URI, so SQLite would open another file.
        if storage == "sqlite3" and re.search(r"[?#]|%[\da-fA-F]{2}", str(bag_path)):
            raise InputError(f"the path of an SQLite bag must not contain ?, # or a % escape, got {path}")
        try:
            with (
                _create_ros1_writer(bag_path, compression)
                if file_format == "bag"
                else _create_ros2_writer(bag_path, storage, compression)
            ) as writer:
                yield BagWriter(writer)
        except sqlite3.Error as error:
            raise OSError(f"cannot write {path}: {error}") from error
        if bag_path != temporary_path:
            next(bag_path.glob(f"{bag_path.name}.*")).rename(temporary_path)


def _create_ros1_writer(path: Path, compression: Compression | None) -> rosbag1.Writer:
    writer = rosbag1.Writer(path)
    if compression is not None:
        writer.set_compression(writer.CompressionFormat["BZ2" if compression.algorithm == "bz2" else "LZ4"])
    return writer


def _create_ros2_writer(directory: Path, storage: str, compression: Compression | None) -> rosbag2.Writer:
    writer = rosbag2.Writer(directory, version=_ROSBAG2_VERSION, storage_plugin=rosbag2.StoragePlugin[storage.upper()])
    chunk_algorithm = None
    if compression is not None and compression.unit == "chunk" and storage == "mcap":
        chunk_algorithm = "lz4" if compression.algorithm == "lz4" else "zstd"
    elif compression is not None:
        mode = rosbag2.CompressionMode["FILE" if compression.unit == "file" else "MESSAGE"]
        writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    create_mcap_storage: Any = partial(McapStorage, algorithm=chunk_algorithm)
    writer.STORAGE_PLUGINS = {**writer.STORAGE_PLUGINS, rosbag2.StoragePlugin.MCAP: create_mcap_storage}
    return writer


def _build_cloud_connection(topic: str, ros1: bool) -> Connection:
    text, md5sum = get_cached_typestore(ros1).generate_msgdef(CLOUD_TYPE, ros_version=1 if ros1 else 2)
    digest = md5sum if ros1 else get_cached_typestore(False).hash_rihs01(CLOUD_TYPE)
    extension = ConnectionExtRosbag1(None, None) if ros1 else build_ros2_extension("cdr", "")
    definition = MessageDefinition(MessageDefinitionFormat.MSG, text)
    return Connection(0, topic, CLOUD_TYPE, definition, digest, 0, extension, None)
