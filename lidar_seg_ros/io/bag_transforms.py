"""The TF and odometry messages of a bag, read in step with its clouds."""

import logging
from collections.abc import Iterable
from itertools import islice

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.bag_reader import BagReader
from lidar_seg_ros.io.bag_storage import BagRecord
from lidar_seg_ros.io.ros_types import deserialize_message
from lidar_seg_ros.io.transforms import LEGACY_TF_TYPE, ODOMETRY_TYPE, TF_TYPE, ScanTransforms, TransformBuffer

logger = logging.getLogger(__name__)

_READ_AHEAD_NS = 10**9  # a pose that is computed from a scan is recorded after it


class BagTransforms:
    """Looks up the clouds of `cloud_topic`, in recording order.

    Raises InputError if the bag lacks `odometry_topic`. See `TransformBuffer.find_scan_transforms` for the frames.
    """

    def __init__(
        self,
        reader: BagReader,
        cloud_topic: str,
        base_frame: str | None = None,
        fixed_frame: str | None = None,
        odometry_topic: str | None = None,
    ) -> None:
        self._reader = reader
        self._base_frame = base_frame
        self._fixed_frame = fixed_frame
        self._odometry_topics = [] if odometry_topic is None else [_resolve_odometry_topic(reader, odometry_topic)]
        self._tf_topics = _list_tf_topics(reader, cloud_topic)
        self._buffer = self._read_static_transforms()
        self._records = reader.iter_records(self._tf_topics + self._odometry_topics)
        self._read_time_ns = -1
        self._logged_warnings: set[str] = set()

    def find_scan_transforms(self, frame: str, stamp_ns: int, recording_time_ns: int) -> ScanTransforms:
        """Look up a cloud's header. Logs a warning, once for each frame, if a requested transform is missing."""
        while self._read_time_ns <= recording_time_ns + _READ_AHEAD_NS and (record := next(self._records, None)):
            self._read_time_ns = record.time_ns
            self._add_record(self._buffer, record)
        transforms = self._buffer.find_scan_transforms(frame, stamp_ns, self._base_frame, self._fixed_frame)
        if self._base_frame and transforms.up is None:
            self._warn_once(f"from {frame!r} to {self._base_frame!r}", stamp_ns, "estimating the mounting")
        if transforms.pose is None and (self._fixed_frame or self._odometry_topics):
            target = repr(self._fixed_frame) if self._fixed_frame else f"the frames of {self._odometry_topics[0]}"
            self._warn_once(f"from {frame!r} to {target}", stamp_ns, "using LiDAR odometry")
        return transforms

    def check_frames(self, cloud_frame: str) -> None:
        """Raise InputError unless each requested frame is `cloud_frame` or occurs in the bag's transforms."""
        buffer = self._read_static_transforms()
        records = self._reader.iter_records(self._tf_topics + self._odometry_topics)
        for option, frame in (("--base-frame", self._base_frame), ("--fixed-frame", self._fixed_frame)):
            while frame and frame.lstrip("/") not in (cloud_frame.lstrip("/"), *buffer.list_frames()):
                if not self._add_records(buffer, islice(records, 100)):
                    frames = ", ".join(map(repr, buffer.list_frames())) or "it has no transforms"
                    raise InputError(f"{option} must be a frame of {self._reader.path} ({frames}), got {frame!r}")

    def read_initial_tree(self, message_count: int = 2000) -> TransformBuffer:
        """Return all static transforms, and those of the first `message_count` TF messages."""
        buffer = self._read_static_transforms()
        self._add_records(buffer, islice(self._reader.iter_records(self._tf_topics), message_count))
        return buffer

    def _read_static_transforms(self) -> TransformBuffer:
        """Return each frame's first static transform, which also holds for the clouds recorded before it."""
        static_topics = list(filter(_is_static_topic, self._tf_topics))
        buffer = TransformBuffer()
        # Some recorders repeat the same message throughout the bag.
        records = {record.data: record for record in self._reader.iter_records(static_topics)}
        self._add_records(buffer, reversed(records.values()))
        return buffer

    def _add_records(self, buffer: TransformBuffer, records: Iterable[BagRecord]) -> int:
        """Add `records` to `buffer`, and return their count."""
        record_count = 0
        for record in records:
            self._add_record(buffer, record)
            record_count += 1
        return record_count

    def _add_record(self, buffer: TransformBuffer, record: BagRecord) -> None:
        topic = record.connection.topic
        is_odometry = topic in self._odometry_topics
        try:
            message = deserialize_message(record.data, ODOMETRY_TYPE if is_odometry else TF_TYPE, self._reader.ros1)
        except InputError as error:
            logger.warning("ignored %s at %.3f s: %s", topic, record.time_ns / 1e9, error)
            return
        if is_odometry:
            buffer.add_odometry(message)
        else:
            buffer.add_transforms(message, _is_static_topic(topic))

    def _warn_once(self, description: str, stamp_ns: int, fallback: str) -> None:
        if description not in self._logged_warnings:
            self._logged_warnings.add(description)
            logger.warning(
                "no transform %s at %.3f s: %s wherever it is missing", description, stamp_ns / 1e9, fallback
            )


def list_odometry_topics(reader: BagReader) -> list[str]:
    return _list_topics(reader, ODOMETRY_TYPE)


def _resolve_odometry_topic(reader: BagReader, name: str) -> str:
    topics = list_odometry_topics(reader)
    for topic in topics:
        if topic.lstrip("/") == name.lstrip("/"):
            return topic
    topic_list = ", ".join(topics) or "it has none"
    raise InputError(f"--odometry-topic must be a nav_msgs/Odometry topic of {reader.path} ({topic_list}), got {name}")


def _list_tf_topics(reader: BagReader, cloud_topic: str) -> list[str]:
    """Return the TF topics in the namespaces that contain `cloud_topic` or, if there are none, in any namespace.

    The robots of a fleet often use the same frame names, each on its own TF topics.
    """
    topics = _list_topics(reader, TF_TYPE, LEGACY_TF_TYPE)
    topics = [topic for topic in topics if topic.rpartition("/")[2] in ("tf", "tf_static")]
    cloud_path = "/" + cloud_topic.lstrip("/")
    return [t for t in topics if cloud_path.startswith(f"/{t.lstrip('/')}".rpartition("/")[0] + "/")] or topics


def _list_topics(reader: BagReader, *message_types: str) -> list[str]:
    return sorted({c.topic for c in reader.connections if c.msgtype in message_types and c.msgcount})


def _is_static_topic(topic: str) -> bool:
    return topic.endswith("tf_static")
