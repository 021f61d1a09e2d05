import gc
import tempfile

import numpy as np
import pytest
import zstandard
from helpers import write_bag, write_kitti_scan

from lidar_seg_ros import InputError
from lidar_seg_ros.io.bag_reader import BagReader
from lidar_seg_ros.io.bag_writer import create_bag
from lidar_seg_ros.io.scan_files import KITTI_POINT
from lidar_seg_ros.io.scan_source import open_scan_source

CLOUDS = [np.full((1, 3), index + 0.5, KITTI_POINT) for index in range(5)]


def get_cloud_indices(scans):
    return [int(scan.cloud["x"][0, 0]) for scan in scans]


@pytest.fixture(params=["bag", "a.db3", "a.bag", "scans"])
def source(tmp_path, request):
    path = tmp_path / request.param
    if request.param != "scans":
        return open_scan_source(write_bag(path, CLOUDS))
    for index in range(len(CLOUDS)):
        write_kitti_scan(path / f"{index}.bin", np.full((3, 3), index + 0.5))
    return open_scan_source(path)


@pytest.mark.parametrize("indices", [range(5), range(1, 3), [0, 2, 4], []])
def test_read_yields_requested_scans(source, indices):
    assert len(source) == 5
    assert get_cloud_indices(source.read(indices)) == list(indices)


def test_read_supports_interleaved_iterators(source):
    pairs = zip(source.read([2, 3, 4]), source.read([0, 1, 2]), strict=True)
    assert [get_cloud_indices(pair) for pair in pairs] == [[2, 0], [3, 1], [4, 2]]


@pytest.mark.parametrize("indices", [[-1], [5], [2, 1], [1, 1]])
def test_read_rejects_invalid_indices(source, indices):
    with pytest.raises(IndexError, match=f"got {indices[-1]}"):
        list(source.read(indices))


@pytest.fixture
def malformed_source(tmp_path):
    """A bag topic whose scan 0 is malformed."""
    with BagReader(write_bag(tmp_path / "valid", CLOUDS)) as reader, create_bag(tmp_path / "malformed") as writer:
        for index, record in enumerate(reader.iter_records()):
            writer.copy_record(record if index else record._replace(data=record.data[:20]))
    return open_scan_source(tmp_path / "malformed")


def test_read_error_names_malformed_scan(malformed_source):
    with pytest.raises(InputError, match="/points, scan 0: not a PointCloud2"):
        list(malformed_source.read([0, 1]))


def test_read_ignores_unrequested_malformed_scan(malformed_source):
    assert get_cloud_indices(malformed_source.read([1])) == [1]


def test_read_skips_malformed_scan_on_request(malformed_source, caplog):
    assert get_cloud_indices(malformed_source.read([0, 1], skip_malformed=True)) == [1]
    assert "scan 0: not a PointCloud2" in caplog.text


@pytest.mark.parametrize(("labeled", "expected_topic"), [(False, "/points"), (True, "/points/labeled")])
def test_open_scan_source_selects_preferred_topic(tmp_path, labeled, expected_topic):
    bag = write_bag(tmp_path / "bag", CLOUDS, ("/points", "/points/labeled"))
    assert open_scan_source(bag, labeled=labeled).topic == expected_topic


def test_open_scan_source_rejects_topic_for_scan_file(tmp_path):
    with pytest.raises(InputError, match="--topic is only for a bag"):
        open_scan_source(write_kitti_scan(tmp_path / "a.bin", np.ones((3, 3))), "/points")


def test_bag_source_removes_decompressed_file_when_collected(tmp_path, monkeypatch):
    (bag := tmp_path / "a.mcap.zstd").write_bytes(
        zstandard.compress(write_bag(tmp_path / "b.mcap", CLOUDS).read_bytes())
    )
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    source = open_scan_source(bag)
    assert get_cloud_indices([source.first_scan, *source.read([3])]) == [0, 3]
    assert len(list(temporary_directory.iterdir())) == 1
    del source
    gc.collect()
    assert list(temporary_directory.iterdir()) == []
