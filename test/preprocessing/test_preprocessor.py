import numpy as np
import pytest
from box_scenes import OPTICAL
from helpers import get_valid_returns, simulate_scan, tilt_points

from lidar_seg_ros import InputError
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.common.timing import StageTimer
from lidar_seg_ros.io.point_cloud import get_positions, get_rings
from lidar_seg_ros.preprocessing.preprocessor import PreprocessingConfig, Preprocessor, make_warm_up_scan
from lidar_seg_ros.preprocessing.scan_info import ScanInfo
from lidar_seg_ros.preprocessing.subsampler import Subsampler
from lidar_seg_ros.sensor.layouts import load_layout

CONFIG = PreprocessingConfig(voxel_size=0.2, min_range=1, most_beams=64, closest_beam_gap=0.4)
INVALID_POINTS = np.float32([[np.nan, 1, 1], [np.inf, 0, 0], [0, 0, 0], [0.5, 0.5, 0], [5000, 0, 0]])


def test_process_scan_filters_rings_with_points():
    points, ring, _ = get_valid_returns(simulate_scan("VLP-16"))
    scan = Preprocessor(CONFIG).process_scan(np.vstack([INVALID_POINTS, points]), np.r_[[99] * 5, ring])
    assert scan.point_count == 5 + len(points)
    np.testing.assert_array_equal(scan.valid_indices, 5 + np.arange(len(points)))
    np.testing.assert_array_equal(scan.points, points)
    np.testing.assert_array_equal(scan.ring, ring)
    assert scan.get_kept_mask().tolist() == [False] * 5 + [True] * len(points)


@pytest.mark.parametrize("point_count", [0, 4])
def test_process_scan_returns_none_without_valid_returns(point_count):
    assert Preprocessor(CONFIG, "VLP-16").process_scan(INVALID_POINTS[:point_count]) is None


def test_process_scan_rejects_millimeter_coordinates():
    points, _, _ = get_valid_returns(simulate_scan("VLP-16"))
    with pytest.raises(InputError, match="expected coordinates in meters"):
        Preprocessor(CONFIG).process_scan(1000 * points)


def test_process_scan_levels_only_network_points():
    points, _, truth = get_valid_returns(simulate_scan("VLP-16"))
    tilted = tilt_points(points, 10)
    scan = Preprocessor(CONFIG).process_scan(tilted)
    np.testing.assert_array_equal(scan.points, tilted)
    assert np.percentile(abs(scan.network_points[truth == ClassId.ROAD, 2]), 95) < 0.2
    assert scan.intensity is None


def test_process_scan_fits_ground_before_beam_matching():
    points, ring, _ = get_valid_returns(simulate_scan("HDL-64E"))
    expected = Preprocessor(CONFIG).process_scan(points, ring)
    actual = Preprocessor(CONFIG, "VLP-16").process_scan(points, ring)
    assert len(np.unique(ring[actual.get_kept_mask()])) == 9
    np.testing.assert_array_equal(actual.network_points, expected.network_points[actual.get_kept_mask()])


def test_process_scan_aligns_intensity_with_unleveled_points_for_raw_features():
    points, ring, _ = get_valid_returns(simulate_scan("HDL-64E"))
    points[::13] = np.nan
    intensity = np.arange(len(points)) % 256
    preprocessor = Preprocessor(CONFIG.model_copy(update={"features": "raw"}), "VLP-16")
    scan = preprocessor.process_scan(np.column_stack([points, intensity]), ring)
    np.testing.assert_array_equal(scan.network_points, points[scan.get_kept_mask()])
    np.testing.assert_allclose(scan.intensity, intensity[scan.get_kept_mask()] / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("sensor", "beam_layout", "is_decimated"),
    [
        ("OS1-128", "auto", True),
        ("OS1-128", "AUTO", True),
        ("OS1-128", "none", False),
        ("OS1-128", None, False),
        ("HDL-64E", "auto", False),
    ],
)
def test_process_scan_decimates_only_dense_scans_in_auto_mode(sensor, beam_layout, is_decimated):
    points, ring, _ = get_valid_returns(simulate_scan(sensor))
    scan = Preprocessor(CONFIG, beam_layout).process_scan(points, ring)
    assert (scan.match is not None) == is_decimated
    assert len(np.unique(ring[scan.get_kept_mask()])) == (64 if is_decimated else len(np.unique(ring)))


def test_process_scan_reports_stages_in_order():
    layout, points, ring = make_warm_up_scan()
    timer = StageTimer()
    Preprocessor(CONFIG, layout).process_scan(points, ring, timer)
    assert list(timer.durations_ms) == ["range filter", "ground fit", "beam matching", "leveling"]


def test_preprocessor_names_parameter_for_unknown_layout():
    with pytest.raises(InputError, match=r"beam_layout: .*VLP-17"):
        Preprocessor(CONFIG, "VLP-17")


def test_subsampler_keeps_same_points_as_preprocessor():
    cloud = simulate_scan("HDL-64E")
    kept_cloud, kept_mask = Subsampler(load_layout("VLP-16"))(cloud)
    scan = Preprocessor(CONFIG, "VLP-16").process_scan(get_positions(cloud), get_rings(cloud))
    np.testing.assert_array_equal(kept_mask, scan.get_kept_mask())
    assert np.unique(get_rings(kept_cloud)).tolist() == list(range(9))


@pytest.mark.parametrize("mounting", [{}, {"up": (0, -9.8, 0)}, {"up": (0, 1, 0)}, {"origin": (0, 0.5, 0)}], ids=str)
def test_subsampler_uses_same_up_and_origin_as_preprocessor(mounting):
    points = get_valid_returns(simulate_scan("HDL-64E"))[0] @ OPTICAL.astype(np.float32)
    cloud = np.rec.fromarrays(points.T, names="x,y,z").view(np.ndarray)[None]
    _, kept_mask = Subsampler(load_layout("VLP-16"))(cloud, **mounting)
    scan = Preprocessor(CONFIG, "VLP-16").process_scan(points, **mounting)
    np.testing.assert_array_equal(kept_mask, scan.get_kept_mask())


def test_scan_info_reports_same_ground_as_preprocessor():
    cloud = simulate_scan("VLP-16")
    ground = Preprocessor(CONFIG).process_scan(get_positions(cloud)).ground
    values = ScanInfo(cloud).get_diagnostic_values()
    assert values["ground"] == f"{ground.height:.2f} m below the origin, tilted by {ground.tilt:.1f} degrees"
    assert values["beams"] == "16, from -15.0 to 15.0 degrees"
    assert values["sensor"].startswith("VLP-16")
