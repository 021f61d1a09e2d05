import subprocess
import sys
from dataclasses import replace

import numba
import numpy as np
import pytest
from helpers import get_valid_returns, simulate_scan, tilt_points
from scipy.special import entr

from lidar_seg_ros import InputError, Segmenter
from lidar_seg_ros.common.timing import StageTimer
from lidar_seg_ros.evaluation.metrics import SegmentationMetrics
from lidar_seg_ros.inference.labeling import CloudLabeler
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend
from lidar_seg_ros.sparse.numba_backend.cpu_features import HAS_INT8

CLASS_NAMES = (
    "unlabeled car bicycle motorcycle truck other-vehicle person bicyclist motorcyclist road parking sidewalk "
    "other-ground building fence vegetation trunk terrain pole traffic-sign"
)


@pytest.fixture(scope="module")
def points(street_cloud):
    return get_valid_returns(street_cloud)[0]


def test_segmenter_lists_class_names_in_label_order(segmenter):
    assert segmenter.class_names[:20] == CLASS_NAMES.split()  # SemanticKITTI's classes keep their labels


def test_segment_labels_every_valid_point(segmenter, points):
    result = segmenter.segment(points)
    assert (result.labels.dtype, result.confidence.dtype) == (np.uint8, np.float32)
    assert result.labels.shape == result.confidence.shape == (len(points),)
    assert result.labels.min() > 0
    assert 0 < result.confidence.min() <= result.confidence.max() <= 1


@pytest.mark.parametrize("sensor", ["VLP-16", "HDL-64E", "OS1-128"])
def test_segment_exceeds_min_miou_on_simulated_street(segmenter, sensor):
    points, ring, truth = get_valid_returns(simulate_scan(sensor))
    metrics = SegmentationMetrics(ClassSet("common6"), segmenter.class_names, "semantickitti")
    metrics.add_scan(segmenter.segment(points, ring).labels, truth, points)
    assert metrics.miou > 50


def test_warm_up_compiles_kernels_for_cloud_without_beams():
    program = """
import numpy as np
from lidar_seg_ros import Segmenter
from lidar_seg_ros.preprocessing.beam_matching import _find_nearest_indices
segmenter = Segmenter(backend="numba", beam_layout="VLP-16")
segmenter.warm_up()
signature_count = len(_find_nearest_indices.signatures)
segmenter.segment(np.random.default_rng(0).normal(0, 10, (20000, 3)))
assert len(_find_nearest_indices.signatures) == signature_count
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_segment_is_invariant_to_array_format(segmenter, points):
    expected = segmenter.segment(points).labels
    with_intensity = np.asfortranarray(np.column_stack([points, np.full(len(points), np.nan)]))
    np.testing.assert_array_equal(segmenter.segment(with_intensity).labels, expected)


def test_segment_is_invariant_to_point_order(points):
    segmenter = Segmenter(backend=NumbaBackend(exact=True))
    expected = segmenter.segment(points).labels
    order = np.random.default_rng(0).permutation(len(points))
    assert np.mean(segmenter.segment(points[order]).labels == expected[order]) > 0.999


@pytest.mark.parametrize(("tilt", "z_offset"), [(0, 1.8), (8, 0), (25, -2)])
def test_segment_is_robust_to_mounting_pose(segmenter, points, tilt, z_offset):
    transformed = tilt_points(points + np.float32([0, 0, z_offset]), tilt)
    assert np.mean(segmenter.segment(transformed).labels == segmenter.segment(points).labels) > 0.9


def test_segment_ignores_invalid_returns(segmenter, points):
    invalid_points = [[np.nan, 1, 1], [np.inf, 0, 0], [0, 0, 0], [0.1, 0.1, 0], [1e300, 0, 0], [5000, 0, 0]]
    result = segmenter.segment(np.vstack([invalid_points, points]))
    assert not result.labels[:6].any()
    assert not result.confidence[:6].any()
    assert not result.kept[:6].any()
    np.testing.assert_array_equal(result.labels[6:], segmenter.segment(points).labels)


@pytest.mark.parametrize("point_count", [0, 1, 2, 5])
def test_segment_labels_tiny_clouds(segmenter, points, point_count):
    assert np.count_nonzero(segmenter.segment(points[:point_count]).labels) == point_count


@pytest.mark.parametrize("point_count", [0, 1, 2, 5])
def test_segment_has_no_ground_without_valid_returns(segmenter, point_count):
    assert segmenter.segment(np.full((point_count, 4), np.nan)).ground is None


@pytest.mark.parametrize(
    "invalid_points", [np.ones(3), np.ones((3, 9)), np.ones((2, 2, 3)), [["a", "b", "c"]], np.full((9, 3), 4e5)]
)
def test_segment_rejects_invalid_array(segmenter, invalid_points):
    with pytest.raises(InputError):
        segmenter.segment(invalid_points)


def test_segment_rejects_oversized_cloud_before_reading_it(segmenter):
    with pytest.raises(InputError, match="16,777,216 points"):
        segmenter.segment(np.broadcast_to(np.float32(5), (10**9, 3)))


def test_segment_is_invariant_to_thread_count(segmenter):
    points, ring, _ = get_valid_returns(simulate_scan("OS1-128"))
    points[::11] = np.nan
    expected = segmenter.segment(points, ring)
    thread_count = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        actual = segmenter.segment(points, ring)
    finally:
        numba.set_num_threads(thread_count)
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_array_equal(actual.confidence, expected.confidence)


def test_auto_layout_decimates_dense_scan(segmenter):
    points, ring, _ = get_valid_returns(simulate_scan("VLS-128"))
    decimated = segmenter.segment(points, ring)
    undecimated = Segmenter(beam_layout="none").segment(points, ring)
    assert 0.25 < decimated.kept.mean() < 0.6
    assert undecimated.kept.all()
    assert decimated.labels.all()
    assert np.mean(decimated.labels == undecimated.labels) > 0.85


def test_auto_layout_keeps_all_points_in_vehicle_frame(segmenter):
    points, ring, _ = get_valid_returns(simulate_scan("VLS-128"))
    assert segmenter.segment(points + np.float32([0, 0, 1.8]), ring).kept.all()


def test_named_layout_reports_missing_beams():
    points, ring, _ = get_valid_returns(simulate_scan("HDL-64E"))
    result = Segmenter(beam_layout="VLP-16").segment(points, ring.astype(float))
    assert result.missing_beams == (3, 5, 7, 9, 11, 13, 15)
    assert len(np.unique(ring[result.kept])) == 9
    assert result.labels.all()


@pytest.mark.parametrize("beam_layout", ["auto", "HDL-32E"])
def test_dropped_bar_does_not_take_label_of_distant_road(segmenter, beam_layout):
    points, ring, truth = get_valid_returns(simulate_scan("OS1-128"))
    segmenter = Segmenter(segmenter.model, beam_layout=beam_layout)
    is_candidate = ~segmenter.segment(points, ring).kept & (truth == 40) & (abs(points[:, 1]) < 2) & (points[:, 0] > 7)
    bar_mask = is_candidate & (ring == np.bincount(ring[is_candidate].astype(int)).argmax())
    points[bar_mask] *= 0.5
    result = segmenter.segment(points, ring)
    assert bar_mask.sum() > 20
    assert result.labels.all()
    assert result.obstacles[bar_mask].all()
    scan, indices = result.prediction.scan, result.prediction.valid_to_network
    distances = np.linalg.norm(scan.ground.level_points(scan.points) - scan.network_points[indices], axis=1)
    assert distances.max() < 0.501
    np.testing.assert_allclose(
        result.probabilities[np.arange(len(points)), result.labels], result.confidence, atol=1e-3
    )


def test_named_layout_labels_kept_points_as_subsampled_scan():
    points, ring, _ = get_valid_returns(simulate_scan("HDL-64E"))
    segmenter = Segmenter(beam_layout="VLP-16")
    result = segmenter.segment(points, ring)
    scan = segmenter.preprocessor.process_scan(points, ring)
    expected = segmenter.pipeline.classify_points(scan.network_points, None, StageTimer())
    np.testing.assert_array_equal(result.confidence[result.kept], expected.confidence[expected.point_to_voxel])


def test_probabilities_and_entropy_match_labels(segmenter, points):
    result = segmenter.segment(np.vstack([[np.nan, 0, 0], points]))
    probabilities = result.probabilities
    assert (probabilities.shape, probabilities.dtype) == ((len(points) + 1, len(segmenter.class_names)), np.float32)
    np.testing.assert_allclose(probabilities.sum(axis=1), result.labels > 0, atol=1e-5)
    np.testing.assert_allclose(probabilities.max(axis=1), result.confidence, atol=1e-3)
    assert np.mean(probabilities.argmax(axis=1) == result.labels) > 0.9999
    expected = entr(probabilities).sum(axis=1) / np.log(len(segmenter.class_names) - 1)
    np.testing.assert_allclose(result.entropy, [np.nan, *expected[1:]], atol=1e-4)


def test_labeler_logs_each_kind_of_warning_once(segmenter, points, caplog):
    labeler = CloudLabeler(segmenter, kept_only=False)
    result = segmenter.segment(points)
    for warning in ("the height is 51.5 m", "the height is -7 m", "no ground was found"):
        labeler.log_warnings(replace(result, warnings=(warning,)))
    assert caplog.messages == ["the height is 51.5 m", "no ground was found"]


def test_segment_rejects_layout_that_matches_no_point():
    points, _, _ = get_valid_returns(simulate_scan("HDL-64E"))
    with pytest.raises(InputError, match="no point"):
        Segmenter(beam_layout=[40, 50]).segment(points)


def test_spconv_backend_matches_numba_labels(segmenter, points):
    pytest.importorskip("spconv")
    actual = segmenter.segment(points)
    expected = Segmenter(backend="spconv", device="cpu").segment(points)
    assert np.mean(actual.labels == expected.labels) > (0.995 if HAS_INT8 else 0.9999)
    assert abs(actual.confidence - expected.confidence).mean() < (3e-3 if HAS_INT8 else 1e-5)
    exact = Segmenter(backend=NumbaBackend(exact=True)).segment(points)
    assert np.mean(exact.labels == expected.labels) > 0.9999
    np.testing.assert_allclose(exact.confidence, expected.confidence, atol=1e-3)


def test_warm_up_compiles_all_kernels_without_rclpy():
    program = """
import sys
sys.modules["rclpy"] = None
from numba.core import event
from lidar_seg_ros import Segmenter
from lidar_seg_ros.cli import evaluate, segment, train, view
from lidar_seg_ros.io.point_cloud import get_positions, get_rings
from lidar_seg_ros.sensor.layouts import load_layout
from lidar_seg_ros.simulation.street import Street
segmenter = Segmenter()
cloud = Street().scan(load_layout("OS1-128"))
segmenter.warm_up()
points = get_positions(cloud)
with event.install_recorder("numba:compiler_lock") as compilations:
    for scan in ((points, get_rings(cloud)), (points,), (points + 1,), (points[:1],), (points[:40],)):
        result = segmenter.segment(*scan)
        result.obstacles, result.probabilities, result.entropy
print(len(compilations.buffer))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "0"
