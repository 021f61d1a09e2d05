from collections import defaultdict

import numpy as np
import pytest
from helpers import get_valid_returns, write_bag, write_semantickitti
from PIL import Image, ImageSequence

from lidar_seg_ros.evaluation.colouring import CONFIDENCE_LEGEND, OBSTACLE_LEGEND
from lidar_seg_ros.io.point_cloud import append_labels, pack_columns
from lidar_seg_ros.io.scan_files import write_scan
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.model.classes import SEMANTICKITTI_CLASSES


def count_pixels(image, colour):
    return int((np.asarray(image.convert("RGB")) == colour).all(axis=2).sum())


def count_class_pixels(path, segmenter):
    pixels = np.asarray(Image.open(path))
    return {
        point_class.name: int((pixels == point_class.colour).all(axis=2).sum()) for point_class in segmenter.classes
    }


def test_view_labels_unlabeled_bag(run_cli, tmp_path, street_cloud, segmenter):
    bag = write_bag(tmp_path / "bag", [street_cloud])
    run_cli("view", bag, "-o", tmp_path / "a.png")
    pixel_counts = count_class_pixels(tmp_path / "a.png", segmenter)
    assert min(pixel_counts[name] for name in ("road", "car", "building", "vegetation")) > 1000


def test_view_preserves_existing_output(run_cli, tmp_path, street_cloud):
    bag = write_bag(tmp_path / "bag", [street_cloud])
    (tmp_path / "a.png").write_text("existing")
    assert "already exists" in run_cli("view", bag, "-o", tmp_path / "a.png", status=1)
    assert (tmp_path / "a.png").read_text() == "existing"


def test_view_rejects_index_out_of_range(run_cli, tmp_path, street_cloud):
    bag = write_bag(tmp_path / "bag", [street_cloud])
    assert "0 to 0" in run_cli("view", bag, "-o", tmp_path / "b.png", "--index", 1, status=1)


def test_view_uses_existing_labels(run_cli, tmp_path, street_cloud, segmenter):
    labels = np.full(street_cloud.size, segmenter.class_names.index("truck"), np.uint8)
    write_scan(append_labels(street_cloud, labels, labels, segmenter.class_colours), tmp_path / "a.pcd")
    run_cli("view", tmp_path / "a.pcd", "-o", tmp_path / "a.png")
    pixel_counts = count_class_pixels(tmp_path / "a.png", segmenter)
    assert pixel_counts["truck"] > 10_000
    assert pixel_counts["road"] == 0


def test_view_frames_whole_tall_cloud(run_cli, tmp_path, segmenter):
    """Each marker is a single point at an extreme of the cloud, with its own class."""
    floor = np.random.default_rng(0).uniform([-2, -2, -1], [2, 2, -1], (2000, 3))
    markers = {"person": (0.5, 0.5, 12), "car": (7, 0, -1), "pole": (0, -6, 3)}
    points = np.vstack([floor, list(markers.values())]).astype(np.float32)
    labels = np.array([segmenter.class_names.index(name) for name in ["road"] * len(floor) + list(markers)], np.uint8)
    cloud = pack_columns(dict(zip("xyz", points.T, strict=True)))[None]
    write_scan(append_labels(cloud, labels, labels, segmenter.class_colours), tmp_path / "a.pcd")
    run_cli("view", tmp_path / "a.pcd", "-o", tmp_path / "a.png")
    for panel in ((0, 0, 1040, 720), (1040, 0, 1760, 720)):
        image = Image.open(tmp_path / "a.png").crop(panel)
        assert [count_pixels(image, segmenter.class_colours[label]) for label in labels[-3:]] == [4, 4, 4]


def test_view_frames_map_of_long_drive(run_cli, tmp_path, street_cloud, segmenter):
    points = np.concatenate(
        [get_valid_returns(street_cloud)[0][::10] + np.array([x, 0, 0]) for x in range(0, 6000, 100)]
    )
    labels = np.where(points[:, 0] > 5000, 1, 2).astype(np.uint8)
    cloud = pack_columns(dict(zip("xyz", points.T, strict=True)))[None]
    write_scan(append_labels(cloud, labels, labels, segmenter.class_colours), tmp_path / "a.pcd")
    run_cli("view", tmp_path / "a.pcd", "-o", tmp_path / "a.png")
    top_view = Image.open(tmp_path / "a.png").crop((1040, 0, 1760, 720))
    assert min(count_pixels(top_view, colour) for colour in segmenter.class_colours[1:3]) > 100


@pytest.mark.parametrize("suffix", [".pcd", ".ply", ".las"])
def test_view_checks_colours_of_labeled_file(run_cli, tmp_path, street_cloud, suffix):
    labels = np.full(street_cloud.size, 7, np.uint8)
    palette = np.array([point_class.colour for point_class in SEMANTICKITTI_CLASSES], np.uint8)
    palette[7] = 255, 40, 200  # release 0.3.0's bicyclist
    write_scan(append_labels(street_cloud, labels, labels, palette), tmp_path / f"old{suffix}")
    run_cli("view", tmp_path / f"old{suffix}", "-o", tmp_path / "a.png")
    palette = np.array([point_class.colour for point_class in ClassSet("complete10").get_model_classes()], np.uint8)
    write_scan(append_labels(street_cloud, labels, labels, palette), tmp_path / f"other{suffix}")
    assert "other classes" in run_cli("view", tmp_path / f"other{suffix}", "-o", tmp_path / "b.png", status=1)


@pytest.mark.parametrize(("colour", "legend"), [("confidence", CONFIDENCE_LEGEND), ("obstacle", OBSTACLE_LEGEND)])
def test_view_colours_by_result(run_cli, tmp_path, street_cloud, colour, legend):
    run_cli("view", write_bag(tmp_path / "bag", [street_cloud]), "-o", tmp_path / "a.png", "--colour", colour)
    image = Image.open(tmp_path / "a.png").crop((0, 0, 1760, 720))
    assert min(count_pixels(image, expected) for expected in legend.colours[-2:]) > 100


def test_view_writes_animation_at_recorded_rate(run_cli, tmp_path, segmenter):
    root = write_semantickitti(tmp_path / "data", frames=3)
    assert "needs --sequence" in run_cli("view", root, "-o", tmp_path / "a.gif", status=1)
    run_cli("view", root, "--sequence", "08", "-o", tmp_path / "a.gif", "--every", 2)
    road_colour = segmenter.class_colours[segmenter.class_names.index("road")]
    frames = ImageSequence.Iterator(Image.open(tmp_path / "a.gif"))
    actual = [(frame.info["duration"], count_pixels(frame, road_colour) > 1000) for frame in frames]
    assert actual == [(100, True), (200, True)]


def test_view_writes_rerun_recording(run_cli, tmp_path):
    rerun_chunk = pytest.importorskip("rerun.chunk")
    run_cli("view", write_semantickitti(tmp_path / "data", frames=3) / "sequences/08", "-o", tmp_path / "a.rrd")
    entities = defaultdict(list)
    for chunk in rerun_chunk.RrdReader(tmp_path / "a.rrd").stream():
        batch = chunk.to_record_batch()
        for column in batch.schema.names:
            if ":" in column:  # a component, not a timeline
                entities[chunk.entity_path, column] += batch[column].to_pylist()
    assert len(entities["/world/sensor/scan", "Points3D:positions"]) == 3
    assert len(entities["/world/map", "Points3D:class_ids"][0]) > 1000
    assert "road" in str(entities["/world/sensor", "AnnotationContext:context"])
    translations = [value[0] for value in entities["/world/sensor", "Transform3D:translation"] if value]
    np.testing.assert_allclose(translations, [[0, 0, 0], [1, 0, 0], [2, 0, 0]], atol=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("-o", "a.jpg"), ".png, .gif, .rrd"),
        (("-o", "a.gif", "--index", 0), "only for a .png"),
        (("-o", "a.png", "--exclude", "car"), "only for the map"),
    ],
)
def test_view_rejects_invalid_option(run_cli, tmp_path, options, message):
    assert message in run_cli("view", tmp_path / "bag", *options, status=1)
