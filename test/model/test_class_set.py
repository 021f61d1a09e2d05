import numpy as np
import pytest

from lidar_seg_ros import InputError
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.model.class_set import (
    IGNORE_INDEX,
    LABEL_SPACES,
    UNKNOWN_INDEX,
    ClassSet,
    get_raw_classes,
    list_builtin_class_sets,
)
from lidar_seg_ros.model.classes import SEMANTICKITTI_CLASSES, STANDARD_CLASSES

CLASS_NAMES = [point_class.name for point_class in SEMANTICKITTI_CLASSES]
RIDER_IDS = {31, 32, 253, 255}
KITTI_IGNORED = {0, 1, 52}
NUSCENES_IGNORED = {0, 1, 5, 7, 8, 10, 11, 13, 19, 20, 25, 29, 31}
A2D2_IGNORED = {"Non-drivable street", "Sky", "Blurred area", "Rain dirt"}
A2D2_CLUTTER = {
    *("Traffic signal 1", "Traffic signal 2", "Traffic signal 3", "Signal corpus", "Electronic traffic", "Sidebars"),
    *("Traffic guide obj.", "Speed bumper", "Road blocks", "Obstacles / trash", "Animals", "Ego car"),
}
A2D2_MANMADE = {"Buildings", "Grid structure", "Poles", "Irrelevant signs", *(f"Traffic sign {n}" for n in (1, 2, 3))}
A2D2_CYCLES = {*(f"Bicycle {n}" for n in (1, 2, 3, 4)), *(f"Small vehicles {n}" for n in (1, 2, 3))}
EXPECTED_IGNORED = {
    ("semantickitti19", "semantickitti"): KITTI_IGNORED | {99},
    ("semantickitti19", "nuscenes"): set(range(32)),
    ("semantickitti19", "a2d2"): set(get_raw_classes("a2d2").values()),
    ("street21", "semantickitti"): {0, 52},
    ("street21", "nuscenes"): set(range(32)),
    ("street21", "a2d2"): set(get_raw_classes("a2d2").values()),
    ("xmuda10", "semantickitti"): KITTI_IGNORED | {13, 16, 20, 49, 256, 257, 259},
    ("xmuda10", "nuscenes"): NUSCENES_IGNORED | {15, 16, 18, 22},
    ("xmuda10", "a2d2"): A2D2_IGNORED | {"Utility vehicle 1", "Utility vehicle 2", "Tractor"},
    ("complete10", "semantickitti"): KITTI_IGNORED | RIDER_IDS | {49, 50, 51, 80, 81, 99},
    ("complete10", "nuscenes"): NUSCENES_IGNORED | {9, 12, 28},
    ("complete10", "a2d2"): A2D2_IGNORED | A2D2_CLUTTER | A2D2_MANMADE,
    ("common6", "semantickitti"): KITTI_IGNORED | RIDER_IDS | {11, 15, 49, 99},
    ("common6", "nuscenes"): NUSCENES_IGNORED | {9, 12, 14, 21},
    ("common6", "a2d2"): A2D2_IGNORED | A2D2_CLUTTER | A2D2_CYCLES,
}


@pytest.mark.parametrize("name", list_builtin_class_sets())
@pytest.mark.parametrize("label_space", LABEL_SPACES)
def test_builtin_class_set_covers_every_raw_id(name, label_space):
    table = ClassSet(name).get_lookup_table(label_space)
    raw_classes = get_raw_classes(label_space)
    assert len(raw_classes) == {"semantickitti": 34, "nuscenes": 32, "a2d2": 55}[label_space]
    assert set(np.flatnonzero(table != UNKNOWN_INDEX)) == raw_classes.keys()
    ignored = {
        raw_classes[raw_id] if label_space == "a2d2" else raw_id for raw_id in np.flatnonzero(table == IGNORE_INDEX)
    }
    assert ignored == EXPECTED_IGNORED[name, label_space]


@pytest.mark.parametrize("name", list_builtin_class_sets())
def test_file_ids_map_to_same_classes_as_predictions(name):
    class_set = ClassSet(name)
    for classes in (SEMANTICKITTI_CLASSES, class_set.get_model_classes()):
        actual = class_set.get_lookup_table("semantickitti")[[point_class.file_id for point_class in classes]]
        np.testing.assert_array_equal(actual, class_set.map_predictions([point_class.name for point_class in classes]))


def test_class_id_enum_matches_raw_classes():
    actual = {class_id.value: class_id.name.lower().replace("_", "-") for class_id in ClassId}
    assert actual == get_raw_classes("semantickitti")


def test_semantickitti19_matches_default_model_classes():
    assert ClassSet("semantickitti19").get_model_classes() == SEMANTICKITTI_CLASSES


def test_street21_extends_semantickitti19():
    assert ClassSet("street21").get_model_classes() == STANDARD_CLASSES
    assert STANDARD_CLASSES[:20] == SEMANTICKITTI_CLASSES
    assert [point_class.name for point_class in STANDARD_CLASSES[20:]] == ["other-object", "noise"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("common6", "manmade"), ("xmuda10", "other-objects"), ("complete10", None), ("semantickitti19", None)],
)
def test_builtin_class_set_maps_other_object_and_noise(name, expected):
    class_set = ClassSet(name)
    other_object_index, noise_index = class_set.map_predictions([c.name for c in STANDARD_CLASSES])[20:]
    assert other_object_index == (list(class_set.classes).index(expected) if expected else IGNORE_INDEX)
    assert noise_index == IGNORE_INDEX


def test_class_set_loads_custom_file(tmp_path):
    (tmp_path / "yard.yaml").write_text(
        "floor: {truth: {semantickitti: [1001, road]}, predicted: [road, sidewalk]}\n"
        "pallet: {truth: {semantickitti: [1000]}, colour: [1, 2, 3]}\n"
        "cone: {truth: {nuscenes: [movable_object.trafficcone]}}\n"
        "unlabeled: {truth: {semantickitti: [7]}}\n"
    )
    class_set = ClassSet(tmp_path / "yard.yaml")
    assert class_set.get_lookup_table("semantickitti")[[1001, 40, 1000, 7, 10, 8]].tolist() == [
        0,
        0,
        1,
        IGNORE_INDEX,
        IGNORE_INDEX,
        UNKNOWN_INDEX,
    ]
    classes = class_set.get_model_classes()
    assert [(point_class.name, point_class.file_id) for point_class in classes] == [
        ("unlabeled", 0),
        ("floor", 1001),
        ("pallet", 1000),
        ("cone", 1002),
    ]
    assert classes[2].colour == (1, 2, 3)
    with pytest.raises(InputError, match=r"a\.label has the unknown class id 8"):
        class_set.check_class_ids(np.array([7, 8]), "semantickitti", "a.label")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: {truth: {a2d2: [Car 9]}}", "no class 'Car 9'.*Car"),
        ("a: {truth: {kitti: [1]}}", "kitti"),
        ("a: {truth: {semantickitti: [10]}}\nb: {truth: {semantickitti: [car]}}", "id 10 twice"),
        ("a: {truth: {}, predicted: [lorry]}", "unknown predicted class 'lorry'"),
        ("a: {truth: {}, predicted: [car]}\nb: {truth: {}, predicted: [car]}", "two classes list 'car'"),
        ("{}", "1 to 255 classes"),
    ],
)
def test_class_set_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"custom\.yaml.*{message}"):
        ClassSet(tmp_path / "custom.yaml").map_predictions(CLASS_NAMES)
