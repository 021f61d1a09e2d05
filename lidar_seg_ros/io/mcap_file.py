"""Reader for MCAP files. Unlike rosbags', it needs no index, and accepts ROS 1 messages and truncated files."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from io import BufferedReader, FileIO
from itertools import count
from pathlib import Path
from typing import NamedTuple

from mcap.reader import SeekingReader
from mcap.records import Attachment, Channel, Chunk, McapRecord, Message, Metadata, Schema
from mcap.stream_reader import StreamReader, breakup_chunk
from rosbags.interfaces import Connection, ConnectionExtRosbag1, ConnectionExtRosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.msg import normalize_msgtype

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.bag_storage import BagRecord, Compression, StorageFile, build_definition, build_ros2_extension

ROSBAG2_RECORD_NAME = "rosbag2"  # the metadata record in which rosbag2 embeds metadata.yaml,
ROSBAG2_RECORD_KEY = "serialized_metadata"  # and its key
_MAGIC = b"\x89MCAP0\r\n"


class McapChannel(NamedTuple):
    """The `owner` of a Connection that was read from an MCAP file."""

    channel: Channel
    schema: Schema | None


class _Block(NamedTuple):
    """A chunk, or a message outside any chunk."""

    start_time_ns: int
    offset: int
    channel_ids: Collection[int]  # empty if unknown


class _ExactReader(BufferedReader):
    """Raises EOFError on a short read, so that a truncated last message is not parsed as a complete one."""

    def read(self, size: int | None = -1, /) -> bytes:
        if len(data := super().read(size)) < (size or 0):
            raise EOFError
        return data


class McapFile(StorageFile):
    def __init__(self, path: Path) -> None:
        self._schemas: dict[int, Schema] = {}
        self._channels: dict[int, Channel] = {}
        self._message_counts: Counter[int] = Counter()
        self._blocks: list[_Block] = []
        self._attachment_offsets: list[int] = []
        self.metadata_records: list[Metadata] = []
        with _ExactReader(FileIO(path)) as file:
            if not file.peek().startswith(_MAGIC):
                raise InputError("it does not start with the MCAP signature")
            if not self._read_summary(file):
                self._scan_records(file)
        self._blocks.sort()
        self.connections = [
            _build_connection(channel, self._schemas.get(channel.schema_id), self._message_counts[channel.id])
            for channel in self._channels.values()
        ]
        if len({type(connection.ext) for connection in self.connections}) > 1:
            raise InputError("it mixes ROS 1 messages with messages of another encoding")
        for record in self.metadata_records:
            if record.name == ROSBAG2_RECORD_NAME:
                self.embedded_metadata = record.metadata.pop(ROSBAG2_RECORD_KEY, self.embedded_metadata)

    @property
    def has_attachments(self) -> bool:
        return bool(self._attachment_offsets)

    def iter_records(self, path: Path, connections: Collection[Connection]) -> Iterator[BagRecord]:
        id_to_connection = {connection.id: connection for connection in connections}
        pending: list[tuple[int, int, BagRecord]] = []  # a heap, since blocks may overlap in time
        serial_numbers = count()
        with _ExactReader(FileIO(path)) as file:
            for block in self._blocks:
                if block.channel_ids and id_to_connection.keys().isdisjoint(block.channel_ids):
                    continue
                while pending and pending[0][0] <= block.start_time_ns:
                    yield heapq.heappop(pending)[2]
                for message in _unpack_record(_read_record(file, block.offset)):
                    if isinstance(message, Message) and (connection := id_to_connection.get(message.channel_id)):
                        time_ns = message.log_time
                        record = BagRecord(connection, time_ns, message.data, message.publish_time, message.sequence)
                        heapq.heappush(pending, (time_ns, next(serial_numbers), record))
        yield from (record for _, _, record in sorted(pending))

    def iter_attachments(self, path: Path) -> Iterator[Attachment]:
        with _ExactReader(FileIO(path)) as file:
            for offset in self._attachment_offsets:
                if not isinstance(attachment := _read_record(file, offset), Attachment):
                    raise InputError(f"its index lists an attachment at byte {offset}, where there is none")
                yield attachment

    def _read_summary(self, file: _ExactReader) -> bool:
        """Read the summary section, and return whether it describes the whole file. Each of its parts is optional."""
        summary = None
        with suppress(Exception):  # a truncated file has no footer; `_scan_records` reports any other damage
            summary = SeekingReader(file).get_summary()
        if summary is None or (statistics := summary.statistics) is None:
            return False
        if not (
            0 < len(summary.chunk_indexes) == statistics.chunk_count
            and len(summary.channels) >= statistics.channel_count
            and len(summary.attachment_indexes) == statistics.attachment_count
            and len(summary.metadata_indexes) == statistics.metadata_count
            and sum(statistics.channel_message_counts.get(key, 0) for key in summary.channels)
            == statistics.message_count
            and all(channel.schema_id in (0, *summary.schemas) for channel in summary.channels.values())
        ):
            return False
        self._schemas = summary.schemas
        self._channels = summary.channels
        self._message_counts.update(statistics.channel_message_counts)
        self._attachment_offsets = [index.offset for index in summary.attachment_indexes]
        records = (_read_record(file, index.offset) for index in summary.metadata_indexes)
        self.metadata_records = [record for record in records if isinstance(record, Metadata)]
        for index in summary.chunk_indexes:
            self._blocks.append(
                _Block(index.message_start_time, index.chunk_start_offset, tuple(index.message_index_offsets))
            )
            if index.compression:
                self.compression = Compression(index.compression)
        return True

    def _scan_records(self, file: _ExactReader) -> None:
        """Build the index by reading the whole file."""
        offset = file.seek(0)
        try:
            for outer_record in StreamReader(file, emit_chunks=True, validate_crcs=True).records:
                messages = []
                for record in _unpack_record(outer_record):
                    if isinstance(record, Message):
                        messages.append(record)
                    elif isinstance(record, Schema):
                        self._schemas[record.id] = record
                    elif isinstance(record, Channel):
                        self._channels[record.id] = record
                    elif isinstance(record, Metadata):
                        self.metadata_records.append(record)
                    elif isinstance(record, Attachment):
                        self._attachment_offsets.append(offset)
                if channel_ids := [message.channel_id for message in messages]:
                    self._message_counts.update(channel_ids)
                    start_time_ns = min(message.log_time for message in messages)
                    self._blocks.append(_Block(start_time_ns, offset, tuple(set(channel_ids))))
                if isinstance(outer_record, Chunk) and outer_record.compression:
                    self.compression = Compression(outer_record.compression)
                offset = file.tell()
        except EOFError:
            self.is_truncated = True


def _read_record(file: _ExactReader, offset: int) -> McapRecord:
    file.seek(offset)
    return next(StreamReader(file, skip_magic=True, emit_chunks=True).records)


def _unpack_record(record: McapRecord) -> list[McapRecord]:
    return breakup_chunk(record, validate_crc=True) if isinstance(record, Chunk) else [record]


def _build_connection(channel: Channel, schema: Schema | None, message_count: int) -> Connection:
    message_type = schema.name if schema else "__schemaless__"  # as rosbags names it
    definition = build_definition(*((schema.encoding, schema.data.decode(errors="replace")) if schema else ("", "")))
    digest = channel.metadata.get("topic_type_hash", "")
    extension: ConnectionExtRosbag1 | ConnectionExtRosbag2
    if channel.message_encoding == "ros1":
        message_type = normalize_msgtype(message_type)
        typestore = get_typestore(Stores.EMPTY)
        typestore.register(get_types_from_msg(definition.data, message_type))
        _, digest = typestore.generate_msgdef(message_type)
        extension = ConnectionExtRosbag1(
            channel.metadata.get("callerid"), int(channel.metadata.get("latching") in ("1", "true"))
        )
    else:
        extension = build_ros2_extension(channel.message_encoding, channel.metadata.get("offered_qos_profiles", ""))
    owner = McapChannel(channel, schema)
    return Connection(channel.id, channel.topic, message_type, definition, digest, message_count, extension, owner)
