"""The copy loop of the commands that write a bag from a bag."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tqdm import tqdm

from lidar_seg_ros.common.arrays import PointCloud
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.prefetch import map_with_prefetch
from lidar_seg_ros.io.bag_reader import BagReader
from lidar_seg_ros.io.bag_storage import BagRecord, Compression
from lidar_seg_ros.io.bag_writer import create_bag
from lidar_seg_ros.io.ros_types import COMPRESSED_CLOUD_TYPE, CloudMessage, is_cloud_type
from lidar_seg_ros.io.scan_source import BagScanDecoder, SourceOptions, StampedCloud

logger = logging.getLogger(__name__)

CloudBuilder: TypeAlias = Callable[[], list[PointCloud]]


class CloudTransform(ABC):
    """The operation that `rewrite_bag` applies to each selected cloud."""

    progress_label: str
    skip_warning: str  # precedes the topic in the warning for a cloud that raises InputError
    keeps_skipped_clouds: bool  # whether such a cloud is copied although its topic is replaced
    is_output_dense = False  # True if the result never has invalid points; otherwise the input's is_dense is copied

    @abstractmethod
    def list_output_topics(self, topic: str) -> list[str]:
        """Return the topics of the results for `topic`. If they include `topic`, that result replaces the input."""

    def start_topic(self, topic: str) -> dict[str, str]:
        """Prepare for `topic`, and return the `custom_data` entries that describe its results.

        It runs in the calling thread, where SIGINT can interrupt compilation.
        """
        return {}

    @abstractmethod
    def transform_scan(self, topic: str, scan: StampedCloud) -> CloudBuilder:
        """Process the next scan in the worker thread. The writing thread calls the result for one cloud per topic."""

    @abstractmethod
    def check_result(self, source: Path, written_count: int, input_count: int) -> None:
        """Raise InputError to discard the output bag. Called after the last message."""


class _Job(NamedTuple):
    record: BagRecord
    decoded: tuple[StampedCloud, CloudMessage] | InputError | None  # None for a record that is only copied


def rewrite_bag(
    source: Path,
    output: Path,
    topics: list[str],
    transform: CloudTransform,
    options: SourceOptions,
    compression: str,
) -> int:
    """Copy the bag `source` to `output`, apply `transform` to the clouds of `topics`, and return the result count.

    An empty `topics` selects the only cloud topic. A cloud that raises InputError is logged and has no result.
    `compression` is "keep", "none", or an algorithm. One thread reads and writes while another transforms.
    """
    with BagReader(source) as reader:
        output_topics = {topic: transform.list_output_topics(topic) for topic in reader.resolve_cloud_topics(topics)}
        added_topics = {name for topic, names in output_topics.items() for name in names if name != topic}
        if existing_topics := added_topics & {connection.topic for connection in reader.connections}:
            raise InputError(f"{source} already has {min(existing_topics)}: use the original bag as the input")
        replaced_topics = {topic for topic, names in output_topics.items() if topic in names}
        decoders = {topic: BagScanDecoder(reader, topic, options) for topic in output_topics}

        def run_job(job: _Job) -> tuple[CloudMessage, CloudBuilder]:
            if isinstance(job.decoded, InputError):
                raise job.decoded
            assert job.decoded is not None
            scan, message = job.decoded
            return message, transform.transform_scan(job.record.connection.topic, scan)

        input_count = sum(map(reader.count_messages, output_topics))
        written_count = 0
        with create_bag(output, reader.storage, _select_compression(reader, output_topics, compression)) as writer:
            writer.add_custom_data(reader.custom_data)
            for topic in output_topics:
                writer.add_custom_data(transform.start_topic(topic))
            for connection in reader.connections:  # including those without messages
                if not (connection.topic in replaced_topics and is_cloud_type(connection.msgtype)):
                    writer.copy_connection(connection)
            for auxiliary_record in reader.iter_auxiliary_records():
                writer.copy_auxiliary_record(auxiliary_record)
            jobs = map_with_prefetch(run_job, _iter_jobs(reader, decoders), 1, lambda job: job.decoded is not None)
            with closing(jobs), tqdm(total=input_count, desc=transform.progress_label, unit="scan") as progress_bar:
                for (record, _), future in jobs:
                    topic = record.connection.topic
                    if future is None or topic not in replaced_topics:
                        writer.copy_record(record)
                    if future is None:
                        continue
                    progress_bar.update()
                    try:
                        message, build_clouds = future.result()
                        clouds = build_clouds()
                    except InputError as error:
                        logger.warning(
                            "%s %s at %.3f s: %s", transform.skip_warning, topic, record.time_ns / 1e9, error
                        )
                        if topic in replaced_topics and transform.keeps_skipped_clouds:
                            writer.copy_record(record)
                        continue
                    is_dense = transform.is_output_dense or message.is_dense
                    for output_topic, cloud in zip(output_topics[topic], clouds, strict=True):
                        writer.write_cloud(output_topic, record.time_ns, message.header, cloud, is_dense, record)
                    written_count += 1
            transform.check_result(source, written_count, input_count)
    return written_count


def _select_compression(reader: BagReader, topics: Container[str], name: str) -> Compression | None:
    if name != "keep":
        return None if name == "none" else Compression(name)
    # The results for compressed clouds are plain ones. MCAP compresses them without changing how the bag is read.
    has_compressed_clouds = any(c.topic in topics and c.msgtype == COMPRESSED_CLOUD_TYPE for c in reader.connections)
    default = Compression("zstd") if has_compressed_clouds and reader.storage == "mcap" else None
    return reader.find_compression() or default


def _iter_jobs(reader: BagReader, decoders: dict[str, BagScanDecoder]) -> Iterator[_Job]:
    for record in reader.iter_records():
        topic = record.connection.topic
        if topic not in decoders or not is_cloud_type(record.connection.msgtype):
            yield _Job(record, None)
            continue
        try:
            job = _Job(record, decoders[topic].decode_scan(record, f"{topic} at {record.time_ns / 1e9:.3f} s"))
        except InputError as error:
            job = _Job(record, error)
        yield job
