import numpy as np

from lidar_seg_ros.sensor.angles import compute_azimuth_bins, compute_elevations

POINTS = np.vstack([np.random.default_rng(0).normal(0, 20, (20_000, 3)), np.eye(3), -np.eye(3)]).astype(np.float32)


def test_compute_elevations_matches_arctan2():
    x, y, z = POINTS.T.astype(float)
    np.testing.assert_allclose(compute_elevations(POINTS), np.degrees(np.arctan2(z, np.hypot(x, y))), atol=1e-4)


def test_compute_azimuth_bins_returns_nearest_bin():
    bins = compute_azimuth_bins(POINTS[:-1], 1800)
    errors_deg = (np.degrees(np.arctan2(POINTS[:-1, 1], POINTS[:-1, 0])) - bins / 5 + 180) % 360 - 180
    assert (bins.min(), bins.max()) == (0, 1799)
    assert abs(errors_deg).max() <= 0.1001
