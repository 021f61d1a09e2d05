import numpy as np
import pytest

from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.simulation.ray_casting import compute_ray_directions
from lidar_seg_ros.simulation.terrain import convert_stations, intersect_ground, query_terrain, sample_terrain


def test_sidewalks_are_a_curb_height_above_road():
    curb_heights = []
    stations = np.linspace(-30, 30, 40)
    side_indices = np.arange(40) % 2
    for seed in range(30):
        terrain, _ = sample_terrain(np.random.default_rng(seed))
        (_, _, road_z, _, road_ids), (_, _, side_z, _, side_ids) = (
            query_terrain(terrain, convert_stations(terrain, side_indices, stations, np.full(40, curb_distance)))
            for curb_distance in (-0.05, 0.05)
        )
        assert (road_ids == ClassId.ROAD).all()
        curb_heights.extend((side_z - road_z)[side_ids == ClassId.SIDEWALK])
    assert 0.07 < np.median(curb_heights) < 0.15


@pytest.mark.parametrize("seed", range(5))
def test_intersect_ground_returns_points_on_surface(seed):
    rng = np.random.default_rng(seed)
    terrain, _ = sample_terrain(rng)
    rays = compute_ray_directions(rng.uniform(-0.5, -0.05, 3000), rng.uniform(0, 2 * np.pi, 3000))
    origin = np.array([0, 0, 1.8], np.float32)
    ranges, class_ids = intersect_ground(terrain, origin, rays, 120.0, np.zeros(1, np.float32))
    points = origin + rays * ranges[:, None]
    _, _, heights, _, expected_class_ids = query_terrain(terrain, points[:, :2].astype(float))
    # The exceptions are on vertical faces.
    assert np.mean(abs(points[:, 2] - heights) < 0.02) > 0.9
    assert np.mean(class_ids == expected_class_ids) > 0.95
