import json
import shutil
import struct

import numpy as np
import pytest
from helpers import A2D2_CAMERA, get_valid_returns, simulate_scan, write_a2d2, write_nuscenes, write_semantickitti
from PIL import Image

from lidar_seg_ros import InputError
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.datasets import nuscenes, open_dataset
from lidar_seg_ros.datasets.a2d2 import Camera
from lidar_seg_ros.datasets.scan_source import DatasetScanSource
from lidar_seg_ros.io.point_cloud import get_positions, get_rings
from lidar_seg_ros.model.class_set import get_raw_classes


@pytest.mark.parametrize(("split", "seed"), [("train", 0), ("val", 1)])
def test_open_dataset_reads_requested_split(tmp_path, split, seed):
    points, ring, truth = get_valid_returns(simulate_scan("HDL-32E", 450, seed))
    (kitti_scan,) = open_dataset(write_semantickitti(tmp_path / "a"), split)
    (nuscenes_scan,) = open_dataset(write_nuscenes(tmp_path / "b"), split)
    np.testing.assert_array_equal(get_positions(kitti_scan.cloud), points)
    np.testing.assert_array_equal(kitti_scan.class_ids, truth)
    np.testing.assert_array_equal(get_positions(nuscenes_scan.cloud), points)
    np.testing.assert_array_equal(get_rings(nuscenes_scan.cloud), ring)
    np.testing.assert_array_equal(nuscenes_scan.class_ids == 24, truth == ClassId.ROAD)


@pytest.mark.parametrize("write_dataset", [write_semantickitti, write_nuscenes, write_a2d2])
def test_split_all_contains_both_splits(tmp_path, write_dataset):
    train, val, combined = (open_dataset(write_dataset(tmp_path / split), split) for split in ("train", "val", "all"))
    assert (len(train), len(val), len(combined)) == (1, 1, 2)
    assert {paths.sequence for paths in combined.frames} & combined.validation_sequences == {val.frames[0].sequence}


def test_semantickitti_skips_unrelated_files(tmp_path):
    sequences = write_semantickitti(tmp_path / "dataset") / "sequences"
    (sequences / "11/velodyne").mkdir(parents=True)
    for file_name in ("11/velodyne/000000.bin", "00/velodyne/._000000.bin", "README"):
        (sequences / file_name).write_bytes(bytes(16))
    shutil.copytree(sequences / "08", sequences / "08 copy")
    assert len(open_dataset(tmp_path, "all")) == 2


def test_semantickitti_converts_camera_poses_to_lidar_frame(tmp_path):
    dataset = open_dataset(write_semantickitti(tmp_path, frames=3), "train")
    np.testing.assert_allclose(dataset.get_pose(2), [[1, 0, 0, 2], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], atol=1e-9)


@pytest.mark.parametrize(
    ("poses", "message"),
    [
        ("0 0 0 0 0 0 0 1\n" * 3, "3 x 4 pose on each line"),  # TUM's format
        (("0 " * 12 + "\n") * 3, "not a rotation"),
        ("\ufeff1 0 0 0 0 1 0 0 0 0 1 0\r\n1 0 0 1 0 1 0 0 0 0 1 0\r\n", "has 2 lines: none for .*000002"),
    ],
)
def test_semantickitti_rejects_invalid_poses(tmp_path, poses, message):
    (write_semantickitti(tmp_path, frames=3) / "sequences/00/poses.txt").write_text(poses, "utf-8")
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path, "train").get_pose(2)


def test_nuscenes_parses_rows_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(nuscenes, "_CHUNK_BYTES", 7)
    assert len(open_dataset(write_nuscenes(tmp_path), "all")) == 2


def test_nuscenes_rejects_truncated_table(tmp_path, monkeypatch):
    monkeypatch.setattr(nuscenes, "_CHUNK_BYTES", 7)
    table = write_nuscenes(tmp_path) / "v1.0-mini/sample_data.json"
    table.write_bytes(table.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"sample_data\.json is truncated"):
        open_dataset(tmp_path, "all")


def test_a2d2_labels_points_by_projection(tmp_path):
    ((cloud, raw_ids, _),) = open_dataset(write_a2d2(tmp_path) / "camera_lidar_semantic", "val")
    names = np.array([get_raw_classes("a2d2")[raw_id] for raw_id in raw_ids])
    assert abs(cloud["z"][0, names == "RD normal street"] + 1.8).mean() < 0.02
    assert set(names) == {"Car 1", "RD normal street", "Nature object", "Buildings"}


@pytest.mark.parametrize(
    ("lens", "distortion", "column"),
    [("Telecam", [-0.25, 0, 0, 0, 0], 160 + 220 * 0.5 * (1 - 0.25 * 0.25)), ("Fisheye", [-0.1, 0, 0, 0], 259.8)],
)
def test_a2d2_camera_applies_lens_distortion(lens, distortion, column):
    changes = {"Lens": lens, "Distortion": [distortion], "CamMatrixOriginal": [[220, 0, 160], [0, 220, 90], [0, 0, 1]]}
    pixels = Camera(**A2D2_CAMERA | changes).project_points(np.array([[10.0, -5, 0], [10, 0, 0]]))
    assert pixels.tolist() == [[round(column), 90], [160, 90]]


@pytest.mark.parametrize(
    ("write_dataset", "pattern", "content", "message"),
    [
        (write_semantickitti, "08/labels/*", bytes(8), r"000000\.label has 2 labels, but .*000000\.bin has \d+ points"),
        (write_semantickitti, "08/labels/*", None, r"000000\.label is missing"),
        (write_nuscenes, "samples/*0103*", None, r"0103\.pcd\.bin is missing"),
        (write_nuscenes, "lidarseg/*0103*", bytes(8), r"0103\.bin has 8 labels"),
        (write_nuscenes, "lidarseg/*0103*", None, r"0103\.bin is missing"),
        (write_nuscenes, "scene.json", b"[{}]", "does not contain valid nuScenes tables"),
        (write_a2d2, "*145028/label/*/*", None, r"000000001\.png is missing"),
        (write_a2d2, "cams_lidars.json", None, r"cams_lidars\.json is missing"),
        (write_a2d2, "class_list.json", json.dumps({"#000000": "Ufo"}).encode(), "unknown class 'Ufo'"),
    ],
)
def test_open_dataset_rejects_invalid_files(tmp_path, write_dataset, pattern, content, message):
    (path,) = write_dataset(tmp_path).rglob(pattern)
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path, "val")


def test_open_dataset_rejects_unknown_layout(tmp_path):
    with pytest.raises(InputError, match="is not a data set: expected sequences/"):
        open_dataset(tmp_path, "val")


def test_a2d2_errors_name_corrupt_file(tmp_path):
    dataset = open_dataset(write_a2d2(tmp_path), "val")
    _, scan_path, label_path = dataset.frames[0]
    for size, message in (((320, 200), "colour #000000"), ((32, 20), "pixels: expected")):
        Image.new("RGB", size).save(label_path)
        with pytest.raises(InputError, match=rf"\.png has .*{message}"):
            dataset[0]
    np.savez(scan_path, points=np.array([{}]))  # an object array requires unpickling
    with pytest.raises(InputError, match=r"\.npz: expected arrays"):
        dataset[0]


@pytest.mark.parametrize(
    ("write_dataset", "label_space", "field_name", "moving_class_ids"),
    [
        (write_semantickitti, "semantickitti", "truth", tuple(range(252, 260))),
        (write_nuscenes, "nuscenes", "truth_nuscenes", ()),
        (write_a2d2, "a2d2", "truth_a2d2", ()),
    ],
)
def test_reader_declares_label_properties(tmp_path, write_dataset, label_space, field_name, moving_class_ids):
    dataset = open_dataset(write_dataset(tmp_path), "val")
    assert dataset.label_space == dataset.truth_field.label_space == label_space
    assert dataset.truth_field.name == field_name
    assert dataset.moving_class_ids == moving_class_ids


def test_dataset_scan_source_reads_shard_of_selection(tmp_path):
    dataset = open_dataset(write_semantickitti(tmp_path, frames=3), "all")
    source = DatasetScanSource(tmp_path, dataset, [3, 4, 5])
    scans = list(source.read(range(1, 3)))
    assert len(source) == 3
    assert [scan.name for scan in scans] == [paths.labels for paths in dataset.frames[4:]]
    assert [scan.time_ns for scan in scans] == [1_100_000_000, 1_200_000_000]
    actual = dataset.truth_field.read_labels(scans[0].cloud)
    np.testing.assert_array_equal(actual.class_ids, dataset[4].class_ids)
    np.testing.assert_array_equal(actual.instance_ids, dataset[4].instance_ids)


@pytest.mark.parametrize(
    ("label_space", "split", "raw_ids"),
    [("semantickitti", "train", [40, 252]), ("nuscenes", "val", [24, 17]), ("a2d2", "val", [50, 0])],
)
def test_open_dataset_reads_format_version_1(tmp_path, label_space, split, raw_ids):
    """The files are spelled out as release 0.3.0 wrote them, independently of the current converter."""
    directory = tmp_path / "sequences/yard"
    identity_pose = "1 0 0 0 0 1 0 0 0 0 1 0\n"
    files = {
        "lidar_seg.yaml": f"format_version: 1\nids: {label_space}\nsplit: {split}\n".encode(),
        "velodyne/000000.bin": struct.pack("<8f", 1, 2, 3, 0.25, 4, 5, 6, 0.5),
        "labels/000000.label": struct.pack("<4H", raw_ids[0], 0, raw_ids[1], 7),
        "calib.txt": "".join(f"{key}: {identity_pose}" for key in ("P0", "P1", "P2", "P3", "Tr")).encode(),
        "poses.txt": identity_pose.encode(),
        "times.txt": b"0.000000000\n",
    }
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)

    dataset = open_dataset(tmp_path, split)
    (scan,) = dataset
    assert dataset.label_space == label_space
    assert dataset.validation_sequences == ({"yard"} if split == "val" else set())
    assert dataset.get_pose(0) is None
    assert scan.cloud.tolist() == [[(1, 2, 3, 0.25), (4, 5, 6, 0.5)]]
    assert scan.class_ids.tolist() == raw_ids
    assert scan.instance_ids.tolist() == [0, 7]
