import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lidar_seg_ros import InputError
from lidar_seg_ros.sparse.backend import ConvSpec, ConvType
from lidar_seg_ros.sparse.numba_backend.kernel_map import KernelMapCache
from lidar_seg_ros.sparse.voxels import MAX_LEVELS, collate_keys, decode_morton_keys, voxelize


def make_corner_keys(extent):
    """Return the keys of the 8 corners of a cube that is `extent` voxels wide."""
    return voxelize(np.ascontiguousarray(np.argwhere(np.ones((2, 2, 2))) * (extent - 1), np.float32), 1).keys


@given(st.integers(0, 1000), st.integers(1, 500), st.sampled_from([0.3, 5, 900]))
def test_voxelize_groups_points_by_rounded_coordinates(seed, point_count, extent_m):
    points = np.random.default_rng(seed).uniform(-extent_m, extent_m, (point_count, 3)).astype(np.float32)
    voxels = voxelize(points, 0.25)
    expected = np.floor(points * np.float32(4) + np.float32(0.5)).astype(int)
    cells = decode_morton_keys(voxels.keys)
    assert len(np.unique(cells[voxels.point_to_voxel] - expected, axis=0)) == 1
    assert len(cells) == len(np.unique(expected, axis=0))
    assert (np.diff(voxels.keys) > 0).all()


def test_voxelize_keeps_siblings_contiguous_at_every_level():
    cells = decode_morton_keys(voxelize(np.random.default_rng(0).normal(0, 8, (5000, 3)).astype(np.float32), 0.5).keys)
    for level in range(1, MAX_LEVELS):
        run_count = 1 + np.diff(cells >> level, axis=0).any(axis=1).sum()
        assert run_count == len(np.unique(cells >> level, axis=0))


# 18,000 voxels are 900 m at 5 cm. The last two cases fill the key space.
@pytest.mark.parametrize(
    ("extent", "scan_count"), [(512, 2), (18_000, 17), (18_000, 2000), (36_000, 600), (1 << 18, 64), (1 << 20, 1)]
)
def test_collate_keys_separates_scans(extent, scan_count):
    scan_keys = make_corner_keys(extent)
    keys = collate_keys([scan_keys] * scan_count)
    assert keys[0] >= 0
    assert (np.diff(keys) > 0).all()
    cells = decode_morton_keys(keys).reshape(scan_count, 8, 3)
    assert (cells - cells[:, :1] == decode_morton_keys(scan_keys)).all()

    def count_pairs(keys):
        kernel_maps = KernelMapCache(keys, MAX_LEVELS)
        specs = (ConvSpec(ConvType.SUBMANIFOLD, level) for level in range(MAX_LEVELS))
        return np.array([np.diff(kernel_maps[spec].bounds).sum() for spec in specs])

    np.testing.assert_array_equal(count_pairs(keys), scan_count * count_pairs(scan_keys))


def test_collate_keys_extends_small_batch_along_x_only():
    cells = decode_morton_keys(collate_keys([make_corner_keys(1000)] * 64))
    assert cells[:, 1:].max() == 999


@pytest.mark.parametrize(("extent", "max_scan_count"), [(1 << 18, 64), (1 << 20, 1)])
def test_collate_keys_rejects_batch_beyond_key_space(extent, max_scan_count):
    with pytest.raises(InputError, match=f"at most {max_scan_count} scans .* got {max_scan_count + 1}"):
        collate_keys([make_corner_keys(extent)] * (max_scan_count + 1))
