"""The result's derived outputs, with labels that the test chooses instead of the network."""

import pickle

import numpy as np
import pytest
import torch
from numpy.lib.recfunctions import unstructured_to_structured

from lidar_seg_ros import InputError, Segmenter
from lidar_seg_ros.inference.derived_clouds import to_autoware_cloud, to_filtered_cloud, to_static_cloud
from lidar_seg_ros.inference.pipeline import VoxelPredictions
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.model.classes import STANDARD_CLASSES, PointClass


def make_patch(x, y, z, radius=0.3):
    offsets = np.mgrid[-radius:radius:0.1, -radius:radius:0.1].reshape(2, -1).T + 0.05
    return np.column_stack([offsets + np.array([x, y]), np.full(len(offsets), z - 0.5)])


# The sensor is 0.5 m above the ground.
FLOOR = make_patch(0, 0, 0, radius=8)
PARTS = {
    "missing": np.array([[np.nan, 0, 0], [0, 0, 0], [np.inf, 1, 1]]),
    "near floor": FLOOR[np.linalg.norm(FLOOR, axis=1) < 0.99],
    "near box": make_patch(0.5, 0, 0.2, radius=0.1),
    "body": make_patch(-0.3, 0, 0.4, radius=0.1),
    "floor": FLOOR[np.linalg.norm(FLOOR, axis=1) > 1.01],
    "pallet": make_patch(5, 0, 0.15),
    "object": make_patch(0, 5, 1),
}
POINTS = np.vstack(list(PARTS.values())).astype(np.float32)
PART_NAMES = np.repeat(list(PARTS), [len(points) for points in PARTS.values()])
CLOUD = unstructured_to_structured(np.column_stack([POINTS, np.arange(len(POINTS))]), names=[*"xyz", "index"])[None]
DEFAULT_OBSTACLES = {"near box", "body", "pallet", "object"}
EGO_BOX = (-0.5, -0.2, -0.3, -0.1, 0.2, 0)


def make_predictions(labels, class_count):
    """Return one voxel per point. Its label has probability 0.75, and one other label has 0.25."""
    logits = np.full((len(labels), class_count - 1), -80, np.float32)
    logits[np.arange(len(labels)), labels % (class_count - 1)] = 0
    logits[np.arange(len(labels)), labels - 1] = np.log(3)
    confidence = np.full(len(labels), 0.75, np.float32)
    point_to_voxel = np.arange(len(labels), dtype=np.uint32)
    return VoxelPredictions(labels.astype(np.uint8), confidence, point_to_voxel, lambda: torch.from_numpy(logits))


class HeightPipeline:
    """Labels the points over 0.5 m high `object_label`, and all others, including the pallet, `ground_label`."""

    def __init__(self, ground_label, object_label, class_count):
        self.labels = object_label, ground_label
        self.class_count = class_count

    def classify_points(self, points, intensity, timer):
        return make_predictions(np.where(points[:, 2] > 0.5, *self.labels), self.class_count)


@pytest.fixture
def segment_scene(segmenter):
    def segment(
        object_name="car",
        ground_name="road",
        classes=STANDARD_CLASSES,
        points=POINTS,
        up=(0, 0, 1),
        origin=(0, 0, 0),
        **options,
    ):
        instance = Segmenter(segmenter.model, segmenter.backend, beam_layout="none", min_range=1, **options)
        names = [point_class.name for point_class in classes]
        instance.classes = classes
        instance.pipeline = HeightPipeline(names.index(ground_name), names.index(object_name), len(classes))
        return instance.segment(points, up=up, origin=origin)

    return segment


def get_part_names(selection):
    """Return the names of the parts in a mask or cloud, and assert that each is complete."""
    mask = selection if selection.dtype == bool else np.isin(CLOUD["index"][0], selection["index"])
    names = set(PART_NAMES[mask])
    np.testing.assert_array_equal(mask, np.isin(PART_NAMES, list(names)))
    return names


def make_classes(**file_ids):
    classes = [PointClass(name=name, colour=(0, 0, 0), file_id=file_id) for name, file_id in file_ids.items()]
    return (STANDARD_CLASSES[0], *classes)


@pytest.mark.parametrize("object_name", ["car", "other-object", "noise"])
def test_obstacles_exclude_only_ground_and_missing_returns(segment_scene, object_name):
    result = segment_scene(object_name)
    assert get_part_names(result.obstacles) == DEFAULT_OBSTACLES
    assert get_part_names(to_filtered_cloud(CLOUD, result)) == DEFAULT_OBSTACLES


def test_obstacles_include_flat_points_with_obstacle_label(segment_scene):
    assert get_part_names(segment_scene(ground_name="person").obstacles) == DEFAULT_OBSTACLES | {"floor"}


def test_obstacles_are_invariant_to_frame(segment_scene):
    origin = np.array([5e5, 5.4e6, 300])
    points = POINTS[:, [2, 0, 1]] + origin  # the zero for a missing return moves to the sensor's position
    assert get_part_names(segment_scene(points=points, up=(1, 0, 0), origin=origin).obstacles) == DEFAULT_OBSTACLES


@pytest.mark.parametrize(("ground_name", "expected"), [("road", False), ("building", True)])
def test_plane_through_origin_removes_unlabeled_returns_only_with_ground_labels(segment_scene, ground_name, expected):
    result = segment_scene(ground_name=ground_name, points=POINTS + np.float32([0, 0, 0.5]))
    assert set(result.obstacles[PART_NAMES == "near floor"]) == {expected}


def test_obstacles_exclude_ego_box(segment_scene):
    result = segment_scene(ego_box=EGO_BOX)
    assert get_part_names(result.obstacles) == DEFAULT_OBSTACLES - {"body"}
    assert "body" not in get_part_names(to_filtered_cloud(CLOUD, result, []))


def test_obstacles_exclude_objects_below_step_height(segment_scene):
    assert get_part_names(segment_scene(step_height=0.3).obstacles) == {"body", "object"}


@pytest.mark.parametrize("step_height", [0, -0.1, 9, np.nan, "low", None])
def test_segmenter_rejects_invalid_step_height(step_height):
    with pytest.raises(InputError, match="step_height"):
        Segmenter(step_height=step_height)


def test_obstacles_include_all_returns_without_valid_return(segment_scene):
    result = segment_scene(points=np.vstack([PARTS["missing"], PARTS["near box"]]))
    assert result.obstacles.tolist() == [False] * 3 + [True] * len(PARTS["near box"])
    assert not result.probabilities.any()
    assert np.isnan(result.entropy).all()


def test_obstacles_are_independent_of_later_changes_to_input(segment_scene):
    points = POINTS.copy()
    result = segment_scene(points=points)
    points[:] = np.nan
    assert get_part_names(result.obstacles) == DEFAULT_OBSTACLES


@pytest.mark.parametrize(
    ("filter_classes", "expected"),
    [
        ([], set(PARTS) - {"missing"}),
        (["road", "noise"], DEFAULT_OBSTACLES - {"object"}),
        (["noise"], set(PARTS) - {"missing", "object"}),
        (["terrain"], DEFAULT_OBSTACLES | {"floor"}),
        (["road", "unlabeled"], {"pallet", "object"}),
    ],
)
def test_filtered_cloud_excludes_filter_classes(segment_scene, filter_classes, expected):
    assert get_part_names(to_filtered_cloud(CLOUD, segment_scene("noise"), filter_classes)) == expected


def test_filtered_cloud_rejects_unknown_class(segment_scene):
    with pytest.raises(InputError, match="'lava'"):
        to_filtered_cloud(CLOUD, segment_scene(), ["lava"])


@pytest.mark.parametrize(
    ("class_set", "names"), [("common6", ("vehicle", "road")), ("complete10", ("car", "drivable"))]
)
def test_obstacles_support_other_class_sets(segment_scene, class_set, names):
    result = segment_scene(*names, classes=ClassSet(class_set).get_model_classes())
    assert get_part_names(result.obstacles) == get_part_names(to_filtered_cloud(CLOUD, result)) == DEFAULT_OBSTACLES


def test_filtered_cloud_applies_geometry_to_custom_ground_class(segment_scene):
    result = segment_scene("shelf", "concrete", make_classes(concrete=1, shelf=2))
    assert get_part_names(to_filtered_cloud(CLOUD, result, ["concrete"])) == DEFAULT_OBSTACLES
    assert get_part_names(to_filtered_cloud(CLOUD, result, ["concrete", "shelf"])) == DEFAULT_OBSTACLES - {"object"}
    assert get_part_names(to_static_cloud(CLOUD, result)) == {"floor", "pallet", "object"}


@pytest.mark.parametrize(("object_name", "is_static"), [("car", 0), ("bicyclist", 0), ("noise", 0), ("pole", 1)])
def test_static_cloud_excludes_movable_classes(segment_scene, object_name, is_static):
    expected = {"floor", "pallet", "object"} if is_static else {"floor", "pallet"}
    assert get_part_names(to_static_cloud(CLOUD, segment_scene(object_name))) == expected


@pytest.mark.parametrize(("object_name", "class_id"), [("car", 0), ("person", 5), ("other-object", 7), ("noise", 11)])
def test_autoware_cloud_has_class_ids_and_entropy(segment_scene, object_name, class_id):
    (output,) = to_autoware_cloud(CLOUD, segment_scene(object_name), STANDARD_CLASSES)
    part_names = PART_NAMES[PART_NAMES != "missing"]
    entropy = -(0.75 * np.log(0.75) + 0.25 * np.log(0.25)) / np.log(len(STANDARD_CLASSES) - 1)
    expected_by_part = {"object": (class_id, 0.75, entropy), "floor": (8, 0.75, entropy), "body": (255, 0, np.nan)}
    for part_name, expected in expected_by_part.items():
        for field, value in zip(("class_id", "probability", "entropy"), expected, strict=True):
            np.testing.assert_allclose(output[field][part_names == part_name], value, rtol=1e-5)


def test_autoware_cloud_supports_other_class_sets(segment_scene):
    for classes, names, expected in (
        (ClassSet("common6").get_model_classes(), ("manmade", "nature"), {9, 10, 255}),
        (make_classes(concrete=1, shelf=2), ("shelf", "concrete"), {255}),
    ):
        assert set(to_autoware_cloud(CLOUD, segment_scene(*names, classes), classes)["class_id"][0]) == expected


def test_replace_predictions_preserves_obstacles(segment_scene):
    result = segment_scene(ground_name="person")
    road_label = [point_class.name for point_class in STANDARD_CLASSES].index("road")
    labels = np.full(len(result.prediction.voxels.labels), road_label)
    replaced = result.replace_predictions(make_predictions(labels, len(STANDARD_CLASSES)))
    assert set(replaced.labels) == set(replaced.probabilities.argmax(axis=1)) == {0, road_label}
    np.testing.assert_array_equal(replaced.obstacles, result.obstacles)


def test_result_is_picklable(segment_scene):
    expected = segment_scene()
    actual = pickle.loads(pickle.dumps(expected))
    np.testing.assert_array_equal(actual.obstacles, expected.obstacles)
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-6)
