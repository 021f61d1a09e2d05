import numpy as np
import pytest
from helpers import get_valid_returns, simulate_scan

from lidar_seg_ros import InputError
from lidar_seg_ros.io.point_cloud import get_precise_positions, pack_columns
from lidar_seg_ros.io.scan_files import read_scan

POINT_COUNT = 5040  # so that the file's size fits every column count
RNG = np.random.default_rng(0)
INTENSITY = RNG.random(POINT_COUNT)
TIME = np.linspace(0, 0.1, POINT_COUNT)
ZEROS = np.zeros(POINT_COUNT)
EXTRA_COLUMNS = {
    "none": [],
    "intensity": [INTENSITY],
    "zero-intensity": [ZEROS],
    "time": [INTENSITY, TIME],
    "zero": [INTENSITY, ZEROS],
    "time-and-ring": [INTENSITY, TIME, np.arange(POINT_COUNT) % 16],
    "normals": list(RNG.uniform(-1, 1, (3, POINT_COUNT))),
    "colours": list(RNG.integers(256, size=(3, POINT_COUNT))),
    "three-zeros": [ZEROS] * 3,
}


@pytest.fixture(scope="module")
def points():
    points = get_valid_returns(simulate_scan("VLP-16"))[0]
    return points[np.linspace(0, len(points) - 1, POINT_COUNT).astype(int)]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("float_type", ["f4", "f8"])
@pytest.mark.parametrize("extra_columns", EXTRA_COLUMNS)
def test_read_scan_detects_bin_layout(tmp_path, points, extra_columns, float_type, shuffled):
    rows = np.column_stack([points, *EXTRA_COLUMNS[extra_columns]]).astype(float_type)
    rows = np.random.default_rng(0).permutation(rows) if shuffled else rows
    rows.tofile(tmp_path / "a.bin")
    cloud = read_scan(tmp_path / "a.bin")
    assert len(cloud.dtype) == rows.shape[1]
    np.testing.assert_array_equal(get_precise_positions(cloud), rows[:, :3], strict=True)


@pytest.mark.parametrize("no_return", [0, np.nan, np.inf])
def test_read_scan_accepts_kitti_layout_with_empty_second_returns(tmp_path, points, no_return):
    rows = np.column_stack([points, INTENSITY]).astype("f4")
    rows[1::2] = no_return
    rows.tofile(tmp_path / "a.bin")
    assert read_scan(tmp_path / "a.bin").shape == (1, POINT_COUNT)


@pytest.mark.parametrize("missing_byte_count", [1, 4, 12, 20])
def test_read_scan_rejects_truncated_bin(tmp_path, points, missing_byte_count):
    (tmp_path / "a.bin").write_bytes(np.column_stack([points, INTENSITY]).astype("f4").tobytes()[:-missing_byte_count])
    with pytest.raises(InputError, match=r"truncated.*--bin-fields"):
        read_scan(tmp_path / "a.bin")


def test_read_scan_needs_bin_fields_for_mixed_types(tmp_path, points):
    columns = {"time": TIME, **dict(zip("xyz", points.T, strict=True)), "ring": np.ones(POINT_COUNT, "u2")}
    pack_columns(columns).tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match="--bin-fields"):
        read_scan(tmp_path / "a.bin")
    cloud = read_scan(tmp_path / "a.bin", "time:float64, x, y, z, ring:uint16")
    np.testing.assert_array_equal(cloud[0], pack_columns(columns), strict=True)


@pytest.mark.parametrize("float_type", ["f4", "f8"])
def test_read_scan_infers_float_type_of_bin_fields(tmp_path, points, float_type):
    points.astype(float_type).tofile(tmp_path / "a.bin")
    np.testing.assert_array_equal(get_precise_positions(read_scan(tmp_path / "a.bin", "x,y,z")), points)


@pytest.mark.parametrize(
    ("bin_fields", "message"),
    [("x,y", "x, y and z"), ("x,y,z,x", "distinct"), ("x,y,z,ring:short", "uint16"), ("x,y,z,a:int8", "13 bytes")],
)
def test_read_scan_rejects_invalid_bin_fields(tmp_path, points, bin_fields, message):
    points.tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match=f"--bin-fields.*{message}"):
        read_scan(tmp_path / "a.bin", bin_fields)
