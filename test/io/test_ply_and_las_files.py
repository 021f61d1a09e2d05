import struct

import laspy
import numpy as np
import pytest

from lidar_seg_ros import InputError
from lidar_seg_ros.io.point_cloud import append_labels, get_precise_positions, is_labeled, pack_columns
from lidar_seg_ros.io.scan_files import read_scan, read_scan_file, write_scan

UTM_POINTS = np.array([[500_000.123, 5_400_000.456, 90.789], [500_010.001, 5_400_020.002, 91.003]])
WKT = 'PROJCS["WGS 84 / UTM zone 32N"]'
SUFFIXES = [".ply", ".las", ".LAZ"]


def create_cloud(points=UTM_POINTS, **columns):
    return pack_columns(dict(zip("xyz", points.T, strict=True)) | columns)[None]


def label_cloud(cloud):
    labels = np.ones(cloud.size, np.uint8)
    return append_labels(cloud, labels, labels / 2, np.uint8([[0, 0, 0], [10, 20, 30]]))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_scan_preserves_precision_and_fields(tmp_path, suffix):
    cloud = create_cloud(ring=np.array([3, 4], ">u2"), normal=np.float32([[1, 2], [3, 4]]), valid=np.array([True] * 2))
    write_scan(label_cloud(cloud), tmp_path / f"a{suffix}")
    actual = read_scan(tmp_path / f"a{suffix}")
    np.testing.assert_allclose(get_precise_positions(actual), UTM_POINTS, rtol=0, atol=1e-6)
    assert actual[["ring", "normal_1", "valid", "label", "confidence"]][0].tolist() == [
        (3, 2, 1, 1, 0.5),
        (4, 4, 1, 1, 0.5),
    ]
    assert actual["green"].tolist() == [[20 if suffix == ".ply" else 20 * 257] * 2]
    assert is_labeled(actual)


@pytest.mark.parametrize("suffix", [".pcd", *SUFFIXES])
def test_write_scan_accepts_empty_cloud(tmp_path, suffix):
    write_scan(label_cloud(create_cloud()[:, :0]), tmp_path / f"a{suffix}")
    assert read_scan(tmp_path / f"a{suffix}").size == 0


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("fraction", [0, 0.01, 0.1, 0.7, 0.99])
def test_read_scan_rejects_truncated_file(tmp_path, suffix, fraction):
    path = tmp_path / f"a{suffix}"
    write_scan(create_cloud(np.random.default_rng(0).normal(size=(200, 3))), path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=path.name):
        read_scan(path)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(("version", "point_format"), [("1.2", 3), ("1.4", 8), ("1.4", 9)])
def test_las_round_trip_preserves_records_and_header(tmp_path, suffix, version, point_format):
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales = [0.001, 0.001, 0.01]
    header.offsets = [500_000, 5_400_000, 0]
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(WKT))
    header.add_extra_dim(laspy.ExtraBytesParams("Echo width", "u2", scales=np.array([0.1]), offsets=np.array([5.0])))
    header.add_extra_dim(laspy.ExtraBytesParams("normal", "3f4"))
    header.add_extra_dim(laspy.ExtraBytesParams("label", "u4"))
    source = laspy.LasData(header)
    source.x, source.y, source.z = UTM_POINTS.T
    for name in ("intensity", "classification", "return_number", "gps_time", "label"):
        source[name] = np.array([2, 6])
    source["Echo width"] = np.array([5.3, 7.7])
    source["normal"] = np.float32([[0, 0, 1], [1, 0, 0]])
    if version == "1.4":
        source.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("survey", 1, record_data=b"notes")])
    source.write(tmp_path / f"a{suffix}")
    cloud, scan_header = read_scan_file(tmp_path / f"a{suffix}")
    write_scan(label_cloud(cloud), tmp_path / f"b{suffix}", scan_header)
    actual = laspy.read(tmp_path / f"b{suffix}")
    for name in source.point_format.dimension_names:
        np.testing.assert_array_equal(
            np.array(actual["input_label" if name == "label" else name]), np.array(source[name])
        )
    assert actual["label"].tolist() == [1, 1]
    assert (actual.header.version, actual.point_format.id) == (version, point_format)
    assert [*actual.header.scales, *actual.header.offsets] == [*header.scales, *header.offsets]
    assert actual.vlrs.get("WktCoordinateSystemVlr")[0].string == WKT
    assert actual.header.are_points_compressed == (suffix == ".laz")
    assert [record.record_data for record in actual.evlrs or ()] == [b"notes"] * (version == "1.4")


def test_write_scan_accepts_non_ascii_las_header(tmp_path):
    source = laspy.LasData(laspy.LasHeader(version="1.4", point_format=6))
    source.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("survey", 1, "OTHER", b"notes")])
    source.write(tmp_path / "a.las")
    (tmp_path / "a.las").write_bytes((tmp_path / "a.las").read_bytes().replace(b"OTHER", b"G\xe9ode"))
    cloud, header = read_scan_file(tmp_path / "a.las")
    write_scan(cloud, tmp_path / "b.las", header)
    assert b"G\xe9ode" in (tmp_path / "b.las").read_bytes()
    assert laspy.read(tmp_path / "b.las").evlrs[0].record_data == b"notes"


def test_write_scan_omits_copc_index(tmp_path):
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.vlrs.append(laspy.VLR("copc", 1, record_data=bytes(160)))
    laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(2, header=header)).write(tmp_path / "a.copc.laz")
    cloud, scan_header = read_scan_file(tmp_path / "a.copc.laz")
    write_scan(cloud, tmp_path / "b.las", scan_header)
    assert len(laspy.read(tmp_path / "b.las").vlrs) == 0


def test_write_scan_keeps_fractional_intensity_in_las(tmp_path):
    write_scan(create_cloud(intensity=np.float32([0.2, 0.5])), tmp_path / "a.las")
    actual = laspy.read(tmp_path / "a.las")
    assert actual["intensity"].tolist() == [13107, 32768]
    np.testing.assert_array_equal(actual["input_intensity"], np.float32([0.2, 0.5]))


def test_write_scan_omits_non_finite_points_from_las(tmp_path):
    write_scan(create_cloud(np.array([[np.nan, 0, 0], [1, 2, 3]]), ring=np.uint8([7, 8])), tmp_path / "a.las")
    assert read_scan(tmp_path / "a.las")[["x", "ring"]].tolist() == [[(1, 8)]]


def test_write_scan_splits_64_bit_integers_in_ply(tmp_path):
    write_scan(create_cloud(t=np.uint64([2**60 + 1, 5])), tmp_path / "a.ply")
    assert read_scan(tmp_path / "a.ply")[["t_high", "t_low"]].tolist() == [[(2**28, 1), (0, 5)]]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", " \n"])
def test_read_scan_accepts_edited_ascii_ply(tmp_path, line_end):
    text = "ply\nformat ascii 1.0\nelement vertex 2\nproperty float x\nproperty uchar ring\nend_header\n1.5 2\n3 4\n"
    (tmp_path / "a.ply").write_bytes(text.replace("\n", line_end).encode())
    assert read_scan(tmp_path / "a.ply").tolist() == [[(1.5, 2), (3, 4)]]


def encode_mesh(encoding):
    """Return a PLY file with a list property, an element before the vertices, and faces of two lengths."""
    header = (
        f"ply\nformat {encoding} 1.0\ncomment EPSG:32632\nelement camera 1\nproperty float view_px\n"
        "element vertex 2\nproperty float64 x\nproperty list uchar short pair\n"
        "element face 4\nproperty list uchar int vertex_indices\nend_header\n"
    )
    rows = [("f", 0.5), ("dB2h", 500_000.001, 2, 7, 8), ("dB2h", 1.5, 2, 9, -1)]
    rows += [(f"B{length}i", length, *[1] * length) for length in (3, 3, 4, 3)]
    if encoding == "ascii":
        return header.encode(), [f"{' '.join(map(str, row[1:]))}\n".encode() for row in rows]
    return header.encode(), [struct.pack((">" if "big" in encoding else "<") + row[0], *row[1:]) for row in rows]


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_round_trip_preserves_comments_and_elements(tmp_path, encoding):
    header, rows = encode_mesh(encoding)
    (tmp_path / "a.ply").write_bytes(header + b"".join(rows))
    cloud, scan_header = read_scan_file(tmp_path / "a.ply")
    write_scan(cloud, tmp_path / "b.ply", scan_header)
    assert read_scan(tmp_path / "b.ply").tolist() == [[(500_000.001, 7, 8), (1.5, 9, -1)]]
    camera, _, _, *faces = encode_mesh(encoding.replace("ascii", "binary_little_endian"))[1]
    actual = (tmp_path / "b.ply").read_bytes()
    assert actual.endswith(camera + b"".join(faces))
    assert b"comment EPSG:32632\n" in actual
    assert b"element face 4\nproperty list uchar int vertex_indices\n" in actual


def test_write_scan_omits_faces_of_filtered_ply(tmp_path):
    header, rows = encode_mesh("ascii")
    (tmp_path / "a.ply").write_bytes(header + b"".join(rows))
    cloud, scan_header = read_scan_file(tmp_path / "a.ply")
    write_scan(cloud[:, 1:], tmp_path / "b.ply", scan_header)
    assert b"face" not in (tmp_path / "b.ply").read_bytes()
