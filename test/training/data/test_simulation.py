import numpy as np
import pytest
from helpers import get_valid_returns, write_recipe

from lidar_seg_ros import InputError
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.training.data.object_insertion import insert_simulated_objects
from lidar_seg_ros.training.data.scene import Scene, concatenate_scenes
from lidar_seg_ros.training.data.simulation import sample_simulated_scene
from lidar_seg_ros.training.recipe import load_recipe

SIMULATED_CLASS_NAMES = {
    *("CAR", "BICYCLE", "BUS", "MOTORCYCLE", "TRUCK", "OTHER_VEHICLE", "PERSON", "BICYCLIST", "MOTORCYCLIST"),
    *("ROAD", "PARKING", "SIDEWALK", "BUILDING", "FENCE"),
    *("VEGETATION", "TRUNK", "TERRAIN", "POLE", "TRAFFIC_SIGN", "OTHER_OBJECT"),
}


@pytest.fixture(scope="module")
def merged_scene():
    return concatenate_scenes(sample_simulated_scene(60, np.random.default_rng(seed)) for seed in range(60))


def test_simulated_scenes_contain_all_simulated_classes(merged_scene):
    class_ids = set(merged_scene.global_class_ids.tolist())
    assert {ClassId(class_id).name for class_id in class_ids} == SIMULATED_CLASS_NAMES
    assert class_ids <= set(ClassSet("semantickitti19").get_training_targets("semantickitti"))


def test_simulated_scenes_have_realistic_heights(merged_scene):
    points, class_ids, _ = merged_scene
    road_z = np.median(points[class_ids == ClassId.ROAD, 2])
    assert abs(road_z) < 0.03  # as after the ground fit of a real scan
    assert np.percentile(points[class_ids == ClassId.PERSON, 2], 99) < 2.3


def test_simulated_scene_is_deterministic():
    np.testing.assert_equal(*(sample_simulated_scene(60, np.random.default_rng(0)) for _ in range(2)))


def test_simulated_objects_occlude_scan_rays(street_cloud):
    points, _, class_ids = get_valid_returns(street_cloud)
    origin = np.array([0, 0, 1.8], np.float32)
    scene = Scene(points + origin, class_ids.astype(np.int32))
    result = insert_simulated_objects(scene, 1.8, 60, np.random.default_rng(0))
    input_ranges = np.linalg.norm(points, axis=1)
    output_ranges = np.linalg.norm(result.points - origin, axis=1)
    output_rays = (result.points - origin) / output_ranges[:, None]
    np.testing.assert_allclose(output_rays, points / input_ranges[:, None], atol=1e-4)
    assert (output_ranges < input_ranges + 0.1).all()
    assert ClassId.PERSON in result.global_class_ids[result.global_class_ids != class_ids]


def test_recipe_rejects_simulation_with_raw_features(tmp_path):
    with pytest.raises(InputError, match="no intensity"):
        load_recipe(write_recipe(tmp_path / "recipe.yaml", "study-plain", simulated=0.5))


def test_indoor_scenes_have_ground_floor_and_building_shell():
    points, class_ids, _ = concatenate_scenes(
        sample_simulated_scene(90, np.random.default_rng(seed), is_indoor=True) for seed in range(10)
    )
    floor_mask = np.isin(class_ids, [ClassId.OTHER_GROUND, ClassId.PARKING])
    assert set(class_ids[~floor_mask]) <= {ClassId.BUILDING, ClassId.OTHER_OBJECT, ClassId.PERSON, ClassId.CAR}
    assert np.percentile(abs(points[floor_mask, 2]), 99) < 0.06
    assert np.mean(class_ids[points[:, 2] > 2.3] == ClassId.BUILDING) > 0.9
    assert ClassId.OTHER_OBJECT in class_ids


def test_debris_stands_on_pavement(street_cloud):
    points, _, class_ids = get_valid_returns(street_cloud)
    scene = Scene(points + np.array([0, 0, 1.8], np.float32), class_ids.astype(np.int32))
    result = insert_simulated_objects(scene, 1.8, 0, np.random.default_rng(0), max_debris_count=30)
    assert set(result.global_class_ids[result.global_class_ids != class_ids]) <= {ClassId.OTHER_OBJECT, ClassId.PERSON}
    debris_points = result.points[result.global_class_ids == ClassId.OTHER_OBJECT]
    assert len(debris_points) > 20
    assert np.median(debris_points[:, 2]) < 0.5
    assert abs(debris_points[:, 1]).max() < 10


def test_recipe_requires_datasets_unless_fully_simulated(tmp_path):
    assert load_recipe(write_recipe(tmp_path / "recipe.yaml", "simulated")).datasets == ()
    with pytest.raises(InputError, match=r"unless simulated is 1, got 0\.5"):
        load_recipe(write_recipe(tmp_path / "recipe.yaml", "simulated", simulated=0.5))
