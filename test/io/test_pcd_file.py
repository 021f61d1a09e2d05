import struct

import lzf
import numpy as np
import pypcd4
import pytest
from helpers import get_valid_returns, simulate_scan

from lidar_seg_ros import InputError
from lidar_seg_ros.io.point_cloud import get_positions, pack_columns
from lidar_seg_ros.io.scan_files import read_scan, read_scan_file, write_scan
from lidar_seg_ros.io.scan_header import ScanHeader

HEADER = "VERSION 0.7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA ascii\n"
BODY = "1 2 3\n4 5 6\n"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.7", ".5"),
        ("F F F", "f f f"),
        ("FIELDS", "COLUMNS"),
        ("COUNT 1 1 1\n", ""),
        ("SIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\n", ""),
        ("WIDTH 2\nHEIGHT 1\n", ""),
        ("HEIGHT 1", "HEIGHT 0"),
        ("VERSION", "# DATA binary, caf\xe9\n" * 20 + "\nVERSION"),
        (" ", "\t "),
        ("z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1", "z _\nSIZE 4 4 4 1\nTYPE F F F U\nCOUNT 1 1 1 0"),
    ],
)
def test_read_scan_accepts_pcl_header_variants(tmp_path, old, new):
    (tmp_path / "a.pcd").write_bytes((HEADER.replace(old, new) + BODY).encode("latin-1"))
    assert get_positions(read_scan(tmp_path / "a.pcd")).tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("SIZE 4 4 4", "SIZE 4 4", "3 non-negative integers after SIZE"),
        ("F F F", "F F X", "field 'z'.*got TYPE X"),
        ("POINTS 2", "POINTS 3", "1 x 2, got 3"),
        ("POINTS 2", "POINTS 99999999999", "points at most"),
        ("POINTS", "VIEWPOINT 1 2 3\nPOINTS", "7 finite numbers"),
        ("4 5 6", "4,5 5 6", "'4,5 5 6' for point 1"),
    ],
)
def test_read_scan_names_cause_of_invalid_pcd(tmp_path, old, new, message):
    (tmp_path / "a.pcd").write_text((HEADER + BODY).replace(old, new))
    with pytest.raises(InputError, match=message):
        read_scan(tmp_path / "a.pcd")


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_round_trip_preserves_header(tmp_path, encoding):
    header = (
        "VERSION 0.7\nFIELDS x y z Illuminance_(PCV) normal\nSIZE 8 8 8 2 4\nTYPE F F F U F\nCOUNT 1 1 1 1 2\n"
        "WIDTH 1\nHEIGHT 2\nVIEWPOINT 500000.123 -3 1.5 0.7071 0 0 0.7071\nPOINTS 2\nDATA "
    )
    expected = np.array([(500000.001, 2, 3, 4, (5, 6)), (7, 8, 9, 10, (11, 12))], "f8, f8, f8, u2, (2,)f4")
    planes = b"".join(expected[name].tobytes() for name in expected.dtype.names)
    compressed = lzf.compress(planes, 2 * len(planes))
    bodies = {
        "ascii": b"500000.001 2 3 4.0 5 6\n7 8 9 10 11 12\n",
        "binary": expected.tobytes() + bytes(100),
        "binary_compressed": struct.pack("<II", len(compressed), len(planes)) + compressed,
    }
    (tmp_path / "a.pcd").write_bytes(f"{header}{encoding}\n".encode() + bodies[encoding])
    cloud, scan_header = read_scan_file(tmp_path / "a.pcd")
    write_scan(cloud, tmp_path / "b.PCD", scan_header)
    assert (tmp_path / "b.PCD").read_bytes() == f"{header}binary\n".encode() + expected.tobytes()


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_files_agree_with_pypcd4(tmp_path, encoding):
    expected = np.arange(300, dtype="f4").reshape(-1, 3)
    pypcd4.PointCloud.from_xyz_points(expected).save(tmp_path / "a.pcd", pypcd4.Encoding(encoding))
    write_scan(read_scan(tmp_path / "a.pcd"), tmp_path / "b.pcd")
    np.testing.assert_array_equal(pypcd4.PointCloud.from_path(tmp_path / "b.pcd").numpy(), expected)


def test_read_scan_keeps_duplicate_and_boolean_fields(tmp_path):
    (tmp_path / "a.pcd").write_text("FIELDS x x valid\nSIZE 4 4 1\nTYPE F F B\nPOINTS 1\nDATA ascii\n2 3 1\n")
    assert read_scan(tmp_path / "a.pcd")[["x", "x_", "valid"]].tolist() == [[(2, 3, 1)]]


@pytest.mark.parametrize("origin", [(0, 0, 1.8), (1.2, 0.3, 1.8), (12, -3, 1.5), (500_000, 5_400_000, 90)])
def test_find_sensor_origin_uses_viewpoint_only_for_fixed_frame_points(origin):
    points = get_valid_returns(simulate_scan("VLP-16"))[0]
    header = ScanHeader(viewpoint=(*origin, 1, 0, 0, 0))
    sensor_cloud, fixed_cloud = (
        pack_columns(dict(zip("xyz", p.T, strict=True)))[None] for p in (points, points + origin)
    )
    assert header.find_sensor_origin(fixed_cloud).tolist() == list(origin)
    assert header.find_sensor_origin(sensor_cloud) is None
    assert ScanHeader().find_sensor_origin(sensor_cloud) is None
