"""The Preprocessor on clouds in any orientation and position."""

import numpy as np
import pytest
from box_scenes import INVERTED, OPTICAL, PITCHED, ROLLED, UPRIGHT, make_rotation, scan_boxes
from helpers import get_valid_returns, simulate_scan

from lidar_seg_ros import InputError
from lidar_seg_ros.preprocessing.preprocessor import PreprocessingConfig, Preprocessor
from lidar_seg_ros.preprocessing.scan_info import ScanInfo

CONFIG = PreprocessingConfig(voxel_size=0.2, min_range=1, most_beams=64, closest_beam_gap=0.4)
PREPROCESSOR = Preprocessor(CONFIG, "auto")
ZERO = np.zeros(3)
UTM = np.array([512345.678, 5412345.678, 312.3])
# A point p of the upright scan becomes p @ rotation + translation.
FRAMES = {
    "inverted": (INVERTED, ZERO),
    "rolled": (ROLLED, ZERO),
    "pitched": (PITCHED, ZERO),
    "optical": (OPTICAL, ZERO),
    "odometry, near": (make_rotation(yaw=30), np.array([6.0, 2, 0])),
    "odometry, far": (make_rotation(2, 3, 70), np.array([150.0, -40, 8])),
    "oblique UTM": (make_rotation(130, 35, 70), UTM),
}


def process_in_frame(points, frame, ring=None, preprocessor=PREPROCESSOR):
    rotation, translation = FRAMES[frame]
    return preprocessor.process_scan(points @ rotation + translation, ring)


def make_cloud(points):
    return np.rec.fromarrays(points.T, names="x,y,z").view(np.ndarray)[None]


def get_warning_topics(scan):
    return [" ".join(warning.split()[:2]).rstrip(":") for warning in scan.warnings]


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("sensor", ["VLP-16", "HDL-64E"])
def test_process_scan_recovers_upright_heights_and_origin(sensor, frame):
    points, _, _ = get_valid_returns(simulate_scan(sensor))
    expected = PREPROCESSOR.process_scan(points)
    actual = process_in_frame(points, frame)
    assert actual.warnings == ()
    assert np.linalg.norm(actual.ground.origin - FRAMES[frame][1]) < 0.1
    assert np.percentile(abs(actual.network_points[:, 2] - expected.network_points[:, 2]), 95) < 0.1


@pytest.mark.parametrize("frame", ["inverted", "rolled", "pitched", "optical"])
def test_process_scan_levels_permuted_axes_like_upright_scan(frame):
    points = scan_boxes("street", "32 beams", 1.8, make_rotation(1, 2))
    expected = PREPROCESSOR.process_scan(points).network_points
    np.testing.assert_allclose(process_in_frame(points, frame).network_points, expected, atol=1e-3)


@pytest.mark.parametrize("has_ring", [True, False])
@pytest.mark.parametrize("frame", ["optical", "oblique UTM"])
def test_process_scan_decimates_beams_in_sensor_axes(frame, has_ring):
    points, ring, _ = get_valid_returns(simulate_scan("OS1-128", 512))
    scan = process_in_frame(points, frame, ring if has_ring else None)
    assert len(np.unique(ring[scan.get_kept_mask()])) == 64


def test_process_scan_counts_min_range_from_estimated_origin():
    points = scan_boxes("street", "32 beams", 1.8)
    mount, obstacle_at_frame_origin, missing_return = [12.3, 0, 0], [0.2, 0, 0], [0, 0, 0]
    cloud = np.vstack([points + np.array([12, 0, 0]), mount, obstacle_at_frame_origin, missing_return])
    assert PREPROCESSOR.process_scan(cloud).get_kept_mask()[-3:].tolist() == [False, True, False]


@pytest.mark.parametrize("frame", ["odometry, far", "oblique UTM"])
def test_process_scan_levels_unordered_cloud_and_keeps_all_points(frame):
    points = np.random.default_rng(0).permutation(scan_boxes("street", "32 beams", 1.8))
    scan = process_in_frame(points, frame)
    assert scan.ground.is_origin_approximate
    assert np.linalg.norm(scan.ground.origin - FRAMES[frame][1]) < 5
    np.testing.assert_allclose(scan.network_points[:, 2], points[:, 2] + 1.8, atol=0.1)


@pytest.mark.parametrize(
    ("pattern", "mounting"), [("dome", INVERTED), ("16 beams", INVERTED), ("32 beams", ROLLED), ("camera", ROLLED)]
)
def test_process_scan_finds_ground_of_turned_sensor(pattern, mounting):
    ground = PREPROCESSOR.process_scan(scan_boxes("street", pattern, 1.2, mounting)).ground
    np.testing.assert_allclose(ground.normal, mounting[2], atol=0.02)
    assert ground.height == pytest.approx(1.2, abs=0.1)


@pytest.mark.parametrize("height", [0.4, 1.2, 1.9])
@pytest.mark.parametrize("pattern", ["dome", "16 beams", "wide", "forward"])
@pytest.mark.parametrize("scene", ["tunnel", "garage", "room", "wall", "facade", "alley"])
def test_process_scan_never_turns_upright_scan(scene, pattern, height):
    scan = PREPROCESSOR.process_scan(scan_boxes(scene, pattern, height))
    assert scan.ground.tilt < 4
    assert not scan.ground.origin.any()
    assert scan.ground.height == pytest.approx(height, abs=0.3) or "no ground" in get_warning_topics(scan)


@pytest.mark.parametrize("floor_center", [(3, 0, -1.8), (0, 0, -1.8), (3, 0, 0), (0, 0, 0)])
@pytest.mark.parametrize("half_width", [0.8, 1, 1.5])
def test_process_scan_does_not_fit_ground_to_pole(half_width, floor_center):
    rng = np.random.default_rng(0)
    floor = rng.uniform(-half_width, half_width, (2000, 3)) * [1, 1, 0]
    pole = rng.uniform([0, 0, 0], [0.1, 0.1, 6.8], (2000, 3))
    assert PREPROCESSOR.process_scan(np.vstack([floor, pole]) + floor_center).ground.tilt < 4


@pytest.mark.parametrize(("scene", "pattern"), [("alley", "dome"), ("garage", "16 beams")])
def test_process_scan_keeps_z_up_if_orientation_is_ambiguous(scene, pattern):
    scan = PREPROCESSOR.process_scan(scan_boxes(scene, pattern, 1.2, ROLLED))
    assert "ambiguous orientation" in get_warning_topics(scan)
    assert scan.ground.tilt < 4


def test_process_scan_rejects_ground_through_sensor():
    """Partitions block the lower beams, so that the lowest points behind them are at the sensor's height."""
    rng = np.random.default_rng(0)
    partition_elevations = np.radians(rng.uniform(-10, 1, 15_000))
    elevations = np.r_[partition_elevations, np.radians(rng.uniform(0, 1, 3000))]
    ranges = np.r_[np.full(len(partition_elevations), 2.5), rng.uniform(4, 10, 3000)]
    azimuths = rng.uniform(-np.pi, np.pi, len(ranges))
    points = np.column_stack([np.cos(azimuths), np.sin(azimuths), np.tan(elevations)]) * ranges[:, None]
    assert "no ground" in get_warning_topics(PREPROCESSOR.process_scan(points))


@pytest.mark.parametrize("scene", ["street", "garage", "alley", "embankment"])
@pytest.mark.parametrize(("sensor_height", "origin_height"), [(1.8, 0), (0.25, 0.25)])
def test_process_scan_measures_ground_near_origin(scene, sensor_height, origin_height):
    points = scan_boxes(scene, "32 beams", sensor_height) + np.float32([0, 0, sensor_height - origin_height])
    ground = PREPROCESSOR.process_scan(points).ground
    assert ground.is_measured
    assert ground.height == pytest.approx(origin_height, abs=0.05)


def test_process_scan_keeps_origin_of_vehicle_frame_and_raw_input():
    points = scan_boxes("street", "32 beams", 1.8) + np.float32([1, 0, 1.8])
    raw = Preprocessor(CONFIG.model_copy(update={"features": "raw"}))
    scan = raw.process_scan(np.pad(points, ((0, 0), (0, 1))))
    assert scan.warnings == ()
    assert scan.ground.height == pytest.approx(0, abs=0.05)
    np.testing.assert_array_equal(scan.network_points, points)


def test_process_scan_turns_raw_input_upright():
    points = scan_boxes("street", "32 beams", 1.8)
    raw = Preprocessor(CONFIG.model_copy(update={"features": "raw"}))
    scan = raw.process_scan(np.pad(points @ INVERTED, ((0, 0), (0, 1))))
    np.testing.assert_allclose(scan.network_points, points, atol=0.1)


def test_process_scan_prefers_given_up_and_origin():
    points = scan_boxes("tunnel", "wide", 1.2)
    origin = UTM + np.array([0, 0, 0.5])
    scan = PREPROCESSOR.process_scan(points + UTM, up=(0, 0, -9.8), origin=origin)
    np.testing.assert_array_equal(scan.ground.origin, origin)
    assert scan.ground.tilt == pytest.approx(180, abs=0.5)
    assert scan.ground.height == pytest.approx(5 - 1.7, abs=0.05)


def test_process_scan_accepts_origin_on_ground():
    scan = PREPROCESSOR.process_scan(scan_boxes("street", "16 beams", 1.8), origin=(0, 0, -1.85))
    assert scan.warnings == ()
    assert scan.ground.height == pytest.approx(-0.05, abs=0.03)


def test_process_scan_keeps_previous_mounting_where_scan_is_symmetric_or_blocked():
    previous = PREPROCESSOR.process_scan(scan_boxes("street", "wide", 1.2, INVERTED)).ground
    in_tunnel = PREPROCESSOR.process_scan(scan_boxes("tunnel", "wide", 1.2, INVERTED), previous=previous).ground
    assert (in_tunnel.tilt, in_tunnel.height) == pytest.approx((180, 1.2), abs=0.2)
    points = scan_boxes("facade", "forward", 1.2, INVERTED)
    blocked = PREPROCESSOR.process_scan(points[points[:, 2] < 0.5], previous=in_tunnel)
    assert (blocked.ground.tilt, blocked.ground.height) == (in_tunnel.tilt, in_tunnel.height)
    assert get_warning_topics(blocked) == ["no ground"]


@pytest.mark.parametrize(("before", "after"), [(INVERTED, UPRIGHT), (UPRIGHT, INVERTED), (OPTICAL, UPRIGHT)])
def test_process_scan_drops_contradicted_previous_mounting(before, after):
    points = scan_boxes("street", "32 beams", 1.8)
    previous = PREPROCESSOR.process_scan(points @ before).ground
    ground = PREPROCESSOR.process_scan(points @ after, previous=previous).ground
    np.testing.assert_allclose(ground.normal, after[2], atol=0.01)


@pytest.mark.parametrize(
    ("arguments", "scale", "expected"),
    [
        (("room", "16 beams", 1.9), 1, "no ground"),
        (("plain", "wide", 20), 1, "implausible height"),
        (("street", "32 beams", 1.8), 100, "most points"),
        (("room", "wide", 1.2), 0.2, "the points"),
        (("garage", "wide", 1.2, INVERTED), 1, "ambiguous orientation"),
    ],
)
def test_process_scan_warns_of_doubtful_result(arguments, scale, expected):
    assert expected in get_warning_topics(PREPROCESSOR.process_scan(scale * scan_boxes(*arguments)))


def test_process_scan_excludes_ego_box_and_min_range():
    points = np.vstack([scan_boxes("plain", "16 beams", 1.8), [[1.5, 0, -0.5], [0, 0.5, 0], [0, 0.2, 0], [1.5, 2, 0]]])
    preprocessor = Preprocessor(CONFIG, min_range=0.3, ego_box=(1, -1, -2, 2, 1, 0))
    assert preprocessor.process_scan(points).get_kept_mask()[-4:].tolist() == [False, True, False, True]


@pytest.mark.parametrize("value", [(0, 0), (0, np.nan, 1), (0, 0, np.inf), "up", [[0, 0, 1]], (1e30, 0, 0)])
@pytest.mark.parametrize("name", ["up", "origin"])
def test_process_scan_rejects_invalid_vector(name, value):
    with pytest.raises(InputError, match=f"{name}: expected 3 finite numbers"):
        PREPROCESSOR.process_scan(np.empty((0, 3)), **{name: value})


def test_process_scan_rejects_zero_up():
    with pytest.raises(InputError, match="up: expected a nonzero vector"):
        PREPROCESSOR.process_scan(np.ones((1, 3)), up=(0, 0, 0))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("min_range", -1),
        ("min_range", np.nan),
        ("min_range", "1"),
        ("ego_box", (0, 1)),
        ("ego_box", (1, 0, 0, 0, 1, 1)),
    ],
)
def test_preprocessor_rejects_invalid_option(name, value):
    with pytest.raises(InputError, match=f"{name}: expected"):
        Preprocessor(CONFIG, **{name: value})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("point_count", [1, 2, 7, 40, 500, 5000])
def test_process_scan_levels_degenerate_clouds_to_finite_points(point_count):
    rng = np.random.default_rng(point_count)
    for extent in ((0, 0, 0), (30, 0, 0), (0, 0, 30), (30, 30, 0), (0, 30, 30), (30, 30, 30)):
        for center in ((5, 5, 0), (300, 10, -20)):
            points = rng.uniform(-1, 1, (point_count, 3)) * extent + center
            points[3::11] = rng.choice([np.nan, np.inf, 0, 1e38])
            assert np.isfinite(PREPROCESSOR.process_scan(points).network_points).all()


def test_scan_info_reports_no_fallback_as_measurement():
    info = ScanInfo(make_cloud(scan_boxes("room", "16 beams", 1.9)))
    assert info.get_diagnostic_values()["ground"] == "none found"
    assert get_warning_topics(info) == ["no ground"]
    unordered = np.random.default_rng(0).permutation(scan_boxes("street", "32 beams", 1.8)) + UTM
    assert "height unknown" in ScanInfo(make_cloud(unordered)).get_diagnostic_values()["ground"]


def test_scan_info_describes_sensor_in_odometry_frame():
    points = scan_boxes("street", "16 beams", 1.8) @ make_rotation(pitch=5) + [100, 20, 3]
    values = ScanInfo(make_cloud(points)).get_diagnostic_values()
    assert values["ground"] == "1.80 m below the sensor at (100.0, 20.0, 3.0), tilted by 5.0 degrees"
    assert values["beams"] == "16, from -15.0 to 15.0 degrees"
    ground = PREPROCESSOR.process_scan(points).ground
    assert ScanInfo(make_cloud(points), ground=ground).get_diagnostic_values() == values
