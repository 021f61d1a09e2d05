"""Bags and scan files as one interface: a sequence of stamped clouds."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, PointCloud
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.io.bag_metadata import RecordedClass as RecordedClass
from lidar_seg_ros.io.bag_metadata import parse_model_classes
from lidar_seg_ros.io.bag_reader import BagReader, is_bag
from lidar_seg_ros.io.bag_storage import BagRecord
from lidar_seg_ros.io.bag_transforms import BagTransforms
from lidar_seg_ros.io.bin_file import parse_bin_fields
from lidar_seg_ros.io.ros_types import CloudMessage
from lidar_seg_ros.io.scan_files import read_scan_file, resolve_scan_files
from lidar_seg_ros.io.scan_header import ScanHeader
from lidar_seg_ros.io.transforms import get_stamp_ns

logger = logging.getLogger(__name__)

# Scan files store neither a time nor a frame.
_FILE_PERIOD_NS = 10**8
_FILE_FRAME = "lidar"


class StampedCloud(NamedTuple):
    name: str  # identifies the scan in messages
    time_ns: int
    frame: str
    cloud: PointCloud
    pose: FloatArray | None = None  # (4, 4), from `frame` to a fixed frame
    up: FloatArray | None = None  # (3,), the direction against gravity in `frame`
    origin: FloatArray | None = None  # (3,), the sensor's position in `frame`
    stamp_ns: int | None = None  # a message's header stamp, unless it is zero; `time_ns` is its recording time
    file_header: ScanHeader | None = None  # of a scan file


@dataclass(frozen=True)
class SourceOptions:
    """How a source reads its scans. `up` and `origin` take precedence over TF and over a PCD's VIEWPOINT."""

    base_frame: str | None = None  # the TF frame that gives `up` and `origin`
    fixed_frame: str | None = None  # the TF frame that gives `pose`
    odometry_topic: str | None = None  # the nav_msgs/Odometry topic that gives `pose`
    bin_fields: str | None = None  # the columns of a .bin file, separated by commas
    up: tuple[float, ...] | None = None
    origin: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.up is not None and not any(self.up):
            raise InputError(f"--up must be a direction, got {','.join(f'{value:g}' for value in self.up)}")
        if self.bin_fields is not None:
            parse_bin_fields(self.bin_fields)

    def apply_mounting(self, scan: StampedCloud) -> StampedCloud:
        """Return `scan` with the given `up` and `origin`."""
        return scan._replace(
            up=scan.up if self.up is None else np.array(self.up, np.float64),
            origin=scan.origin if self.origin is None else np.array(self.origin, np.float64),
        )

    def reject_bag_options(self, description: str) -> None:
        """Raise InputError if an option is set that only a bag supports. `description` is that of the input."""
        for name in ("base_frame", "fixed_frame", "odometry_topic"):
            if getattr(self, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} is only for a bag, and {description}")


class ScanSource(ABC):
    """The scans of one bag topic, one scan file or one directory of scan files."""

    path: Path
    topic: str | None  # None for scan files
    description: str  # of `path`, such as "a ROS 2 bag" or "3 scan files"

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Iterable[int], skip_malformed: bool = False) -> Iterator[StampedCloud]:
        """Yield the scans at `indices`, which must be strictly ascending and less than `len(self)`.

        A malformed scan raises InputError or, with `skip_malformed`, is passed to `handle_invalid_scan`.
        """

    @abstractmethod
    def handle_invalid_scan(self, error: InputError) -> None:
        """Log `error` for a bag, whose messages the user cannot remove. Raise it for a scan file."""

    def enumerate_scans(self) -> Iterator[tuple[int, StampedCloud]]:
        """Yield every scan with its index. A bag's malformed scans are logged and skipped."""
        return enumerate(self.read(range(len(self))))

    def count_messages_by_topic(self) -> dict[tuple[str, str], int]:
        """Return the message count of every (topic, message type) in `path`. Empty for scan files."""
        return {}

    def find_model_classes(self) -> list[RecordedClass] | None:
        """Return the classes that the `label` field indexes, if the source records them."""
        return None

    @cached_property
    def first_scan(self) -> StampedCloud:
        (scan,) = self.read([0])
        return scan

    def _validate_indices(self, indices: Iterable[int]) -> Iterator[int]:
        min_index = 0
        for index in indices:
            if not min_index <= index < len(self):
                raise IndexError(f"indices must ascend: expected {min_index} <= index < {len(self)}, got {index}")
            min_index = index + 1
            yield index


class BagScanDecoder:
    """Converts the records of one cloud topic, which must be passed in recording order, to stamped clouds.

    The constructor raises InputError if `options` name a frame or a topic that the bag lacks.
    """

    def __init__(self, reader: BagReader, topic: str, options: SourceOptions) -> None:
        if options.bin_fields is not None:
            raise InputError(f"--bin-fields is only for .bin files, and {reader.path} is a bag")
        self._reader = reader
        self._options = options
        self._transforms = None
        if options.base_frame or options.fixed_frame or options.odometry_topic:
            self._transforms = BagTransforms(
                reader, topic, options.base_frame, options.fixed_frame, options.odometry_topic
            )
            self._transforms.check_frames(self._read_first_frame(topic))

    def decode_scan(self, record: BagRecord, name: str) -> tuple[StampedCloud, CloudMessage]:
        """Raises InputError if `record` is malformed."""
        message = self._reader.decode_record(record)
        stamp_ns = get_stamp_ns(message.header) or None
        scan = StampedCloud(name, record.time_ns, message.header.frame_id, message.cloud, stamp_ns=stamp_ns)
        if self._transforms is not None:
            up, origin, pose = self._transforms.find_scan_transforms(
                scan.frame, stamp_ns or record.time_ns, record.time_ns
            )
            scan = scan._replace(up=up, origin=origin, pose=pose)
        return self._options.apply_mounting(scan), message

    def _read_first_frame(self, topic: str) -> str:
        for record in self._reader.iter_records([topic]):
            with suppress(InputError):
                return str(self._reader.decode_record(record).header.frame_id)
        return ""


class BagScanSource(ScanSource):
    """One cloud topic of a bag.

    Args:
        bag: the bag's path, or an open reader. The bag is opened only once, since that may decompress or index it.
        topic: None selects the only cloud topic.
        labeled: whether `topic=None` prefers `<topic>/labeled` to `<topic>`.
        options: the sources of each scan's `up`, `origin` and `pose`.
    """

    topic: str

    def __init__(
        self, bag: Path | BagReader, topic: str | None, labeled: bool = False, options: SourceOptions = SourceOptions()
    ) -> None:
        self.reader = bag if isinstance(bag, BagReader) else BagReader(bag)
        self.path = self.reader.path
        self.topic = self.reader.resolve_cloud_topic(topic, labeled)
        self.description = f"a ROS {1 if self.reader.ros1 else 2} bag"
        self._scan_count = self.reader.count_messages(self.topic)
        self._options = options

    def __len__(self) -> int:
        return self._scan_count

    def read(self, indices: Iterable[int], skip_malformed: bool = False) -> Iterator[StampedCloud]:
        return (scan for _, scan in self._read_with_indices(indices, skip_malformed))

    def enumerate_scans(self) -> Iterator[tuple[int, StampedCloud]]:
        return self._read_with_indices(range(len(self)), skip_malformed=True)

    def _read_with_indices(self, indices: Iterable[int], skip_malformed: bool) -> Iterator[tuple[int, StampedCloud]]:
        decoder = BagScanDecoder(self.reader, self.topic, self._options)
        records = enumerate(self.reader.iter_records([self.topic]))
        for index in self._validate_indices(indices):
            # The reader raises InputError instead of ending before `_scan_count` records.
            record = next(record for record_index, record in records if record_index == index)
            name = f"{self.path}, {self.topic}, scan {index}"
            try:
                with prefix_errors(name):
                    scan, _ = decoder.decode_scan(record, name)
            except InputError as error:
                if not skip_malformed:
                    raise
                self.handle_invalid_scan(error)
            else:
                yield index, scan
            if index == len(self) - 1:
                next(records, None)  # the reader verifies the rest of the bag when it is exhausted

    def handle_invalid_scan(self, error: InputError) -> None:
        logger.warning("skipped %s", error)

    def count_messages_by_topic(self) -> dict[tuple[str, str], int]:
        message_counts: Counter[tuple[str, str]] = Counter()
        for connection in self.reader.connections:
            message_counts[connection.topic, connection.msgtype] += connection.msgcount
        return message_counts

    def find_model_classes(self) -> list[RecordedClass] | None:
        with prefix_errors(self.path):
            return parse_model_classes(self.topic, self.reader.custom_data)


class FileScanSource(ScanSource):
    """A scan file, or a directory's scan files in name order, with nominal 10 Hz stamps and the frame "lidar"."""

    def __init__(self, path: Path, options: SourceOptions = SourceOptions()) -> None:
        self.files = resolve_scan_files(path)
        self._options = options
        self.path = path
        self.topic = None
        self.description = f"{len(self)} scan file{'s' * (len(self) != 1)}"
        options.reject_bag_options(f"{path} is {self.description}")
        if options.bin_fields is not None and not any(file.suffix.lower() == ".bin" for file in self.files):
            raise InputError(f"--bin-fields is only for .bin files, and {path} has none")

    def __len__(self) -> int:
        return len(self.files)

    def read(self, indices: Iterable[int], skip_malformed: bool = False) -> Iterator[StampedCloud]:
        for index in self._validate_indices(indices):
            file = self.files[index]
            cloud, header = read_scan_file(file, self._options.bin_fields)
            with prefix_errors(file):
                origin = header.find_sensor_origin(cloud)
            scan = StampedCloud(str(file), index * _FILE_PERIOD_NS, _FILE_FRAME, cloud, origin=origin)
            yield self._options.apply_mounting(scan._replace(file_header=header))

    def handle_invalid_scan(self, error: InputError) -> None:
        raise error


def open_scan_source(
    path: Path, topic: str | None = None, labeled: bool = False, options: SourceOptions = SourceOptions()
) -> ScanSource:
    """Open a bag topic, a scan file or a directory of scan files. See BagScanSource for `topic` and `labeled`.

    Raises InputError if `path` holds no scans, or if `topic` does not select exactly one cloud topic.
    """
    if is_bag(path):
        return BagScanSource(path, topic, labeled, options)
    source = FileScanSource(path, options)
    if topic is not None:
        raise InputError(f"--topic is only for a bag, and {path} is {source.description}")
    return source


def open_all_scan_sources(path: Path, options: SourceOptions = SourceOptions()) -> list[ScanSource]:
    """Open every cloud topic of a bag, or the scan files at `path`. Labeled topics count only if there is no other."""
    if not is_bag(path):
        return [FileScanSource(path, options)]
    reader = BagReader(path)
    return [BagScanSource(reader, topic, options=options) for topic in reader.list_cloud_topics(labeled=False)]
