import json

import numpy as np
import pytest
import yaml
from helpers import (
    TINY_RECIPE,
    read_clouds,
    simulate_drive,
    simulate_scan,
    write_a2d2,
    write_bag,
    write_kitti_scan,
    write_nuscenes,
    write_recipe,
    write_semantickitti,
)

from lidar_seg_ros.datasets import open_dataset
from lidar_seg_ros.io.bag_writer import create_bag
from lidar_seg_ros.io.point_cloud import append_fields, append_labels, get_positions, pack_columns
from lidar_seg_ros.io.ros_types import make_ros2_header
from lidar_seg_ros.io.scan_files import write_scan
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.model.classes import SEMANTICKITTI_CLASSES, STANDARD_CLASSES


def select_xyz(cloud):
    return np.rec.fromarrays([cloud[axis] for axis in "xyz"], names="x,y,z").view(np.ndarray)


@pytest.mark.parametrize("bag", ["bag", "bag.db3", "bag.bag"])
def test_convert_round_trip_preserves_semantickitti_files(run_cli, tmp_path, bag):
    original = write_semantickitti(tmp_path / "original", frames=3) / "sequences/08"
    run_cli("convert", tmp_path / "original", "-o", tmp_path / bag)
    run_cli("convert", tmp_path / bag, "-o", tmp_path / "restored", "--no-poses")
    restored = tmp_path / "restored/sequences/00"
    files = [path.relative_to(original) for path in original.glob("*/*")]
    assert len(files) == 6
    assert [(restored / name).read_bytes() for name in files] == [(original / name).read_bytes() for name in files]
    np.testing.assert_allclose(np.loadtxt(restored / "times.txt"), [0, 0.1, 0.2])
    assert np.loadtxt(restored / "poses.txt").shape == (3, 12)
    assert open_dataset(tmp_path / "restored", "train").get_pose(0) is None


@pytest.mark.parametrize("write_dataset", [write_semantickitti, write_nuscenes, write_a2d2])
def test_convert_preserves_confusion_matrix(run_cli, tmp_path, write_dataset):
    run_cli("convert", write_dataset(tmp_path / "original"), "-o", tmp_path / "bag")
    run_cli("convert", tmp_path / "bag", "-o", tmp_path / "restored", "--split", "val", "--no-poses")
    run_cli("segment", tmp_path / "bag", "-o", tmp_path / "labeled")
    confusions = []
    for name in ("original", "bag", "restored", "labeled"):
        run_cli("evaluate", tmp_path / name, "--json", tmp_path / f"{name}.json")
        confusions.append(json.loads((tmp_path / f"{name}.json").read_text())["confusion"])
    assert confusions == confusions[:1] * 4


def test_convert_writes_trainable_sequence_from_unlabeled_bag(run_cli, tmp_path, street_cloud):
    assert "unlabeled" in run_cli(
        "convert", write_bag(tmp_path / "bag", [select_xyz(street_cloud)]), "-o", tmp_path / "dataset"
    )
    ((cloud, raw_ids, _),) = open_dataset(tmp_path / "dataset", "train")
    truth = street_cloud["truth"][street_cloud["truth"] > 0]
    np.testing.assert_array_equal(
        get_positions(cloud), get_positions(street_cloud)[street_cloud["truth"].reshape(-1) > 0]
    )
    assert not raw_ids.any()

    recipe = write_recipe(tmp_path / "recipe.yaml", "cross-sensor", **TINY_RECIPE, datasets=["dataset"], steps=2)
    train_arguments = "train", recipe, "--data", tmp_path, "-o", tmp_path / "model.safetensors"
    assert "label them" in run_cli(*train_arguments, status=1)
    truth.astype("<u4").tofile(tmp_path / "dataset/sequences/00/labels/000000.label")
    assert "wrote" in run_cli(*train_arguments)


def test_convert_writes_predictions_of_labeled_bag(run_cli, tmp_path, street_cloud):
    run_cli("segment", write_bag(tmp_path / "bag", [select_xyz(street_cloud)]), "-o", tmp_path / "labeled")
    assert "the model's labels" in run_cli("convert", tmp_path / "labeled", "-o", tmp_path / "dataset")
    (labeled,) = read_clouds(tmp_path / "labeled", "/points/labeled")
    expected = [STANDARD_CLASSES[label].file_id for label in labeled["label"][street_cloud["truth"] > 0]]
    assert open_dataset(tmp_path / "dataset", "train")[0].class_ids.tolist() == expected
    assert "no ground truth" in run_cli("evaluate", tmp_path / "labeled", "--topic", "/points/labeled", status=1)


@pytest.mark.parametrize(("field", "dtype", "options"), [("label", "u4", ()), ("tag", "f4", ("--truth-field", "tag"))])
def test_convert_reads_custom_truth_field(run_cli, tmp_path, street_cloud, field, dtype, options):
    bag = write_bag(
        tmp_path / "bag", [append_fields(select_xyz(street_cloud), {field: street_cloud["truth"].astype(dtype)})]
    )
    run_cli("convert", bag, "-o", tmp_path / "dataset", *options)
    np.testing.assert_array_equal(
        open_dataset(tmp_path / "dataset", "train")[0].class_ids, street_cloud["truth"][street_cloud["truth"] > 0]
    )
    assert "expected class ids in the field 'x'" in run_cli("evaluate", bag, "--truth-field", "x", status=1)


def test_convert_appends_only_new_sequences(run_cli, tmp_path):
    convert_arguments = "convert", write_bag(tmp_path / "bag", [simulate_scan("VLP-16")]), "-o", tmp_path / "dataset"
    run_cli(*convert_arguments)
    assert "add to it with --sequence" in run_cli(*convert_arguments, status=1)
    assert "already exists" in run_cli(*convert_arguments, "--sequence", "00", status=1)
    assert "plain name" in run_cli(*convert_arguments, "--sequence", "../out", status=1)
    run_cli(*convert_arguments, "--sequence", "yard", "--split", "val")
    run_cli(*convert_arguments, "--sequence", "11")
    sequences = (
        [paths.sequence for paths in open_dataset(tmp_path / "dataset", split).frames] for split in ("train", "val")
    )
    assert list(sequences) == [["00", "11"], ["yard"]]


def test_convert_leaves_no_partial_output_on_error(run_cli, tmp_path, street_cloud):
    bag = write_bag(tmp_path / "bag", [street_cloud, select_xyz(street_cloud)])
    assert "scan 1: expected one class id" in run_cli("convert", bag, "-o", tmp_path / "dataset", status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["bag"]


def label_cloud(labels, palette):
    """Return a cloud with one point for each of `labels`, as a model with `palette` labels it."""
    x = np.arange(len(labels), dtype=np.float32) + 2
    cloud = pack_columns({"x": x, "y": x, "z": x})[None]
    return append_labels(cloud, np.array(labels, np.uint8), np.ones_like(x), np.array(palette, np.uint8))


def read_metadata(root):
    return yaml.safe_load((root / "sequences/00/lidar_seg.yaml").read_text())


def test_convert_uses_recorded_classes(run_cli, tmp_path):
    classes = ClassSet("common6").get_model_classes()
    with create_bag(tmp_path / "bag") as bag:
        bag.record_model_classes("/points", classes)
        bag.write_cloud("/points", 1, make_ros2_header(1, "lidar"), label_cloud([6, 2], [c.colour for c in classes]))
    run_cli("convert", tmp_path / "bag", "-o", tmp_path / "dataset")
    assert open_dataset(tmp_path / "dataset", "train")[0].class_ids.tolist() == [70, 30]


def test_convert_detects_other_classes_from_rgb_in_any_scan(run_cli, tmp_path):
    palette = [point_class.colour for point_class in ClassSet("common6").get_model_classes()]
    bag = write_bag(tmp_path / "bag", [label_cloud([1], palette), label_cloud([1, 6], palette)])
    output = run_cli("convert", bag, "-o", tmp_path / "dataset", "--no-poses", status=1)
    assert "scan 1: a model with other classes" in output
    assert "--model" in output
    assert not (tmp_path / "dataset").exists()


def test_convert_reads_default_bag_of_release_0_3_0(run_cli, tmp_path):
    palette = [point_class.colour for point_class in SEMANTICKITTI_CLASSES]
    palette[7] = (255, 40, 200)
    run_cli("convert", write_bag(tmp_path / "bag", [label_cloud(range(20), palette)]), "-o", tmp_path / "dataset")
    expected = [0, 10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81]
    assert open_dataset(tmp_path / "dataset", "train")[0].class_ids.tolist() == expected


def test_evaluate_warns_of_predicted_truth_after_every_conversion(run_cli, tmp_path, street_cloud):
    run_cli("segment", write_bag(tmp_path / "bag", [select_xyz(street_cloud)]), "-o", tmp_path / "labeled")
    run_cli("convert", tmp_path / "labeled", "-o", tmp_path / "dataset", "--sequence", "00", "--split", "val")
    expected = {"format_version": 2, "ids": "semantickitti", "split": "val", "labels": "predictions"}
    assert read_metadata(tmp_path / "dataset") == expected
    run_cli("subsample", tmp_path / "dataset", "-o", tmp_path / "subsampled", "--sensor", "VLP-16")
    run_cli("convert", tmp_path / "subsampled", "-o", tmp_path / "truth.mcap")
    run_cli("convert", tmp_path / "truth.mcap", "-o", tmp_path / "restored", "--split", "val")
    for name in ("dataset", "truth.mcap", "restored"):
        assert "a model's predictions" in run_cli("evaluate", tmp_path / name, "--json", tmp_path / f"{name}.json")
        assert json.loads((tmp_path / f"{name}.json").read_text())["predicted_truth"]
    (tmp_path / "dataset/sequences/00/lidar_seg.yaml").write_text(yaml.safe_dump(expected | {"labels": "truth"}))
    assert "a model's predictions" not in run_cli("evaluate", tmp_path / "dataset")


def test_convert_estimates_poses_from_all_files_and_writes_every_nth(run_cli, tmp_path):
    (tmp_path / "scans").mkdir()
    for number, (points, _, _) in enumerate(simulate_drive(1, 5, "HDL-32E"), 8):  # 10.pcd follows 9.pcd
        columns = dict(zip("xyz", points.T, strict=True), intensity=np.full(len(points), 51, np.float32))
        write_scan(pack_columns(columns)[None], tmp_path / f"scans/{number}.pcd")
    assert "3 scans" in run_cli("convert", tmp_path / "scans", "-o", tmp_path / "dataset", "--every", 2)
    dataset = open_dataset(tmp_path / "dataset", "train")
    np.testing.assert_allclose([dataset.get_pose(i)[:3, 3] for i in range(3)], np.outer([0, 2, 4], [1, 0, 0]), atol=0.2)
    np.testing.assert_allclose([dataset.get_time_s(i) for i in range(3)], [0, 0.2, 0.4])
    np.testing.assert_allclose(dataset[0].cloud["intensity"], 0.2)


def test_convert_writes_given_poses_relative_to_first(run_cli, tmp_path):
    for number in range(2):
        write_kitti_scan(tmp_path / f"drive/velodyne/{number:06}.bin", simulate_drive(1, 5, "HDL-32E")[number][0])
    (tmp_path / "drive/poses.txt").write_text("".join(f"0 -1 0 500000.25 1 0 0 {y} 0 0 1 0\n" for y in (4e6, 4e6 + 1)))
    assert "given poses" in run_cli("convert", tmp_path / "drive", "-o", tmp_path / "dataset")
    np.testing.assert_allclose(open_dataset(tmp_path / "dataset", "train").get_pose(1)[:3, 3], [1, 0, 0], atol=1e-6)
    assert read_metadata(tmp_path / "dataset")["first_pose"][3::4] == [500000.25, 4e6, 0]


def test_convert_keeps_precision_of_georeferenced_scan(run_cli, tmp_path):
    points = simulate_drive(1, 5, "HDL-32E")[0][0] + np.array([5e5, 4e6, 300])
    write_scan(pack_columns(dict(zip("xyz", points.T, strict=True)))[None], tmp_path / "a.pcd")
    run_cli("convert", tmp_path / "a.pcd", "-o", tmp_path / "dataset")
    offsets = get_positions(open_dataset(tmp_path / "dataset", "train")[0].cloud)
    center = np.array(read_metadata(tmp_path / "dataset")["first_pose"][3::4])
    np.testing.assert_allclose(offsets + center, points, rtol=0, atol=1e-4)


def test_convert_writes_no_poses_for_unrelated_scans(run_cli, tmp_path):
    bag = write_bag(tmp_path / "bag", [simulate_scan("HDL-32E", 450, seed) for seed in (1, 2, 3)])
    assert "no poses" in run_cli("convert", bag, "-o", tmp_path / "dataset")
    assert open_dataset(tmp_path / "dataset", "train").get_pose(2) is None


def test_convert_writes_scan_files_to_bag(run_cli, tmp_path, street_cloud):
    write_scan(street_cloud, tmp_path / "a.pcd")
    run_cli("convert", tmp_path / "a.pcd", "-o", tmp_path / "a.mcap")
    (cloud,) = read_clouds(tmp_path / "a.mcap", "/points")
    np.testing.assert_array_equal(cloud["truth"], street_cloud["truth"])


def test_convert_refuses_to_drop_labels_of_sequence_directory(run_cli, tmp_path):
    directory = write_semantickitti(tmp_path / "data") / "sequences/08"
    assert "--sequence 08" in run_cli("convert", directory, "-o", tmp_path / "a.mcap", status=1)
