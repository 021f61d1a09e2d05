import json
import sys

import pytest
from helpers import RECIPE_DIRECTORY, write_a2d2, write_nuscenes, write_semantickitti
from PIL import Image

from lidar_seg_ros.common.config import validate_content
from lidar_seg_ros.evaluation.report import ClassMetrics, Report
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.training.recipe import Recipe, load_recipe

sys.path.insert(0, str(RECIPE_DIRECTORY))
import reproduce
from study_plan import CROSS_SENSOR, PLAIN, SUBSAMPLED, Run, Study
from study_tables import format_tables

ROOTS = {"semantickitti": "k", "nuscenes": "n", "a2d2": "a"}
AUGMENTATION_KEYS = {
    *("features", "sequence_layouts", "point_drop", "row_drop", "other_layout", "rig", "scan_pattern"),
    *("pasted_objects", "instance_mixing", "slice_swap", "distortions"),
}


@pytest.mark.parametrize("setting", ["sample", "full"])
def test_study_recipes_differ_only_in_augmentation(setting):
    study = Study(ROOTS, setting)
    plain, subsampled, cross_sensor = (
        validate_content(study.build_recipe(Run(name, "common6")), Recipe, name)
        for name in (PLAIN, SUBSAMPLED, CROSS_SENSOR)
    )
    assert plain.model_dump(exclude={"sequence_layouts"}) == subsampled.model_dump(exclude={"sequence_layouts"})
    assert plain.model_dump(exclude=AUGMENTATION_KEYS) == cross_sensor.model_dump(exclude=AUGMENTATION_KEYS)
    minkunet34 = load_recipe(RECIPE_DIRECTORY / "minkunet34.yaml").build_model_config().architecture
    assert (cross_sensor.build_model_config().architecture == minkunet34) == (setting == "full")


def test_study_scores_source_domain_on_validation_split():
    study = Study(ROOTS, "sample")
    assert {study.get_split(run, run.source) for run in study.list_runs()} == {"val"}


def test_tables_report_every_run_in_expected_cell():
    study = Study(ROOTS, "sample")
    requested_runs = set()

    def load_report(run, target):
        requested_runs.add(run)
        miou = 10 * list(ROOTS).index(run.source) + list(ROOTS).index(target) + (run.recipe == SUBSAMPLED) * run.seed
        classes = [ClassMetrics(name=name, iou=None, points=0) for name in ClassSet(run.classes).classes]
        return Report.model_construct(miou=miou + 0.5, miou_all_classes=miou, classes=classes)

    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in format_tables(study, load_report).splitlines()]
    assert sorted(requested_runs) == sorted(study.list_runs())
    row_index = rows.index(["A2D2, plain", "20.5 (20.0)", "21.5 (21.0)", "22.5 (22.0)"])
    assert rows[row_index + 1] == ["*published*", "*(22.16)*", "", "*(35.50)*"]
    assert [
        "A2D2",
        "2.0, 2.0, 2.0: 2.0 ± 0.0",
        "2.0, 3.0, 4.0: 3.0 ± 1.0",
        "+0.0, +1.0, +2.0: +1.0 ± 1.0",
        "*+0.26*",
    ] in rows


def test_reproduce_resumes_from_existing_outputs(tmp_path, monkeypatch, capsys):
    # One run instead of 16, whose subprocesses would take minutes to start.
    run = Run(PLAIN, "xmuda10", "a2d2")
    monkeypatch.setattr(Study, "list_runs", lambda _: [run])
    monkeypatch.setattr(
        reproduce, "format_tables", lambda _, load_report: f"mIoU {load_report(run, 'semantickitti').miou}"
    )
    roots = "--semantickitti", write_semantickitti(tmp_path / "k"), "--a2d2", write_a2d2(tmp_path / "a")

    def run_script(*extra_arguments):
        arguments = (
            "reproduce.py",
            *roots,
            "--setting",
            "sample",
            "--steps",
            2,
            "-o",
            tmp_path / "out",
            *extra_arguments,
        )
        monkeypatch.setattr(sys, "argv", [str(argument) for argument in arguments])
        return reproduce.main(), "".join(capsys.readouterr())

    status, output = run_script()
    model_path, report_path = (
        tmp_path / "out" / run.name / name for name in ("model.safetensors", "semantickitti.json")
    )
    assert status == 0
    assert f"mIoU {json.loads(report_path.read_text())['miou']}" in output
    assert Image.open(tmp_path / "out/figure2.png").width > 2000

    model_mtime_ns = model_path.stat().st_mtime_ns
    expected_report = report_path.read_text()
    report_path.unlink()
    assert run_script()[0] == 0
    assert (model_path.stat().st_mtime_ns, report_path.read_text()) == (model_mtime_ns, expected_report)
    assert "another recipe" in run_script("--steps", 3)[1]
    assert "contains nuscenes" in run_script("--a2d2", write_nuscenes(tmp_path / "n"))[1]
