import numpy as np
import pytest
from helpers import get_valid_returns, simulate_scan, tilt_points

from lidar_seg_ros.sensor.beams import find_beams
from lidar_seg_ros.sensor.layouts import load_layout

RING_NUMBERINGS = {
    "bottom-up": lambda ring: ring,
    "top-down": lambda ring: 127 - ring,
    "with-gaps": lambda ring: 4 * ring,
    "firing-order": lambda ring: ring * 37 % 128,
    "all-zero": lambda ring: 0 * ring,
    "out-of-range": lambda ring: ring - 10**9,
    "absent": lambda ring: None,
}


@pytest.mark.parametrize("sensor", ["VLP-16", "Pandar64", "VLS-128"])
@pytest.mark.parametrize("numbering", RING_NUMBERINGS)
def test_find_beams_is_invariant_to_ring_numbering(sensor, numbering):
    points, ring, _ = get_valid_returns(simulate_scan(sensor))
    order = np.random.default_rng(0).permutation(len(points))
    beams = find_beams(points[order], RING_NUMBERINGS[numbering](ring[order]))
    np.testing.assert_allclose(
        beams.elevations[beams.point_to_beam], load_layout(sensor).elevations[ring[order]], atol=0.01
    )


def test_find_beams_uses_point_order_for_offset_lasers():
    points, ring, _ = get_valid_returns(simulate_scan("HDL-64E")[::-1])
    points[:, 2] += np.where(ring % 2, 0.15, -0.1)
    beams = find_beams(points)
    assert len(beams.elevations) == 64
    assert len(set(zip(beams.point_to_beam.tolist(), ring.tolist(), strict=True))) == 64


@pytest.mark.parametrize("with_ring", [True, False])
@pytest.mark.parametrize("frame", ["vehicle", "tilted", "merged", "scattered"])
def test_find_beams_rejects_clouds_without_single_origin(frame, with_ring):
    points, ring, _ = get_valid_returns(simulate_scan("VLS-128"))
    if frame == "merged":
        points, ring = np.vstack([points, tilt_points(points, 11) + np.float32([1, 0.5, 0])]), np.r_[ring, ring]
    elif frame == "scattered":
        points = np.random.default_rng(0).normal(0, 10, points.shape).astype(np.float32)
    else:
        points = tilt_points(points, 8) if frame == "tilted" else points + np.float32([1, 0, 1.8])
    assert find_beams(points, ring if with_ring else None) is None


@pytest.fixture
def split_band_scan():
    """A VLP-16 scan in which each beam has a different elevation in each of five sectors, as after deskewing."""
    points, ring, _ = get_valid_returns(simulate_scan("VLP-16"))
    sector = ((np.arctan2(points[:, 1], points[:, 0]) + np.pi) // 1.3).astype(np.float32)
    points[:, 2] += np.hypot(points[:, 0], points[:, 1]) * sector * 0.004
    return points, ring


def test_find_beams_rejects_bands_at_disjoint_azimuths(split_band_scan, monkeypatch):
    points = np.random.default_rng(0).permutation(split_band_scan[0])  # so that point order gives no rings
    assert find_beams(points) is None
    # Only the concurrency test rejects this scan: without it, each band counts as a beam.
    monkeypatch.setattr("lidar_seg_ros.sensor.beams._MIN_CONCURRENT_FRACTION", 0)
    assert len(find_beams(points).elevations) > 3 * 16


@pytest.mark.parametrize("with_ring", [True, False])
def test_find_beams_merges_split_bands_by_ring_or_order(split_band_scan, with_ring):
    points, ring = split_band_scan
    beams = find_beams(points, ring if with_ring else None)
    assert len(beams.elevations) == 16
    np.testing.assert_array_equal(beams.point_to_beam, ring)


@pytest.mark.parametrize("with_ring", [True, False])
def test_find_beams_enforces_min_beam_count(with_ring):
    points, ring, _ = get_valid_returns(simulate_scan("VLP-16"))
    ring = ring if with_ring else None
    assert len(find_beams(points, ring, min_beam_count=16).elevations) == 16
    assert find_beams(points, ring, min_beam_count=17) is None


@pytest.mark.parametrize("line_count", [1, 4])
@pytest.mark.parametrize("with_ring", [True, False])
@pytest.mark.parametrize("sweep_count", [0.5, 1, 7.3])
def test_find_beams_rejects_spiral_scanner_in_small_room(sweep_count, with_ring, line_count):
    phase = np.linspace(0, 1, 20_000)
    line = np.arange(len(phase)) % line_count
    azimuth = 2 * np.pi * 40 * phase
    elevation = np.radians(20 + 25 * np.cos(2 * np.pi * sweep_count * phase) + 2.7 * line)
    directions = np.column_stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)])
    points = (directions / abs(directions / [1.5, 2, 1.2]).max(axis=1, keepdims=True)).astype(np.float32)
    assert find_beams(points, line if with_ring else None) is None
