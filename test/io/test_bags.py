"""Bag variants that recorders and other tools produce, including corrupt ones."""

import random
import resource
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import yaml
import zstandard
from helpers import get_valid_returns, read_clouds, simulate_scan, write_bag, write_kitti_scan
from mcap.reader import make_reader
from mcap.writer import CompressionType, IndexType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag2
from rosbags.convert.converter import convert, default_message
from rosbags.highlevel import AnyReader
from rosbags.interfaces import Qos, QosDurability, QosHistory, QosLiveliness, QosReliability, QosTime

from lidar_seg_ros import InputError
from lidar_seg_ros.io.bag_reader import BagReader
from lidar_seg_ros.io.bag_storage import Compression
from lidar_seg_ros.io.bag_writer import BagWriter, create_bag
from lidar_seg_ros.io.ros_types import CLOUD_TYPE, get_cached_typestore, make_ros2_header, serialize_cloud
from lidar_seg_ros.io.transforms import TF_TYPE

SMALL_CLOUD = simulate_scan("VLP-16", 200)
CLOUD_DATA = serialize_cloud(make_ros2_header(1, "lidar"), SMALL_CLOUD, False)


def record_bag(path, storage="sqlite3", compression=None, times=(1, 2)):
    writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage.upper()])
    if compression:
        writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        bag_writer = BagWriter(writer)
        for time in times:
            bag_writer.write_cloud("/points", time, make_ros2_header(time, "lidar"), SMALL_CLOUD)
    return path


@pytest.mark.parametrize("form", ["directory", "without metadata", "bare"])
@pytest.mark.parametrize(
    ("storage", "compression"), [("sqlite3", "FILE"), ("sqlite3", "MESSAGE"), ("mcap", "FILE"), ("mcap", "STORAGE")]
)
def test_bag_reader_decompresses_bag(tmp_path, storage, compression, form):
    bag = record_bag(tmp_path / "bag", storage, compression)
    if form != "directory":
        (bag / "metadata.yaml").unlink()
    clouds = read_clouds(next(bag.iterdir()) if form == "bare" else bag, "/points")
    assert [cloud.tobytes() for cloud in clouds] == [SMALL_CLOUD.tobytes()] * 2


@pytest.fixture(params=["sqlite3", "mcap"])
def split_bag(tmp_path, request):
    """A bag without metadata.yaml, whose files 8, 9 and 10 each hold one cloud with that recording time."""
    (bag := tmp_path / "drive").mkdir()
    for index in (8, 9, 10):
        file = next(record_bag(tmp_path / f"drive_{index}", request.param, times=[index]).glob("drive*"))
        file.rename(bag / file.name)
    return bag


def test_segment_reads_split_bag_in_natural_order(run_cli, tmp_path, split_bag):
    run_cli("segment", split_bag, "-o", tmp_path / "out")
    with BagReader(tmp_path / "out") as reader:
        assert [time for _, time, _ in reader.iter_messages("/points/labeled")] == [8, 9, 10]
        assert len(reader.connections) == 2


def test_segment_reports_missing_file_of_split_bag(run_cli, tmp_path, split_bag):
    names = [file.name for file in split_bag.iterdir()]
    metadata = {"rosbag2_bagfile_information": {"relative_file_paths": names}}
    (split_bag / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    (split_bag / names[1]).unlink()
    assert f"lacks {names[1]}" in run_cli("segment", split_bag, "-o", tmp_path / "out", status=1)


def test_bag_reader_rejects_scan_files(tmp_path):
    write_kitti_scan(tmp_path / "0.bin", get_valid_returns(SMALL_CLOUD)[0])
    for path in (tmp_path, tmp_path / "0.bin"):
        with pytest.raises(InputError, match="is not a bag"):
            read_clouds(path, "/points")


def test_segment_rejects_directory_of_distinct_bags(run_cli, tmp_path):
    for name in ("monday.mcap", "tuesday.mcap"):
        write_bag(tmp_path / "bags" / name, [SMALL_CLOUD])
    assert "2 bags" in run_cli("segment", tmp_path / "bags", "-o", tmp_path / "out", status=1)


@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.parametrize("ros1", [True, False])
def test_segment_reads_complete_messages_of_truncated_mcap(run_cli, tmp_path, ros1, chunked):
    with BagReader(write_bag(tmp_path / ("a.bag" if ros1 else "a.mcap"), [SMALL_CLOUD])) as reader:
        ((connection, _, data),) = reader.iter_messages()
    with (bag := tmp_path / "b.mcap").open("wb") as file:
        writer = McapWriter(file, chunk_size=1000, use_chunking=chunked)
        writer.start("ros1" if ros1 else "ros2")
        name = CLOUD_TYPE.replace("/msg", "") if ros1 else CLOUD_TYPE
        schema = writer.register_schema(name, "ros1msg" if ros1 else "ros2msg", connection.msgdef.data.encode())
        channel = writer.register_channel("/points", "ros1" if ros1 else "cdr", schema)
        for time in range(4):
            writer.add_message(channel, time, bytes(data), time)
        writer.finish()
    assert "4 labeled scans" in run_cli("segment", bag, "-o", tmp_path / "complete")
    bag.write_bytes(bag.read_bytes()[: bag.stat().st_size * 5 // 8])
    output = run_cli("segment", bag, "-o", tmp_path / "truncated")
    assert "truncated: it holds 2 complete messages" in output
    assert len(read_clouds(tmp_path / "truncated", "/points/labeled")) == 2


@pytest.mark.parametrize(("name", "repair_command"), [("a.db3", ".recover"), ("a.bag", "rosbag reindex")])
def test_segment_rejects_truncated_bag_with_repair_command(run_cli, tmp_path, street_cloud, name, repair_command):
    bag = write_bag(tmp_path / name, [street_cloud] * 3)
    bag.write_bytes(bag.read_bytes()[:600_000])
    assert repair_command in run_cli("segment", bag, "-o", tmp_path / "out", status=1)
    assert list(tmp_path.iterdir()) == [bag]


def test_inspect_reports_truncation_of_compressed_bag(run_cli, tmp_path, street_cloud):
    for name, expected_text in (
        ("a.mcap", "a.mcap.zstd is truncated"),
        ("a.db3", "-c > decompressed.db3; sqlite3 decompressed.db3"),
    ):
        bag = write_bag(tmp_path / name, [street_cloud] * 6)
        (compressed_bag := tmp_path / f"{name}.zstd").write_bytes(zstandard.compress(bag.read_bytes()[:2_000_000]))
        assert expected_text in run_cli("inspect", compressed_bag, status=int(name == "a.db3"))


def test_segment_rejects_bag_with_fewer_messages_than_metadata(run_cli, tmp_path):
    bag = record_bag(tmp_path / "bag", times=(1, 2, 3))
    with closing(sqlite3.connect(next(bag.glob("*.db3")))) as database:
        database.executescript("DELETE FROM messages WHERE timestamp = 2;")
    assert "lacks 1 of the messages" in run_cli("segment", bag, "-o", tmp_path / "out", status=1)
    (bag / "metadata.yaml").unlink()
    assert "2 labeled" in run_cli("segment", bag, "-o", tmp_path / "out")


def test_segment_rejects_bag_with_pending_write_ahead_log(run_cli, tmp_path):
    bag = write_bag(tmp_path / "a.db3", [SMALL_CLOUD])
    with closing(sqlite3.connect(bag)) as recorder:
        recorder.executescript(
            "PRAGMA journal_mode = WAL; INSERT INTO messages SELECT NULL, topic_id, 5, data FROM messages;"
        )
        assert "a.db3-wal" in run_cli("segment", bag, "-o", tmp_path / "out", status=1)
    assert "2 labeled" in run_cli("segment", bag, "-o", tmp_path / "out")


@pytest.mark.parametrize("storage", ["sqlite3", "mcap"])
def test_segment_writes_qos_in_humble_format(run_cli, tmp_path, storage):
    no_limit = QosTime(0, 0)
    latched_qos = Qos(
        QosHistory.KEEP_LAST,
        1,
        QosReliability.RELIABLE,
        QosDurability.TRANSIENT_LOCAL,
        no_limit,
        no_limit,
        QosLiveliness.AUTOMATIC,
        no_limit,
        False,
    )
    with rosbag2.Writer(tmp_path / "in", version=9, storage_plugin=rosbag2.StoragePlugin[storage.upper()]) as writer:
        BagWriter(writer).write_cloud("/points", 1, make_ros2_header(1, "lidar"), SMALL_CLOUD)
        flag = writer.add_connection(
            "/flag", "std_msgs/msg/Bool", typestore=get_cached_typestore(False), offered_qos_profiles=[latched_qos]
        )
        writer.write(flag, 2, b"\0\1\0\0\1")
    run_cli("segment", tmp_path / "in", "-o", tmp_path / "out")
    topics = yaml.safe_load((tmp_path / "out/metadata.yaml").read_text())["rosbag2_bagfile_information"][
        "topics_with_message_count"
    ]
    (text,) = (
        topic["topic_metadata"]["offered_qos_profiles"]
        for topic in topics
        if topic["topic_metadata"]["name"] == "/flag"
    )
    assert yaml.safe_load(text)[0]["durability"] == 1


def test_segment_rejects_sqlite_path_with_uri_syntax(run_cli, tmp_path):
    bag = write_bag(tmp_path / "a.db3", [SMALL_CLOUD])
    assert "#" in run_cli("segment", bag, "-o", tmp_path / "run#2", status=1)
    assert list(tmp_path.iterdir()) == [bag]


@pytest.mark.parametrize("name", ["out.mcap", "out.db3", "out.bag"])
def test_segment_removes_output_on_full_disk(run_cli, tmp_path, street_cloud, segmenter, name):
    bag = write_bag(tmp_path / "in", [street_cloud] * 4)
    segmenter.warm_up()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        assert "error:" in run_cli("segment", bag, "-o", tmp_path / name, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [bag]


@pytest.mark.parametrize(("encoding", "text"), [("unknown", ""), ("ros2msg", "int64 a\n---\nint64 sum ?")])
def test_segment_copies_topic_with_unparsable_definition(run_cli, tmp_path, encoding, text):
    with (bag := tmp_path / "a.mcap").open("wb") as file:
        writer = McapWriter(file)
        writer.start("ros2")
        cloud = serialize_cloud(make_ros2_header(1, "lidar"), SMALL_CLOUD, False)
        for topic, message_type, data in (("/points", CLOUD_TYPE, cloud), ("/add", "robot/srv/Add_Event", b"\0\1\0\0")):
            schema = writer.register_schema(message_type, encoding, text.encode() * (topic == "/add"))
            writer.add_message(writer.register_channel(topic, "cdr", schema), 1, data, 1)
        writer.finish()
    run_cli("segment", bag, "-o", tmp_path / "out")
    with BagReader(tmp_path / "out") as reader:
        assert [(c.msgtype, data) for c, _, data in reader.iter_messages("/add")] == [
            ("robot/srv/Add_Event", b"\0\1\0\0")
        ]


def test_segment_ignores_bag_in_scan_directory(run_cli, tmp_path):
    write_bag(tmp_path / "in/a.mcap", [SMALL_CLOUD] * 2)
    write_kitti_scan(tmp_path / "in/0.bin", get_valid_returns(SMALL_CLOUD)[0])
    assert "1 labeled scan " in run_cli("segment", tmp_path / "in", "-o", tmp_path / "out")


def test_bag_reader_reads_split_ros1_bag(tmp_path):
    for index in range(2):
        write_bag(tmp_path / f"drive_{index}.bag", [SMALL_CLOUD])
    assert len(read_clouds(tmp_path, "/points")) == 2


def record_mcap(path, times=(1, 2), **options):
    """Write clouds with publish times, a JSON topic, two metadata records and an attachment."""
    with path.open("wb") as file:
        writer = McapWriter(file, **options)
        writer.start("ros2")
        definition, _ = get_cached_typestore(False).generate_msgdef(CLOUD_TYPE, ros_version=2)
        schema = writer.register_schema(CLOUD_TYPE, "ros2msg", definition.encode())
        channel = writer.register_channel("/points", "cdr", schema, {"vendor": "acme"})
        for time in times:
            writer.add_message(channel, time, CLOUD_DATA, 1000 + time, sequence=time)
        schema = writer.register_schema("Status", "jsonschema", b"{}")
        writer.add_message(writer.register_channel("/status", "json", schema), 9, b"{}", 8)
        writer.add_message(writer.register_channel("/note", "json", 0), 9, b"[]", 8)
        writer.add_attachment(3, 4, "calibration.yaml", "text/yaml", b"k: 1")
        writer.add_metadata("vehicle", {"id": "7"})
        writer.add_metadata("rosbag2", {"serialized_metadata": "custom_data: {driver: Kim}", "ROS_DISTRO": "jazzy"})
        writer.finish()
    return path


def read_mcap(path):
    with path.open("rb") as file:
        reader = make_reader(file)
        messages = [
            (
                c.topic,
                m.log_time,
                m.publish_time,
                m.sequence,
                m.data,
                c.metadata.get("vendor"),
                s and (s.encoding, s.data),
            )
            for s, c, m in reader.iter_messages()
        ]
        return messages, list(reader.iter_attachments()), {m.name: m.metadata for m in reader.iter_metadata()}


MCAP_OPTIONS = [
    {},
    {"chunk_size": 1},
    {"use_chunking": False},
    {"index_types": IndexType.CHUNK},
    {"index_types": IndexType.NONE, "chunk_size": 100_000},
    {"use_statistics": False},
    {"repeat_channels": False, "repeat_schemas": False},
]


@pytest.mark.parametrize("options", MCAP_OPTIONS)
def test_bag_reader_sorts_mcap_with_any_index(tmp_path, options):
    with BagReader(record_mcap(tmp_path / "a.mcap", (3, 1, 5, 2, 4), **options)) as reader:
        assert [time for _, time, _ in reader.iter_messages("/points")] == [1, 2, 3, 4, 5]
        assert [record.name for record in reader.iter_auxiliary_records()] == ["vehicle", "rosbag2", "calibration.yaml"]


@pytest.mark.parametrize(("output", "file"), [("out.mcap", "out.mcap"), ("out", "out/out.mcap")])
def test_segment_keeps_all_mcap_content(run_cli, tmp_path, output, file):
    bag = record_mcap(tmp_path / "a.mcap")
    run_cli("segment", bag, "-o", tmp_path / output, "--no-temporal")
    expected_messages, expected_attachments, _ = read_mcap(bag)
    messages, attachments, metadata = read_mcap(tmp_path / file)
    assert [message for message in messages if message[0] != "/points/labeled"] == expected_messages
    assert [message[1:4] for message in messages if message[0] == "/points/labeled"] == [(1, 1001, 1), (2, 1002, 2)]
    assert attachments == expected_attachments
    assert (metadata["vehicle"], metadata["rosbag2"]["ROS_DISTRO"]) == ({"id": "7"}, "jazzy")
    assert yaml.safe_load(metadata["rosbag2"]["serialized_metadata"])["custom_data"]["driver"] == "Kim"


def test_segment_names_content_that_output_format_cannot_store(run_cli, tmp_path):
    output = run_cli("segment", record_mcap(tmp_path / "a.mcap"), "-o", tmp_path / "out.db3", "--no-temporal")
    for content in ("attachments", "metadata records", "publish times"):
        assert output.count(f"lacks the input's {content}") == 1


def test_bag_reader_accepts_unknown_sqlite_definition_encoding(tmp_path):
    bag = write_bag(tmp_path / "a.db3", [SMALL_CLOUD])
    with closing(sqlite3.connect(bag)) as database:
        database.executescript("UPDATE message_definitions SET encoding = 'unknown', encoded_message_definition = '';")
    assert len(read_clouds(bag.rename(tmp_path / "run #2 100%?.DB3"), "/points")) == 1


def test_bag_reader_accepts_path_of_metadata_file(tmp_path):
    assert len(read_clouds(record_bag(tmp_path / "bag") / "metadata.yaml", "/points")) == 2


@pytest.mark.parametrize("text", ["", "[", "rosbag2_bagfile_information: {relative_file_paths: 5}"])
def test_bag_reader_rejects_invalid_metadata_file(tmp_path, text):
    (record_bag(tmp_path / "bag") / "metadata.yaml").write_text(text)
    with pytest.raises(InputError, match=r"does not list the files of a rosbag2 bag: remove its metadata\.yaml"):
        BagReader(tmp_path / "bag")


def test_bag_reader_reads_unlisted_files_of_same_bag(tmp_path, caplog):
    bag = record_bag(tmp_path / "drive", "mcap")
    record_mcap(bag / "drive_1.mcap", [3])
    record_mcap(bag / "other.mcap", [4])
    (bag / "drive_2.mcap").touch()
    with BagReader(bag) as reader:
        assert [time for _, time, _ in reader.iter_messages("/points")] == [1, 2, 3]
    assert "other.mcap is not read" in caplog.text


@pytest.mark.parametrize("suffix", [".mcap", ".db3", ".bag", ".mcap.zstd"])
def test_bag_reader_reads_more_files_than_descriptor_limit(tmp_path, suffix):
    first_file = write_bag(tmp_path / f"drive_0{suffix}", [SMALL_CLOUD[:1, :1]])
    file_limit = len(list(Path("/proc/self/fd").iterdir())) + 20
    for index in range(1, file_limit):
        shutil.copy(first_file, tmp_path / f"drive_{index}{suffix}")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (file_limit, limits[1]))
    try:
        assert len(read_clouds(tmp_path, "/points")) == file_limit
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("name", "storage", "compression", "output", "expected"),
    [
        ("in.mcap", "mcap", None, "out", None),
        ("in.mcap", "mcap", ("zstd",), "out", ("zstd",)),
        ("in", "mcap", ("lz4",), "out.mcap", ("lz4",)),
        ("in", "mcap", ("zstd", "file"), "out.mcap", ("zstd",)),
        ("in", "sqlite3", ("zstd", "file"), "out", ("zstd", "file")),
        ("in", "sqlite3", ("zstd", "message"), "out", ("zstd", "message")),
        ("in.bag", "mcap", ("bz2",), "out.bag", ("bz2",)),
        ("in.bag", "mcap", ("lz4",), "out", ("lz4",)),
        ("in.mcap", "mcap", ("zstd",), "out.bag", ("lz4",)),
    ],
)
def test_segment_keeps_compression(run_cli, tmp_path, name, storage, compression, output, expected):
    with create_bag(tmp_path / name, storage, compression and Compression(*compression)) as writer:
        writer.write_cloud("/points", 1, make_ros2_header(1, "lidar"), SMALL_CLOUD)
    run_cli("segment", tmp_path / name, "-o", tmp_path / output, "--no-temporal")
    with BagReader(tmp_path / output) as reader:
        assert reader.find_compression() == (expected and Compression(*expected))
    with AnyReader([tmp_path / output]) as reader:
        assert [reader.deserialize(data, c.msgtype).width for c, _, data in reader.messages()] == [200, 200]


@pytest.mark.parametrize(
    ("name", "algorithm"), [("a.mcap", None), ("a.mcap", "lz4"), ("a.db3", None), ("a.bag", "bz2")]
)
def test_bag_reader_raises_only_input_error_for_damaged_bag(tmp_path, name, algorithm):
    with create_bag(bag := tmp_path / name, compression=algorithm and Compression(algorithm)) as writer:
        writer.write_cloud("/points", 1, make_ros2_header(1, "lidar"), SMALL_CLOUD[:1, :4])
    content = bag.read_bytes()
    offsets = [offset for offset, value in enumerate(content) if value not in b"\0 "]
    error_count = 0
    for offset in random.Random(0).sample(offsets, 60):
        bag.write_bytes(content[:offset] + b"\xff" * 4 + content[offset + 4 :])
        try:
            with BagReader(bag) as reader:
                list(reader.iter_records())
        except InputError:
            error_count += 1
    assert error_count


def test_bag_writer_converts_messages_like_rosbags(tmp_path):
    message_types = ["std_msgs/msg/Empty", "sensor_msgs/msg/Imu", "visualization_msgs/msg/Marker", TF_TYPE]
    typestore = get_cached_typestore(False)
    with rosbag2.Writer(source := tmp_path / "in", version=8) as writer:
        for index, name in enumerate(message_types):
            data = typestore.serialize_cdr(default_message(typestore, name), name)
            writer.write(writer.add_connection(f"/topic_{index}", name, typestore=typestore), index, data)
    for suffix in (".bag", ""):
        convert([source], tmp_path / f"expected{suffix}", "mcap", 8, None, "file", None, None, (), (), (), ())
        with BagReader(source) as reader, create_bag(source := tmp_path / f"actual{suffix}") as writer:
            for record in reader.iter_records():
                writer.copy_record(record)
        with AnyReader([source]) as actual, AnyReader([tmp_path / f"expected{suffix}"]) as expected:
            assert [(c.msgtype, c.digest, bytes(data)) for c, _, data in actual.messages()] == [
                (c.msgtype, c.digest, bytes(data)) for c, _, data in expected.messages()
            ]


def test_segment_compression_option_overrides_input(run_cli, tmp_path):
    bag = record_mcap(tmp_path / "a.mcap", compression=CompressionType.LZ4)
    run_cli("segment", bag, "-o", tmp_path / "out", "--no-temporal", "--compression", "none")
    with BagReader(tmp_path / "out") as reader:
        assert reader.find_compression() is None
