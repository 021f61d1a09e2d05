import numpy as np
import pytest
from helpers import get_valid_returns
from hypothesis import given
from hypothesis import strategies as st

from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.sensor.angles import compute_elevations
from lidar_seg_ros.sensor.layouts import load_layout
from lidar_seg_ros.simulation.ray_casting import (
    BOX,
    CYLINDER,
    ELLIPSOID,
    Material,
    cast_rays,
    compute_ray_directions,
    make_primitive,
    transform_assets,
)
from lidar_seg_ros.simulation.street import Street


def cast_from_origin(primitives, rays):
    ranges = np.full(len(rays), 100, np.float32)
    class_ids = np.zeros(len(rays), np.int32)
    cast_rays(np.array(primitives), np.zeros(3), rays, ranges, class_ids, np.random.default_rng(0))
    return ranges, class_ids


def test_street_scan_follows_custom_layout():
    layout = load_layout([-20, -7.5, -3, 0.25, 9])
    cloud = Street().scan(layout, height=2.5)
    points, ring, class_ids = get_valid_returns(cloud)
    assert cloud.shape == (5, layout.columns)
    np.testing.assert_allclose(compute_elevations(points), layout.elevations[ring], atol=1e-3)
    np.testing.assert_allclose(points[class_ids == ClassId.ROAD, 2], -2.5, atol=0.03)
    assert {ClassId.CAR, ClassId.BUILDING, ClassId.VEGETATION} < set(class_ids.tolist())
    assert np.isnan(cloud["x"][cloud["truth"] == ClassId.UNLABELED]).all()


@given(st.sampled_from([BOX, ELLIPSOID, CYLINDER]), st.integers(0, 1000))
def test_cast_rays_matches_ray_marching(shape, seed):
    rng = np.random.default_rng(seed)
    center = rng.uniform(-6, 6, 3)
    half_size = rng.uniform(0.3, 4, 3)
    heading = rng.uniform(0, 7)
    rays = compute_ray_directions(rng.uniform(-1.5, 1.5, 300), rng.uniform(-4, 4, 300))
    asset = make_primitive(shape, (0, 0, 0), half_size, Material(ClassId.CAR))[None]
    ranges, class_ids = cast_from_origin(transform_assets([asset], center[None], np.array([heading])), rays)

    sample_ranges = np.arange(0, 18, 0.01)
    x, y, z = np.moveaxis(rays[:, None] * sample_ranges[:, None] - center, 2, 0)
    cos, sin = np.cos(heading), np.sin(heading)
    x, y, z = abs(cos * x + sin * y) / half_size[0], abs(cos * y - sin * x) / half_size[1], abs(z) / half_size[2]
    inside_mask = {
        BOX: np.maximum(np.maximum(x, y), z),
        ELLIPSOID: x * x + y * y + z * z,
        CYLINDER: np.maximum(x * x + y * y, z),
    }[shape] <= 1
    hit_mask = inside_mask.any(axis=1) & ~inside_mask[:, 0]
    assert (class_ids[hit_mask] == ClassId.CAR).all()
    assert np.count_nonzero(class_ids[~hit_mask]) <= 2  # ray marching can step over a corner
    np.testing.assert_allclose(ranges[hit_mask], sample_ranges[inside_mask.argmax(axis=1)][hit_mask], atol=0.011)


def test_cast_rays_miss_fraction_equals_transmittance():
    rays = compute_ray_directions(np.zeros(1), np.linspace(-0.3, 0.3, 2000))
    fence = make_primitive(BOX, (5, 0, 0), (0.1, 5, 5), Material(ClassId.FENCE, transmittance=0.7))
    _, class_ids = cast_from_origin([fence], rays)
    assert np.mean(class_ids == ClassId.UNLABELED) == pytest.approx(0.7, abs=0.05)
