from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import get_valid_returns, simulate_scan, write_recipe, write_semantickitti

from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.datasets import open_dataset
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.preprocessing.beam_matching import BEAM_HALF_WIDTH_DEG, match_beams
from lidar_seg_ros.preprocessing.ground import fit_ground_plane
from lidar_seg_ros.preprocessing.preprocessor import Preprocessor
from lidar_seg_ros.sensor.beams import find_beams
from lidar_seg_ros.sensor.layouts import load_layout
from lidar_seg_ros.training.data import emulation, field_effects, transforms
from lidar_seg_ros.training.data.instance_bank import InstanceBank
from lidar_seg_ros.training.data.scene import GROUND_ROLES, Scene, Sector, encode_class_ids
from lidar_seg_ros.training.data.scene_sampler import SceneSampler
from lidar_seg_ros.training.recipe import load_recipe

LAYOUT_FRACTIONS = {"none": 0.4, "HDL-32E": 0.3, "VLP-16": 0.3}


def make_street_scene(sensor="HDL-64E", seed=0):
    points, _, class_ids = get_valid_returns(simulate_scan(sensor, seed=seed))
    return Scene(points, encode_class_ids(class_ids, "semantickitti"))


def create_dataset(directory, frame_count):
    return open_dataset(write_semantickitti(directory, frame_count, "HDL-64E"), "train")


def create_sampler(dataset, directory, recipe_name, **overrides):
    recipe = load_recipe(write_recipe(directory / "recipe.yaml", recipe_name, **overrides))
    return SceneSampler(dataset, recipe, ClassSet("common6"))


def aggregate_sweeps(dataset, directory):
    """Return scan 1 of `dataset` before and after sweep aggregation."""
    sampler = create_sampler(dataset, directory, "cross-sensor")
    scene = sampler._get_scan(1).scene
    return scene, sampler._aggregate_sweeps(scene, 1, Sector(0, 180), np.random.default_rng(0))


def record_results(monkeypatch, function_name):
    """Return a list that receives each result of a function of `emulation`."""
    function = getattr(emulation, function_name)
    results = []

    def record_call(*arguments):
        results.append(function(*arguments))
        return results[-1]

    monkeypatch.setattr(emulation, function_name, record_call)
    return results


def resample_with_indices(scene, sensor_mode, seed):
    """Return the resampled scene and the source index of each point, which is passed through the intensity."""
    indexed_scene = scene._replace(intensity=np.arange(len(scene.points), dtype=np.float32))
    result = emulation.resample_scene(indexed_scene, sensor_mode, np.random.default_rng(seed))
    return result, result.intensity.astype(int)


def compute_beam_mask(points, layout, rotation, origin):
    """Return the mask of the points that lie on a beam of a sensor with these extrinsics."""
    x, y, z = rotation @ (points - origin).T
    elevations = np.degrees(np.arctan2(z, np.hypot(x, y)))
    return abs(elevations[:, None] - layout.elevations).min(axis=1) <= BEAM_HALF_WIDTH_DEG + 0.03


def test_layout_assignment_matches_fractions():
    assignments = [emulation.assign_sequence_layouts("abcdefghij", LAYOUT_FRACTIONS, seed) for seed in (0, 1)]
    for assignment in assignments:
        layout_counts = Counter(layout and layout.name for layout in assignment.values())
        assert layout_counts == {None: 4, "HDL-32E": 3, "VLP-16": 3}
    assert assignments[0] != assignments[1]


def test_sequence_layout_keeps_same_points_as_inference(tmp_path):
    sampler = create_sampler(create_dataset(tmp_path, 1), tmp_path, "study-plain", sequence_layouts={"VLP-16": 1})
    scene = sampler.sample_scene(180, np.random.default_rng(0))
    points = get_valid_returns(simulate_scan("HDL-64E", 450))[0]
    kept_indices = match_beams(points, find_beams(points), load_layout("VLP-16")).kept
    np.testing.assert_array_equal(scene.points[:, 2], points[kept_indices, 2])


def test_scene_sampler_preprocesses_cached_scan_once(tmp_path, monkeypatch):
    process_scan = Mock(wraps=Preprocessor.process_scan)
    monkeypatch.setattr(Preprocessor, "process_scan", lambda *arguments: process_scan(*arguments))
    sampler = create_sampler(create_dataset(tmp_path, 1), tmp_path, "study-plain")
    for seed in range(3):
        sampler.sample_scene(180, np.random.default_rng(seed))
    assert process_scan.call_count == 1


def test_row_drop_removes_complete_beams():
    points, ring, _ = get_valid_returns(simulate_scan("HDL-64E"))
    kept_indices = emulation.subsample_points(
        points, find_beams(points, ring), "row_drop", None, np.random.default_rng(0)
    )
    kept_fractions = np.bincount(ring[kept_indices], minlength=64) / np.bincount(ring)
    assert set(kept_fractions) == {0, 1}


def test_aggregate_sweeps_aligns_scans_by_pose(tmp_path):
    scene, aggregated = aggregate_sweeps(create_dataset(tmp_path, 3), tmp_path)
    assert len(aggregated.points) > 2.9 * len(scene.points)
    # A pole's diameter is 18 cm, and the scans are 1 m apart.
    x, y, _ = aggregated.points[aggregated.global_class_ids == ClassId.POLE].T
    pole_x = x[(abs(x - 8) < 4) & (y > 0)]
    assert len(pole_x) > 150
    assert np.ptp(pole_x) < 0.3


def test_aggregate_sweeps_excludes_moving_classes_of_other_scans(tmp_path):
    dataset = create_dataset(tmp_path, 3)
    dataset.moving_class_ids = (ClassId.CAR,)
    scene, aggregated = aggregate_sweeps(dataset, tmp_path)
    counts_before = Counter(scene.global_class_ids.tolist())
    counts_after = Counter(aggregated.global_class_ids.tolist())
    assert counts_after[ClassId.CAR] == counts_before[ClassId.CAR] > 0
    assert counts_after[ClassId.ROAD] > 2 * counts_before[ClassId.ROAD]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("sensor_mode", ["rig", "scan_pattern", "low_mount"])
def test_resample_scene_preserves_point_labels(sensor_mode, seed):
    scene = make_street_scene("OS1-128")
    result, source_indices = resample_with_indices(scene, sensor_mode, seed)
    assert 500 < len(result.points) < 0.8 * len(scene.points)
    np.testing.assert_array_equal(result.global_class_ids, scene.global_class_ids[source_indices])
    assert np.median(abs(result.points[result.global_class_ids == ClassId.ROAD, 2] + 1.8)) < 0.05


@pytest.mark.parametrize("seed", range(6))
def test_scan_pattern_selects_points_on_beams_of_displaced_sensor(seed, monkeypatch):
    layouts = record_results(monkeypatch, "sample_layout")
    extrinsics = record_results(monkeypatch, "sample_extrinsics")
    scene = make_street_scene("OS1-128")
    result, source_indices = resample_with_indices(scene, "scan_pattern", seed)
    np.testing.assert_array_equal(result.points, scene.points[source_indices])
    assert len(set(source_indices)) == len(source_indices)
    (layout,) = layouts or [emulation._SOLID_STATE_LAYOUT]
    assert compute_beam_mask(result.points, layout, *extrinsics[0]).all()
    # The new beams cross the rings of the source scan, so most of those rings are only partially kept.
    ring = get_valid_returns(simulate_scan("OS1-128"))[1]
    kept_fractions = np.bincount(ring[source_indices], minlength=128) / np.bincount(ring, minlength=128).clip(1)
    assert np.median(kept_fractions[kept_fractions > 0]) < 0.8


@pytest.mark.parametrize("seed", range(4))
def test_rig_merges_miscalibrated_sparse_sensors(seed, monkeypatch):
    layouts = record_results(monkeypatch, "sample_layout")
    extrinsics = record_results(monkeypatch, "sample_extrinsics")
    scene = make_street_scene("OS1-128")
    result, source_indices = resample_with_indices(scene, "rig", seed)
    source_points = scene.points[source_indices]
    assert 2 <= len(layouts) <= 5
    assert max(len(layout.elevations) for layout in layouts) <= 16
    beam_masks = np.array(
        [compute_beam_mask(source_points, layout, *pose) for layout, pose in zip(layouts, extrinsics, strict=True)]
    )
    assert beam_masks.any(axis=0).all()
    assert not beam_masks.all(axis=1).any()  # no single sensor explains all points
    calibration_errors_m = np.linalg.norm(result.points - source_points, axis=1)
    assert 0.001 < np.median(calibration_errors_m) < 0.5


def test_paste_instances_aligns_instances_with_ground():
    scene = make_street_scene()
    instance_ids = (scene.points[:, 0] // 4 + 50).astype(np.uint16) * 2 + (scene.points[:, 1] > 0)
    instance_bank = InstanceBank()
    instance_bank.extract_instances(scene, instance_ids)
    ground_scene = scene.select_points(scene.has_role(*GROUND_ROLES))
    result = instance_bank.paste_instances(ground_scene, 10, np.random.default_rng(0))
    pasted = result.take_points(np.arange(len(ground_scene.points), len(result.points)))
    assert set(pasted.global_class_ids) == {ClassId.PERSON, ClassId.TRUNK, ClassId.POLE}
    assert pasted.points[:, 2].min() > -1.8
    assert pasted.points[pasted.global_class_ids == ClassId.PERSON, 2].max() < 0.6


def test_extrude_structures_extends_only_tall_classes():
    scene = make_street_scene()
    result = transforms.extrude_structures(scene, fit_ground_plane(scene.points), np.random.default_rng(0))
    assert result.points[:, 2].max() > scene.points[:, 2].max() + 0.8
    assert set(result.global_class_ids[len(scene.points) :]) <= {ClassId.BUILDING, ClassId.VEGETATION}


def test_swap_sector_partitions_azimuths_between_scenes():
    source_scene = make_street_scene(seed=1)
    source_scene = source_scene._replace(global_class_ids=source_scene.global_class_ids + 1000)
    result = transforms.swap_sector(make_street_scene(), source_scene, 180, np.random.default_rng(0))
    azimuths_deg = np.degrees(np.arctan2(result.points[:, 1], result.points[:, 0])).round() % 360
    swapped_mask = result.global_class_ids >= 1000
    assert len(set(azimuths_deg[~swapped_mask])) == 179
    assert len(set(azimuths_deg[swapped_mask])) == 181


def make_leveled_scene():
    scene = make_street_scene()
    return scene.replace_points(scene.points + np.array([0, 0, 1.8], np.float32))


@pytest.mark.parametrize("seed", range(3))
def test_sweeps_merge_scans_with_small_pose_errors(seed):
    scene = make_street_scene("OS1-128")
    result, source_indices = resample_with_indices(scene, "sweeps", seed)
    np.testing.assert_array_equal(result.global_class_ids, scene.global_class_ids[source_indices])
    assert 0 < np.median(np.linalg.norm(result.points - scene.points[source_indices], axis=1)) < 0.2


def test_precipitation_adds_nearby_airborne_noise():
    scene = make_leveled_scene()
    results = [field_effects.add_precipitation(scene, np.random.default_rng(seed)) for seed in range(10)]
    for result in results:
        np.testing.assert_array_equal(result.points[: len(scene.points)], scene.points)
        assert (result.global_class_ids[len(scene.points) :] == ClassId.OUTLIER).all()
    noise = np.concatenate([result.points[len(scene.points) :] for result in results])
    assert noise[:, 2].min() > 0.19
    assert 3 < np.median(np.linalg.norm(noise, axis=1)) < 12
    assert np.count_nonzero(noise[:, 2] > 3) > 10  # above the highest beam


def test_voxel_filter_keeps_centroids_with_their_classes():
    scene = make_leveled_scene()
    result = field_effects.apply_voxel_filter(scene, np.random.default_rng(0))
    assert len(result.points) < 0.5 * len(scene.points)
    assert np.median(abs(result.points[result.global_class_ids == ClassId.ROAD, 2])) < 0.01
    assert set(result.global_class_ids) == set(scene.global_class_ids)
