"""A model's common6 scores and calibration errors on the data sets under DIR, from single scans.

--sensitivity adds its sensitivity to the sensor pose and beam count, and --adapt the gain from adaptation.
Adaptation never uses a scan that it is scored on: nuScenes adapts on its training scenes, and each half of A2D2's
frames on the other half. Sequence 08 adapts on the training sequences, on which the model was trained.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from bench.timing import print_table
from lidar_seg_ros import Segmenter
from lidar_seg_ros.datasets import LabeledScan, open_dataset
from lidar_seg_ros.evaluation.metrics import SegmentationMetrics
from lidar_seg_ros.inference.labeling import segment_cloud
from lidar_seg_ros.io.point_cloud import get_positions, select_points
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.sensor.beams import find_beams
from lidar_seg_ros.training.adaptation import DEFAULT_STEP_COUNT, MAX_SCAN_COUNT, adapt, select_network_inputs

EVALUATION_SPLITS = {"semantickitti": "val", "nuscenes": "val", "a2d2": "all"}
# As recorded, and seven headings at different angles to the voxel grid.
HEADINGS_DEGREES = (0, *range(10, 360, 50))


def rotate_points(points, degrees, axes):
    """Rotate (N, 3) `points` in the plane of the two `axes`."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix = np.eye(3)
    matrix[np.ix_(axes, axes)] = [[cos, sin], [-sin, cos]]
    return points @ matrix


POSE_TRANSFORMS = {
    "yawed by 37 degrees": partial(rotate_points, degrees=37, axes=[0, 1]),
    "raised by 2 m": lambda points: points + np.array([0, 0, 2]),
    "tilted by 8 degrees": partial(rotate_points, degrees=8, axes=[0, 2]),
}


def compute_agreement(segmenter, scans, transform):
    """Return the percentage of valid points whose label is unchanged by `transform`."""
    positions = [get_positions(scan.cloud) for scan in scans]
    before = np.concatenate([segmenter.segment(points).labels for points in positions])
    after = np.concatenate([segmenter.segment(transform(points)).labels for points in positions])
    return 100 * np.mean((before == after)[(before > 0) & (after > 0)])


def iter_headings(scans, headings_degrees):
    for scan in scans:
        for degrees in headings_degrees:
            cloud = scan.cloud.copy()
            cloud["x"], cloud["y"], _ = rotate_points(get_positions(cloud), degrees, [0, 1]).T
            yield LabeledScan(cloud, scan.class_ids)


def iter_beam_subsets(scans, stride):
    """Yield each scan with every `stride`-th beam, once for each choice of the first beam."""
    for scan in scans:
        point_to_beam = find_beams(get_positions(scan.cloud)).point_to_beam
        for first_beam in range(stride):
            kept_mask = point_to_beam % stride == first_beam
            yield LabeledScan(select_points(scan.cloud, kept_mask), scan.class_ids[kept_mask])


def adapt_segmenter(segmenter, scans):
    clouds = [select_network_inputs(segmenter, scan.cloud) for scan in scans]
    return Segmenter(adapt(segmenter, clouds, DEFAULT_STEP_COUNT))


def score_folds(label_space, folds):
    """Return the pooled common6 metrics of `folds`, a list of (segmenter, scans)."""
    metrics = SegmentationMetrics(ClassSet("common6"), folds[0][0].class_names, label_space)
    for segmenter, scans in folds:
        for scan in scans:
            result = segment_cloud(segmenter, scan.cloud)
            metrics.add_scan(result.labels, scan.class_ids, get_positions(scan.cloud), confidence=result.confidence)
    return metrics


def evaluate_folds(label_space, folds):
    metrics = score_folds(label_space, folds)
    return metrics.miou, metrics.calibration_error


def summarize_metrics(metrics):
    """Return the mIoU, each IoU, the calibration error, and person's precision (with ignored points) and recall."""
    person = list(metrics.class_set.classes).index("person")
    person_scores = metrics.precision_with_ignored[person], metrics.recall[person]
    return [metrics.miou, *metrics.iou, metrics.calibration_error, *person_scores]


def report_scores(segmenter, data_directory):
    def score_scans(label_space, scans):
        return summarize_metrics(score_folds(label_space, [(segmenter, scans)]))

    scans = list(open_dataset(data_directory / "semantickitti", "val"))
    by_heading = [score_scans("semantickitti", iter_headings(scans, [degrees])) for degrees in HEADINGS_DEGREES]
    extra = open_dataset(data_directory / "semantickitti_extra", "all")
    extra_scans = (extra[index] for index, paths in enumerate(extra.frames) if paths.sequence == "05")
    rows = [
        [f"08, mean over {len(by_heading)} headings", *np.mean(by_heading, axis=0)],
        ["08, as recorded", *by_heading[0]],
        ["extra 05", *score_scans("semantickitti", extra_scans)],
        ["scene-0103", *score_scans("nuscenes", open_dataset(data_directory / "nuscenes", "val"))],
        ["A2D2", *score_scans("a2d2", open_dataset(data_directory / "a2d2", "all"))],
    ]
    print_table(
        rows, ["", "mIoU", *ClassSet("common6").classes, "calibration\nerror", "person\nprecision", "person\nrecall"]
    )


def report_dataset(segmenter, root, name, include_sensitivity, include_adaptation):
    scans = list(open_dataset(root, EVALUATION_SPLITS[name]))
    rows = [["unchanged", *evaluate_folds(name, [(segmenter, scans)])]]
    if include_sensitivity and not segmenter.uses_intensity:
        for description, transform in POSE_TRANSFORMS.items():
            rows.append([description, None, None, compute_agreement(segmenter, scans, transform)])
        rotated_scans = iter_headings(scans, HEADINGS_DEGREES[1:])
        rows.append(["at 7 other headings", *evaluate_folds(name, [(segmenter, rotated_scans)])])
    if include_sensitivity and name == "semantickitti":
        for stride in (2, 4):
            rows.append(
                [f"one beam in {stride}", *evaluate_folds(name, [(segmenter, iter_beam_subsets(scans, stride))])]
            )
    if include_adaptation:
        if EVALUATION_SPLITS[name] == "all":
            splits = [(scans[0::2], scans[1::2]), (scans[1::2], scans[0::2])]
        else:
            dataset = open_dataset(root, "train")
            splits = [([dataset[i] for i in range(0, len(dataset), -(-len(dataset) // MAX_SCAN_COUNT))], scans)]
        folds = [(adapt_segmenter(segmenter, train_scans), test_scans) for train_scans, test_scans in splits]
        rows.append(["adapted", *evaluate_folds(name, folds)])
    headers = [name, "mIoU", "calibration error", "unchanged labels, %"]
    print_table([row + [None] * (len(headers) - len(row)) for row in rows], headers)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DIR")
    parser.add_argument("--model", help="a model file, or a shipped model")
    parser.add_argument("--sensitivity", action="store_true", help="also change the pose and the beam count")
    parser.add_argument("--adapt", nargs="*", default=[], choices=EVALUATION_SPLITS, help="also adapt to these")
    arguments = parser.parse_args()
    segmenter = Segmenter(arguments.model)
    report_scores(segmenter, arguments.data)
    for name in EVALUATION_SPLITS if arguments.sensitivity else arguments.adapt:
        report_dataset(segmenter, arguments.data / name, name, arguments.sensitivity, name in arguments.adapt)


if __name__ == "__main__":
    main()
