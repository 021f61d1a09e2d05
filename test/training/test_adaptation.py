import numpy as np
import pytest
import torch
from helpers import TINY_RECIPE, simulate_scan, write_bag, write_recipe, write_semantickitti

from lidar_seg_ros import Segmenter
from lidar_seg_ros.inference.labeling import segment_cloud
from lidar_seg_ros.io.point_cloud import select_model_inputs
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.model.classes import SEMANTICKITTI_CLASSES, PointClass
from lidar_seg_ros.model.serialization import Model, load_model
from lidar_seg_ros.training.adaptation import adapt, compute_student_weight, select_network_inputs
from lidar_seg_ros.training.pseudo_labels import PseudoLabeledDataset


def test_pseudo_labels_are_more_accurate_than_predictions(segmenter, street_cloud):
    result = segment_cloud(segmenter, street_cloud)
    model = Model(segmenter.model.config, segmenter.model.network.eval(), {})
    ids = PseudoLabeledDataset(model, segmenter.backend, [select_model_inputs(street_cloud, result.kept)])[0].class_ids
    table = ClassSet("common6").get_lookup_table("semantickitti")
    truth = table[street_cloud["truth"].ravel()[result.kept]]
    predicted = table[np.array([c.file_id for c in segmenter.classes])[result.labels[result.kept]]]
    assert 0.5 < np.mean(ids > 0) < 1
    assert np.mean((table[ids] == truth)[ids > 0]) > np.mean(predicted == truth)


def test_adapt_is_deterministic_without_side_effects(segmenter):
    before = {name: tensor.clone() for name, tensor in segmenter.model.network.state_dict().items()}
    scans = [select_network_inputs(segmenter, simulate_scan("VLP-16"))]
    first, second = (adapt(segmenter, scans, 2).network.state_dict() for _ in range(2))
    for name, tensor in segmenter.model.network.state_dict().items():
        assert torch.equal(tensor, before[name])
        assert torch.equal(first[name], second[name])
    assert not torch.equal(first["stem.0.weight"], before["stem.0.weight"])


def test_student_weight_increases_with_loss_reduction():
    worse, same, small, large, total = (compute_student_weight(2.0, after) for after in (3.0, 2.0, 1.8, 1.4, 0.0))
    assert 0 < worse == same < small < large < total < 1


def test_adapt_command_preserves_predictions(run_cli, tmp_path, segmenter, street_cloud):
    bag = write_bag(
        tmp_path / "bag",
        [street_cloud, street_cloud[:, :0], street_cloud[["x", "y"]], simulate_scan("HDL-32E", seed=1)],
    )
    assert "/points, scan 2" in run_cli("adapt", bag, "-o", tmp_path / "mine.safetensors", "--steps", 10)
    unseen = simulate_scan("HDL-32E", seed=2)
    old, new = (segment_cloud(each, unseen) for each in (segmenter, Segmenter(tmp_path / "mine.safetensors")))
    assert np.mean(old.labels == new.labels) > 0.8
    assert new.confidence.mean() < old.confidence.mean() + 0.03
    assert "already exists" in run_cli("adapt", bag, "-o", tmp_path / "mine.safetensors", status=1)


def test_adapt_updates_batch_norm_of_raw_model(run_cli, tmp_path):
    scans = write_semantickitti(tmp_path / "semantickitti") / "sequences/08/velodyne"
    recipe = write_recipe(tmp_path / "raw.yaml", "study-plain", steps=2, **TINY_RECIPE)
    run_cli("train", recipe, "--data", tmp_path, "-o", source := tmp_path / "raw.safetensors")
    run_cli("adapt", scans, "--model", source, "-o", adapted := tmp_path / "new.safetensors", "--steps", 2)
    old, new = (load_model(path).network.stem[0].norm.running_var.mean() for path in (source, adapted))
    assert new > 2 * old


@pytest.mark.parametrize(("options", "message"), [((), "1,000 returns"), (("--steps", 0), "--steps")])
def test_adapt_writes_nothing_for_invalid_input(run_cli, tmp_path, street_cloud, options, message):
    bag = write_bag(tmp_path / "bag", [street_cloud[:, :5]])
    assert message in run_cli("adapt", bag, "-o", tmp_path / "mine.safetensors", *options, status=1)
    assert list(tmp_path.iterdir()) == [bag]


def test_class_set_is_derived_from_model_classes():
    assert ClassSet.from_model_classes(SEMANTICKITTI_CLASSES).name == "semantickitti19"
    classes = (SEMANTICKITTI_CLASSES[0], PointClass(name="pallet", colour=(1, 2, 3), file_id=500))
    assert ClassSet.from_model_classes(classes).get_training_targets("semantickitti") == {500: (0,)}
