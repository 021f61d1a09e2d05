import numpy as np
import pytest
from helpers import get_valid_returns, simulate_scan

from lidar_seg_ros.preprocessing.beam_matching import decimate_layout, match_beams
from lidar_seg_ros.sensor.angles import compute_elevations
from lidar_seg_ros.sensor.beams import find_beams
from lidar_seg_ros.sensor.layouts import load_layout


def match_simulated_scan(source, target):
    points, ring, _ = get_valid_returns(simulate_scan(source))
    return points, ring, match_beams(points, find_beams(points, ring), load_layout(target))


def test_match_beams_supplies_nine_vlp16_beams_from_hdl64():
    points, _, match = match_simulated_scan("HDL-64E", "VLP-16")
    assert match.missing.tolist() == [3, 5, 7, 9, 11, 13, 15]
    np.testing.assert_allclose(
        np.unique(compute_elevations(points[match.kept]).round(2)), np.arange(-15, 2, 2), atol=0.3
    )


def test_match_beams_selects_by_elevation():
    _, ring, match = match_simulated_scan("Pandar64", "VLP-16")
    selected_elevations = load_layout("Pandar64").elevations[np.unique(ring[match.kept])]
    np.testing.assert_allclose(selected_elevations, np.setdiff1d(np.arange(-15, 16, 2), match.missing), atol=1)
    assert len(selected_elevations) >= 12


def test_match_beams_uses_each_source_beam_once():
    points, _, match = match_simulated_scan("VLP-16", "OS1-128")
    assert len(match.missing) == 128 - 16
    assert len(match.kept) == len(points)


def test_match_beams_keeps_all_points_for_same_layout():
    points, _, match = match_simulated_scan("VLP-32C", "VLP-32C")
    assert match.kept.tolist() == list(range(len(points)))
    assert len(match.missing) == 0


def test_match_beams_keeps_nearest_return_per_ray():
    points, ring, _ = get_valid_returns(simulate_scan("VLP-16"))
    echoes = np.vstack([points * np.float32(1.5), points, points])
    rings = np.tile(ring, 3)
    match = match_beams(echoes, find_beams(echoes, rings), load_layout("VLP-16"))
    np.testing.assert_array_equal(echoes[match.kept], points)


def test_match_beams_selects_points_on_cones_without_source_beams():
    points = np.random.default_rng(0).normal(0, [10, 10, 1], (20_000, 3)).astype(np.float32)
    layout = load_layout("VLP-16")
    kept = match_beams(points, None, layout).kept
    assert len(kept) > 1000
    assert abs(compute_elevations(points[kept])[:, None] - layout.elevations).min(axis=1).max() <= 0.151


def test_find_nearest_kept_approximates_nearest_neighbor():
    points, _, match = match_simulated_scan("OS1-128", "HDL-32E")
    nearest = match.find_nearest_kept(points, 1000.0)
    kept = points[match.kept]
    assert nearest[match.kept].tolist() == list(range(len(kept)))
    dropped_indices = np.setdiff1d(np.flatnonzero(compute_elevations(points) < 11), match.kept)[::41]
    min_distances = np.linalg.norm(points[dropped_indices, None] - kept, axis=2).min(axis=1)
    sources = np.vstack([kept, np.full(3, np.inf)])[nearest[dropped_indices]]
    actual_distances = np.linalg.norm(points[dropped_indices] - sources, axis=1)
    assert np.mean(actual_distances < min_distances + 0.02) > 0.92  # 0.94 without the stride


def test_find_nearest_kept_respects_max_distance():
    points, _, match = match_simulated_scan("OS1-128", "HDL-32E")
    sources = np.vstack([points[match.kept], np.full(3, np.inf)])
    nearest = match.find_nearest_kept(points, 1000.0)
    is_near = np.linalg.norm(points - sources[nearest], axis=1) <= 0.5
    assert 0.5 < is_near.mean() < 1
    np.testing.assert_array_equal(match.find_nearest_kept(points, 0.5), np.where(is_near, nearest, len(match.kept)))


@pytest.mark.parametrize(
    ("sensor", "is_decimated"),
    [("VLP-16", False), ("Pandar64", False), ("OS0-128", False), ("OS1-128", True), ("VLS-128", True)],
)
def test_decimate_layout_applies_only_to_dense_scans(sensor, is_decimated):
    points, ring, _ = get_valid_returns(simulate_scan(sensor))
    layout = decimate_layout(find_beams(points, ring), max_beam_count=64, min_spacing_deg=0.4)
    assert (layout is not None) == is_decimated
    if is_decimated:
        assert np.diff(layout.elevations).min() >= 0.4
        assert 40 <= len(layout.elevations) <= 64
