import numpy as np
import pytest

from lidar_seg_ros import InputError
from lidar_seg_ros.io.point_cloud import get_positions, get_rings
from lidar_seg_ros.io.scan_files import read_scan, write_scan

HEADER = "# .PCD\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA ascii\n"
ASCII_PCD = HEADER + "1 2 3\n4 5 nan\n"


def test_pcd_round_trip_preserves_organized_cloud(tmp_path, street_cloud):
    write_scan(street_cloud, tmp_path / "a.pcd")
    actual = read_scan(tmp_path / "a.pcd")
    assert (actual.shape, actual.dtype, actual.tobytes()) == (
        street_cloud.shape,
        street_cloud.dtype,
        street_cloud.tobytes(),
    )


@pytest.mark.parametrize(
    "text",
    [
        ASCII_PCD,
        ASCII_PCD.replace("\n", "\r\n"),
        ASCII_PCD + "\n",
        HEADER + "1 2 3 \n4 5 nan \n",
        HEADER + "1\t2  3\n4\t5  nan",
        "\ufeff" + ASCII_PCD,
    ],
)
def test_read_scan_accepts_ascii_pcd_variants(tmp_path, text):
    (tmp_path / "a.PCD").write_bytes(text.encode())
    np.testing.assert_array_equal(get_positions(read_scan(tmp_path / "a.PCD")), [[1, 2, 3], [4, 5, np.nan]])


def test_read_scan_drops_pcl_padding(tmp_path):
    header = "FIELDS x y z _\nSIZE 4 4 4 1\nTYPE F F F U\nCOUNT 1 1 1 4\nWIDTH 1\nHEIGHT 1\nPOINTS 1\nDATA binary\n"
    (tmp_path / "a.pcd").write_bytes(header.encode() + np.float32([1, 2, 3, 4]).tobytes())
    assert read_scan(tmp_path / "a.pcd").tolist() == [[(1, 2, 3)]]


@pytest.mark.parametrize("name", ["a.pcd.bin", "renamed.bin"])
def test_read_scan_reads_nuscenes_rings(tmp_path, name):
    np.float32([[1.5, 2.5, 3.5, 200, ring] for ring in range(32)]).tofile(tmp_path / name)
    assert get_rings(read_scan(tmp_path / name)).tolist() == list(range(32))


def test_read_scan_detects_kitti_layout_at_ambiguous_size(tmp_path):
    np.float32([[1.5, 2.5, 3.5, 0]] * 5).tofile(tmp_path / "a.bin")
    assert get_positions(read_scan(tmp_path / "a.bin")).tolist() == [[1.5, 2.5, 3.5]] * 5


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.bin", b"1" * 17),
        ("a.pcd.bin", b"1" * 16),
        ("a.pcd", b""),
        ("a.pcd", bytes(range(256))),
        ("a.pcd", (HEADER + "1 2 3\n").encode()),
        ("a.pcd", (HEADER + "1,5 2 3\n4 5 6\n").encode()),
        ("a.pcd", HEADER.replace("ascii", "binary").encode() + bytes(13)),
        ("a.pcd", HEADER.replace("ascii", "binary_compressed").encode() + bytes(3)),
    ],
)
def test_read_scan_error_names_corrupt_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        read_scan(tmp_path / name)
