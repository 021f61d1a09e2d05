"""A storage plugin for rosbags' writer that keeps what its own MCAP plugin drops."""

from contextlib import suppress
from pathlib import Path

import zstandard
from mcap.records import Attachment, Metadata
from mcap.writer import CompressionType, Writer
from rosbags.interfaces import Connection, ConnectionExtRosbag2, MessageDefinitionFormat

from lidar_seg_ros.io.mcap_file import ROSBAG2_RECORD_KEY, ROSBAG2_RECORD_NAME, McapChannel


class McapStorage:
    """Implements rosbags' StorageWriter protocol, for the rosbag2 directory `directory`.

    The protocol has no arguments for MCAP's details, so the caller sets them as attributes before each call.
    """

    def __init__(self, directory: Path, _: object, algorithm: str | None) -> None:
        self.path = directory / f"{directory.name}.mcap"
        self.source_channel: McapChannel | None = None  # whose schema and metadata `add_connection` copies
        self.publish_time_ns: int | None = None  # for `write`; None: the recording time
        self.sequence_number = 0  # for `write`
        self._file = self.path.open("xb")
        self._writer = Writer(self._file, compression=CompressionType[(algorithm or "none").upper()], enable_crcs=False)
        # mcap has no parameter for the level. Level 1 takes half the time of its default, for 3% more bytes.
        vars(self._writer)["_Writer__zstd_compressor"] = zstandard.ZstdCompressor(level=1)
        self._writer.start("ros2")
        self._schema_ids: dict[tuple[str, str, bytes], int] = {}
        self._channel_ids: dict[int, int] = {}  # by connection id
        self._rosbag2_entries: dict[str, str] = {}

    def add_msgtype(self, connection: Connection) -> None:
        """Do nothing: `add_connection` adds the schema."""

    def add_connection(self, connection: Connection, offered_qos_profiles: str) -> None:
        assert isinstance(connection.ext, ConnectionExtRosbag2)
        encoding = "ros2idl" if connection.msgdef.format is MessageDefinitionFormat.IDL else "ros2msg"
        schema = (connection.msgtype, encoding, connection.msgdef.data.encode())
        metadata = {}
        if self.source_channel is not None:
            channel, source_schema = self.source_channel
            metadata = channel.metadata
            if source_schema is None:
                self._schema_ids[schema] = 0
            elif source_schema.data and connection.ext.serialization_format != "cdr":
                schema = (source_schema.name, source_schema.encoding, source_schema.data)
        if schema not in self._schema_ids:
            self._schema_ids[schema] = self._writer.register_schema(*schema)
        self._channel_ids[connection.id] = self._writer.register_channel(
            connection.topic,
            connection.ext.serialization_format,
            self._schema_ids[schema],
            metadata | {"offered_qos_profiles": offered_qos_profiles},
        )

    def write(self, connection: Connection, timestamp: int, data: bytes) -> None:
        publish_time_ns = timestamp if self.publish_time_ns is None else self.publish_time_ns
        self._writer.add_message(
            self._channel_ids[connection.id], timestamp, data, publish_time_ns, self.sequence_number
        )

    def write_auxiliary_record(self, record: Attachment | Metadata) -> None:
        if isinstance(record, Attachment):
            self._writer.add_attachment(
                record.create_time, record.log_time, record.name, record.media_type, record.data
            )
        elif record.name == ROSBAG2_RECORD_NAME:
            self._rosbag2_entries |= record.metadata
        else:
            self._writer.add_metadata(record.name, record.metadata)

    def close(self, _: int, metadata: str) -> None:
        with self._file:
            self._writer.add_metadata(ROSBAG2_RECORD_NAME, self._rosbag2_entries | {ROSBAG2_RECORD_KEY: metadata})
            self._writer.finish()  # type: ignore[no-untyped-call]

    def abort(self) -> None:
        with suppress(OSError):
            self._file.close()
