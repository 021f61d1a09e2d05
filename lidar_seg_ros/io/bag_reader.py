"""Streaming reader for ROS 1 and ROS 2 bags."""

import errno
import logging
import shlex
import sqlite3
import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import zstandard
from mcap.records import Attachment, Metadata
from rosbags import rosbag1
from rosbags.interfaces import Connection, ConnectionExtRosbag1

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.atomic_write import create_temporary_directory
from lidar_seg_ros.io.bag_metadata import (
    REMOVE_METADATA_HINT,
    find_storage_format,
    has_model_classes,
    parse_custom_data_comment,
    parse_embedded_metadata,
    resolve_storage_files,
)
from lidar_seg_ros.io.bag_metadata import is_bag as is_bag
from lidar_seg_ros.io.bag_storage import BagRecord, Compression, Ros1File, SqliteFile, StorageFile
from lidar_seg_ros.io.mcap_file import McapFile
from lidar_seg_ros.io.ros_types import (
    CLOUD_TYPE,
    FILTERED,
    LABELED,
    CloudMessage,
    decode_cloud_message,
    deserialize_cloud,
    get_driver_hint,
    is_cloud_type,
)

logger = logging.getLogger(__name__)

_FILE_TYPES: dict[str | None, type[StorageFile]] = {"bag": Ros1File, "mcap": McapFile, "db3": SqliteFile}


class BagReader:
    """Reads a bag's storage files directly; metadata.yaml is optional.

    The constructor reads the indexes, and raises InputError for an invalid bag. A decompressed copy of the bag is
    removed at the end of a `with` block, or when the reader is garbage-collected.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        files, self._info = resolve_storage_files(path)
        self.storage = "sqlite3" if find_storage_format(files[0]) == "db3" else "mcap"
        self._topic_infos = (self._info and self._info.topics_with_message_count) or []
        self._plain_files: dict[Path, Path] = {}  # the decompressed copies that are kept
        self._exit_stack = ExitStack()
        self._remove_temporary_files = weakref.finalize(self, self._exit_stack.close)
        self._storage_files: dict[Path, StorageFile] = {}
        for file in files:
            # The parts of a split bag are decompressed on each use, which bounds the disk usage.
            with self._open_plain_file(file, keep=len(files) == 1) as plain_file:
                self._storage_files[file] = _FILE_TYPES[find_storage_format(file)](plain_file)
        digests = {topic.type: topic.digest or "" for topic in self._topic_infos}  # most MCAP files store none
        # A connection id is unique only within its file, so assign bag-wide ids.
        self._global_connections: dict[tuple[Path, int], Connection] = {}
        self.connections: list[Connection] = []
        for file, storage_file in self._storage_files.items():
            for file_connection in storage_file.connections:
                digest = file_connection.digest or digests.get(file_connection.msgtype, "")
                connection = file_connection._replace(id=len(self.connections), digest=digest)
                self._global_connections[file, file_connection.id] = connection
                self.connections.append(connection)
        self.ros1 = any(isinstance(connection.ext, ConnectionExtRosbag1) for connection in self.connections)
        self._report_truncation()

    def __enter__(self) -> "BagReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._remove_temporary_files()

    @cached_property
    def custom_data(self) -> dict[str, str]:
        """rosbag2's user-defined entries."""
        info = self._info or parse_embedded_metadata(next(iter(self._storage_files.values())).embedded_metadata)
        entries = dict(info.custom_data or {})
        for definition in {connection.msgdef.data for connection in self.connections if self.ros1}:
            entries |= parse_custom_data_comment(definition)
        return {str(key): "" if value is None else str(value) for key, value in entries.items()}

    def find_compression(self) -> Compression | None:
        file, storage_file = next(item for item in self._storage_files.items() if item[1].connections)
        if _is_compressed_file(file):
            return Compression("zstd", "file")
        if storage_file.compression is None and not self.ros1:
            with self._open_plain_file(file) as plain_file:
                for record in storage_file.iter_records(plain_file, storage_file.connections):
                    return Compression("zstd", "message") if record.data[:4] == zstandard.FRAME_HEADER else None
        return storage_file.compression

    def list_cloud_topics(self, labeled: bool | None = None) -> list[str]:
        """Return the non-empty cloud topics, sorted. Raises InputError if there is none.

        `labeled=True` keeps only the topics with our labels, and `labeled=False` only those that were not added to
        the bag by labeling, unless none would remain.
        """
        topic_types = sorted({(c.topic, c.msgtype) for c in self.connections if c.msgcount})
        topics = sorted({topic for topic, message_type in topic_types if is_cloud_type(message_type)})
        if not topics:
            topic_list = ", ".join(f"{topic} ({message_type})" for topic, message_type in topic_types) or "none"
            hint = get_driver_hint(message_type for _, message_type in topic_types)
            raise InputError(f"{self.path} has no PointCloud2 messages; its topics: {topic_list}{hint}")
        if labeled is None:
            return topics
        labeled_topics = [t for t in topics if t.endswith(f"/{LABELED}") or has_model_classes(t, self.custom_data)]
        added_topics = {
            f"{topic.removesuffix(f'/{LABELED}')}/{name}" for topic in labeled_topics for name in (LABELED, FILTERED)
        }
        return (labeled_topics if labeled else [topic for topic in topics if topic not in added_topics]) or topics

    def find_cloud_topics(self, name: str) -> list[str]:
        """Return the cloud topics that equal `name`, ignoring leading slashes."""
        return [topic for topic in self.list_cloud_topics() if topic.lstrip("/") == name.lstrip("/")]

    def resolve_cloud_topic(self, requested_topic: str | None, labeled: bool | None = None) -> str:
        """Return the bag's name for `requested_topic` or, for None, the only topic of `list_cloud_topics(labeled)`.

        None prefers PointCloud2 to the other cloud types, which usually hold the same points.
        """
        if requested_topic is None:
            matches = self.list_cloud_topics(labeled)
            plain_topics = {c.topic for c in self.connections if c.msgtype == CLOUD_TYPE}
            matches = [topic for topic in matches if topic in plain_topics] or matches
        else:
            matches = self.find_cloud_topics(requested_topic)
        if len(matches) != 1:
            topic_list = ", ".join(self.list_cloud_topics())
            actual = "" if requested_topic is None else f"; got {requested_topic}"
            raise InputError(f"--topic must select one of the cloud topics in {self.path}: {topic_list}{actual}")
        return matches[0]

    def resolve_cloud_topics(self, requested_topics: list[str]) -> list[str]:
        """Resolve each of `requested_topics`, and sort them. An empty list selects the only cloud topic."""
        return sorted(set(map(self.resolve_cloud_topic, requested_topics))) or [self.resolve_cloud_topic(None)]

    def count_messages(self, topic: str | None = None) -> int:
        """Return the message count of `topic`, or of all topics."""
        return sum(c.msgcount for c in self.connections if topic in (None, c.topic))

    def iter_messages(self, topic: str | None = None) -> Iterator[tuple[Connection, int, bytes]]:
        """Like `iter_records`, but for one topic, and yield only the connection, recording time and data."""
        return (record[:3] for record in self.iter_records(None if topic is None else [topic]))

    def iter_records(self, topics: Collection[str] | None = None) -> Iterator[BagRecord]:
        """Yield the records of `topics`, or of all. Raises InputError if messages are missing or unreadable."""
        expected_count = sum(info.message_count for info in self._topic_infos if topics is None or info.name in topics)
        actual_count = sum(c.msgcount for c in self.connections if topics is None or c.topic in topics)
        if expected_count > actual_count:
            raise InputError(
                f"{self.path} lacks {expected_count - actual_count} of the messages that it lists: "
                + REMOVE_METADATA_HINT
            )
        for file, storage_file in self._storage_files.items():
            connections = [c for c in storage_file.connections if topics is None or c.topic in topics]
            if not (remaining_count := sum(c.msgcount for c in connections)):
                continue
            with self._open_plain_file(file) as plain_file:
                for connection, time_ns, data, publish_time_ns, number in storage_file.iter_records(
                    plain_file, connections
                ):
                    remaining_count -= 1
                    # Per-message compression: no CDR payload starts with the zstd magic number.
                    if not self.ros1 and data[:4] == zstandard.FRAME_HEADER:
                        data = zstandard.ZstdDecompressor().stream_reader(data).read()
                    yield BagRecord(
                        self._global_connections[file, connection.id], time_ns, data, publish_time_ns, number
                    )
                if remaining_count > 0:
                    raise InputError(f"it lacks {remaining_count} of the messages that its index lists")

    def iter_auxiliary_records(self) -> Iterator[Attachment | Metadata]:
        """Yield the MCAP attachments and metadata records, without rosbag2's embedded copy of metadata.yaml."""
        for file, storage_file in self._storage_files.items():
            if isinstance(storage_file, McapFile):
                yield from storage_file.metadata_records
                if storage_file.has_attachments:
                    with self._open_plain_file(file) as plain_file:
                        yield from storage_file.iter_attachments(plain_file)

    def deserialize_message(self, data: bytes) -> Any:
        """Deserialize a PointCloud2 record of this bag. Raises InputError for malformed `data`."""
        return deserialize_cloud(data, self.ros1)

    def decode_record(self, record: BagRecord | tuple[Connection, int, bytes]) -> CloudMessage:
        """Decode a record of a cloud topic. Raises InputError if it is malformed."""
        return decode_cloud_message(record[2], record[0].msgtype, self.ros1)

    def _report_truncation(self) -> None:
        for file, storage_file in self._storage_files.items():
            if storage_file.is_truncated:
                if not self.count_messages():
                    raise InputError(f"cannot read the bag {file}: it ends before its first complete message")
                self._topic_infos = []  # the warning replaces the message count check
                message_count = sum(connection.msgcount for connection in storage_file.connections)
                logger.warning("%s is truncated: it holds %d complete messages", file, message_count)

    @contextmanager
    def _open_plain_file(self, file: Path, keep: bool = False) -> Iterator[Path]:
        """Yield the path of `file` without file compression. A decompressed copy outlives the block only if `keep`."""
        with _translate_read_errors(file), ExitStack() as stack:
            plain_file = self._plain_files.get(file, file)
            if _is_compressed_file(plain_file):
                plain_file = stack.enter_context(create_temporary_directory(Path(gettempdir()))) / file.stem
                with file.open("rb") as compressed, plain_file.open("wb") as decompressed:
                    zstandard.ZstdDecompressor().copy_stream(compressed, decompressed)
            yield plain_file
            if keep:
                self._plain_files[file] = plain_file
                self._exit_stack.push(stack.pop_all())


def _is_compressed_file(file: Path) -> bool:
    return file.suffix.lower() == ".zstd"


@contextmanager
def _translate_read_errors(file: Path) -> Iterator[None]:
    """Convert any exception of the database, decompressor or parser for a corrupt `file` to InputError."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: a seek to a wrong offset
            raise
        is_readable = isinstance(error, InputError | sqlite3.Error | rosbag1.ReaderError)
        cause = str(error).rstrip(".") if is_readable else "it is damaged"
        raise InputError(
            f"cannot read the bag {file}: {cause}. If it is truncated, repair it with: {_format_repair_command(file)}"
        ) from error


def _format_repair_command(file: Path) -> str:
    name = shlex.quote(str(file))
    storage_format = find_storage_format(file)
    decompress_command = ""
    if _is_compressed_file(file):
        decompress_command = f"zstd -d {name} -c > decompressed.{storage_format}; "
        name = f"decompressed.{storage_format}"
    if storage_format == "bag":
        return f"rosbag reindex {name}"
    if storage_format == "db3":
        return f"{decompress_command}sqlite3 {name} .recover | sqlite3 repaired.db3"
    return f"{decompress_command}mcap recover {name} -o repaired.mcap"
