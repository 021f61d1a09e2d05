import numpy as np
import pytest
from box_scenes import make_rotation, scan_boxes
from helpers import get_valid_returns, simulate_scan, tilt_points

from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.preprocessing.ground import GroundPlane, fit_ground_plane
from lidar_seg_ros.preprocessing.orientation import estimate_orientation


@pytest.mark.parametrize("sensor", ["VLP-16", "HDL-64E"])
@pytest.mark.parametrize(("tilt", "z_offset"), [(0, 0), (8, 0), (-40, 0), (0, 1.8), (5, -4)])
def test_ground_plane_maps_road_to_zero_height(sensor, tilt, z_offset):
    points, _, truth = get_valid_returns(simulate_scan(sensor))
    transformed = tilt_points(points + np.float32([0, 0, z_offset]), tilt)
    ground = estimate_orientation(transformed, None, is_origin_approximate=False).ground
    leveled = ground.level_points(transformed)
    # The plane lies between the road and the lawns, which are 0.19 m higher.
    assert np.percentile(abs(leveled[truth == ClassId.ROAD, 2]), 95) < 0.2
    assert ground.tilt == pytest.approx(abs(tilt), abs=0.5)
    assert ground.height == pytest.approx(1.8 - z_offset, abs=0.2)
    np.testing.assert_allclose(
        np.linalg.norm(leveled - leveled[0], axis=1), np.linalg.norm(transformed - transformed[0], axis=1), atol=1e-3
    )


def test_fit_ground_plane_ignores_reflections_below_road():
    points, _, _ = get_valid_returns(simulate_scan("HDL-32E"))
    with_reflections = np.vstack([points, points[::400] - np.float32([0, 0, 2])])
    assert fit_ground_plane(with_reflections).height == pytest.approx(fit_ground_plane(points).height, abs=0.05)


@pytest.mark.parametrize(
    ("points", "expected_height"),
    [([[3, 0, -1]], 1.7), ([[5, y, z] for y in range(9) for z in range(-3, 4)], 3), ([[500, 0, -1]], 1.7)],
)
def test_fit_ground_plane_marks_assumed_plane_as_unmeasured(points, expected_height):
    ground = fit_ground_plane(np.array(points, np.float32))
    assert (ground.tilt, ground.height, ground.is_measured) == (0, expected_height, False)


@pytest.mark.parametrize(("pattern", "height"), [("16 beams", 6), ("16 beams", 8), ("forward", 7), ("32 beams", 7)])
def test_fit_ground_plane_finds_ground_from_pole(pattern, height):
    ground = fit_ground_plane(scan_boxes("street", pattern, height))
    assert ground.height == pytest.approx(height, abs=0.15)
    assert ground.tilt < 0.5


@pytest.mark.parametrize(("pattern", "height"), [("forward", 3.1), ("forward", 1.8), ("16 beams", 1.8)])
def test_fit_ground_plane_prefers_raised_road_to_larger_fields(pattern, height):
    ground = fit_ground_plane(scan_boxes("embankment", pattern, height))
    assert ground.height == pytest.approx(height, abs=0.1)
    assert ground.tilt < 1


def make_bank(slope):
    """Return a patch of terrain 8 to 14 m to the left, whose near edge is 1.8 m below the sensor."""
    x, y = np.mgrid[-5:5:0.2, 8:14:0.2].reshape(2, -1)
    return np.column_stack([x, y, slope * (y - 8) - 1.8]).astype(np.float32)


@pytest.mark.parametrize("slope", [-0.2, 0.1, 0.3])
def test_fit_ground_plane_does_not_extrapolate_distant_bank(slope):
    ground = fit_ground_plane(make_bank(slope))
    assert ground.height == pytest.approx(1.8, abs=0.3)
    assert ground.tilt == 0


def test_fit_ground_plane_does_not_take_top_of_hedge_for_ground():
    x, y = np.mgrid[-2:2:0.2, 3:5:0.2].reshape(2, -1)
    wall_x, wall_z = np.mgrid[-4:4:0.05, -1.3:1:0.05].reshape(2, -1)
    points = np.vstack([np.column_stack([x, y, 0 * x - 0.6]), np.column_stack([wall_x, 0 * wall_x + 8, wall_z])])
    assert not fit_ground_plane(points.astype(np.float32)).is_measured


def test_fit_ground_plane_follows_nearby_ground_of_pitched_camera():
    mounting = make_rotation(pitch=20)
    points = scan_boxes("plain", "camera", 0.6, mounting)
    ground = fit_ground_plane(points[np.linalg.norm(points, axis=1) < 6])
    np.testing.assert_allclose(ground.normal, mounting[2], atol=0.01)


def test_fit_ground_plane_drops_contradicted_previous_plane():
    x, y = np.mgrid[-15:15:0.5, -15:15:0.5].reshape(2, -1)
    points = np.column_stack([x, y, np.where(y > -12, -1.5, -2.5)]).astype(np.float32)
    previous = GroundPlane(np.array([0.0, 0, 1]), 2.5)
    assert fit_ground_plane(points, previous=previous).height == pytest.approx(1.5, abs=0.05)


def test_level_input_points_keeps_precision_of_utm_coordinates():
    origin = np.array([512345.678, 5412345.678, 300.0])
    ground = GroundPlane(np.array([0.0, 0, -1]), 2.0, origin)
    leveled = ground.level_input_points(origin + np.array([[1.001, 2.002, 0.5]]))
    np.testing.assert_allclose(leveled, [[1.001, -2.002, 1.5]], atol=1e-5)
