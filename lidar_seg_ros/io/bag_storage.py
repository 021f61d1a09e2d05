"""The storage files of a bag: their common interface, and the SQLite and ROS 1 formats.

A file is open only while it is being read, so a bag may have more files than the process has file descriptors.
"""

import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import closing
from copy import copy
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Literal, NamedTuple

from rosbags import rosbag1
from rosbags.interfaces import Connection, ConnectionExtRosbag2, MessageDefinition, MessageDefinitionFormat, Qos
from rosbags.rosbag2.metadata import parse_qos

from lidar_seg_ros.common.errors import InputError

_DEFINITION_FORMATS = {
    "ros1msg": MessageDefinitionFormat.MSG,
    "ros2msg": MessageDefinitionFormat.MSG,
    "ros2idl": MessageDefinitionFormat.IDL,
    "omgidl": MessageDefinitionFormat.IDL,
}
_ROS1_HEADER_SIZE = 8192  # bytes; includes the padded bag header and the first chunk's header


class BagRecord(NamedTuple):
    connection: Connection
    time_ns: int  # the recording time
    data: bytes  # the serialized message
    publish_time_ns: int | None = None  # only MCAP stores it and the sequence number
    sequence_number: int = 0


class Compression(NamedTuple):
    algorithm: str  # "zstd", "lz4" or "bz2"
    unit: Literal["chunk", "message", "file"] = "chunk"


class StorageFile(ABC):
    """The index of one file, which the constructor reads. `path` may differ between calls for a temporary copy."""

    connections: list[Connection]
    compression: Compression | None = None
    embedded_metadata = ""  # rosbag2's copy of the content of metadata.yaml
    is_truncated = False

    @abstractmethod
    def __init__(self, path: Path) -> None: ...

    @abstractmethod
    def iter_records(self, path: Path, connections: Collection[Connection]) -> Iterator[BagRecord]:
        """Yield the records of `connections`, a non-empty subset of `self.connections`, by recording time."""


class SqliteFile(StorageFile):
    """Reads every version of rosbag2's schema. rosbags rejects the definition encoding "unknown", which ROS writes."""

    def __init__(self, path: Path) -> None:
        # An immutable database ignores the write-ahead log that a killed recorder leaves.
        if (wal_file := path.with_name(f"{path.name}-wal")).is_file() and wal_file.stat().st_size:
            raise InputError(f"some of its messages are still in the write-ahead log {wal_file.name}")
        with closing(_open_database(path)) as database:
            database.row_factory = sqlite3.Row
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if not {"topics", "messages"} <= tables:
                raise InputError("it lacks the tables `topics` and `messages`")
            message_counts = dict(database.execute("SELECT topic_id, count(*) FROM messages GROUP BY topic_id"))
            definitions = {}
            if "message_definitions" in tables:
                for row in database.execute("SELECT * FROM message_definitions"):
                    definitions[row["topic_type"]] = build_definition(
                        row["encoding"], row["encoded_message_definition"]
                    )
            topics = list(map(dict, database.execute("SELECT * FROM topics ORDER BY id")))
            if "metadata" in tables:
                for (text,) in database.execute("SELECT metadata FROM metadata ORDER BY id DESC LIMIT 1"):
                    self.embedded_metadata = text
        self.connections = [
            Connection(
                topic["id"],
                topic["name"],
                topic["type"],
                definitions.get(topic["type"], build_definition("", "")),
                topic.get("type_description_hash", ""),
                message_counts.get(topic["id"], 0),
                build_ros2_extension(topic["serialization_format"], topic.get("offered_qos_profiles", "")),
                None,
            )
            for topic in topics
        ]

    def iter_records(self, path: Path, connections: Collection[Connection]) -> Iterator[BagRecord]:
        id_to_connection = {int(connection.id): connection for connection in connections}
        with closing(_open_database(path)) as database:
            for topic_id, time_ns, data in database.execute(
                "SELECT topic_id, timestamp, data FROM messages "
                f"WHERE topic_id IN ({','.join(map(str, id_to_connection))}) ORDER BY timestamp, id"
            ):
                yield BagRecord(id_to_connection[topic_id], time_ns, data)


class Ros1File(StorageFile):
    def __init__(self, path: Path) -> None:
        # Parsing the index takes seconds for a large bag, so it is kept, and only the file is closed.
        self._reader = rosbag1.Reader(path)
        self._reader.open()
        assert self._reader.bio is not None
        self._reader.bio.close()
        self.connections = self._reader.connections
        with path.open("rb") as file:  # rosbags does not expose the compression
            if match := re.search(rb"\0compression=(lz4|bz2)", file.read(_ROS1_HEADER_SIZE)):
                self.compression = Compression(match[1].decode())

    def iter_records(self, path: Path, connections: Collection[Connection]) -> Iterator[BagRecord]:
        reader = copy(self._reader)  # each iterator has its own file position and cached chunk
        reader.current_chunk = (-1, BytesIO())
        with path.open("rb") as reader.bio:
            for connection, time_ns, data in reader.messages(connections):
                yield BagRecord(connection, time_ns, data)


def build_definition(encoding: str, text: str) -> MessageDefinition:
    """Return a message definition, which is empty unless `encoding` is one of ROS."""
    definition_format = _DEFINITION_FORMATS.get(encoding, MessageDefinitionFormat.NONE)
    return MessageDefinition(definition_format, text if encoding in _DEFINITION_FORMATS else "")


def build_ros2_extension(serialization_format: str, qos_text: str) -> ConnectionExtRosbag2:
    return ConnectionExtRosbag2(serialization_format or "cdr", _parse_qos(qos_text))  # some tools leave it empty


@lru_cache(maxsize=256)  # each file of a split bag repeats the same text
def _parse_qos(text: str) -> list[Qos]:
    return parse_qos(text)


def _open_database(path: Path) -> sqlite3.Connection:
    # The garbage collector may close an abandoned iterator in any thread.
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True, check_same_thread=False)
