import numpy as np
import pytest

from lidar_seg_ros import InputError
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.evaluation.metrics import SegmentationMetrics
from lidar_seg_ros.evaluation.report import Report
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.model.classes import SEMANTICKITTI_CLASSES

CLASS_NAMES = [point_class.name for point_class in SEMANTICKITTI_CLASSES]


def test_report_matches_analytic_values():
    points = [
        ("truck", ClassId.CAR, 5),  # true positive: both map to vehicle
        ("bicycle", ClassId.CAR, 5),  # outside the class set: false negative
        ("road", ClassId.CAR, 60),  # false negative for vehicle, false positive for road
        ("parking", ClassId.ROAD, 10),
        ("car", ClassId.UNLABELED, 5),  # not scored
        ("unlabeled", ClassId.ROAD, np.nan),  # no return
    ]
    metrics = SegmentationMetrics(ClassSet("common6"), CLASS_NAMES, "semantickitti")
    for name, raw_id, x in points:
        metrics.add_scan(
            np.array([CLASS_NAMES.index(name)], np.uint8), np.array([raw_id]), np.array([[x, 0, 0]], "f4"), name
        )
    np.testing.assert_allclose(metrics.iou, [100 / 3, np.nan, 50, np.nan, np.nan, np.nan])
    report = Report.from_metrics(metrics, "data", "model")
    assert report.miou == pytest.approx((100 / 3 + 50) / 2)
    assert report.miou_all_classes == pytest.approx((100 / 3 + 50) / 6)
    vehicle, person, road = report.classes[:3]
    assert (vehicle.precision, vehicle.ignored_predictions, vehicle.precision_with_ignored) == (100, 1, 50)
    assert vehicle.recall == pytest.approx(100 / 3)
    assert (road.precision, road.recall, road.ignored_predictions) == (50, 100, 0)
    assert (person.precision, person.recall, person.precision_with_ignored) == (None, None, None)
    assert report.confusion[0] == [1, 0, 1, 0, 0, 0, 1]
    assert [(band.miou, band.points) for band in report.by_range] == [(50, 2), (100, 1), (None, 0), (None, 0), (0, 1)]
    assert [scan.name for scan in report.worst_scans] == ["bicycle", "road", "truck", "parking"]
    assert report.format_class_table().splitlines()[1].split() == ["vehicle", "33.3", "3"]
    text_rows = [line.split() for line in report.format_text().splitlines()]
    assert ["1", "vehicle", "33", ".", "33", ".", ".", ".", "33"] in text_rows
    assert ["vehicle", "33.3", "100.0", "50.0", "1"] in text_rows


def test_metrics_reject_model_without_required_class():
    names = [point_class.name for point_class in ClassSet("complete10").get_model_classes()]
    with pytest.raises(InputError, match="maps to 'person'"):
        SegmentationMetrics(ClassSet("common6"), names, "semantickitti")


def test_calibration_error_weights_bins_by_point_count():
    metrics = SegmentationMetrics(
        ClassSet("common6"), ["unlabeled", "car", "person", "road", "sidewalk", "building", "trunk"], "semantickitti"
    )
    assert metrics.calibration_error is None
    # Four points at confidence 0.9 and accuracy 0.5, two at 0.6 and 1, one without ground truth and one unlabeled.
    labels = np.array([1, 1, 2, 2, 1, 1, 1, 0], np.uint8)
    truth = np.array([ClassId.CAR] * 6 + [ClassId.UNLABELED, ClassId.CAR], np.uint16)
    confidence = np.array([0.9] * 4 + [0.6, 0.6, 0.3, 0], np.float32)
    metrics.add_scan(labels, truth, np.ones((8, 3), np.float32), confidence=confidence)
    assert metrics.calibration_error == pytest.approx(40)
