"""The geometric test alone, in the worst case: every return has a ground label."""

import numpy as np
import pytest

from lidar_seg_ros.inference.ground_surface import compute_ground_mask

# (beam elevations in degrees, mounting height in meters)
SENSORS = {
    "64 beams": (np.linspace(-25, 2, 64), 1.7),
    "32 beams": (np.linspace(-30, 0, 24), 1.8),
    "16 beams, low": (np.arange(-15, 6, 2), 0.6),
}
NO_POINTS = np.empty((0, 3), np.float32)
pytestmark = pytest.mark.filterwarnings("error")
all_sensors = pytest.mark.parametrize("sensor", SENSORS)


def scan_terrain(get_height, sensor, heading_deg=0):
    """Return the (N, 3) returns within 25 m from the height field `get_height(x, y)`, and their rotated positions."""
    elevations, sensor_height = SENSORS[sensor]
    azimuths = np.radians(np.arange(-60, 60, 0.4, np.float32))[:, None]
    distances = np.arange(0.5, 25, 0.04, np.float32)
    x, y = distances * np.cos(azimuths), distances * np.sin(azimuths)
    horizon = np.maximum.accumulate((get_height(x, y) - sensor_height) / distances, axis=1)
    slopes = np.tan(np.radians(elevations))
    steps = np.array([np.searchsorted(row, slopes) for row in horizon])
    rows, beams = np.nonzero(steps < len(distances))
    steps = steps[rows, beams]
    z = sensor_height + slopes[beams] * distances[steps] + np.random.default_rng(0).normal(0, 0.005, len(rows))
    points = np.column_stack([x[rows, steps], y[rows, steps], z])
    cos, sin = np.cos(np.radians(heading_deg)), np.sin(np.radians(heading_deg))
    return points, (points @ [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]).astype(np.float32)


def find_obstacles(get_height, sensor, heading_deg=0, step_height=0.09):
    points, rotated_points = scan_terrain(get_height, sensor, heading_deg)
    return points, ~compute_ground_mask(rotated_points, NO_POINTS, step_height)


def make_box(center_x, height, center_y=0):
    return lambda x, y: height * ((abs(x - center_x) < 0.4) & (abs(y - center_y) < 0.6))


@all_sensors
@pytest.mark.parametrize("heading_deg", [0, 20, 45])
@pytest.mark.parametrize(
    "get_height",
    [
        pytest.param(lambda _, y: 0.15 * (abs(y) > 3), id="curbs"),
        pytest.param(lambda _, y: -0.15 * (abs(y) > 2), id="raised sidewalk"),
        pytest.param(lambda x, _: 0.2 * np.clip(x - 6, 0, 3), id="ramp to a plateau"),
        pytest.param(lambda x, _: -0.06 * np.maximum(x - 6, 0), id="descent"),
        pytest.param(lambda _, y: 0.15 * np.maximum(y - 3, 0), id="side slope"),
        pytest.param(make_box(7, 0.05), id="speed bump"),
    ],
)
def test_ground_mask_includes_traversable_terrain(sensor, heading_deg, get_height):
    points, obstacle_mask = find_obstacles(get_height, sensor, heading_deg)
    # At the edge of the field of view, the visible corner of a sidewalk cannot be told from an object.
    assert obstacle_mask[abs(points[:, 1]) < points[:, 0]].mean() < 0.001


@all_sensors
@pytest.mark.parametrize("heading_deg", [0, 20, 45])
@pytest.mark.parametrize("height", [0.15, 0.25, 0.6])
def test_ground_mask_excludes_boxes_at_every_distance(sensor, heading_deg, height):
    for distance in (2, 3.2, 5, 7, 9, 12):
        points, obstacle_mask = find_obstacles(make_box(distance, height), sensor, heading_deg)
        assert obstacle_mask[points[:, 2] > 0.12].all(), distance
        assert not obstacle_mask[np.hypot(points[:, 0] - distance, points[:, 1]) > 1.2].any(), distance


def test_ground_mask_excludes_pallet_against_curb():
    pallet = make_box(7, 0.15, center_y=2.4)
    points, obstacle_mask = find_obstacles(lambda x, y: np.maximum(pallet(x, y), 0.15 * (y > 3)), "64 beams")
    assert obstacle_mask[(points[:, 2] > 0.12) & (points[:, 1] < 2.4) & (points[:, 1] > 0)].all()


def test_ground_mask_excludes_box_on_slope():
    box = make_box(9, 0.2)
    points, obstacle_mask = find_obstacles(lambda x, y: 0.1 * x + box(x, y), "64 beams")
    assert obstacle_mask[points[:, 2] - 0.1 * points[:, 0] > 0.17].all()


@all_sensors
@pytest.mark.parametrize("slope_deg", [30, 45, 80])
def test_ground_mask_excludes_steep_bank(sensor, slope_deg):
    slope = np.tan(np.radians(slope_deg))
    points, obstacle_mask = find_obstacles(lambda x, _: np.clip(slope * (x - 6), 0, 3), sensor, 20)
    assert obstacle_mask[points[:, 2] > 0.45].mean() > 0.95
    assert not obstacle_mask[points[:, 0] < 5.6].any()


@all_sensors
def test_ground_mask_excludes_edge_of_wide_platform(sensor):
    points, obstacle_mask = find_obstacles(lambda x, _: 0.4 * (x > 6), sensor)
    # Where the previous beam is over 1 m away, a face that one beam hits cannot be told from a ramp.
    min_fraction = 0.8 if sensor == "64 beams" else 0.6
    assert obstacle_mask[(points[:, 2] > 0.15) & (points[:, 0] < 6.1)].mean() > min_fraction


def test_step_height_selects_obstacle_height():
    for step_height, expected in ((0.04, True), (0.2, False)):
        points, obstacle_mask = find_obstacles(make_box(7, 0.08), "64 beams", step_height=step_height)
        assert set(obstacle_mask[points[:, 2] > 0.07]) == {expected}


def test_ground_mask_ignores_reflections_below_ground():
    points = scan_terrain(lambda x, _: 0 * x, "64 beams")[1]
    points[::500, 2] -= 0.8
    assert compute_ground_mask(points, NO_POINTS, 0.09).all()


@pytest.mark.parametrize("distance", [21.9, 60, 300])
def test_ground_mask_tests_distant_points(distance):
    x, y = np.mgrid[-20:20:0.4, -20:20:0.4].reshape(2, -1)
    points = np.vstack([np.column_stack([x + distance, y, 0 * x + 2]), [distance, 0.1, 2.5]]).astype(np.float32)
    assert np.flatnonzero(~compute_ground_mask(points, NO_POINTS, 0.09)).tolist() == [len(points) - 1]


def test_ground_mask_uses_plane_without_candidates():
    points = np.float32([[1, 0, 0.02], [0, 1, 0.3], [np.inf, 0, 0], [np.nan, 0, 0], [1e30, 0, 0], [0, 0, 1e30]])
    assert compute_ground_mask(NO_POINTS, points, 0.09).tolist() == [True, False, False, False, False, False]


@pytest.mark.parametrize("floor_height", [-0.15, 0, 0.15])
def test_ground_mask_separates_unlabeled_floor_from_box(floor_height):
    points = scan_terrain(lambda x, y: floor_height + make_box(3.5, 0.15)(x, y), "16 beams, low")[1]
    is_near = points[:, 0] < 4.5
    near_points = points[is_near]
    ground_mask = compute_ground_mask(points[~is_near], near_points, 0.09)[-len(near_points) :]
    assert ground_mask[near_points[:, 2] < floor_height + 0.04].all()
    assert set(ground_mask[near_points[:, 2] > floor_height + 0.12]) == {False}
