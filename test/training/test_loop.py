import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    RECIPE_DIRECTORY,
    TINY_RECIPE,
    get_valid_returns,
    simulate_scan,
    write_nuscenes,
    write_recipe,
    write_semantickitti,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lidar_seg_ros import InputError, Segmenter
from lidar_seg_ros.model.serialization import SHIPPED_MODEL, load_model
from lidar_seg_ros.training import batch_loader, loop, trainer
from lidar_seg_ros.training.recipe import load_recipe


@pytest.fixture
def run_training(run_cli, tmp_path):
    write_semantickitti(tmp_path / "semantickitti", frames=3)
    write_nuscenes(tmp_path / "nuscenes")

    def run(output, like="default", status=0, **changes):
        recipe = write_recipe(tmp_path / "recipe.yaml", like, **({} if like == "finetune" else TINY_RECIPE) | changes)
        return run_cli(
            "train", recipe, "--data", tmp_path, "-o", tmp_path / output, "--backend", "numba", status=status
        )

    return run


def evaluate_miou(run_cli, *arguments):
    return float(run_cli("evaluate", *arguments).splitlines()[-1].split()[1])


@pytest.mark.parametrize("name", ["default", "simulated"])
def test_recipe_matches_shipped_model(name):
    assert load_recipe(RECIPE_DIRECTORY / f"{name}.yaml").build_model_config() == load_model(name).config


@pytest.mark.parametrize("path", sorted(RECIPE_DIRECTORY.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_loads(path, tmp_path):
    shutil.copytree(RECIPE_DIRECTORY, tmp_path / "train")
    (tmp_path / "train/default-initial.safetensors").unlink(missing_ok=True)
    (tmp_path / "train/default-initial.safetensors").symlink_to(SHIPPED_MODEL)
    recipe = load_recipe(tmp_path / "train" / path.name)
    for key, expected in yaml.safe_load(path.read_text()).items():
        if key != "start_from":
            assert recipe.model_dump(mode="json")[key] == expected, key
    network = recipe.build_model_config().build_network()
    assert [stage.out_channels for stage in network.down] == [(width,) for width in recipe.down_widths]


def test_trained_model_generalizes_to_another_street(run_training, run_cli, tmp_path):
    run_training("model.safetensors", steps=250, learning_rate=0.02, simulated=0, simulated_objects=0)
    for dataset in ("semantickitti", "nuscenes"):
        assert evaluate_miou(run_cli, tmp_path / dataset, "--model", tmp_path / "model.safetensors") > 55
    curves = EventAccumulator(str(tmp_path / "model.tensorboard")).Reload()
    assert set(curves.Tags()["scalars"]) == {
        "loss",
        "cross_entropy",
        "lovasz",
        "learning_rate",
        "miou/semantickitti",
        "miou/nuscenes",
    }
    assert curves.Scalars("miou/semantickitti")[-1].value > 55
    first, *_, last = curves.Scalars("loss")
    assert (first.step, last.step) == (20, 250)
    assert last.value < first.value / 2


def test_raw_model_normalizes_intensity(run_training, run_cli, tmp_path):
    run_training("raw.safetensors", "study-subsampled", steps=100, learning_rate=0.02, classes="common6")
    assert evaluate_miou(run_cli, tmp_path / "semantickitti", "--model", tmp_path / "raw.safetensors") > 35
    segmenter, points = Segmenter(tmp_path / "raw.safetensors"), get_valid_returns(simulate_scan("HDL-32E"))[0]
    dark, unit, byte = (segmenter.segment(np.insert(points, 3, value, axis=1)).confidence for value in (0, 1, 255))
    np.testing.assert_array_equal(unit, byte)
    assert (dark != unit).any()
    with pytest.raises(InputError, match="trained on intensity"):
        segmenter.segment(points)


def test_raw_model_runs_on_triton(run_training, tmp_path):
    pytest.importorskip("triton")
    run_training("raw.safetensors", "study-plain", steps=1)
    points = np.insert(get_valid_returns(simulate_scan("VLP-16", 4))[0], 3, 0.5, axis=1)
    expected, actual = (Segmenter(tmp_path / "raw.safetensors", name).segment(points) for name in ("numba", "triton"))
    np.testing.assert_allclose(actual.confidence, expected.confidence, rtol=0.05)


def test_train_skips_empty_scan(run_training, tmp_path):
    for path in (tmp_path / "semantickitti/sequences/00").glob("*/000001.*"):
        path.write_bytes(b"")
    assert "wrote" in run_training("model.safetensors", "cross-sensor", steps=10)


def test_fine_tuning_starts_from_shipped_weights(run_training, tmp_path, segmenter):
    run_training("tuned.safetensors", "finetune", datasets=["semantickitti"], steps=1, learning_rate=1e-6)
    points = get_valid_returns(simulate_scan("HDL-32E"))[0]
    assert (
        Segmenter(tmp_path / "tuned.safetensors").segment(points).labels == segmenter.segment(points).labels
    ).mean() > 0.95


def test_initial_model_weight_interpolates_weights(run_training, tmp_path):
    for weight in (0, 0.25):
        run_training(
            f"{weight}.safetensors",
            "finetune",
            datasets=["semantickitti"],
            steps=2,
            initial_model_weight=weight,
            freeze_batch_norm=False,
            class_offsets={},
        )
    paths = None, tmp_path / "0.safetensors", tmp_path / "0.25.safetensors"
    networks = [load_model(path).network for path in paths]
    for initial, trained, interpolated in zip(*(network.parameters() for network in networks), strict=True):
        # Both results are stored in float16.
        torch.testing.assert_close(interpolated, 0.25 * initial + 0.75 * trained, rtol=1e-3, atol=1e-5)
    initial, running, estimated = (network.stem[0].norm.running_mean for network in networks)
    assert (estimated - initial).norm() > 5 * (running - initial).norm()


def test_fine_tuning_learns_custom_classes(run_training, run_cli, tmp_path):
    for labels in (tmp_path / "semantickitti").rglob("*.label"):
        ids = np.fromfile(labels, "<u4") & 0xFFFF
        np.select([ids == 40, ids == 10, ids == 30], [500, 600, 900], 700).astype("<u4").tofile(labels)
    (tmp_path / "yard.yaml").write_text(
        "lane: {truth: {semantickitti: [500]}, predicted: [road, parking]}\n"
        "wagon: {truth: {semantickitti: [600]}}\n"
        "rest: {truth: {semantickitti: [700]}}\n"
        "unlabeled: {truth: {semantickitti: [900]}}\n"
    )
    keys = {"datasets": ["semantickitti"], "steps": 80, "scans_per_step": 2}
    assert ".label has the unknown class id 500" in run_training("tuned.safetensors", "finetune", status=1, **keys)
    run_training("tuned.safetensors", "finetune", classes="yard.yaml", **keys)
    model = "--model", tmp_path / "tuned.safetensors"
    assert evaluate_miou(run_cli, tmp_path / "semantickitti", *model, "--classes", tmp_path / "yard.yaml") > 90
    run_cli("segment", tmp_path / "semantickitti/sequences/08/velodyne/000000.bin", "-o", tmp_path / "a.label", *model)
    assert set(np.fromfile(tmp_path / "a.label", "<u4")) == {500, 600, 700}


def test_interrupted_run_resumes_bit_identically(run_training, tmp_path, monkeypatch):
    run_training("whole.safetensors", steps=6)
    interrupt_training(run_training, monkeypatch, "resumed.safetensors", steps=6)
    assert "another recipe (steps)" in run_training("resumed.safetensors", steps=7, status=1)
    assert "3/6" in run_training("resumed.safetensors", steps=6)
    assert (tmp_path / "resumed.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()
    assert not list(tmp_path.glob("*checkpoint*"))


def test_killed_run_resumes_bit_identically(run_training, tmp_path):
    run_training("whole.safetensors", "cross-sensor", steps=60)
    # With a checkpoint after every step, a kill is likely to find one half written.
    program = "from lidar_seg_ros.cli.main import main; from lidar_seg_ros.training import loop, trainer; "
    program += "loop.CHECKPOINT_INTERVAL_S = 0; trainer.REPORT_INTERVAL = 1; main()"
    arguments = "train", tmp_path / "recipe.yaml", "--data", tmp_path, "-o", tmp_path / "killed.safetensors"
    checkpoint = tmp_path / "killed.checkpoint.safetensors"
    for _ in range(2):
        before = checkpoint.exists() and checkpoint.read_bytes()
        with subprocess.Popen([sys.executable, "-c", program, *arguments, "--backend", "numba"]) as process:
            while process.poll() is None and before == (checkpoint.exists() and checkpoint.read_bytes()):
                time.sleep(0.02)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    run_training("killed.safetensors", "cross-sensor", steps=60)
    assert (tmp_path / "killed.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()


@pytest.mark.parametrize("version", [1, 2])
def test_released_checkpoint_resumes(run_cli, tmp_path, version):
    for name in ("format1", "format2"):
        shutil.copytree(Path(__file__).with_name(name), tmp_path / name)
    write_semantickitti(tmp_path / "semantickitti")
    run_directory = tmp_path / f"format{version}"
    assert Segmenter(run_directory / "model.checkpoint.safetensors").segment([[5, 0, -2]]).labels > 0
    output = run_directory / "model.safetensors"
    assert "3/6" in run_cli("train", run_directory / "recipe.yaml", "--data", tmp_path, "-o", output)


def interrupt_training(run_training, monkeypatch, output, *arguments, **changes):
    """Leave the checkpoint of the first 3 steps."""
    schedule = trainer.get_learning_rate

    def get_learning_rate(step, recipe):
        if step == 3:
            raise KeyboardInterrupt
        return schedule(step, recipe)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_INTERVAL_S", 0)
        patch.setattr(trainer, "REPORT_INTERVAL", 1)
        patch.setattr(trainer, "get_learning_rate", get_learning_rate)
        run_training(output, *arguments, status=130, **changes)


def test_resume_rejects_other_inputs(run_training, tmp_path, monkeypatch):
    run_training("start.safetensors", "cross-sensor", steps=1)
    changes = {"start_from": "start.safetensors", "steps": 6}
    interrupt_training(run_training, monkeypatch, "model.safetensors", "cross-sensor", **changes)
    (tmp_path / "start.safetensors").unlink()
    run_training("start.safetensors", "cross-sensor", steps=2)
    label_path = tmp_path / "semantickitti/sequences/00/labels/000001.label"
    np.roll(np.fromfile(label_path, "<u4"), 1).tofile(label_path)
    output = run_training("model.safetensors", "cross-sensor", status=1, **changes)
    assert "other files for datasets, start_from" in output


def test_ema_decay_averages_weights(run_training, tmp_path):
    run_training("initial.safetensors", "cross-sensor", steps=1, learning_rate=1e-30)
    for decay in (0, 0.05):
        run_training(f"{decay}.safetensors", "cross-sensor", steps=1, ema_decay=decay)
    initial, last, averaged = (
        load_model(tmp_path / f"{n}.safetensors").network.head.bias for n in ("initial", 0, 0.05)
    )
    torch.testing.assert_close(averaged, 0.05 * initial + 0.95 * last, rtol=0, atol=1e-7)


def test_student_learns_from_teacher_of_other_voxel_size(run_training, tmp_path):
    run_training("teacher.safetensors", "cross-sensor", steps=1, voxel_size=0.3, class_offsets={"trunk": 20})
    changes = {"teacher": "teacher.safetensors", "distillation_weight": 50, "learning_rate": 0.05}
    run_training("student.safetensors", "cross-sensor", steps=20, **changes)
    student = Segmenter(tmp_path / "student.safetensors")
    labels = student.segment(get_valid_returns(simulate_scan("HDL-32E"))[0]).labels
    assert np.mean(labels == student.class_names.index("trunk")) > 0.9
    assert "teacher must have" in run_training(
        "other.safetensors", "cross-sensor", status=1, classes="common6", **changes
    )


def test_worker_processes_do_not_change_model(run_training, tmp_path, monkeypatch):
    run_training("serial.safetensors", "cross-sensor", steps=3)
    monkeypatch.setattr(batch_loader, "get_worker_count", lambda *_: 1)
    run_training("workers.safetensors", "cross-sensor", steps=3)
    assert (tmp_path / "workers.safetensors").read_bytes() == (tmp_path / "serial.safetensors").read_bytes()


def run_torchrun(*arguments):
    """With float32 kernels: bfloat16's rounding would hide a small fault in the sums."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]
    return subprocess.check_output([*launcher, Path(__file__).with_name("exact_command.py"), *arguments], text=True)


def test_two_ranks_match_one_process(run_training, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("lidar_seg_ros.sparse.numba_backend.backend.HAS_BF16", False)
    run_training("one.safetensors", "cross-sensor", steps=4, scans_per_step=3)
    run_training("start.safetensors", "cross-sensor", steps=1, learning_rate=1e-30)
    recipe = write_recipe(tmp_path / "recipe.yaml", "cross-sensor", **TINY_RECIPE | {"steps": 4, "scans_per_step": 3})
    assert (
        run_torchrun(
            "train", recipe, "--data", tmp_path, "-o", tmp_path / "two.safetensors", "--backend", "numba"
        ).count("wrote")
        == 1
    )
    start, one, two = (load_model(tmp_path / f"{n}.safetensors").network.state_dict() for n in ("start", "one", "two"))
    for name in one:
        assert (two[name] - one[name]).float().norm() <= 0.02 * (one[name] - start[name]).float().norm(), name

    scoring = "evaluate", tmp_path / "semantickitti", "--device", "cpu", "--json"
    assert run_cli(*scoring, tmp_path / "one.json") == run_torchrun(*scoring, tmp_path / "two.json")
    assert json.loads((tmp_path / "one.json").read_text()) == json.loads((tmp_path / "two.json").read_text())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stepz": 1}, "stepz"),
        ({"steps": 0}, "steps"),
        ({"up_blocks": [1]}, "equally long"),
        ({"datasets": ["absent"]}, "absent"),
        ({"classes": "complete11"}, "complete11"),
        ({"rig": 0.9}, "add up to 1 at most"),
        ({"sequence_layouts": {"VLP-16": 0.5}}, "must add up to 1"),
        ({"sequence_layouts": {"VLP-17": 1}}, "VLP-17"),
        ({"start_from": "shipped"}, "down_widths must be omitted"),
        ({"initial_model_weight": 0.5}, "needs a model in start_from"),
        ({"learning_rate": 1e30, "steps": 9}, "lower the learning_rate"),
    ],
)
def test_train_rejects_invalid_recipe(run_training, changes, message):
    assert message in run_training("model.safetensors", status=1, **changes)


def test_class_offsets_and_temperature_change_logits(run_training, tmp_path):
    run_training("plain.safetensors", steps=1, class_offsets={})
    run_training("moved.safetensors", steps=1, class_offsets={"person": -2}, temperature=2)
    plain, moved = (load_model(tmp_path / f"{name}.safetensors").network.head.bias for name in ("plain", "moved"))
    assert (2 * moved - plain).tolist() == pytest.approx([0] * 5 + [-2] + [0] * 15)
    assert "'people'" in run_training("wrong.safetensors", steps=1, class_offsets={"people": -2}, status=1)
